"""Per-column statistics, and how they merge."""

from typing import NamedTuple

from xpca._lib.array import (
    Array,
    DType,
    cast,
    floor_power_of_two,
    get_namespace,
    is_known_true,
    safe_divide,
    to_host,
)
from xpca._lib.tracing import detach, is_traced, is_tracked

# A column whose range is at most this many eps times its magnitude varies only by rounding.
CONSTANT_RANGE_ULPS = 16


class ColumnStatistics(NamedTuple):
    """The weight, mean, sum of squares and extremes of each column. Every array is (..., m).

    The mean is ``shift + offset * unit``. The two terms keep the low bits that one float would
    lose: at a mean of 1e12, those bits are all that distinguishes the rows.
    """

    n: int | Array  # total row weight; an array, equal across columns, unless it is a plain count
    row_count: int  # rows with a positive weight; for a batch, the largest count
    shift: Array
    offset: Array
    unit: Array | None  # powers of two that keep the squares in range; None if all are 1
    squares: Array  # sum of squares about the mean, in units; NaN after a non-finite value
    # The extremes are in the dtype of results, and all other arrays in the device's widest float.
    # They are NaN if unknown, and (inf, -inf) for a column with no observed value.
    minimum: Array
    maximum: Array
    column_weight: Array | None = None  # weight of the observed values, if some are missing

    @property
    def dtype(self) -> DType:
        return self.minimum.dtype

    @property
    def mean(self) -> Array:
        return self.shift + self.from_units(self.offset)

    @property
    def varies(self) -> Array:
        """Which columns are neither constant nor empty."""
        return ~(self.minimum >= self.maximum)

    @property
    def is_empty(self) -> Array:
        """Which columns have no observed value."""
        return self.minimum > self.maximum

    @property
    def weight(self) -> int | Array:
        """The total weight behind each column's mean and sum of squares."""
        return self.n if self.column_weight is None else self.column_weight

    @property
    def rank(self) -> int:
        """The maximum number of nonzero eigenvalues."""
        return min(self.row_count - 1, int(self.minimum.shape[-1]))

    @property
    def n_samples(self) -> int | float | Array:
        if isinstance(self.n, int):
            return self.n
        if self.n.ndim > 1 or is_traced(self.n):
            return self.n[..., 0]
        total = float(to_host(self.n)[0])
        return int(total) if total.is_integer() else total

    def from_units(self, values: Array) -> Array:
        return values if self.unit is None else values * self.unit

    def to_units(self, values: Array) -> Array:
        values = cast(values, self.shift.dtype)
        return values if self.unit is None else values / self.unit


class MergedStatistics(NamedTuple):
    """The statistics of two sets of rows, and the terms that merging cross-products requires."""

    statistics: ColumnStatistics
    unit_ratios: tuple[Array, Array] | None  # each side's unit over the merged unit, if not all 1
    mean_difference: Array  # the right mean minus the left mean, in the merged unit
    right_fraction: float | Array  # the right side's fraction of the total weight


def collapse_constant_columns(statistics: ColumnStatistics) -> ColumnStatistics | None:
    """Set the range and variance to zero in columns that vary only by rounding.

    Returns None if every column is known to vary. Extremes that the widest float holds as exact
    integers are exempt: integer data has no rounding error, whatever its magnitude.
    """
    minimum, maximum = statistics.minimum, statistics.maximum
    xp = get_namespace(minimum)
    eps = float(xp.finfo(minimum.dtype).eps)
    spread, magnitude = maximum - minimum, xp.abs(maximum)
    tolerance = (CONSTANT_RANGE_ULPS * eps) * magnitude
    if is_known_true(spread > tolerance):
        return None
    is_noise = (spread > 0) & (spread <= tolerance) & xp.isfinite(spread)
    if minimum.dtype == statistics.shift.dtype:
        is_integer = (minimum == xp.floor(minimum)) & (maximum == xp.floor(maximum))
        is_noise = is_noise & ~(is_integer & (magnitude <= 2 / eps))
    return statistics._replace(
        squares=xp.where(is_noise, 0.0, statistics.squares),
        minimum=xp.where(is_noise, maximum, minimum),
    )


def merge_column_statistics(left: ColumnStatistics, right: ColumnStatistics) -> MergedStatistics:
    """Combine the statistics of two disjoint sets of rows (Chan's parallel update)."""
    xp = get_namespace(left.shift)
    minimum = xp.minimum(left.minimum, right.minimum)
    maximum = xp.maximum(left.maximum, right.maximum)
    unit, ratios = _choose_common_unit(left, right, minimum, maximum)
    left_shift, right_shift = left.shift, cast(right.shift, left.shift.dtype)
    left_offset, right_offset = left.offset, right.offset
    if ratios is None:
        squares = left.squares + right.squares
    else:
        left_ratio, right_ratio = ratios
        left_offset, right_offset = left_offset * left_ratio, right_offset * right_ratio
        squares = left.squares * left_ratio * left_ratio + right.squares * right_ratio * right_ratio
    if not isinstance(left.weight, int):  # a side without values takes the mean of the other
        left_shift = xp.where(left.weight > 0, left_shift, right_shift)
        left_offset = xp.where(left.weight > 0, left_offset, right_offset)
    if not isinstance(right.weight, int):
        right_shift = xp.where(right.weight > 0, right_shift, left_shift)
        right_offset = xp.where(right.weight > 0, right_offset, left_offset)
    if unit is not None:
        left_shift, right_shift = left_shift / unit, right_shift / unit
    mean_difference = (right_shift - left_shift) + (right_offset - left_offset)
    weight = left.weight + right.weight
    right_fraction = safe_divide(right.weight, weight)
    squares = squares + mean_difference * mean_difference * (left.weight * right_fraction)

    # Move the shift to the new mean, and keep its exact rounding error in the offset.
    offset = left_offset + mean_difference * right_fraction
    shift = left_shift + offset if unit is None else (left_shift + offset) * unit
    offset = offset - ((shift if unit is None else shift / unit) - left_shift)
    is_complete = left.column_weight is None and right.column_weight is None
    statistics = ColumnStatistics(
        n=left.n + right.n,
        row_count=left.row_count + right.row_count,
        shift=shift,
        offset=offset,
        unit=unit,
        squares=squares,
        minimum=minimum,
        maximum=maximum,
        column_weight=None if is_complete else weight,
    )
    return MergedStatistics(statistics, ratios, mean_difference, right_fraction)


def limit_extremes(statistics: ColumnStatistics) -> ColumnStatistics:
    """Clip the extremes to within ``1 / eps`` standard deviations of the mean.

    By Chebyshev's inequality, the rows beyond have less than ``eps**2`` of the weight. Under
    repeated decay, their extremes would otherwise keep determining the unit and whether a column
    varies, until its sum of squares underflowed.
    """
    xp, dtype = get_namespace(statistics.shift), statistics.dtype
    deviation = xp.sqrt(xp.abs(detach(safe_divide(statistics.squares, statistics.weight))))
    radius = statistics.from_units(deviation / float(xp.finfo(dtype).eps))
    mean, minimum, maximum = detach(statistics.mean), statistics.minimum, statistics.maximum
    lower, upper = cast(mean - radius, dtype), cast(mean + radius, dtype)
    return statistics._replace(
        minimum=xp.where(lower > minimum, xp.minimum(lower, maximum), minimum),
        maximum=xp.where(upper < maximum, xp.maximum(upper, minimum), maximum),
    )


def mark_observed_columns(statistics: ColumnStatistics, is_observed: Array) -> ColumnStatistics:
    """Give extremes of 0 to the observed columns of batch elements whose rows were all dropped.

    `is_empty` then distinguishes them from columns with no observed value, as merging requires.
    """
    xp, is_marked = get_namespace(is_observed), is_observed & (statistics.n == 0)
    return statistics._replace(
        minimum=xp.where(is_marked, 0.0, statistics.minimum),
        maximum=xp.where(is_marked, 0.0, statistics.maximum),
    )


def compute_unit(minimum: Array, maximum: Array, dtype: DType) -> Array:
    """Return a power of two near the range of each column, or 1 if the range is zero."""
    xp = get_namespace(minimum)
    return xp.where(minimum < maximum, floor_power_of_two(maximum - minimum, dtype), 1.0)


def _choose_common_unit(
    left: ColumnStatistics, right: ColumnStatistics, minimum: Array, maximum: Array
) -> tuple[Array | None, tuple[Array, Array] | None]:
    """Return the merged unit and each side's unit relative to it, or None if 1 is adequate.

    The sides may be far apart or each constant, so the unit comes from the merged extremes.
    """
    xp, wide_dtype = get_namespace(minimum), left.shift.dtype
    if left.unit is None and right.unit is None:
        spread, max_spread = maximum - minimum, float(xp.finfo(minimum.dtype).max) ** 0.25
        if is_known_true((spread < max_spread) & ((spread > 1 / max_spread) | (spread <= 0))):
            return None, None
    unit = compute_unit(cast(minimum, wide_dtype), cast(maximum, wide_dtype), minimum.dtype)

    def compute_ratio(side: ColumnStatistics) -> Array:
        # The unit of a constant column is unrelated to its magnitude, and the ratio could
        # overflow. Its sums are zero, so the ratio matters only for their gradient.
        ratio = side.from_units(xp.ones_like(unit)) / unit
        max_ratio = float(xp.finfo(wide_dtype).max) ** 0.4 if is_tracked(side.offset) else 0.0
        return xp.where((side.minimum >= side.maximum) & (ratio > max_ratio), max_ratio, ratio)

    return unit, (compute_ratio(left), compute_ratio(right))
