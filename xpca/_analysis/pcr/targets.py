"""Separate the targets of a regression from its predictor variables."""

from numbers import Integral
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np

from xpca._analysis.common.options import get_flipped_labels
from xpca._analysis.common.rows import load_rows
from xpca._core.columns import Columns
from xpca._core.moments.moments import Moments
from xpca._core.value_checks import Labels
from xpca._data.arrays import is_array
from xpca._data.dataframe import as_dataframe, is_dataframe, make_named_columns
from xpca._data.in_memory import as_table
from xpca._data.open import check_index_alignment, is_dask
from xpca._data.table import Table
from xpca._fit.options import DataLike, FitConfig
from xpca._lib.array import Array, take_columns


class Targets(NamedTuple):
    values: Array | None  # (n, t); None for a regression from moments
    labels: Labels
    is_scalar: bool  # whether `y` was one target without an axis of its own


class SeparatedMoments(NamedTuple):
    joint_moments: Moments  # of the predictors, followed by the targets
    targets: Targets
    config: FitConfig  # selects the predictors from `joint_moments`


class SeparatedRows(NamedTuple):
    table: Table  # the predictors
    targets: Targets
    config: FitConfig  # for a fit of `table`


def separate_target_moments(moments: Moments, y: Any, config: FitConfig) -> SeparatedMoments:
    """Find the targets, which `y` names or indexes, among the columns of `moments`."""
    if moments._pairs:
        raise ValueError(
            "pcr requires moments of complete rows. Compute them with `missing='drop'`."
        )
    columns = moments._columns
    target_labels = [columns.labels[index] for index in columns.get_variable_indices(y, "y")]
    predictor_labels = _exclude_targets(columns.select(config.columns).labels, target_labels)
    return SeparatedMoments(
        joint_moments=moments._select_columns(columns.select([*predictor_labels, *target_labels])),
        targets=Targets(values=None, labels=target_labels, is_scalar=np.ndim(y) == 0),
        config=config._replace(columns=predictor_labels),
    )


def separate_targets(X: DataLike | Table, y: Any, config: FitConfig) -> SeparatedRows:
    """Load the rows of `X`. `y` holds the targets, or names their columns in `X`."""
    header = None
    if not is_array(X) and is_dataframe(X):
        header = make_named_columns(as_dataframe(X).columns)
        if isinstance(y, Integral):
            y = header.labels[header.get_indices(int(y), "y")[0]]
    target_names = _get_target_names(y)
    if target_names and config.columns is not None:
        keys = config.columns if header is None else header.select(config.columns).labels
        keys = [keys] if isinstance(keys, str | int) else list(keys)
        config = config._replace(columns=keys + [name for name in target_names if name not in keys])
    table, config = load_rows("pcr", X, config)
    config = config._replace(flip=get_flipped_labels(table.columns, config))
    if not target_names:
        targets = _read_target_values(y, X, table.values.shape[0])
        return SeparatedRows(table=table, targets=targets, config=config)

    target_indices = table.columns.get_variable_indices(target_names, "y")
    values, names = table.select_columns(), table.columns.names or ()
    targets = Targets(
        values=take_columns(values, target_indices),
        labels=target_names,
        is_scalar=isinstance(y, str),
    )
    predictors = Columns(width=len(names), header=names).select(
        _exclude_targets(names, target_names)
    )
    table = table._replace(values=values).with_columns(predictors)
    return SeparatedRows(table=table, targets=targets, config=config)


def _get_target_names(y: Any) -> list[str]:
    """Return the column names in `y`, or an empty list if it holds values."""
    if isinstance(y, str):
        return [y]
    is_pandas_index = hasattr(y, "nlevels")
    if (isinstance(y, list | tuple) or is_pandas_index) and all(isinstance(v, str) for v in y):
        return list(y)
    return []


def _exclude_targets(labels: Labels, target_labels: Labels) -> Labels:
    predictor_labels = [label for label in labels if label not in target_labels]
    if not predictor_labels:
        raise ValueError("The data has no predictor variables: every column is a target.")
    return predictor_labels


def _read_target_values(y: Any, X: Any, row_count: int) -> Targets:
    check_index_alignment(y, X, "y")
    if is_dask(y):
        from xpca._data.streams.dask_weights import get_shuffle_keys  # Dask is optional.

        if get_shuffle_keys(y):
            raise ValueError(
                "`y` comes from a Dask shuffle or join, whose row order can differ from that of "
                "`X`. Pass a Dask dataframe and the name of its target column."
            )
        y = y.compute()
    series_name = getattr(y, "name", None)
    if not compat.is_array_api_obj(y) and (is_array(y) or not is_dataframe(y)):
        y = _convert_to_numpy(y)
    shape = tuple(y.shape)
    if len(shape) not in (1, 2) or shape[0] != row_count or 0 in shape:
        raise ValueError(f"`y` must have shape ({row_count},) or ({row_count}, t); got {shape}.")
    if len(shape) == 1:
        name = series_name if isinstance(series_name, str) and series_name else "y"
        return Targets(values=as_table(y[:, None]).values, labels=[name], is_scalar=True)
    table = as_table(y)
    labels = table.columns.names or [f"y{index + 1}" for index in range(shape[1])]
    return Targets(values=table.values, labels=labels, is_scalar=False)


def _convert_to_numpy(y: Any) -> np.ndarray:
    is_numeric = getattr(getattr(y, "dtype", None), "kind", "O") in "biuf"
    if is_numeric and hasattr(y, "iloc"):  # A nullable pandas dtype may hold pd.NA.
        return y.to_numpy(float, na_value=np.nan)  # type: ignore[no-any-return]
    return np.asarray(y)
