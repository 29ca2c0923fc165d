"""Budgets of traffic, operations, launches and memory for the benchmark shapes, scaled down.

The input is 8 or more times the working buffer, so a second read of the input or a temporary of
its size exceeds a budget.
"""

from typing import NamedTuple

import numpy as np
import pytest
import scipy.sparse

import xpca
from tests.cuda.variants import limit_buffer
from xpca._backends.card import Card


class Budget(NamedTuple):
    reads: float  # of the input
    traffic: float  # in all, relative to the input in its working dtype
    launches: int
    synchronizations: int
    memory: float = 0.3  # peak, relative to the input in its working dtype


@pytest.fixture(autouse=True)
def scale_down_the_grid(monkeypatch):
    monkeypatch.setattr(Card, "block_count", 16)


def count_work(simulator, call):
    call()  # runs the first-use probes
    counters = simulator.reset_counters()
    call()
    simulator.reset_counters()
    return counters


def check_budget(counters, x, size, budget):
    assert 1 <= counters.bytes_by_allocation[x.data.allocation] / x.nbytes <= budget.reads
    assert counters.traffic_bytes / size <= budget.traffic
    assert counters.launches <= budget.launches
    assert counters.synchronizations <= budget.synchronizations
    assert counters.peak_bytes / size <= budget.memory


def prepare(simulator, monkeypatch, rng, shape, dtype):
    """Return the input, and its size in the working dtype."""
    x = simulator.asarray((3 + rng.standard_normal(shape, np.float32)).astype(dtype))
    size = x.size * (8 if dtype in ("float64", "uint8") else 4)
    limit_buffer(monkeypatch, size // 8)
    return x, size


@pytest.mark.parametrize(
    ("shape", "dtype", "gemm_dtype", "budget"),
    [
        ((2**17, 16), "float32", None, Budget(1.04, 1.07, 10, 1, 0.02)),
        ((2**16, 32), "float64", None, Budget(1.04, 1.07, 10, 1, 0.02)),
        ((2**17, 16), "uint8", None, Budget(1.02, 2.3, 150, 1)),
        ((2**15, 64), "float32", "float16", Budget(1.15, 3.5, 100, 1)),
        ((2**15, 64), "float16", "float16", Budget(1.15, 3.0, 100, 1)),
        ((2**15, 64), "float64", "float64", Budget(1.02, 3.3, 100, 1)),
    ],
)
def test_fit(simulator, monkeypatch, rng, shape, dtype, gemm_dtype, budget):
    x, size = prepare(simulator, monkeypatch, rng, shape, dtype)
    counters = count_work(simulator, lambda: xpca.fit(x, 2))
    check_budget(counters, x, size, budget)
    assert set(counters.gemm_operations) == ({gemm_dtype} if gemm_dtype else set())


@pytest.mark.parametrize("m", [128, 384, 768, 1024])
def test_wide_moments(simulator, monkeypatch, rng, m):
    """One full run of rows. The products are counted but not computed."""
    from xpca._backends.cuda import accumulate

    monkeypatch.setattr("tests.cuda.simulator.cublas.multiply_on_tensor_cores", lambda *_: [[0]])
    n = max(8 * m, 2048)
    x = simulator.asarray(rng.standard_normal((n, m), np.float32))
    counters = simulator.reset_counters()
    accumulate.accumulate_split(x, None)
    # The two halves make the order 2 m: the lower triangle, plus the panels across the diagonal.
    assert counters.gemm_operations == {"float16": n * 2 * m * (2 * m + 256)}
    assert counters.bytes_by_allocation[x.data.allocation] <= 1.2 * x.nbytes
    assert counters.launches <= 30
    assert counters.synchronizations == 0


def test_panels_at_4096_columns_skip_most_of_the_upper_triangle(simulator):
    from xpca._backends.cuda.wide import multiply_runs

    order, run_length = 2 * 4096, 8
    runs = simulator.asarray(np.zeros((1, run_length, order), np.float16))
    products = simulator.cupy.zeros((1, order, order), np.float32)
    counters = simulator.reset_counters()
    multiply_runs(runs, products)
    assert counters.launches == 8
    assert counters.gemm_operations["float16"] == 2 * run_length * order**2 * 9 / 16


def test_weighted_fit(simulator, monkeypatch, rng):
    x, size = prepare(simulator, monkeypatch, rng, (2**15, 64), "float32")
    weights = simulator.asarray(rng.random(2**15))
    counters = count_work(simulator, lambda: xpca.fit(x, 2, sample_weight=weights))
    check_budget(counters, x, size, Budget(1.15, 6.2, 400, 8))
    assert set(counters.gemm_operations) == {"float16"}


def test_gram_fit_uses_tensor_cores(simulator, monkeypatch, rng):
    x, size = prepare(simulator, monkeypatch, rng, (64, 2**15), "float32")
    for module in "_core.operator", "_lib.chunking":
        monkeypatch.setattr(f"xpca.{module}.DEVICE_BLOCK_SIZE", 2**15)
    counters = count_work(simulator, lambda: xpca.fit(x, 2, method="gram"))
    assert counters.gemm_operations["float16"] == 2 * x.size * 4 * 64
    assert counters.gemm_operations["float32"] == 2 * x.size * 2  # only the two components
    assert (
        counters.bytes_by_allocation[x.data.allocation] <= 5.1 * x.nbytes
    )  # 2 are the shift sample
    assert counters.peak_bytes <= 0.9 * size  # at 64 rows, each float64 vector is 1/32 of x


def test_batched_fit(simulator, monkeypatch, rng):
    x, size = prepare(simulator, monkeypatch, rng, (500, 90, 6), "float32")
    counters = count_work(simulator, lambda: xpca.fit(x, 2))
    check_budget(counters, x, size, Budget(1.75, 9, 250, 2, 1.2))


@pytest.mark.parametrize(
    ("m", "k", "budget"),
    [(128, 10, Budget(1, 1.3, 30, 0, 0.1)), (96, 40, Budget(1, 7.5, 80, 0, 0.85))],
)
def test_transform(simulator, monkeypatch, rng, m, k, budget):
    x, size = prepare(simulator, monkeypatch, rng, (2**13, m), "float32")
    model = xpca.fit(x[:500], k)
    check_budget(count_work(simulator, lambda: model.transform(x)), x, size, budget)


def test_batched_eigh(simulator, rng):
    half = rng.standard_normal((2000, 8, 8), np.float32)
    a = simulator.asarray(half + half.mT)
    counters = count_work(simulator, lambda: xpca.eigh(a))
    assert counters.traffic_bytes <= 2.5 * a.nbytes
    assert counters.launches <= 10
    assert counters.synchronizations <= 1


def test_sparse_fit_and_transform(simulator, monkeypatch, rng):
    n, m = 2**16, 64
    x = simulator.make_csr(
        scipy.sparse.random_array((n, m), density=0.5, rng=rng, dtype="f4").tocsr()
    )
    sparse_bytes = x.data.nbytes + x.indices.nbytes
    limit_buffer(monkeypatch, 2**20)
    counters = count_work(simulator, lambda: xpca.fit(x, 2, method="covariance"))
    assert set(counters.gemm_operations) == {"float16"}
    assert counters.bytes_by_allocation[x.data.data.allocation] <= 1.1 * x.data.nbytes
    assert counters.traffic_bytes <= 7.6 * n * m * 4
    assert counters.peak_bytes <= sparse_bytes / 8
    model = xpca.fit(x, 1, method="covariance")
    assert count_work(simulator, lambda: model.transform(x)).peak_bytes <= sparse_bytes / 16
