import numpy as np
import pytest

import xpca
from tests.libraries import assert_close, to_numpy
from tests.references import compute_reference, make_correlated_data


@pytest.mark.parametrize("name", ["zscore", "center", "minmax", "mean", "array"])
def test_scale_with_flip_matches_reference(lib, rng, name):
    data = make_correlated_data(rng, 120, 4) * [1, 1, 1, -1]
    divisor = {
        "zscore": data.std(axis=0, ddof=1),
        "center": np.ones(4),
        "minmax": np.ptp(data, axis=0),
        "mean": np.abs(data.mean(axis=0)),
        "array": np.array([2.0, 3, 5, 7]),
    }[name]
    x = lib.asarray(data)
    model = xpca.fit(x, "all", scale=lib.asarray(divisor) if name == "array" else name, flip=[1])
    assert_close(model.scale, divisor)
    assert_close(model.mean, data.mean(axis=0))
    assert_close(model.transform(x), compute_reference(data * [1, -1, 1, 1], divisor).scores)
    assert_close(model.inverse_transform(model.transform(x)), data, like=x)


def test_mean_scale_rejects_zero_mean(rng):
    x = make_correlated_data(rng, 50, 3)
    x[:, 2] -= x[:, 2].mean()
    x[:, 2] -= x[:, 2].mean()
    with pytest.raises(ValueError, match=r"Column 2 has a mean of zero.*zscore"):
        xpca.fit(x, scale="mean")


@pytest.mark.parametrize(("dtype", "size"), [("f4", 1e22), ("f4", 1e-24), ("f8", 1e170)])
def test_variances_outside_dtype_range_are_rejected(rng, dtype, size):
    x = (make_correlated_data(rng, 50, 3) * size).astype(dtype)
    for function in xpca.fit, xpca.covariance:
        with pytest.raises(ValueError, match=r"beyond the range of float.*zscore"):
            function(x, scale="center")


@pytest.mark.parametrize("scale", ["zscore", "center", "minmax", "mean"])
def test_constant_column_is_reported_and_ignored(lib, rng, scale):
    data = make_correlated_data(rng, 60, 5)
    extended = np.insert(data, 2, 0.1, axis=1)
    with pytest.warns(xpca.ConstantColumnWarning, match="Column 2 is constant") as caught:
        model = xpca.fit(lib.asarray(extended), "kaiser", scale=scale)
    assert [warning.filename for warning in caught] == [__file__]
    assert (to_numpy(model.select(5).components)[:, 2] == 0).all()
    assert (to_numpy(model.correlations)[2] == 0).all()
    extended[:, 2] = rng.standard_normal(60)
    expected = xpca.fit(data, "kaiser", scale=scale).composite(data)
    assert_close(model.composite(lib.asarray(extended)), expected)


def test_all_constant_data_is_rejected(lib):
    with pytest.raises(ValueError, match="Every column is constant"):
        xpca.fit(lib.asarray(np.full((9, 3), 0.1)))
