"""Run the examples in the manual, and check its links.

Each page runs with only xpca's required dependencies and the extras and packages on that page's
``pip install`` lines, so an example cannot depend on a package that its reader lacks.
"""

import functools
import importlib
import os
import re
import shlex
import shutil
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from tests.libraries import skip_unless
from tests.references import ROOT, run_python

PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
}
GPU_PAGE = ROOT / "docs" / "gpu.md"  # tests/cuda runs its example
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
# The development extras would make every package available, and CUDA examples are not run.
IGNORED_EXTRAS = {"test", "lint", "docs", "bench", "cuda12", "cuda13"}


def find_code_blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def find_commands(page):
    script = "".join(find_code_blocks(page, "sh")).replace("\\\n", "")
    return re.findall(r"^xpca (.*)", script, re.MULTILINE)


def find_requirements(text):
    """Return the requirements on the ``pip install`` lines of a page, and xpca itself."""
    requirements = [Requirement("xpca")]
    for arguments in re.findall(r"pip install ([^`&#\n]*)", text):
        for argument in shlex.split(arguments):
            if extras := re.fullmatch(r"\.\[(.*)\]", argument):
                names = set(extras[1].split(",")) - IGNORED_EXTRAS
                requirements.append(Requirement(f"xpca[{','.join(names)}]"))
            elif re.fullmatch(r"\w[\w-]*(\[.*\])?", argument):
                requirements.append(Requirement(argument))
    return requirements


def get_dependencies(name, extra):
    """Return a distribution's direct dependencies with one extra, which may be empty."""
    if name == "xpca":
        lines = PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"]
    else:
        lines = metadata.requires(name) or []
    return [
        requirement
        for requirement in map(Requirement, lines)
        if requirement.marker is None or requirement.marker.evaluate({"extra": extra})
    ]


def resolve_distributions(requirements):
    """Return the names of the installed distributions that `requirements` need, recursively."""
    pending = list(requirements)
    visited = set()
    while pending:
        requirement = pending.pop()
        for extra in {"", *requirement.extras}:
            if (requirement.name, extra) not in visited:
                visited.add((requirement.name, extra))
                pending += get_dependencies(requirement.name, extra)
    return {name for name, _ in visited} - {"xpca"}


@functools.cache
def list_top_level_paths(name):
    distribution = metadata.distribution(name)
    entries = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
    return [distribution.locate_file(entry) for entry in entries]


def make_runner(requirements, directory):
    """Return a function that runs Python in `directory`, with only `requirements` importable."""
    try:
        names = resolve_distributions(requirements)
    except metadata.PackageNotFoundError as error:
        skip_unless(False, f"{error.name} is not installed", required_by="XPCA_REQUIRE_PACKAGES")
    site_packages = directory / "site-packages"
    site_packages.mkdir()
    for path in {ROOT / "xpca"}.union(*map(list_top_level_paths, names)):
        (site_packages / path.name).symlink_to(path)
    shutil.copytree(ROOT / "examples", directory / "examples")
    environment = os.environ | {"PYTHONPATH": str(site_packages)}
    return functools.partial(run_python, "-S", cwd=directory, env=environment)


@pytest.fixture
def run_isolated(page, tmp_path):
    return make_runner(find_requirements(PAGES[page]), tmp_path)


def parametrize_pages(predicate):
    return pytest.mark.parametrize("page", list(filter(predicate, PAGES)), ids=lambda p: p.stem)


@pytest.mark.slow
def test_runner_hides_packages_that_the_page_does_not_name(tmp_path):
    run = make_runner(find_requirements('`pip install ".[sklearn,test]" mpmath`'), tmp_path)
    script = "import sys, importlib.util as u; print(*filter(u.find_spec, sys.argv[1:]))"
    actual = run("-c", script, "xpca", "numpy", "sklearn", "mpmath", "pandas", "numba", "pytest")
    assert actual.stdout.split() == ["xpca", "numpy", "sklearn", "mpmath"]


@pytest.mark.slow
@parametrize_pages(lambda page: page != GPU_PAGE and find_code_blocks(page, "python"))
def test_programs_run(page, run_isolated, tmp_path):
    script = tmp_path / "example.py"
    script.write_text("\n".join(find_code_blocks(page, "python")), encoding="utf-8")
    run_isolated("-W", "error::UserWarning", script)


@pytest.mark.slow
@parametrize_pages(lambda page: find_code_blocks(page, "pycon"))
def test_interactive_examples_print_the_documented_output(page, run_isolated, tmp_path):
    transcript = tmp_path / "example.txt"
    transcript.write_text("\n".join(find_code_blocks(page, "pycon")), encoding="utf-8")
    run_isolated("-W", "error::UserWarning", "-m", "doctest", transcript)


@pytest.mark.slow
@parametrize_pages(find_commands)
def test_commands_run(page, run_isolated):
    for command in find_commands(page):
        run_isolated("-m", "xpca", *shlex.split(command, comments=True))


@pytest.mark.slow
@pytest.mark.parametrize("module_name", ["xpca", "xpca.plot", "xpca.sklearn"])
def test_api_reference_lists_every_public_name(module_name):
    blocks = find_code_blocks(ROOT / "docs" / "api.md", "{eval-rst}")
    text = "".join(block for block in blocks if f"currentmodule:: {module_name}\n" in block)
    actual = re.findall(r"^   (\w+)$", text, re.MULTILINE)
    assert sorted(actual) == sorted(importlib.import_module(module_name).__all__)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", PAGES[page], re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@parametrize_pages(PAGES.get)
def test_relative_links_resolve(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", PAGES[page]):
        target = (page.parent / name).resolve() if name else page
        assert target.exists(), name
        if anchor:
            assert anchor in list_anchors(target), f"{name}#{anchor}"
