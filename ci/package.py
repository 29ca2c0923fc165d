"""Test installation in clean virtual environments outside the checkout.

python ci/package.py extras   install from a git URL, and from a wheel with each extra
python ci/package.py lowest   run the default tests on the lowest supported dependency versions
"""

import argparse
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent
STATES = ROOT / "examples" / "states.csv"

PREAMBLE = f"""
import importlib.resources, numpy as np, xpca
assert not xpca.__file__.startswith({str(ROOT)!r})
assert (importlib.resources.files(xpca) / "py.typed").is_file()
x = np.random.default_rng(0).standard_normal((50_000, 4))
expected = np.linalg.eigvalsh(np.cov(x.T))[::-1]
"""
FAST_SCRIPT = """
from xpca._backends.availability import get_numba_error
assert xpca.fit(x).plan.accumulate == "numba", get_numba_error()
"""
CLI_SCRIPT = """
np.save("x.npy", x)
result = xpca.analyze("x.npy")
for name in "r.html", "r.xlsx", "r.csv":
    result.save(name)
assert xpca.moments(xpca.Sheet("r.xlsx", "Loadings")).n_samples == 4
assert result.model.transform_file("x.npy", "x.parquet") == len(x)
"""
DASK_SCRIPT = """
import dask.array as da
assert np.allclose(xpca.fit(da.from_array(x), scale="center").eigenvalues, expected)
"""
SKLEARN_SCRIPT = """
from xpca.sklearn import PCA
assert np.allclose(PCA().fit(x).explained_variance_, expected)
"""
CUDA_SCRIPT = """
import cupy
assert xpca.fit(x, device="auto").n_samples == len(x)
"""
# Each script must succeed with its extra.
SCRIPTS_BY_EXTRA = {
    "fast": FAST_SCRIPT,
    "cli": CLI_SCRIPT,
    "dask": DASK_SCRIPT,
    "sklearn": SKLEARN_SCRIPT,
    "cuda12": CUDA_SCRIPT,
    "cuda13": CUDA_SCRIPT,
    "all": FAST_SCRIPT + CLI_SCRIPT + DASK_SCRIPT + SKLEARN_SCRIPT,
}
# Each script must fail without its extra, with a message that contains the install command.
FAILING_SCRIPTS_BY_EXTRA = {
    "fast": FAST_SCRIPT,
    "cli": CLI_SCRIPT,
    "sklearn": SKLEARN_SCRIPT,
    "cuda12": "xpca.fit(x, device='cuda')",
}


class Environment:
    """A virtual environment, which also sees the packages of `parent` if that is given."""

    def __init__(self, directory, parent=None):
        venv.create(directory, clear=True)
        paths = sysconfig.get_paths("venv", vars={"base": directory, "platbase": directory})
        self.directory = directory
        self.python = Path(paths["scripts"], "python")
        self.site_packages = Path(paths["purelib"])
        if parent is not None:
            (self.site_packages / "parent.pth").write_text(str(parent.site_packages))

    def run_pip(self, *arguments):
        command = [sys.executable, "-m", "pip", "--quiet", "--python", self.python, *arguments]
        subprocess.run(command, check=True)

    def run_python(self, *arguments, should_fail=False):
        """Return the output of Python in isolated mode, which cannot import from the checkout."""
        command = [self.python, "-I", *arguments]
        process = subprocess.run(command, cwd=self.directory, capture_output=True, text=True)
        output = process.stdout + process.stderr
        assert (process.returncode != 0) == should_fail, f"{command}\n{output}"
        return output


def create_repository(directory):
    """Commit a copy of the working tree's package, and return the repository's URL."""
    shutil.copytree(ROOT / "xpca", directory / "xpca", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, directory)
    git = ["git", "-c", "user.name=xpca", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for arguments in ["init", "--quiet"], ["add", "."], ["commit", "--quiet", "-m", "Snapshot"]:
        subprocess.run([*git, *arguments], cwd=directory, check=True)
    return f"git+{directory.as_uri()}"


def build_wheel(directory):
    """Build a wheel of the working tree, and return its URL."""
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", directory, ROOT], check=True)
    return next(directory.glob("xpca-*.whl")).as_uri()


def check_installation(environment, requirement, script=""):
    environment.run_pip("install", "--no-compile", requirement)
    output = environment.run_python(environment.python.with_name("xpca"), "analyze", STATES)
    assert "Minnesota" in output, output
    environment.run_python("-c", PREAMBLE + script)
    print(f"passed: {requirement}", flush=True)


def check_extras(directory):
    base = Environment(directory / "base")
    check_installation(base, f"xpca @ {create_repository(directory / 'repository')}")
    for extra, script in FAILING_SCRIPTS_BY_EXTRA.items():
        output = base.run_python("-c", PREAMBLE + script, should_fail=True)
        assert f'pip install ".[{extra}]"' in output, output

    # The required dependencies stay in `base`, so that they are installed only once.
    base.run_pip("uninstall", "--yes", "xpca")
    wheel_url = build_wheel(directory)
    for extra, script in SCRIPTS_BY_EXTRA.items():
        environment = Environment(directory / "extra", parent=base)
        check_installation(environment, f"xpca[{extra}] @ {wheel_url}", script)


def check_lowest_versions(directory):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    constraints = {
        f"{requirement.name}=={specifier.version}"
        for group in groups
        for requirement in map(Requirement, group)
        for specifier in requirement.specifier
        if specifier.operator == ">="
    }
    constraints_path = directory / "constraints.txt"
    constraints_path.write_text("\n".join(constraints))
    environment = Environment(directory / "environment")
    environment.run_pip("install", "--constraint", constraints_path, f"{ROOT}[test]")
    subprocess.run([environment.python, "-m", "pytest", "--quiet"], cwd=ROOT, check=True)


def main():
    checks = {"extras": check_extras, "lowest": check_lowest_versions}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", choices=checks)
    check = checks[parser.parse_args().check]
    with TemporaryDirectory() as directory:
        check(Path(directory))


if __name__ == "__main__":
    main()
