"""Convert moments with weights or missing values to the equivalent moments of complete data."""

from typing import NamedTuple

import numpy as np

from xpca._core.checks import BatchIndex, Checks
from xpca._core.moments.column_statistics import ColumnStatistics, collapse_constant_columns
from xpca._core.moments.moments import Moments
from xpca._core.moments.pairwise import PairwiseMoments
from xpca._core.moments.psd import clip_to_psd
from xpca._core.value_checks import Labels
from xpca._lib.array import (
    Array,
    all_true,
    get_namespace,
    outer_and,
    outer_product,
    safe_divide,
    safe_sqrt,
    to_host,
)
from xpca._lib.errors import IndefiniteMatrixWarning, warn
from xpca._lib.tracing import NOT_TRACEABLE

MIN_TOTAL_WEIGHT = 2 - 1e-9  # for a variance; the tolerance covers sums of fractional weights

EM_REQUIRES_ROWS = (
    "`missing='em'` makes several passes over the rows of one fit, so it is not available for "
    "moments, groups, windows or resampling. Use `missing='pairwise'`, or call fit and then use "
    "its model.moments or model.impute(data)."
)


class FinalizedMoments(NamedTuple):
    statistics: ColumnStatistics
    scatter: Array | None


def finalize_moments(
    moments: Moments, labels: Labels, checks: Checks, *, correlations: bool, repair: bool
) -> FinalizedMoments:
    """Apply the missing-value policy of `moments`, and require enough rows for a variance.

    Under ``missing="pairwise"``, `correlations` selects pairwise correlations instead of pairwise
    covariances, and `repair` makes the matrix positive semidefinite.
    """
    statistics, pairs = moments._statistics, moments._pairs
    if isinstance(statistics.n, int) and statistics.column_weight is None:
        return FinalizedMoments(statistics, moments._scatter)
    if moments._missing == "em" and (checks.traced or has_missing_values(statistics)):
        raise ValueError(EM_REQUIRES_ROWS)
    _require_enough_rows(statistics, moments._missing == "drop", checks)
    if pairs is None:
        return FinalizedMoments(statistics._replace(column_weight=None), moments._scatter)
    if moments._missing in ("mean", "em"):
        scatter = pairs.products + pairs.weight * (pairs.offset * pairs.offset.mT)
        return FinalizedMoments(statistics._replace(column_weight=None), scatter)

    if checks.traced:
        raise ValueError(
            f"missing='pairwise' {NOT_TRACEABLE} Pass missing='drop' or missing='mean'."
        )
    statistics = collapse_constant_columns(statistics) or statistics
    xp, both_vary = get_namespace(statistics.squares), outer_and(statistics.varies)
    has_overlap = (pairs.weight >= MIN_TOTAL_WEIGHT) | ~both_vary
    checks.require(
        xp.all(has_overlap, axis=-1),
        lambda batch_index: _make_no_overlap_error(has_overlap, batch_index, labels),
    )
    squares = safe_divide(statistics.squares, statistics.weight - 1) * (statistics.n - 1)
    if correlations:
        scatter = _compute_pairwise_correlations(pairs) * outer_product(safe_sqrt(squares))
    else:
        covariance = xp.where(both_vary, safe_divide(pairs.products, pairs.weight - 1), 0.0)
        scatter = covariance * outer_product((statistics.n - 1) ** 0.5)
    if repair:
        eps = float(xp.finfo(statistics.dtype).eps)
        scatter, min_eigenvalue = clip_to_psd(checks.fill_invalid(scatter, 0.0), eps)
        checks.add_notice(min_eigenvalue == 0, lambda: _warn_indefinite(min_eigenvalue))
    # Each pair has its own rows, so the row count does not bound the rank.
    row_count = max(statistics.row_count, len(labels) + 1)
    statistics = statistics._replace(squares=squares, row_count=row_count, column_weight=None)
    return FinalizedMoments(statistics, scatter)


def has_missing_values(statistics: ColumnStatistics) -> bool:
    """Return whether a value is missing from a column that is neither constant nor empty."""
    if statistics.column_weight is None:
        return False
    tolerance = 8 * float(get_namespace(statistics.shift).finfo(statistics.shift.dtype).eps)
    is_complete = statistics.column_weight >= statistics.n * (1 - tolerance)
    return not all_true(is_complete | ~statistics.varies)


def _require_enough_rows(statistics: ColumnStatistics, drops_rows: bool, checks: Checks) -> None:
    def make_error(batch_index: BatchIndex) -> Exception:
        if drops_rows and statistics.row_count < 2:
            return ValueError(
                f"At least 2 rows are required after `missing='drop'`; got {statistics.row_count}. "
                "Use `missing='em'` or `missing='pairwise'`, or exclude the columns with the "
                "most missing values."
            )
        total_weight = float(to_host(statistics.n)[batch_index][0])
        return ValueError(
            f"The rows have a total weight of {total_weight:g}, but at least 2 is required. "
            "Weights are frequencies: 3 means three copies of a row. Multiply proportions or "
            "probabilities by the sample size."
        )

    checks.require(statistics.n >= MIN_TOTAL_WEIGHT, make_error)
    if statistics.row_count < 2:
        checks.raise_if_invalid()
        raise ValueError(
            f"At least 2 rows with a positive weight are required; got {statistics.row_count}."
        )


def _make_no_overlap_error(
    has_overlap: Array, batch_index: BatchIndex, labels: Labels
) -> Exception:
    first, second = np.argwhere(~to_host(has_overlap)[batch_index])[0].tolist()
    return ValueError(
        f"Fewer than 2 rows have both column {labels[first]!r} and column {labels[second]!r}, so "
        "their correlation is undefined. Exclude one of them, or use `missing='em'`."
    )


def _compute_pairwise_correlations(pairs: PairwiseMoments) -> Array:
    """Return the correlations, with 0 if a column is constant wherever the other is observed."""
    xp = get_namespace(pairs.squares)
    eps = float(xp.finfo(pairs.squares.dtype).eps)
    max_variance = xp.max(safe_divide(pairs.squares, pairs.weight), axis=-1, keepdims=True)
    varies = pairs.squares > (16 * eps) ** 2 * pairs.weight * (pairs.offset**2 + max_variance)
    norms = xp.sqrt(xp.where(varies, pairs.squares, xp.inf))
    return pairs.products / (norms * norms.mT)


def _warn_indefinite(min_eigenvalue: Array) -> None:
    warn(
        f"The pairwise correlation matrix has an eigenvalue of {to_host(min_eigenvalue).min():.2g},"
        " so it is not positive semidefinite. Negative eigenvalues are set to zero, and the "
        "diagonal is restored. The other values of `missing` need no such repair.",
        IndefiniteMatrixWarning,
    )
