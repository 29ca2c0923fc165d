"""Shared fixtures, automatic markers and the default worker count."""

import os

import numpy as np
import pytest
from hypothesis import settings

from tests.libraries import LIBRARIES, Library, create_simulator, import_jax, is_gpu_available
from xpca._backends import dispatch

# By default, JAX preallocates most of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Workers and subprocesses inherit these. Busy-waiting threads would take each other's cores.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

MARKERS_BY_DIRECTORY = {"frameworks": ["framework"], "cuda": ["simulator"]}
MARKERS_BY_FIXTURE = {
    "jax": ["framework"],
    "torch": ["framework"],
    "simulator": ["simulator"],
    "gpu": ["gpu", "simulator"],
}
MAX_WORKER_COUNT = 4


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """Run the whole suite in parallel, unless the command line names tests or a worker count."""
    if (
        config.pluginmanager.hasplugin("xdist")
        and not hasattr(config, "workerinput")
        and config.args_source is pytest.Config.ArgsSource.TESTPATHS
        and config.option.numprocesses is None
    ):
        config.option.numprocesses = "logical"
        config.option.maxprocesses = MAX_WORKER_COUNT
        config.option.dist = "worksteal"
    return (yield)


def pytest_itemcollected(item):
    """Mark each test by its directory, its fixtures and its `lib` parameter."""
    markers = list(MARKERS_BY_DIRECTORY.get(item.path.parent.name, []))
    for fixture in getattr(item, "fixturenames", []):
        markers += MARKERS_BY_FIXTURE.get(fixture, [])
    if hasattr(item, "callspec"):
        markers += LIBRARIES.get(item.callspec.params.get("lib"), [])
    for marker in markers:
        item.add_marker(marker)


@pytest.fixture
def rng():
    return np.random.default_rng(int(os.environ.get("XPCA_SEED", "0")))


@pytest.fixture(params=LIBRARIES)
def lib(request, monkeypatch):
    """Every array library that is installed, on every available device."""
    return Library(request.param, monkeypatch)


@pytest.fixture(params=["numba", "blas", "portable"])
def kernels(request, monkeypatch):
    """Dispatch NumPy arrays of any size to one family of kernels."""
    if request.param == "numba":
        pytest.importorskip("numba")
    else:
        monkeypatch.setattr("xpca._backends.availability.get_numba_error", lambda: "disabled")
    monkeypatch.setattr(dispatch, "DISPATCH_MIN_SIZE", 1)
    monkeypatch.setattr(dispatch, "NUMBA_MIN_SIZE", 1)
    monkeypatch.setattr(dispatch, "NUMBA_MIN_BATCH_SIZE", 1)
    monkeypatch.setattr(dispatch, "THREADED_MIN_SIZE", np.inf if request.param == "portable" else 0)
    return request.param


@pytest.fixture
def jax():
    """The `jax` module, with float64 enabled."""
    return import_jax()


@pytest.fixture
def torch():
    """The `torch` module."""
    return pytest.importorskip("torch")


@pytest.fixture
def simulator(monkeypatch):
    return create_simulator(monkeypatch)


@pytest.fixture
def gpu(monkeypatch):
    """CuPy on a real GPU if one is available, otherwise the simulator."""
    real = is_gpu_available() or os.environ.get("XPCA_REQUIRE_GPU")
    return Library("cupy" if real else "simulated", monkeypatch)
