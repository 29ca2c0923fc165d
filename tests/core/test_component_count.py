import numpy as np
import pytest

import xpca
from tests.libraries import assert_close, to_numpy


def make_uncorrelated_data(rng, variances, n=40):
    columns = np.linalg.qr(np.c_[np.ones(n), rng.standard_normal((n, len(variances)))])[0][:, 1:]
    return columns * np.sqrt((n - 1) * np.array(variances))


@pytest.mark.parametrize(
    ("n_components", "k"),
    [
        (0.3, 1),
        (0.5, 1),
        (0.51, 2),
        (0.8, 2),
        (0.85, 3),
        (0.999, 4),
        ("kaiser", 2),
        ("all", 4),
        (3, 3),
    ],
)
def test_n_components_gives_expected_count(lib, rng, n_components, k):
    model = xpca.fit(
        lib.asarray(make_uncorrelated_data(rng, [5, 3, 1.5, 0.5])), n_components, scale="center"
    )
    assert type(model.n_components) is int
    assert model.n_components == model.components.shape[0] == k


def test_rounding_does_not_break_exact_tie(rng):
    for _ in range(20):
        model = xpca.fit(make_uncorrelated_data(rng, [1, 1, 1, 1]), "kaiser")
        assert (model.n_components, model.select(0.5).n_components) == (1, 2)


def test_row_count_limits_component_count(rng):
    model = xpca.fit(rng.standard_normal((4, 9)), "all")
    assert model.components.shape == (3, 9)
    assert model.cumulative_rate[-1] == pytest.approx(1)


def test_batch_elements_have_own_counts_and_zero_padding(lib, rng):
    data = np.stack(
        [make_uncorrelated_data(rng, variances) for variances in ([90, 6, 4], [5, 3, 2])]
    )
    x = lib.asarray(data)
    model = xpca.fit(x, 0.85, scale="center")
    assert to_numpy(model.n_components).tolist() == [1, 3]
    assert (to_numpy(model.transform(x, whiten=True))[0, :, 1:] == 0).all()
    assert_close(to_numpy(model.composite(x))[0], 0.9 * data[0, :, 0])
    assert (model[0].n_components, tuple(model[0].components.shape)) == (1, (1, 3))


@pytest.mark.parametrize("n_components", [0, -1, 4, 1.0, 85.0, np.nan, True, None, "most", [2]])
def test_invalid_n_components_is_rejected(rng, n_components):
    with pytest.raises((ValueError, TypeError), match="n_components` must be"):
        xpca.fit(rng.standard_normal((9, 3)), n_components)
