"""Validate input as scikit-learn does, without its copies or its extra pass over the values."""

from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np
from sklearn import get_config
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from xpca._data.arrays import is_array
from xpca._data.dataframe import dataframe_to_table
from xpca._data.open import is_dask, is_eager_dataframe
from xpca._data.read_options import ReadOptions
from xpca._data.streams.dataframe import open_dataframe_source
from xpca._lib.array import get_namespace, is_numpy, is_sparse, to_host
from xpca.sklearn._private_api import check_fitted_namespace

NATIVE_DTYPE_CHARACTERS = "fdbBhHiIlLqQ?"  # float32, float64, integers and bool


def validate_rows(estimator: Any, X: Any, *, reset: bool) -> Any:
    """Return `X` as a matrix, and record (if `reset`) or check its width and feature names."""
    x = as_matrix(X, estimator)
    attributes = vars(estimator)
    has_no_names = type(X) is np.ndarray or is_sparse(X)
    if has_no_names and "feature_names_in_" not in attributes:
        if reset:
            estimator.n_features_in_ = x.shape[1]
        if attributes.get("n_features_in_") == x.shape[1]:
            return x
    validate_data(estimator, X if is_eager_dataframe(X) else x, reset=reset, skip_check_array=True)
    return x


def check_fitted_for(estimator: Any, X: Any, method_name: str) -> None:
    """Raise unless `estimator` is fitted, in the namespace and on the device of `X`."""
    if "components_" not in vars(estimator):
        check_is_fitted(estimator)
    if not is_dask(X):  # its blocks are scored on the host
        check_fitted_namespace(X, estimator, method_name)


def as_matrix(X: Any, estimator: Any) -> Any:
    """Return a 2-D array, a sparse matrix, a Dask array, or a dataframe that can be streamed."""
    if type(X) is np.ndarray:
        if _is_numeric_matrix(X):
            return X
    elif is_sparse(X):
        if (
            X.format == "csr"
            and X.dtype.char in "fd"
            and is_numpy(X.data)
            and _is_numeric_matrix(X)
        ):
            return X
    elif is_dask(X):
        if hasattr(X, "chunks") and _is_numeric_matrix(X):
            # `compute_chunk_sizes` modifies the array.
            return X.copy().compute_chunk_sizes() if np.isnan(X.size) else X
    elif is_eager_dataframe(X) and 0 not in X.shape:
        with suppress(TypeError, ValueError):  # scikit-learn converts more types, such as text
            stream = open_dataframe_source(X, ReadOptions())
            source = dataframe_to_table(X, None) if stream is None else stream
            if len(source.columns.indices) == X.shape[1]:  # one feature in each column
                return source.values if stream is None else X  # type: ignore[union-attr]
    return _convert_array(X, estimator, ensure_all_finite=False)


def validate_sample_weight(sample_weight: Any, row_count: int) -> np.ndarray | None:
    """Return the weights as a NumPy array of shape (row_count,), or None."""
    if sample_weight is None:
        return None
    if isinstance(sample_weight, Number):
        sample_weight = np.full(row_count, sample_weight)
    elif hasattr(sample_weight, "device"):
        sample_weight = to_host(sample_weight)
    weights: np.ndarray = check_array(
        sample_weight,
        ensure_2d=False,
        dtype=[np.float64, np.float32],
        ensure_non_negative=True,
        input_name="sample_weight",
    )
    if weights.shape != (row_count,):
        raise ValueError(f"sample_weight must have shape ({row_count},); got {weights.shape}.")
    if not weights.any():
        raise ValueError("sample_weight must contain at least one non-zero weight.")
    return weights


class translate_nonfinite_errors:
    """Raise scikit-learn's error for NaN or infinity in `x`, since callers match its message."""

    def __init__(self, x: Any, estimator: Any) -> None:
        self._x, self._estimator = x, estimator

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        # `check_array` would load a Dask array into memory.
        if isinstance(error, ValueError) and not is_dask(self._x):
            _convert_array(self._x, self._estimator, ensure_all_finite=True)


def _is_numeric_matrix(x: Any) -> bool:
    return bool(x.ndim == 2 and x.size and x.dtype.char in NATIVE_DTYPE_CHARACTERS)


def _convert_array(X: Any, estimator: Any, *, ensure_all_finite: bool) -> Any:
    is_dispatched = get_config()["array_api_dispatch"] and is_array(X) and hasattr(X, "device")
    xp = get_namespace(X) if is_dispatched else np
    return check_array(
        X,
        accept_sparse=("csr", "csc"),
        dtype=[xp.float64, xp.float32],
        ensure_all_finite=ensure_all_finite,
        estimator=estimator,
        input_name="X",
    )
