from contextlib import nullcontext

import numpy as np
import pytest

import xpca
from tests.libraries import assert_close, to_numpy
from tests.references import compute_reference, make_correlated_data
from xpca._lib.array import is_on_host


def test_whitened_scores_match_reference_and_invert(lib, rng):
    data = make_correlated_data(rng, 90, 4)
    x, expected = lib.asarray(data), compute_reference(data)
    model = xpca.fit(x, "all")
    whitened = model.transform(x, whiten=True)
    assert_close(whitened, expected.scores / np.sqrt(expected.eigenvalues), like=x)
    assert_close(model.inverse_transform(whitened, whiten=True), data, like=x)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("scale", ["zscore", "center"])
@pytest.mark.parametrize(("rank", "m"), [(1, 2), (2, 3), (3, 12), (5, 300)])
def test_component_below_noise_floor_whitens_to_zero(kernels, rng, dtype, scale, rank, m):
    x = (rng.standard_normal((5000, rank)) @ rng.standard_normal((rank, m)) + 3).astype(dtype)
    whitened = xpca.fit(x, "all", scale=scale).transform(x, whiten=True)
    assert (whitened[:, rank:] == 0).all()
    assert_close(whitened[:, :rank].std(axis=0, ddof=1, dtype=float), np.ones(rank), 1e-2)


def test_small_column_is_above_noise_floor(rng):
    x = rng.standard_normal((300, 4)) @ np.triu(np.ones((4, 4))) * [1e-9, 1e9, 1, 1e-4]
    whitened = xpca.fit(x, "all", scale="center").transform(x, whiten=True)
    assert_close(np.cov(whitened.T), np.eye(4), 1e-8)


def test_inverse_transform_gives_best_low_rank_approximation(rng):
    x = make_correlated_data(rng, 70, 5)
    model, expected = xpca.fit(x, 2, scale="center"), compute_reference(x, divisor=1)
    approximation = expected.scores[:, :2] @ expected.components[:2] + x.mean(axis=0)
    assert_close(model.inverse_transform(model.transform(x)), approximation)


def test_scores_have_dtype_of_input(kernels, rng):
    x32 = (make_correlated_data(rng, 300, 4) + 1e4).astype("float32")
    x64, expected = x32.astype("float64"), compute_reference(x32).scores[:, :2]
    assert_close(xpca.fit(x64, 2).transform(x32), expected, 1e-6, like=x32)
    assert_close(xpca.fit(x32, 2).transform(x64), expected, 1e-4, like=x64)


def test_batch_shapes_of_model_and_data_broadcast(kernels, rng):
    data = make_correlated_data(rng, 3, 40, 4)
    expected = compute_reference(data[1]).scores[:, :2]
    assert_close(xpca.fit(data, 2).transform(data[1])[1], expected)
    assert_close(xpca.fit(data[1], 2).transform(data)[1], expected)
    with pytest.raises(ValueError, match=r"batch shapes of the model, \(3,\)"):
        xpca.fit(data, 2).transform(data[:2])


def test_transform_accepts_one_row_and_zero_rows(lib, rng):
    data = make_correlated_data(rng, 30, 3)
    model = xpca.fit(lib.asarray(data), 2)
    assert_close(model.transform(lib.asarray(data[:1])), compute_reference(data).scores[:1, :2])
    assert tuple(model.transform(lib.asarray(data[:0])).shape) == (0, 2)
    assert tuple(model.ranking(lib.asarray(data[:0])).shape) == (0,)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_nonfinite_value_in_constant_column_is_rejected(kernels, rng, value):
    x = np.c_[make_correlated_data(rng, 100, 3), np.ones(100)]
    with pytest.warns(xpca.ConstantColumnWarning):
        model = xpca.fit(x, 2)
    x[99, 3] = value
    for method in model.transform, model.ranking:
        with pytest.raises(ValueError, match=r"Column 3 .* row 99"):
            method(x)


def test_overflowing_scores_are_rejected(rng):
    model = xpca.fit((make_correlated_data(rng, 30, 2) * 1e-9).astype("float32"))
    with pytest.raises(ValueError, match=r"row 1 .* beyond the range"):
        model.transform(np.array([[0, 0], [3e38, 0]], "float32"))


def test_nonfinite_row_in_batch_gets_rank_zero(lib, rng):
    data = make_correlated_data(rng, 2, 6, 3)
    model = xpca.fit(lib.asarray(data), 2)
    data[1, 4, 0] = np.inf
    x, expects_warning = (
        lib.asarray(data),
        pytest.warns(xpca.InvalidMemberWarning, match=r"\[1\]: Column 0 .* row 4"),
    )
    with expects_warning if is_on_host(x) else nullcontext():  # a GPU is not synchronized
        ranks = to_numpy(model.ranking(x))
    assert ranks[1, 4] == 0
    assert np.sort(ranks).tolist() == [[1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 4, 5]]


def test_wrong_column_count_is_rejected(rng):
    model = xpca.fit(make_correlated_data(rng, 30, 4), 2)
    with pytest.raises(ValueError, match=r"3 columns.* 4"):
        model.transform(np.ones((5, 3)))
    with pytest.raises(ValueError, match=r"4 columns.* 2"):
        model.inverse_transform(np.ones((5, 4)))


def test_small_float32_components_are_above_noise_floor(rng):
    x = (rng.standard_normal((2000, 1)) + 0.01 * rng.standard_normal((2000, 500))).astype("f4")
    whitened = xpca.fit(x, 5).transform(x, whiten=True)
    assert_close(whitened.std(axis=0, dtype=float), np.ones(5), 0.05)
