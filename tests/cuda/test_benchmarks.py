"""The GPU benchmarks, run at tiny sizes so that a typo cannot waste time on a GPU."""

import subprocess

import numpy as np
import pytest
import scipy.sparse

from benchmarks.gpu import cases
from benchmarks.gpu.__main__ import main, run_row
from benchmarks.gpu.environment import Environment
from tests.references import ROOT

ROWS = cases.HEADLINE_ROWS + cases.OTHER_ROWS


@pytest.fixture
def environment(simulator, torch, jax):
    class SimulatedEnvironment(Environment):
        def __init__(self):
            self.cupy, self.torch = simulator.cupy, torch

        def limit_shape(self, *shape):
            longest_axis = np.argmax(shape)
            return [
                min(size, 60 if axis == longest_axis else 36) for axis, size in enumerate(shape)
            ]

        def to_torch(self, x):
            return torch.asarray(x.get())

        def to_jax(self, x):
            return jax.numpy.asarray(x.get())

        def make_csr(self, data, indices, indptr, shape):
            parts = data.get(), indices.get(), indptr.get()
            return simulator.make_csr(scipy.sparse.csr_array(parts, shape))

        def synchronize(self):
            simulator.current_stream.synchronize()

        def free_memory(self):
            pass

    return SimulatedEnvironment()


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row.build.__name__}{row.arguments}")
def test_row_has_a_speedup_and_no_failed_baseline(environment, row):
    line = run_row(environment, row, min_seconds=0)
    assert "failed" not in line
    assert float(line.split("|")[5]) >= 0


def test_failed_row_does_not_stop_the_others(environment, monkeypatch, tmp_path):
    def build_broken(env):
        raise RuntimeError("illegal address")

    rows = [cases.Row(build_broken, ()), cases.Row(cases.build_eigh, (9, 3, "float64"))]
    monkeypatch.setattr("benchmarks.gpu.__main__.HEADLINE_ROWS", rows)
    path = tmp_path / "benchmarks.md"
    assert main([str(path), "--rows=headline"], lambda: environment) == 1
    *_, failed_line, last_line = path.read_text(encoding="utf-8").splitlines()
    assert "FAILED: RuntimeError: illegal address" in failed_line
    assert last_line.startswith("| eigh 9")


def test_script_stops_without_a_gpu(simulator, tmp_path):
    command = ["bash", ROOT / "ci" / "gpu", "--quick", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert "ci/gpu requires a GPU" in result.stderr
