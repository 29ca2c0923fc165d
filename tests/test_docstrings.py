"""Run the docstring examples, and validate the public API's docstrings with numpydoc."""

import doctest
import functools
import importlib
import inspect

import numpy as np
import pytest

import xpca
from tests.references import ROOT

PUBLIC_MODULES = ["xpca", "xpca.plot", "xpca.sklearn"]
MODULES_WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("xpca/**/*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]
# The codes are listed at https://numpydoc.readthedocs.io/en/latest/validation.html.
NUMPYDOC_CHECKS = {
    *("GL06", "GL07", "GL08"),  # a docstring exists, with known sections in the standard order
    *("SS01", "SS03"),  # it has a summary that ends with a period
    *("PR01", "PR02", "PR03", "PR07", "PR10"),  # the parameters match the signature
    *("RT01", "YD01"),  # the result is documented
}


@pytest.mark.slow
@pytest.mark.parametrize("module_name", MODULES_WITH_EXAMPLES)
def test_examples_print_the_documented_output(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    with np.printoptions():
        results = doctest.testmod(
            importlib.import_module(module_name),
            extraglobs={"np": np, "xpca": xpca},
            optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE,
        )
    assert results.attempted > 0
    assert results.failed == 0


def is_defined_in_xpca(member):
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, functools.cached_property):
        member = member.func
    return callable(member) and (getattr(member, "__module__", None) or "").startswith("xpca")


def iter_public_objects(module_name):
    """Yield the qualified name and value of each public function, class, method and property."""
    module = importlib.import_module(module_name)
    for name in module.__all__:
        value = getattr(module, name)
        yield f"{module_name}.{name}", value
        if inspect.isclass(value):
            for member_name, member in inspect.getmembers(value, is_defined_in_xpca):
                if not member_name.startswith("_"):
                    yield f"{module_name}.{name}.{member_name}", member


@pytest.mark.slow
@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_public_docstrings_follow_numpydoc(module_name):
    validation = pytest.importorskip("numpydoc.validate")
    errors = []
    for name, value in iter_public_objects(module_name):
        checks = NUMPYDOC_CHECKS
        if inspect.isclass(value) and "Parameters\n" not in (value.__doc__ or ""):
            # Users do not construct result classes, so these document attributes instead.
            checks = checks - {"PR01"}
        errors += [
            f"{name}: {code} {message}"
            for code, message in validation.validate(name)["errors"]
            if code in checks
        ]
    assert not errors, "\n".join(errors)
