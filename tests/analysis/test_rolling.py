import tracemalloc

import numpy as np
import pandas as pd
import pytest

import xpca
from tests.libraries import assert_close, to_numpy
from tests.references import ROOT, STATES, TOLERANCE, compute_reference, make_correlated_data


def split_windows(x, window, step):
    return [x[start : start + window] for start in range(0, len(x) - window + 1, step)]


def compute_decayed_eigenvalues(rows, halflife, frequencies=None):
    weights = 0.5 ** (np.arange(len(rows))[::-1] / halflife)
    return np.linalg.eigvalsh(np.cov(rows.T, fweights=frequencies, aweights=weights))[::-1]


def set_block_size(monkeypatch, size):
    monkeypatch.setattr("xpca._analysis.common.subset_fitter.get_batch_size", lambda x: size)


def force_compact_results(monkeypatch):
    monkeypatch.setattr("xpca._analysis.rolling.requires_compact_result", lambda *arguments: True)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_each_window_is_fitted_and_scored_separately(lib, rng, dtype):
    x = make_correlated_data(rng, 90, 3)
    data, tolerance = lib.asarray(x, dtype), TOLERANCE[dtype]
    model = xpca.rolling(data, 55, n_components=2)
    references = [compute_reference(rows) for rows in split_windows(x, 55, 1)]
    eigenvalues = [reference.eigenvalues for reference in references]
    assert_close(model.eigenvalues, eigenvalues, tolerance, like=data)
    # Compare magnitudes, since a sign can be tied in float32.
    expected = np.abs([reference.scores[-1, :2] for reference in references])
    actual = abs(model.transform(data[54:, :], by=model.groups))
    assert_close(actual, expected, 10 * tolerance, like=data)


@pytest.mark.parametrize(
    ("window", "step"), [(5, 1), (48, 1), (701, 1), (333, 7), (40, 55), (900, 2), (899, 1)]
)
@pytest.mark.parametrize("order", "CF")
def test_window_moments_match_reference(kernels, rng, monkeypatch, window, step, order):
    set_block_size(monkeypatch, 2000)
    x = np.asarray(make_correlated_data(rng, 900, 3), order=order)[::-1]
    model, windows = xpca.rolling(x, window, step), np.array(split_windows(x, window, step))
    assert_close(model.eigenvalues, [compute_reference(rows).eigenvalues for rows in windows])
    assert_close(model.mean, windows.mean(axis=1))
    assert np.array_equal(model.moments.min, windows.min(axis=1))
    assert np.array_equal(model.moments.max, windows.max(axis=1))
    uses_window_kernel = kernels == "numba" and window >= 16 * step and len(windows) >= 16
    assert (model.plan.accumulate == "numba-windows") == uses_window_kernel


@pytest.mark.parametrize(
    ("dtype", "outlier"), [("float64", 1e15), ("float64", 1e250), ("float32", 1e30)]
)
@pytest.mark.parametrize("row", [99, 100, 130])
def test_outlier_does_not_affect_later_windows(kernels, rng, dtype, outlier, row):
    x = (make_correlated_data(rng, 400, 3) + 1e4).astype(dtype)
    x[row, 1] = outlier
    expected = [
        compute_reference(rows / np.abs(rows).max(axis=0)).eigenvalues
        for rows in split_windows(x.astype(float), 100, 1)
    ]
    assert_close(xpca.rolling(x, 100).eigenvalues, expected, TOLERANCE[dtype])


def test_outlier_does_not_destroy_small_components(lib, rng):
    x = make_correlated_data(rng, 90, 4)
    x[40] *= 1e9
    model = xpca.rolling(lib.asarray(x), 30, 3, n_components=2)
    eigenvalues, components = to_numpy(model.eigenvalues), to_numpy(model.components)
    for index in 0, 4, 13, 14:
        expected = compute_reference(x[3 * index :][:30])
        np.testing.assert_allclose(eigenvalues[index, :2], expected.eigenvalues[:2], 1e-5)
        assert_close(np.abs(components[index]), np.abs(expected.components[:2]), 1e-4)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_only_windows_with_a_non_finite_value_are_invalid(kernels, rng, value):
    x = make_correlated_data(rng, 300, 3)
    x[119, 2] = value
    with pytest.warns(xpca.InvalidMemberWarning, match=r"60 of 241 windows.* 119: .* row 119\b"):
        model = xpca.rolling(x, 60)
    assert np.flatnonzero(~model.valid).tolist() == list(range(60, 120))
    assert_close(model.eigenvalues[120], compute_reference(x[120:180]).eigenvalues)


def test_temporarily_constant_column_gets_zero_loadings(kernels, rng):
    x = make_correlated_data(rng, 300, 3)
    x[100:200, 0] = 0.1
    with pytest.warns(xpca.ConstantColumnWarning, match="in 41 of"):
        assert not xpca.rolling(x, 60, n_components=2).loadings[100:141, 0].any()


@pytest.mark.parametrize("missing", ["drop", "mean", "pairwise"])
def test_weights_and_missing_values_match_separate_fits(kernels, rng, missing):
    x, weights = make_correlated_data(rng, 200, 3), rng.integers(0, 3, 200)
    x[50:70, 0] = np.nan
    model = xpca.rolling(x, 90, sample_weight=weights, missing=missing)
    for start in range(0, 111, 11):
        rows = slice(start, start + 90)
        expected = xpca.fit(x[rows], sample_weight=weights[rows], missing=missing)
        assert_close(model.eigenvalues[start], expected.eigenvalues)


def test_continuous_signs_agree_with_the_previous_window(lib, rng):
    x = rng.standard_normal((150, 1)) * [1, 1, -1, -1] + 0.3 * rng.standard_normal((150, 4))
    x[70, 0] = np.nan
    with pytest.warns(xpca.InvalidMemberWarning):
        default, continuous = (
            xpca.rolling(lib.asarray(x), 12, n_components=1, sign=sign)
            for sign in ("sum", "continuous")
        )
    valid = np.flatnonzero(to_numpy(continuous.valid))
    unaligned = to_numpy(default.components)[valid, 0]
    aligned = to_numpy(continuous.components)[valid, 0]
    assert (np.vecdot(unaligned[1:], unaligned[:-1]) < 0).any()
    assert (np.vecdot(aligned[1:], aligned[:-1]) > 0).all()
    assert_close(np.abs(aligned), np.abs(unaligned))
    assert_close(aligned[0], unaligned[0])
    reversed_index = np.argmin(np.vecdot(unaligned, aligned))
    reselected = continuous.select(2)[int(valid[reversed_index])]
    assert_close(reselected.components[0, :], -unaligned[reversed_index])


def test_window_keys_are_the_labels_of_their_last_rows(rng):
    frame = pd.DataFrame(make_correlated_data(rng, 30, 2), pd.date_range("2020-01-01", periods=30))
    model = xpca.rolling(frame, 10, 5)
    assert list(model.groups) == list(frame.index[9::5])
    assert_close(model.group(frame.index[14]).mean, frame[5:15].mean())
    assert xpca.rolling(frame.set_axis([0] * 30), 10, 5).groups.tolist() == [9, 14, 19, 24, 29]


def test_saved_format_version_2_loads():
    # The file holds rolling(states, 30, 5, sign="continuous").
    model, frame = xpca.load(ROOT / "tests/saved/windows-v2.npz"), pd.read_csv(STATES, index_col=0)
    assert model.groups.tolist() == list(frame.index[29::5])
    expected = compute_reference(frame.values[20:]).eigenvalues
    assert_close(model.group("Wyoming").eigenvalues, expected)
    components = model.select(3).components
    assert (np.vecdot(components[1:], components[:-1]) > 0).all()
    assert (components.sum(axis=-1) < 0).any()


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_halflife_matches_numpy_cov(lib, rng, dtype):
    x = make_correlated_data(rng, 90, 3)
    data = lib.asarray(x, dtype)
    actual = xpca.rolling(data, 55, n_components=2, scale="center", halflife=9.5)
    expected = [compute_decayed_eigenvalues(rows, 9.5) for rows in split_windows(x, 55, 1)]
    assert_close(actual.eigenvalues, expected, TOLERANCE[dtype], like=data)


@pytest.mark.parametrize(
    ("window", "step", "halflife"), [(700, 1, 80), (333, 7, 3), (1200, 5, 0.9), (10, 13, 1e9)]
)
def test_halflife_combines_with_weights_and_dropped_rows(kernels, rng, window, step, halflife):
    x, frequencies = make_correlated_data(rng, 1300, 3), rng.integers(2, 5, 1300)
    incomplete = x.copy()
    incomplete[[50, 720], 1] = np.nan
    options = {"scale": "center", "sample_weight": frequencies, "missing": "drop"}
    actual = xpca.rolling(incomplete, window, step, halflife=halflife, **options)
    frequencies[[50, 720]] = 0
    expected = [
        compute_decayed_eigenvalues(x[rows], halflife, frequencies[rows])
        for rows in split_windows(np.arange(len(x)), window, step)
    ]
    assert_close(actual.eigenvalues, expected)
    assert actual.groups.tolist() == list(range(window - 1, len(x), step))


def test_halflife_is_accurate_after_many_steps_and_an_outlier(rng):
    x = make_correlated_data(rng, 30_000, 3) + 1e6
    x[100] = 1e15
    actual = xpca.rolling(x, 200, n_components=1, scale="center", halflife=2)
    for start in 101, 15_000, 29_800:
        expected = compute_decayed_eigenvalues(x[start : start + 200] - 1e6, 2)
        assert_close(actual.eigenvalues[start], expected)


def test_svd_refit_uses_the_halflife_weights(rng):
    x = make_correlated_data(rng, 40, 4)
    x[30] *= 1e9
    weights = 0.5 ** (np.arange(40)[::-1] / 10)
    centered = x - np.average(x, axis=0, weights=weights)
    divisor = weights.sum() - weights @ weights / weights.sum()
    expected = np.linalg.svdvals(centered * np.sqrt(weights / divisor)[:, None]) ** 2
    actual = xpca.rolling(x, 40, n_components=2, scale="center", halflife=10)
    np.testing.assert_allclose(actual.eigenvalues[0, :2], expected[:2], 1e-5)


@pytest.mark.parametrize("halflife", [0, -1, 0.5, np.inf, np.nan, "5D", True])
def test_invalid_halflife_is_refused(halflife):
    with pytest.raises((ValueError, TypeError), match="halflife"):
        xpca.rolling(np.eye(9), 5, halflife=halflife)


@pytest.mark.parametrize(
    "options",
    [
        {"n_components": 2, "sign": "continuous", "missing": "drop"},
        {"n_components": 0.9, "halflife": 20, "missing": "mean"},
        {"n_components": "kaiser", "missing": "pairwise"},
    ],
)
def test_compact_result_equals_the_complete_result(rng, monkeypatch, tmp_path, options):
    x = rng.standard_normal((200, 8))
    x[:80] += 30 * rng.standard_normal((80, 1))  # Later windows need more components.
    x[100:105, 3], x[150:, 0] = np.nan, x[150:, 0] * 1e200
    expected = xpca.rolling(x, 40, 4, **options)
    force_compact_results(monkeypatch)
    set_block_size(monkeypatch, 200)
    xpca.rolling(x, 40, 4, **options).save(tmp_path / "model.npz")
    actual = xpca.load(tmp_path / "model.npz")
    assert actual.moments is None
    for name in "eigenvalues", "components", "n_components", "n_samples", "groups":
        assert_close(getattr(actual, name), getattr(expected, name), 1e-8)
    assert_close(actual[7].transform(x[:50]), expected[7].transform(x[:50]), 1e-8)
    with pytest.raises(ValueError, match="only"):
        actual.select(8)


def test_compact_result_gives_each_warning_once(lib, rng, monkeypatch):
    x = make_correlated_data(rng, 60, 3)
    x[10:40, 0], x[50, 1] = 0.1, np.nan
    force_compact_results(monkeypatch)
    set_block_size(monkeypatch, 90)
    data = lib.asarray(x)
    with pytest.warns(xpca.XpcaWarning) as warnings:
        actual = xpca.rolling(data, 21, n_components=1)
    constant, invalid = (str(warning.message) for warning in warnings)
    assert "in 10 of" in constant
    assert "10 of 40 windows" in invalid
    assert_close(actual.eigenvalues[25, :], compute_reference(x[25:46]).eigenvalues, like=data)


@pytest.mark.slow
def test_peak_memory_is_independent_of_the_window_matrices(rng):
    x = make_correlated_data(rng, 1400, 80)
    xpca.rolling(x[:450], 400, n_components=3)
    tracemalloc.start()
    model = xpca.rolling(x, 400, n_components=3)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * 8 * 1001 * 80**2  # the moments and eigenvectors of all windows
    assert_close(model.eigenvalues[-1], compute_reference(x[-400:]).eigenvalues)
