"""Arrays, lists of rows and other in-memory inputs."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import xpca
from tests.libraries import assert_close, make_dask_array
from tests.references import compute_reference, make_correlated_data


def test_lists_tuples_and_memory_maps_match_reference(rng, tmp_path):
    x = make_correlated_data(rng, 30, 3)
    np.save(tmp_path / "x.npy", x)
    for data in x.tolist(), tuple(x), np.load(tmp_path / "x.npy", mmap_mode="r"):
        assert_close(xpca.fit(data).eigenvalues, compute_reference(x).eigenvalues, like=x)


@pytest.mark.parametrize("make_series", [pd.Series, pa.array])
def test_series_of_vectors_is_a_matrix(rng, make_series):
    x = make_correlated_data(rng, 30, 3)
    assert_close(xpca.fit(make_series(list(x))).eigenvalues, compute_reference(x).eigenvalues)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (np.ones(5), ValueError, r"shape \(5,\).*Reshape"),
        (np.ones((1, 3)), ValueError, "has 1 row,"),
        (np.ones((0, 3)), ValueError, "has 0 rows"),
        (np.ones((3, 0)), ValueError, "no columns"),
        (np.ones((0, 3, 2)), ValueError, "batch is empty"),
        (np.eye(3) * 1j, TypeError, "complex128.*imaginary"),
        (np.eye(3).astype(str), TypeError, "Column 0, row 0 .* the string '1.0'"),
        (np.zeros((3, 2), "datetime64[s]"), TypeError, "datetime64"),
        (np.ma.masked_equal([[1, 2], [3, 4], [9, 5]], 9), ValueError, "Column 0 .*masked.* row 2"),
        (list(np.ma.masked_equal([[1, 2], [3, 9]], 9)), ValueError, "Column 1 .*masked.* row 1"),
        ([[1, 2], [3, "n/a"]], TypeError, "Column 1, row 1 .* 'n/a'"),
        ([[1, 2], [None, 4]], ValueError, "Column 0 contains NaN .* row 1"),
        ([[1, 2], [3, 4], [5]], ValueError, "Row 2 has 1 values, but row 0 has 2"),
        ({"a": [1, 2]}, TypeError, "got dict.*convert it to a dataframe"),
    ],
)
def test_invalid_data_is_rejected(data, error, message):
    with pytest.raises(error, match=message):
        xpca.fit(data)


def test_complex_arrays_are_rejected_in_every_namespace(lib):
    with pytest.raises(TypeError, match="real numbers"):
        xpca.fit(lib.asarray(np.eye(3) * 1j))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"flip": [3]}, "index 3 is out of range"),
        ({"flip": [2, -1]}, "more than once"),
        ({"flip": ["a"]}, "no column names"),
        ({"flip": [True, 2]}, "names or indices; got True"),
        ({"flip": {0: True, 1: False}}, "got a mapping"),
        ({"flip": 0.5}, "names or indices"),
        ({"flip": [0], "columns": [1, 2]}, "not a selected variable"),
        ({"columns": []}, "`columns` is empty"),
        ({"columns": [False] * 3}, "`columns` is empty"),
        ({"columns": [True, False]}, "each of the 3 columns; got 2"),
    ],
)
def test_invalid_column_keys_are_rejected(rng, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        xpca.fit(make_correlated_data(rng, 9, 3), **options)


def test_boolean_masks_select_and_flip_columns(lib, rng):
    x, mask = make_correlated_data(rng, 30, 4), [True, False, True, True]
    expected = compute_reference(x[:, mask] * [1, -1, 1]).scores[:, :2]
    for columns in mask, lib.asarray(mask), list(np.array(mask)):
        model = xpca.fit(lib.asarray(x), 2, columns=columns, flip=np.arange(4) == 2)
        assert_close(model.transform(lib.asarray(x)), expected)


def test_boolean_series_is_aligned_by_label(rng):
    frame = pd.DataFrame(make_correlated_data(rng, 30, 3), columns=list("abc"))
    mask = pd.Series({"c": False, "b": True, "a": True})
    assert xpca.fit(frame, columns=mask).feature_names == ("a", "b")


@pytest.mark.slow  # pydata/sparse compiles its kernels with numba
@pytest.mark.parametrize("sparse_format", ["coo", "gcxs", "dok"])
def test_pydata_sparse_arrays_match_reference(rng, sparse_format):
    sparse = pytest.importorskip("sparse")
    x = make_correlated_data(rng, 60, 5) * (rng.random((60, 5)) < 0.5)
    expected = compute_reference(x).scores[:, :2]
    array = sparse.asarray(x, format=sparse_format)
    assert_close(xpca.fit(array, 2).transform(array), expected)
    assert_close(xpca.fit([array, array], 2).mean, x.mean(axis=0))
    blocks = make_dask_array(x, (20, 5)).map_blocks(sparse.asarray, format=sparse_format)
    assert_close(xpca.fit(blocks, 2).transform(blocks).compute(), expected)
    with pytest.raises(ValueError, match="fill_value=0"):
        xpca.fit(sparse.COO.from_numpy(x, fill_value=1.0))
