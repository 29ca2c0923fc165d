"""Recognize AnnData objects by their attributes, without importing anndata."""

from typing import Any

from xpca._core.columns import Columns
from xpca._data.dataframe import make_named_columns
from xpca._lib.memory import get_memory_limit


def is_anndata(data: object) -> bool:
    """Return whether `data` has the interface of `anndata.AnnData`."""
    return hasattr(type(data), "var_names") and hasattr(type(data), "X")


def is_backed_sparse(data: object) -> bool:
    """Return whether `data` is an on-disk `anndata.abc.CSRDataset` or `CSCDataset`."""
    return hasattr(data, "to_memory") and getattr(data, "format", None) in ("csr", "csc")


def count_stored_values(dataset: Any) -> int:
    """Return the number of stored values of an on-disk sparse matrix."""
    return int(dataset.group["data"].shape[0])


def get_anndata_columns(data: Any) -> Columns:
    """Return the columns named by `data.var_names`."""
    if not data.var_names.is_unique:
        raise ValueError(
            "The var_names of the AnnData are not unique. Call var_names_make_unique()."
        )
    return make_named_columns(data.var_names)


def get_anndata_matrix(data: Any) -> Any:
    """Return `data.X`, which is loaded if it is a sparse matrix on disk."""
    matrix = data.X
    if matrix is None:
        raise ValueError(
            "The AnnData has X=None. Pass one of its layers, such as data.layers[name]."
        )
    return matrix.to_memory() if is_backed_sparse(matrix) else matrix


def load_column_major(matrix: Any) -> Any:
    """Load an on-disk CSC matrix as CSR, since each slice of its rows would read all of it."""
    peak_bytes = 2 * 16 * count_stored_values(matrix)  # values and indices, as CSC and as CSR
    if peak_bytes > get_memory_limit():
        raise ValueError(
            "The on-disk matrix is in CSC format, which cannot be read by rows, and converting it "
            f"requires about {peak_bytes / 2**30:,.1f} GiB. Save X in CSR format."
        )
    return matrix.to_memory().tocsr()
