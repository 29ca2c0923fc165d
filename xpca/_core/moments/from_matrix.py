"""Validate a correlation or covariance matrix that was typed in or copied from a publication."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np

from xpca._core.columns import Columns
from xpca._core.moments.psd import clip_to_psd
from xpca._lib.array import Array, get_working_dtype, outer_product, symmetrize_from_lower, to_host
from xpca._lib.errors import IndefiniteMatrixWarning, warn
from xpca._lib.tracing import is_tracked


class ParsedMatrix(NamedTuple):
    covariance: np.ndarray  # (m, m), symmetric and positive semidefinite
    row_count: int
    columns: Columns
    template: Array  # has the namespace and device of the input


def parse_matrix(matrix: Any, n_samples: int, feature_names: Sequence[str] | None) -> ParsedMatrix:
    """Validate the arguments of `Moments.from_matrix`, and complete the matrix."""
    if not isinstance(n_samples, Integral) or int(n_samples) < 2:
        raise ValueError(f"`n_samples` must be an integer of at least 2; got {n_samples!r}.")
    template = matrix if compat.is_array_api_obj(matrix) else np.asarray(_pad_triangle(matrix))
    if is_tracked(template):
        raise TypeError(
            "from_matrix has no derivative and cannot be traced. Detach `matrix`, or pass it to "
            "xpca.eigh."
        )
    values = to_host(template)
    if values.ndim != 2 or values.shape[0] != values.shape[1] or not values.size:
        raise ValueError(f"`matrix` must be square; got shape {values.shape}.")
    if values.dtype.kind not in "iuf":
        raise TypeError(f"`matrix` must contain real numbers; got dtype {values.dtype}.")
    columns, dtype = _make_columns(matrix, feature_names, len(values)), get_working_dtype(values)
    eps = float(np.finfo(dtype).eps)
    symmetric = _symmetrize(values.astype(np.float64), columns, tolerance=eps**0.5)
    covariance, min_eigenvalue = clip_to_psd(symmetric, eps)
    if min_eigenvalue:
        warn(
            f"As a correlation matrix, `matrix` has an eigenvalue of {min_eigenvalue:.2g}. Rounded "
            "entries can cause a small negative eigenvalue, and a mistyped entry a large one. "
            "Negative eigenvalues are set to zero, and the diagonal is restored.",
            IndefiniteMatrixWarning,
        )
    return ParsedMatrix(covariance.astype(dtype), int(n_samples), columns, template)


def _pad_triangle(matrix: Any) -> Any:
    """Pad a lower triangle, given as rows of 1, 2, 3, ... entries, with NaN."""
    if isinstance(matrix, list | tuple) and all(
        isinstance(row, list | tuple) and len(row) == index + 1 for index, row in enumerate(matrix)
    ):
        return [[*row, *[np.nan] * (len(matrix) - len(row))] for row in matrix]
    return matrix


def _make_columns(matrix: Any, names: Sequence[str] | None, m: int) -> Columns:
    if names is None:
        names = getattr(matrix, "column_names", getattr(matrix, "columns", None))
    if names is None:
        return Columns(m)
    header = tuple(map(str, names))
    if isinstance(names, str) or not len(header) == len(set(header)) == m:
        raise ValueError(f"`feature_names` must be {m} different names; got {names!r}.")
    return Columns(m, header)


def _symmetrize(matrix: np.ndarray, columns: Columns, tolerance: float) -> np.ndarray:
    """Fill in an omitted triangle, and reject entries that no covariance matrix can have."""

    def reject_entries(is_invalid: np.ndarray, reason: str) -> None:
        if is_invalid.any():
            row, column = np.argwhere(is_invalid)[0].tolist()
            raise ValueError(
                f"The entry in row {columns.labels[row]!r}, column {columns.labels[column]!r} is "
                f"{matrix[row, column]:g}: {reason}."
            )

    is_filled = (matrix != 0) & ~np.isnan(matrix)
    if not np.triu(is_filled, 1).any():
        matrix = symmetrize_from_lower(matrix)
    elif not np.tril(is_filled, -1).any():
        matrix = symmetrize_from_lower(matrix.T)
    reject_entries(~np.isfinite(matrix), "every entry of one triangle must be finite")
    reject_entries(np.diag(matrix.diagonal() < 0), "a variance cannot be negative")
    bound = outer_product(np.sqrt(matrix.diagonal()))
    reject_entries(np.abs(matrix - matrix.T) > tolerance * bound, "the matrix is not symmetric")
    reject_entries(np.abs(matrix) > 1.01 * bound, "that implies a correlation beyond 1")
    return np.asarray(symmetrize_from_lower(matrix))
