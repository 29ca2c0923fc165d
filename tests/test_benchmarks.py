"""Run each benchmark script on tiny inputs. The scripts compare xpca's results with a baseline."""

import os
from importlib.util import find_spec

import pytest

from tests.libraries import skip_unless
from tests.references import run_python

pytestmark = pytest.mark.slow


def run_benchmark(name, *arguments, requires=()):
    """Return a script's output, after checking that it printed a table with data rows."""
    for module in requires:
        skip_unless(find_spec(module), f"requires {module}", required_by="XPCA_REQUIRE_PACKAGES")
    environment = os.environ | {"XPCA_BENCHMARK_QUICK": "1"}
    output = run_python("-m", f"benchmarks.{name}", *arguments, env=environment).stdout
    header, separator, first_row, *_ = output.splitlines()
    assert header.count("|") == separator.count("|") == first_row.count("|") > 2
    return output


@pytest.mark.parametrize("name", ["costs", "files", "growth"])
def test_script_prints_a_table(name):
    assert "nan" not in run_benchmark(name)


def test_methods_script_fits_the_cost_constants():
    assert "median ratio" in run_benchmark("methods")
    _, _, *rows = run_benchmark("methods", "--fit").splitlines()
    assert all(float(row.split("|")[3]) >= 0 for row in rows)


@pytest.mark.framework
def test_cpu_script_runs_every_suite_and_saves_a_chart(tmp_path):
    run_benchmark("cpu", "--chart", tmp_path / "chart.png", requires=["dask_ml", "torch"])
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_workloads_script_compares_with_each_library():
    libraries = ["faiss", "scanpy", "statsmodels"]
    output = run_benchmark("workloads", requires=libraries)
    assert all(f"| {library} |" in output for library in libraries)
