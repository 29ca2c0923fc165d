"""Dataframes that are converted to one table."""

from decimal import Decimal

import numpy as np
import pytest

import xpca
from tests.libraries import assert_close
from tests.references import compute_reference, make_correlated_data


@pytest.fixture(params=["pandas", "polars"])
def make_frame(request):
    return pytest.importorskip(request.param).DataFrame


def test_columns_are_matched_by_name(make_frame, rng):
    x = make_correlated_data(rng, 40, 3)
    columns = {"town": ["x"] * 40, "a": x[:, 0], "b": x[:, 1], "c": x[:, 2]}
    model = xpca.fit(make_frame(columns), "all", columns=["a", "b", "c"], flip="b")
    assert model.feature_names == model.moments.feature_names == ("a", "b", "c")
    scores = model.transform(make_frame(dict(reversed(columns.items()))))
    assert (type(scores), list(scores.columns)) == (make_frame, ["PC1", "PC2", "PC3"])
    assert_close(scores.to_numpy(), compute_reference(x * [1, -1, 1]).scores)
    reconstructed = model.inverse_transform(scores)
    assert list(reconstructed.columns) == ["a", "b", "c"]
    assert_close(reconstructed.to_numpy(), x)
    with pytest.raises(ValueError, match="column 'c' not found"):
        model.transform(make_frame({"a": x[:, 0], "b": x[:, 1], "d": x[:, 2]}))
    with pytest.raises(TypeError, match=r"'town'.*`columns`"):
        xpca.fit(make_frame(columns))


def test_column_dtypes_set_the_precision(make_frame, rng):
    x = make_correlated_data(rng, 40, 3)
    mixed = {"a": x[:, 0].astype("f4"), "b": (9 * x[:, 1]).astype(int), "c": rng.random(40) > 0.5}
    expected = compute_reference(np.column_stack(list(mixed.values()))).eigenvalues
    assert_close(xpca.fit(make_frame(mixed)).eigenvalues, expected, like=x)
    assert xpca.fit(make_frame({"a": mixed["a"], "b": mixed["a"] ** 2})).eigenvalues.dtype == "f4"


def test_errors_and_warnings_name_the_columns(make_frame):
    with pytest.raises(ValueError, match=r"Column 'b' contains NaN .* row 1"):
        xpca.fit(make_frame({"a": [1, 2, 4], "b": [1, None, 3]}))
    with pytest.warns(xpca.ConstantColumnWarning, match="Columns 'b', 'c' are"):
        xpca.fit(make_frame({"a": [1, 2, 4], "b": [1, 1, 1], "c": [0.5] * 3}))
    with pytest.raises(ValueError, match="Did you mean 'income'"):
        xpca.fit(make_frame({"income": [1, 2, 4], "age": [3, 1, 2]}), flip=["incme"])


def test_pandas_index_nullable_dtypes_and_integer_labels(rng):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(make_correlated_data(rng, 4, 3), index=list("wxyz"), columns=[1, 2, 3])
    assert list(xpca.fit(frame, flip=["1"]).transform(frame).index) == list("wxyz")
    assert list(xpca.standardize(frame).index) == list("wxyz")
    with pytest.raises(ValueError, match="1 is ambiguous"):
        xpca.fit(frame, flip=[1])
    nullable = frame.astype("Float64")
    assert_close(xpca.fit(nullable).eigenvalues, compute_reference(frame.to_numpy()).eigenvalues)
    nullable.iloc[2, 1] = pandas.NA
    with pytest.raises(ValueError, match=r"Column '2' contains NaN .* row 2"):
        xpca.fit(nullable)


def test_moments_of_different_columns_do_not_merge(make_frame):
    with pytest.raises(ValueError, match="different columns"):
        xpca.moments(make_frame({"a": [1], "b": [2]})) + xpca.moments(
            make_frame({"b": [1], "c": [2]})
        )


def test_pandas_labels_are_matched_and_kept(rng):
    frame = pytest.importorskip("pandas").DataFrame(make_correlated_data(rng, 20, 3))
    expected = compute_reference(frame.to_numpy()).eigenvalues
    assert_close(xpca.fit(frame, scale=frame.std()[::-1]).eigenvalues, expected)
    assert xpca.standardize(frame).columns.equals(frame.columns)
    with pytest.raises(ValueError, match="no entry for column '2'"):
        xpca.fit(frame, scale={0: 1, 1: 2})


def test_arrow_large_integers_are_read_and_saved_index_is_rejected():
    pyarrow = pytest.importorskip("pyarrow")
    columns = {"a": [2**60 + 1, 2**61, 2**59, 5], "b": [1.0, 2, 3, 5]}
    expected = compute_reference(np.array(list(columns.values())).T).eigenvalues
    assert_close(xpca.fit(pyarrow.table(columns)).eigenvalues, expected)
    with pytest.raises(ValueError, match="saved pandas index"):
        xpca.fit(pyarrow.table(columns | {"__index_level_0__": [0, 3, 4, 9]}))


def test_numeric_column_names_can_be_selected_from_moments(make_frame, rng):
    x = make_correlated_data(rng, 20, 3)
    moments = xpca.moments(make_frame(dict(zip("123", x.T, strict=True))))
    assert_close(xpca.covariance(moments, columns=["3", "2"]), np.cov(x[:, [2, 1]].T))


@pytest.mark.parametrize("type_name", ["decimal32", "decimal64", "decimal128", "decimal256"])
def test_arrow_decimals_and_nulls_are_numeric(type_name):
    pyarrow = pytest.importorskip("pyarrow")
    decimals = [None, Decimal("1.5"), Decimal("2.25"), Decimal("7")]
    column = pyarrow.array(decimals, getattr(pyarrow, type_name)(5, 2))
    table = pyarrow.table({"a": column, "b": [0, 1.0, 4, 2], "empty": pyarrow.nulls(4)})
    actual = xpca.covariance(table, columns=["a", "b"], missing="drop")
    assert_close(actual, np.cov([1.5, 2.25, 7], [1, 4, 2]))
    with pytest.raises(ValueError, match="Column 'empty' contains NaN"):
        xpca.fit(table, columns=["b", "empty"])
