"""Recognize the type of the input and open it as a `Source`."""

import math
import os
import pkgutil
from typing import Any

import numpy as np

from xpca._core.moments.moments import Moments
from xpca._core.weights import as_weight_array, check_weight_shape
from xpca._data.anndata import get_anndata_columns, is_anndata
from xpca._data.arrays import is_array
from xpca._data.dataframe import is_dataframe
from xpca._data.in_memory import TableSource
from xpca._data.integers import check_table_integers
from xpca._data.precomputed import MomentsSource
from xpca._data.read_options import MODEL_OPTION_NAME, ReadOptions, match_width
from xpca._data.source import Source
from xpca._data.streams.base import StreamSource
from xpca._data.streams.chunks import is_chunks
from xpca._data.streams.sliceable import LargeArraySource, is_dataset, is_large_array
from xpca._data.table import Table
from xpca._lib.array import is_sparse


def is_paths(data: object) -> bool:
    """Return whether `data` is a path or a list of paths."""
    first = data[0] if isinstance(data, list | tuple) and data else data
    return isinstance(first, str | os.PathLike)


def is_dask(data: object) -> bool:
    """Return whether `data` is a Dask collection."""
    return type(data).__module__.startswith("dask") and hasattr(data, "__dask_graph__")


def is_eager_dataframe(data: object) -> bool:
    """Return whether `data` is a dataframe in memory. Arrays do not cause any import."""
    is_other = is_array(data) or is_sparse(data) or is_dask(data)
    return not is_other and hasattr(data, "shape") and is_dataframe(data)


# The first opener whose predicate accepts the data is used. It is imported only then, and may
# return None for data that is better converted to one table.
STREAM_OPENERS = (
    (is_paths, "files.source:FileSource"),
    (is_dask, "streams.dask:DaskSource"),
    (is_chunks, "streams.chunks:ChunkSource"),
    (is_anndata, "open:open_anndata_stream"),
    (is_dataset, "streams.sliceable:DatasetSource"),
    (is_eager_dataframe, "streams.dataframe:open_dataframe_source"),
)


def open_stream(data: Any, options: ReadOptions) -> StreamSource | None:
    """Open `data` as a stream of chunks, or return None if it is a table in memory."""
    if isinstance(data, (np.ndarray, Table)):
        return None
    if isinstance(data, StreamSource):
        return data
    for accepts, opener_name in STREAM_OPENERS:
        if accepts(data):
            return pkgutil.resolve_name(f"xpca._data.{opener_name}")(data, options)  # type: ignore[no-any-return]
    return None


def open_anndata_stream(data: Any, options: ReadOptions) -> StreamSource | None:
    """Open the `X` of an AnnData object as a stream, if it is on disk or a Dask array."""
    if not (is_dask(data.X) or is_dataset(data.X)):
        return None
    fitted = options.model_columns
    if fitted is None:
        columns = get_anndata_columns(data).select(options.columns)
    elif fitted.header:
        columns = get_anndata_columns(data).select(fitted.names, MODEL_OPTION_NAME)
    else:
        columns = match_width(data.shape[1], fitted)
    if options.weight_column is not None:
        options = options._replace(weights=options.read_weights(data))
    return open_stream(data.X, options._replace(resolved_columns=columns))


def open_source(data: Any, options: ReadOptions = ReadOptions()) -> Source:
    """Open `data` for a fit: select its columns and check its shape, without a pass over the rows.

    An iterator yields its first chunk here, since that determines the columns.
    """
    weights = options.weights
    if weights is not None and is_dask(weights):
        if not is_dask(data):
            raise TypeError(
                "`sample_weight` is a Dask collection, but the data is not. Compute the weights."
            )
    elif weights is not None and not isinstance(weights, str):
        check_index_alignment(weights, data, "sample_weight")
        options = options._replace(weights=as_weight_array(weights))

    source: Source
    if isinstance(data, Moments):
        source = MomentsSource(data, options)
    else:
        source = open_stream(data, options) or _open_table(options.read_table(data), options)
    check_size(source, min_rows=1 if options.is_partial else 2)
    return source


def _open_table(table: Table, options: ReadOptions) -> Source:
    if options.weights is not None and options.weight_column is None:
        check_weight_shape(tuple(options.weights.shape), tuple(table.values.shape[:-1]))
        table = table._replace(weights=options.weights)
    if options.missing != "raise":
        table = table._replace(missing=options.missing)
    check_table_integers(table, options.is_partial)
    if is_large_array(table):
        return LargeArraySource(table, options.is_partial)
    return TableSource(table)


def check_index_alignment(series: Any, data: Any, option_name: str) -> None:
    """Reject a Series with the index of the dataframe `data` in another order, as ambiguous."""
    has_indexes = all(hasattr(getattr(item, "index", None), "equals") for item in (series, data))
    if has_indexes and not series.index.equals(data.index) and series.index.isin(data.index).all():
        raise ValueError(
            f"`{option_name}` has the dataframe's row labels, but not in its order. Pass its "
            ".loc[frame.index] to align by label, or its .to_numpy() to align by position."
        )


def check_size(source: Source, min_rows: int = 2) -> None:
    """Raise `ValueError` if `source` is known to be too small."""
    if not source.columns.width:
        raise ValueError("The data has no columns.")
    row_count = source.row_count
    if row_count is not None and row_count < min_rows:
        noun = "row" if row_count == 1 else "rows"
        raise ValueError(
            f"The data has {row_count} {noun}, but the minimum is {min_rows}. Rows are samples "
            "and columns are variables."
        )
    if not math.prod(source.template.shape[:-2]):
        raise ValueError(f"The batch is empty: the data has shape {tuple(source.template.shape)}.")
