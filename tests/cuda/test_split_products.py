"""Accuracy of the tensor-core products, on a GPU or with the simulator's truncating cuBLAS."""

import numpy as np
import pytest

import xpca
from tests.cuda.cards import make_card
from tests.cuda.variants import HALF_DTYPES, get_kernel
from tests.hard_cases import VALUES
from tests.libraries import assert_close, to_numpy
from tests.references import (
    compute_accurate_eigenvalues,
    compute_exact_eigenvalues,
    compute_reference,
    make_correlated_data,
)
from xpca._backends import dispatch
from xpca._backends.card import Card
from xpca._backends.contract import ShiftScale

KERNEL = "cuda-tensor-core"
RUN_LENGTH = 2048
# Relative to the product of the two standard deviations. One float32 GEMM reaches 4e-6.
ERROR_BOUND = 2e-6


@pytest.fixture(autouse=True)
def use_split_products_on_any_card(request, monkeypatch):
    if "gpu" in request.fixturenames:
        monkeypatch.setattr(Card, "prefers_split", lambda card, n, m, size: size == 4 and m > 32)


def draw_correlated(rng, shape):
    return rng.standard_normal(shape) + rng.standard_normal((shape[0], 1))


def draw_with_outlier(rng, shape):
    x = draw_correlated(rng, shape)
    x[[5, -5]] *= 1e4  # within and after the rows that the quantum is estimated from
    return x


DISTRIBUTIONS = {
    "correlated": draw_correlated,
    "collinear": lambda rng, shape: (
        rng.standard_normal((shape[0], 1)) * rng.uniform(1, 2, shape[1])
    ),
    "heavy tails": lambda rng, shape: rng.standard_t(1.5, shape),
    "rare indicators": lambda rng, shape: rng.random(shape) < 2e-3,
    "five levels": lambda rng, shape: rng.integers(1, 6, shape),
    "outliers": draw_with_outlier,
    "drift": lambda rng, shape: (
        draw_correlated(rng, shape) + np.linspace(0, 300, shape[0])[:, None]
    ),
}


def draw_centered(rng, name, n=2 * RUN_LENGTH, m=33):
    x = DISTRIBUTIONS[name](rng, (n, m))
    return (x - x.mean(axis=0)).astype(np.float32)


def compute_relative_error(actual, z):
    expected = z.astype(np.float64).T @ z.astype(np.float64)
    norms = np.sqrt(expected.diagonal())
    return np.abs((actual - expected) / np.outer(norms, norms)).max()


def multiply_split(gpu, z):
    no_shift = ShiftScale(gpu.asarray(np.zeros(z.shape[1], np.float32)))
    sums = get_kernel(dispatch.ACCUMULATE, KERNEL)(gpu.asarray(z), no_shift)
    return to_numpy(sums.cross_products)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_integer_split_meets_the_error_bound(gpu, rng, name):
    z = draw_centered(rng, name)
    assert compute_relative_error(multiply_split(gpu, z), z) < ERROR_BOUND


def test_integer_split_on_two_level_columns(gpu, rng):
    """The worst case: each column has two values, so rounding errors do not average out."""
    z = (rng.choice([-1, 1], (2 * RUN_LENGTH, 33)) * rng.uniform(1, 2, 33)).astype(np.float32)
    assert compute_relative_error(multiply_split(gpu, z), z) < 3 * ERROR_BOUND


@pytest.mark.parametrize("name", ["correlated", "collinear"])
def test_usual_split_fails_the_error_bound(gpu, rng, name):
    from xpca._backends.cuda.wide import multiply_runs

    z = draw_centered(rng, name, RUN_LENGTH, 32)
    high = z.astype(np.float16)
    halves = np.hstack([high, (z - high).astype(np.float16)])
    products = gpu.asarray(np.zeros((1, 64, 64), np.float32))
    multiply_runs(gpu.asarray(halves[None]), products)
    actual = to_numpy(products).astype(np.float64).reshape(2, 32, 2, 32).sum(axis=(0, 2))
    assert compute_relative_error(actual, z) > 3 * ERROR_BOUND


def test_probe_detects_truncated_sums(simulator, rng, monkeypatch):
    from xpca._backends.cuda import probe, runs

    for name in "TARGET_NORM", "MIN_NORM", "MAX_NORM":  # the high products are no longer exact
        monkeypatch.setattr(runs, name, 16 * getattr(runs, name))
    monkeypatch.setattr(runs, "_build_kernel", runs._build_kernel.__wrapped__)
    monkeypatch.setattr(probe, "_results", {})
    x = make_correlated_data(rng, 3000, 40).astype(np.float32)
    with pytest.warns(xpca.BackendWarning, match="tensor-core.*wrong results"):
        model = xpca.fit(simulator.asarray(x))
    assert model.plan.accumulate == "cuda"
    assert_close(model.eigenvalues, compute_reference(x).eigenvalues, 1e-5)


@pytest.mark.filterwarnings("ignore::xpca.ConstantColumnWarning")
@pytest.mark.parametrize("name", [name for name in VALUES if name.endswith(("f32", "one_hot"))])
def test_hard_cases(gpu, rng, name):
    case = VALUES[name]
    x = case.make(rng)[-6000:]
    if x.shape[1] <= 32:  # add ordinary columns, about as large as the largest one
        extra = rng.uniform(-1, 1, (len(x), 33 - x.shape[1])) * (x.max() / 4 - x.min() / 4)
        x = np.c_[x, (extra / 8).astype(np.float32)]
    for scale in case.scales:
        model = xpca.fit(gpu.asarray(x), 1, scale=scale, method="covariance")
        assert model.plan.accumulate == KERNEL
        expected = compute_accurate_eigenvalues(x, scale)
        assert_close(model.eigenvalues, expected, 1e-5)
        if case.relative:
            expected = compute_exact_eigenvalues(np.cov(x.T, dtype=np.float64))[::-1]
            np.testing.assert_allclose(to_numpy(model.eigenvalues), expected, rtol=1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nonfinite_value_is_located(gpu, rng, value):
    x = make_correlated_data(rng, 2500, 34).astype(np.float32)
    x[2345, 17] = value
    with pytest.raises(ValueError, match=r"17.*row 2,?345"):
        xpca.fit(gpu.asarray(x))


@pytest.mark.parametrize("dtype", HALF_DTYPES)
def test_half_precision_input(gpu, rng, dtype):
    x = (3 + draw_correlated(rng, (2500, 36))).astype(HALF_DTYPES[dtype])
    expected = compute_reference(x.astype(np.float64))
    model = xpca.fit(gpu.asarray(x), 1)
    assert (model.plan.accumulate, model.eigenvalues.dtype) == (KERNEL, np.float32)
    assert_close(model.eigenvalues, expected.eigenvalues, 1e-6)
    assert_close(model.transform(gpu.asarray(x)), expected.scores[:, :1], 1e-5)
    wide = xpca.fit(gpu.asarray(x.T), 2, method="gram")
    assert_close(wide.eigenvalues, compute_reference(x.T.astype(np.float64)).eigenvalues[:35], 1e-5)


def test_weighted_fit_equals_fit_of_repeated_rows(gpu, rng):
    x, weights = make_correlated_data(rng, 2500, 35).astype(np.float32), rng.integers(0, 4, 2500)
    model = xpca.fit(gpu.asarray(x), sample_weight=gpu.asarray(weights))
    assert model.plan.accumulate == KERNEL
    assert_close(model.eigenvalues, compute_reference(x.repeat(weights, axis=0)).eigenvalues, 2e-6)


def test_results_repeat_exactly(gpu, rng):
    x = gpu.asarray(draw_centered(rng, "heavy tails"))
    first, second = (to_numpy(xpca.covariance(x)) for _ in range(2))
    assert np.array_equal(first, second)


@pytest.mark.parametrize(
    ("card", "shape", "itemsize", "expected"),
    [
        ("H100", (1797, 64), 4, True),
        ("H100", (10**7, 33), 4, True),
        ("H100", (10**6, 4096), 4, True),
        ("A100", (10**6, 768), 4, True),
        ("H100", (10**7, 32), 4, False),
        ("H100", (10**6, 1024), 8, False),
        ("H100", (50, 40), 4, False),  # the larger partial products would dominate
        ("P100", (10**6, 1024), 4, False),
        ("RTX 3060", (10**6, 1024), 4, False),
    ],
)
def test_split_products_are_used_where_faster(card, shape, itemsize, expected):
    assert make_card(card).prefers_split(*shape, itemsize) is expected
