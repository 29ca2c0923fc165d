import numpy as np
import pytest

import xpca
from tests.libraries import assert_close, to_numpy
from tests.references import compute_reference, make_correlated_data


def test_max_sign_makes_largest_entry_positive(lib, rng):
    x = make_correlated_data(rng, 100, 6)
    expected = compute_reference(x).components
    expected = expected * np.sign(expected[np.arange(6), np.abs(expected).argmax(axis=1)])[:, None]
    assert_close(xpca.fit(lib.asarray(x), "all", sign="max").components, expected)


@pytest.mark.parametrize("sign", ["sum", "max"])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_two_column_contrast_makes_first_entry_positive(lib, rng, sign, dtype):
    x = rng.standard_normal((30, 2)) @ [[1, -2], [0, 1]]
    row_permutations = lib.asarray([rng.permutation(x) for _ in range(20)], dtype)
    expected = np.broadcast_to(np.sqrt(0.5) * np.array([[1, -1], [1, 1]]), (20, 2, 2))
    for solver in "jacobi", "library":
        model = xpca.fit(row_permutations, 2, sign=sign, solver=solver)
        assert_close(model.components, expected, 1e-5)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("method", ["covariance", "gram", "svd", "iterative"])
def test_tied_signs_of_compositions_are_independent_of_column_order(rng, method, dtype):
    for shares in rng.dirichlet([2, 3, 4, 5, 6], (10, 30)):
        order = rng.permutation(5)
        expected = compute_reference(shares, divisor=1).components[:3, order]
        expected *= np.sign((expected * np.abs(expected)).sum(axis=1, keepdims=True))
        model = xpca.fit(shares[:, order].astype(dtype), 3, scale="center", method=method)
        assert_close(model.components, expected, 1e-3)


def test_exchangeable_columns_fall_back_to_first_nonzero_entry(rng):
    a, b, c = rng.standard_normal((3, 40))
    x = np.r_[np.c_[a, a + b, a + c], np.c_[a, a + c, a + b]]  # columns 1 and 2 are exchangeable
    for _ in range(10):
        components = xpca.fit(rng.permutation(x), "all").components
        contrast = components[np.abs(components[:, 0]).argmin()]
        assert_close(contrast, np.sqrt(0.5) * np.array([0, 1, -1]))


@pytest.mark.parametrize("sign", ["sum", "max"])
def test_float32_signs_match_float64(rng, sign):
    x = (rng.standard_normal((8000, 30, 1)) + rng.standard_normal((8000, 30, 4))).astype("float32")
    single, double = (xpca.fit(data, 3, sign=sign).components for data in (x, x.astype("float64")))
    assert (np.vecdot(single, double) < -0.9).any(axis=1).sum() <= 5


@pytest.mark.parametrize("total", [1e-7, -1e-7])
def test_small_float64_sum_is_not_a_tie(lib, total):
    vector = np.array([2, -1, -1]) / np.sqrt(6) + total / 3
    moments = xpca.Moments.from_matrix(lib.asarray(np.eye(3) + np.outer(vector, vector)), 50)
    component = to_numpy(xpca.fit(moments, 1, scale="center").components)[0]
    assert_close(component, vector * np.sign(total))
