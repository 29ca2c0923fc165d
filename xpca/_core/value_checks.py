"""Errors and warnings that name the offending columns and values."""

from collections.abc import Callable, Sequence

import numpy as np

from xpca._core.checks import Checks, find_first_false
from xpca._core.moments.column_statistics import ColumnStatistics
from xpca._lib.array import Array, cast, get_namespace, get_working_dtype, to_host
from xpca._lib.chunking import iter_row_slices
from xpca._lib.errors import ConstantColumnWarning, warn

Labels = Sequence[str | int]  # the name of each variable, or else its column index in the input
RowLocator = Callable[[int], str]  # describes the location of a row in the input
MISSING_VALUE_HINT = " Or fit with `missing='drop'`, `missing='em'` or `missing='mean'`."


def describe_row(row: int) -> str:
    return f"row {row} (counting from 0)"


def format_labels(labels: Labels, max_count: int = 10) -> str:
    remainder = f" and {len(labels) - max_count:,} more" if len(labels) > max_count else ""
    return ", ".join(map(repr, labels[:max_count])) + remainder


def find_nonfinite_error(
    x: Array,
    labels: Labels,
    selected: Sequence[int] | None = None,
    locate_row: RowLocator = describe_row,
    *,
    allow_nan: bool = False,
    weights: Array | None = None,
) -> ValueError | None:
    """Return an error for the first non-finite value in the `selected` columns of `x` (n, m).

    Rows with a weight of zero are ignored, and so is NaN if `allow_nan` is set.
    """
    xp, count, description, hint = get_namespace(x), 0, "", ""
    for rows in iter_row_slices(x):
        block = cast(x[rows, :], get_working_dtype(x))
        is_invalid = xp.isinf(block) if allow_nan else ~xp.isfinite(block)
        if not bool(xp.any(is_invalid)):
            continue
        is_invalid = to_host(is_invalid)
        if selected is not None:
            is_invalid = is_invalid[:, list(selected)]
        if weights is not None:
            is_invalid = is_invalid & (to_host(weights[rows]) > 0)[:, None]
        if not count and is_invalid.any():
            row, column = divmod(int(np.argmax(is_invalid)), is_invalid.shape[1])
            value = "an infinite value"
            if bool(xp.isnan(block[row, column if selected is None else selected[column]])):
                value, hint = "NaN (a missing or masked value)", MISSING_VALUE_HINT
            location = locate_row(rows.start + row)
            description = f"Column {labels[column]!r} contains {value} in {location}"
        count += int(np.count_nonzero(is_invalid))
    if not count:
        return None
    if count > 1 and locate_row is describe_row:  # otherwise `x` is one chunk, with a partial count
        description += f", the first of {count:,} such values"
    return ValueError(f"{description}. Correct or impute such values, or remove their rows.{hint}")


def is_integer_range_resolved(magnitude: Array, spread: Array, mantissa_bits: int) -> Array:
    """Return whether conversion to float rounds integers by at most 1 / 4096 of their range."""
    return (magnitude <= 2**mantissa_bits) | (spread >= magnitude / 2 ** (mantissa_bits - 12))


def make_integer_precision_error(label: str | int, reason: str) -> ValueError:
    return ValueError(
        f"Column {label!r} contains integers that {reason}. Subtract a common offset from them."
    )


def check_integer_precision(statistics: ColumnStatistics, labels: Labels, checks: Checks) -> None:
    """Require that integers keep their precision on a device that has only float32."""
    xp = get_namespace(statistics.minimum)
    magnitude = xp.maximum(xp.abs(statistics.minimum), xp.abs(statistics.maximum))
    is_resolved = is_integer_range_resolved(magnitude, statistics.maximum - statistics.minimum, 24)
    checks.require(
        is_resolved,
        lambda batch_index: make_integer_precision_error(
            labels[find_first_false(is_resolved, batch_index)],
            "float32 cannot distinguish, and this device has no float64",
        ),
    )


def warn_constant_columns(statistics: ColumnStatistics, labels: Labels, checks: Checks) -> None:
    """Give one warning for all columns that are constant or have no observed value."""
    is_ignored = to_host(~statistics.varies & checks.valid[..., None])
    is_empty = to_host(statistics.is_empty)
    sentences = [
        _describe_columns(mask, labels, predicates)
        for mask, predicates in (
            (is_ignored & ~is_empty, ("is constant", "are constant")),
            (is_ignored & is_empty, ("has no observed value", "have no observed value")),
        )
        if mask.any()
    ]
    if sentences:
        warn(" ".join(sentences), ConstantColumnWarning)


def _describe_columns(mask: np.ndarray, labels: Labels, predicates: tuple[str, str]) -> str:
    """Name the columns in `mask` (..., m), with the singular or the plural of `predicates`."""
    columns = np.flatnonzero(mask.reshape(-1, len(labels)).any(axis=0)).tolist()
    names, location = format_labels([labels[column] for column in columns]), ""
    if mask.ndim > 1:
        batch_indices = np.argwhere(mask.any(axis=-1))
        location = (
            f" in {len(batch_indices):,} of the batch elements (first in "
            f"{batch_indices[0].tolist()})"
        )
    singular, plural = predicates
    if len(columns) == 1:
        return f"Column {names} {singular}{location} and gets zero weight."
    return f"Columns {names} {plural}{location} and get zero weight."
