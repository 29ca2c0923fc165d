import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.stats import rankdata

import xpca
from tests.libraries import assert_close
from tests.references import TOLERANCE, compute_reference, make_correlated_data

DAYS = np.array(["2020-03-01", "2019-01-05"], "M8[D]")
# Two keys of each type, in descending order.
KEY_PAIRS = {
    "text": ["b", "a"],
    "sparse integers": np.array([2**62, -(2**62)]),
    "int8": np.array([127, -128], np.int8),
    "floats": [2.5, -1.0],
    "booleans": np.array([True, False]),
    "dates": [datetime.date(2020, 3, 1), datetime.date(2019, 1, 5)],
    "nanoseconds": DAYS + np.timedelta64(1, "ns"),
    "time zone": pd.Series(DAYS).dt.tz_localize("UTC").dt.tz_convert("Etc/GMT-8"),
    "categories": pd.Series(pd.Categorical(["b", "a"], ["z", "b", "a"])),
    "nullable": pd.Series([9, 3], dtype="Int64"),
    "big integers": [2**63 + 1, 5],
    "periods": pd.Series(DAYS).dt.to_period("M"),
    "polars": pl.Series(["b", "a"]),
}


@pytest.fixture
def small_batches(monkeypatch):
    for module in "xpca._analysis.common.subset_fitter", "xpca._model.group_projector":
        monkeypatch.setattr(f"{module}.get_batch_size", lambda x: 400)


def make_grouped_data(rng, sizes, column_count=4):
    keys = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    return make_correlated_data(rng, len(keys), column_count) + keys[:, None], keys


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_each_group_is_fitted_and_scored_separately(lib, rng, dtype):
    x, keys = make_grouped_data(rng, [30, 9, 21])
    data, tolerance = lib.asarray(x, dtype), TOLERANCE[dtype]
    model = xpca.fit_groups(data, lib.asarray(keys * 5), 2)
    references, scores = [compute_reference(x[keys == key]) for key in range(3)], np.empty((60, 2))
    for key, reference in enumerate(references):
        scores[keys == key] = reference.scores[:, :2]
    assert model.groups.tolist() == [0, 5, 10]
    assert_close(model.n_samples, [30, 9, 21])
    eigenvalues = [reference.eigenvalues for reference in references]
    assert_close(model.eigenvalues, eigenvalues, tolerance, like=data)
    assert_close(model.transform(data, by=keys * 5), scores, 10 * tolerance, like=data)
    assert_close(model.group(5).loadings, xpca.fit(x[keys == 1], 2).loadings, 10 * tolerance)


@pytest.mark.parametrize("order", "CF")
def test_groups_of_different_sizes_and_scales_match_reference(small_batches, kernels, rng, order):
    x, keys = make_grouped_data(rng, [6, 333, 7, 40, 7, 101, 36, 100])
    x = np.asarray(x * np.where(keys == 3, 1e200, 1)[:, None], order=order)
    model = xpca.fit_groups(x, keys, "all")
    composite, ranks = model.composite(x, by=keys), model.ranking(x, by=keys)
    for key in range(8):
        rows = keys == key
        expected = compute_reference(x[rows] / x[rows].max())
        assert_close(model.eigenvalues[key], expected.eigenvalues)
        assert_close(composite[rows], expected.composite(4), 1e-8)
        assert np.array_equal(ranks[rows], rankdata(-expected.composite(4)))
    np.testing.assert_allclose(model.inverse_transform(model.transform(x, by=keys), by=keys), x)


@pytest.mark.parametrize("missing", ["drop", "mean", "pairwise"])
def test_weights_and_missing_values_match_separate_fits(small_batches, kernels, rng, missing):
    x, keys = make_grouped_data(rng, [150, 50, 44, 60], 5)
    weights = rng.integers(0, 4, len(x))
    x[np.flatnonzero(keys < 2)[:9], 1] = np.nan
    options = {"missing": missing, "columns": [3, 1, 0], "flip": [1], "scale": "minmax"}
    actual = xpca.fit_groups(x, keys, 2, sample_weight=weights, **options).transform(x, by=keys)
    for key in range(4):
        rows = keys == key
        expected = xpca.fit(x[rows], 2, sample_weight=weights[rows], **options)
        np.testing.assert_allclose(actual[rows], expected.transform(x[rows]))


def test_small_or_non_finite_group_is_invalid(lib, rng):
    x, keys = make_grouped_data(rng, [20, 2, 1, 20])
    row = np.flatnonzero(keys == 3)[5]
    x[row, 2] = np.nan
    data = lib.asarray(x)
    with pytest.warns(xpca.InvalidMemberWarning, match="3 of 4 groups.* 1: Its sample size is 2,"):
        model = xpca.fit_groups(data, keys, 2)
    assert_close(model.valid, [1, 0, 0, 0])
    assert_close(model.ranking(data, by=keys) > 0, keys == 0)
    with pytest.warns(xpca.InvalidMemberWarning, match=rf"'b': Column 2 .*NaN.* row {row}\b"):
        xpca.fit_groups(data, np.where(keys == 3, "b", "a"))


def test_scoring_refuses_an_unknown_key_or_nan(rng):
    x, keys = make_grouped_data(rng, [20, 20])
    model = xpca.fit_groups(x, keys)
    with pytest.raises(ValueError, match="group 2"):
        model.transform(x, by=keys + 1)
    with pytest.raises(ValueError, match="has no groups"):
        xpca.fit(x).transform(x, by=keys)
    x[33, 1] = np.nan
    with pytest.raises(ValueError, match=r"Column 1 .*NaN.* row 33\b"):
        model.ranking(x, by=keys)


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_named_keys_survive_saving_pickling_and_indexing(make_frame, rng, tmp_path):
    x, keys = make_grouped_data(rng, [20, 30, 25, 15], 2)
    zones = np.array(["west", "east"])[keys // 2]
    frame = make_frame({"a": x[:, 0], "zone": zones, "b": x[:, 1], "year": keys % 2})
    model = xpca.fit_groups(frame, ["zone", "year"], 1)
    assert model.groups.tolist() == [("east", 0), ("east", 1), ("west", 0), ("west", 1)]
    assert model.feature_names == ("a", "b")
    model.save(tmp_path / "model.npz")
    expected = compute_reference(x[keys == 1]).scores[:, 0]
    for copy in xpca.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)), model[::-1]:
        scores = copy.select(2).to(np).transform(frame)
        assert type(scores) is type(frame)
        assert_close(np.asarray(scores["PC1"])[keys == 1], expected)
    assert_close(model.group(("west", 1)).mean, x[keys == 1].mean(axis=0))


def test_keys_are_read_from_files(rng, tmp_path):
    x, keys = make_grouped_data(rng, [20, 30], 2)
    frame = pd.DataFrame(x, columns=["a", "b"]).assign(zone=np.array(["w", "e"])[keys])
    frame.to_csv(tmp_path / "table.csv", index=False)
    frame.to_parquet(tmp_path / "table.parquet")
    expected = xpca.fit_groups(frame, "zone").composite(frame)
    for path in tmp_path / "table.csv", tmp_path / "table.parquet":
        assert_close(xpca.fit_groups(path, "zone").composite(path), expected)


@pytest.mark.parametrize("key_type", KEY_PAIRS)
def test_each_key_type_is_sorted_and_saved(key_type, rng, tmp_path):
    x, codes = make_grouped_data(rng, [12, 8])
    pair = KEY_PAIRS[key_type]
    keys = [pair[code] for code in codes] if isinstance(pair, list) else pair[codes]
    model = xpca.fit_groups(x, keys)
    assert model.n_samples.tolist() == [8, 12]
    model.save(tmp_path / "model.npz")
    loaded, expected_keys = xpca.load(tmp_path / "model.npz"), model.groups.tolist()
    if key_type in ("big integers", "periods"):
        expected_keys = [str(key) for key in expected_keys]
    assert loaded.groups.tolist() == expected_keys
    assert_close(loaded.composite(x, by=keys), model.composite(x, by=keys))
    assert loaded.group(model.groups[1]).n_samples == 12


@pytest.mark.parametrize("missing_key", [None, np.nan, pd.NA])
def test_missing_key_is_refused_unless_rows_are_dropped(rng, missing_key):
    x, keys = make_correlated_data(rng, 21, 3), ["a", "b"] * 10 + [missing_key]
    with pytest.raises(ValueError, match=r"key.* row 20\b"):
        xpca.fit_groups(x, keys)
    model = xpca.fit_groups(x, keys, missing="drop")
    assert np.flatnonzero(np.isnan(model.composite(x, by=keys))).tolist() == [20]
    with pytest.raises(TypeError, match="int and str"):
        xpca.fit_groups(x, [*keys[:-1], 3])


def test_by_accepts_index_levels_series_frames_and_positions(rng, tmp_path):
    x, codes = make_grouped_data(rng, [20, 30], 2)
    frame, path = pd.DataFrame(x, pd.Index(codes * 8 + 2, name="g"), ["a", "b"]), tmp_path / "x.csv"
    keys = frame.index.to_series()
    frame.to_csv(path)
    cases = [
        (frame, "g"),
        (frame, [keys, keys]),
        (frame, keys.to_frame()),
        (pd.DataFrame(np.c_[x, codes]), 2),
        (path, ["g"]),
    ]
    for data, by in cases:
        assert xpca.fit_groups(data, by).n_samples.tolist() == [20, 30]
    model = xpca.fit_groups(frame, "g")
    assert_close(model.composite(path), model.composite(frame))


@pytest.mark.parametrize(("dtype", "outlier_factor"), [("float64", 1e8), ("float32", 1e3)])
@pytest.mark.parametrize("block_size", [40, 2**19])
def test_outliers_do_not_destroy_small_components(
    rng, monkeypatch, dtype, outlier_factor, block_size
):
    monkeypatch.setattr("xpca._analysis.common.subset_fitter.get_batch_size", lambda x: block_size)
    keys = np.repeat([3, 0, 2, 1], [4, 50, 9, 20])
    x, weights = make_correlated_data(rng, len(keys), 6).astype(dtype), rng.integers(1, 4, 83)
    x[[0, 60, 70]] *= outlier_factor
    actual = xpca.fit_groups(x, keys, 2, sample_weight=weights)
    for key in range(4):
        expected = compute_reference(np.repeat(x, weights * (keys == key), axis=0))
        np.testing.assert_allclose(actual.eigenvalues[key, :2], expected.eigenvalues[:2], 1e-4)
        assert_close(np.abs(actual.components[key]), np.abs(expected.components[:2]), 1e-3)
