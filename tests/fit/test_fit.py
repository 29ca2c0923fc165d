"""`fit` on arrays and batches."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import xpca
from tests.libraries import assert_close, to_numpy
from tests.references import STATES, TOLERANCE, compute_reference, make_correlated_data


def test_small_example_matches_closed_form(lib):
    # Means 3 and 30; both deviations are sqrt(2.5) in their own units; correlation 0.8.
    x = lib.asarray([[1.0, 20], [2, 10], [3, 40], [4, 30], [5, 50]])
    model, sqrt_half = xpca.fit(x), np.sqrt(0.5)
    assert model.n_components == 1
    assert_close(model.eigenvalues, [1.8, 0.2], like=x)
    assert_close(model.cumulative_rate, [0.9, 1.0], like=x)
    assert_close(
        model.select(2).components, [[sqrt_half, sqrt_half], [sqrt_half, -sqrt_half]], like=x
    )
    assert_close(model.loadings, np.sqrt([[0.9], [0.9]]), like=x)
    assert_close(model.composite(x), 0.9 * np.array([-3, -3, 1, 1, 4]) / np.sqrt(5), like=x)


def test_states_data_matches_r():
    # From R 4.2.2: prcomp(scale. = TRUE) on state.x77, with Illiteracy and Murder negated.
    x = np.loadtxt(STATES, delimiter=",", skiprows=1, usecols=range(1, 8))
    model = xpca.fit(x, flip=[1, 3])
    assert model.n_components == 4
    assert_close(model.eigenvalues[:3], [3.5578708623534, 1.5154994551995, 0.8338239221179], 1e-12)
    assert_close(model.composite(x)[:3], [-1.978021945844, 2.1940801922459, -0.408108419839], 1e-11)
    assert model.ranking(x)[:10].tolist() == [48, 1, 36, 45, 21, 2, 14, 29, 39, 46]


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("solver", ["auto", "jacobi", "library"])
def test_results_have_the_namespace_and_dtype_of_the_input(lib, rng, dtype, solver):
    data = make_correlated_data(rng, 200, 5).astype(dtype)
    x, expected = lib.asarray(data), compute_reference(data)
    model = xpca.fit(x, 3, solver=solver)
    loadings = expected.components[:3].T * np.sqrt(expected.eigenvalues[:3])
    for actual, reference in [
        (model.eigenvalues, expected.eigenvalues),
        (model.contribution_rate, expected.eigenvalues / 5),
        (model.components, expected.components[:3]),
        (model.loadings, loadings),
        (model.communalities, (loadings**2).sum(axis=1)),
        (model.composite_weights, expected.eigenvalues[:3] / 5 @ expected.components[:3]),
        (model.mean, data.mean(axis=0, dtype=float)),
        (model.scale, data.std(axis=0, ddof=1, dtype=float)),
        (model.transform(x), expected.scores[:, :3]),
        (model.composite(x), expected.composite(3)),
    ]:
        assert_close(actual, reference, TOLERANCE[dtype], like=x)
    assert np.array_equal(to_numpy(x), data)
    assert model.plan.solver == ("jacobi" if solver == "jacobi" else "library")


def test_unselected_columns_are_ignored(lib, rng):
    data = make_correlated_data(rng, 80, 5)
    data[3, 1] = np.nan
    x, expected = lib.asarray(data), compute_reference(data[:, [4, 0, 2]] * [-1, 1, 1])
    model = xpca.fit(x, 2, columns=[-1, 0, 2], flip=4)
    assert_close(model.transform(x), expected.scores[:, :2])
    assert_close(model.transform(lib.asarray(data[:, [4, 0, 2]])), expected.scores[:, :2])


def test_selected_columns_are_merged_across_blocks(rng):
    x = make_correlated_data(rng, 1_200_000, 3) + 1e9
    expected = compute_reference(x[:, [2, 0]] - 1e9, divisor=1)
    assert_close(xpca.fit(x, columns=[2, 0], scale="center").eigenvalues, expected.eigenvalues)


def test_batch_matches_separate_fits(lib, rng):
    data = make_correlated_data(rng, 2, 3, 30, 4)
    x = lib.asarray(data)
    model = xpca.fit(x, 2, flip=[1])
    scores, composite = to_numpy(model.transform(x)), to_numpy(model.composite(x))
    for element in np.ndindex(2, 3):
        expected = compute_reference(data[element] * [1, -1, 1, 1])
        assert_close(scores[element], expected.scores[:, :2])
        assert_close(composite[element], expected.composite(2))
        assert_close(model[element].components, expected.components[:2], like=x)


def test_batch_may_have_any_memory_layout(kernels, rng):
    data = make_correlated_data(rng, 7, 9, 40, 6)
    for x in data.swapaxes(0, 1), np.asfortranarray(data), data[::2, ::-1], (data * 9).astype("i2"):
        scores = xpca.fit(x, 2).transform(x)
        for element in (0, 0), (3, 6):
            assert_close(scores[element], compute_reference(x[element]).scores[:, :2])


@given(seed=st.integers(0, 2**32 - 1), n=st.integers(20, 300), m=st.integers(1, 9))
def test_result_is_invariant_to_row_order_scale_and_offset(seed, n, m):
    rng = np.random.default_rng(seed)
    x, order = make_correlated_data(rng, n, m), rng.permutation(n)
    other = (x[order] + rng.uniform(-1e3, 1e3, m)) * 10 ** rng.uniform(-200, 200, m)
    assert_close(xpca.fit(other).composite(other), xpca.fit(x).composite(x)[order], 1e-8)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"scale": "unit"}, "scale.* must be one of"),
        ({"scale": [1, 2]}, "each of the 3 columns"),
        ({"scale": [1, -2, 3]}, r"scale\[1\] is -2.*flip"),
        ({"sign": "first"}, "sign.* must be"),
        ({"solver": "qr"}, "solver.* must be"),
        ({"backend": "fast"}, "backend.* must be"),
    ],
)
def test_invalid_option_is_named(rng, option, message):
    with pytest.raises(ValueError, match=message):
        xpca.fit(make_correlated_data(rng, 9, 3), **option)


def test_permuted_columns_round_trip(lib, rng):
    data = make_correlated_data(rng, 30, 4)
    x = lib.asarray(data)
    model = xpca.fit(x, "all", columns=[2, 0, 3, 1])
    assert_close(model.mean, data.mean(axis=0)[[2, 0, 3, 1]])
    assert_close(model.inverse_transform(model.transform(x)), data, like=x)


@pytest.mark.slow
def test_small_eigenvalues_survive_beside_huge_columns(rng):
    x = rng.standard_normal((500, 402))
    x[:, [0, 200]] *= 1e9
    centered = x - x.mean(axis=0)
    huge = np.linalg.qr(centered[:, [0, 200]])[0]
    rest = np.delete(centered, [0, 200], axis=1)
    expected = np.linalg.svd(rest - huge @ (huge.T @ rest), compute_uv=False) ** 2 / 499
    assert_close(xpca.fit(x, 5, scale="center").eigenvalues[2:], expected)
