"""Scale and negate variables, by transforming their moments instead of the data."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import array_api_compat as compat
import numpy as np

from xpca._backends.contract import ShiftScale
from xpca._backends.cpu.elementwise import map_elementwise
from xpca._backends.transfer import convert_array
from xpca._core.checks import BatchIndex, Checks, find_first_false
from xpca._core.moments.column_statistics import ColumnStatistics, collapse_constant_columns
from xpca._core.value_checks import Labels, warn_constant_columns
from xpca._lib.array import (
    Array,
    DType,
    asarray_like,
    cast,
    get_device,
    get_diagonal,
    get_namespace,
    is_numpy,
    safe_divide,
    safe_sqrt,
    to_host,
)
from xpca._lib.tracing import is_traced, is_tracked

type ScaleName = Literal["zscore", "center", "minmax", "mean", "none"]
type Scale = ScaleName | Sequence[float] | Array
SCALES: tuple[ScaleName, ...] = get_args(ScaleName.__value__)


class Scaling(NamedTuple):
    """The scaled variables are ``(x - statistics.mean) / statistics.unit * gain``."""

    statistics: ColumnStatistics
    divisor: Array  # (..., m), positive, in `statistics.unit`
    gain: Array  # (..., m), 1 / divisor; negative for negated columns and 0 for constant ones
    is_centered: bool = True  # False if `statistics` are about the origin, with a mean of zero


def compute_shift_scale(
    statistics: ColumnStatistics, dtype: DType, *, sparse: bool = False, max_deviations: float = 2
) -> tuple[ShiftScale, Array]:
    """Return the shift in `dtype` that is nearest the mean, and the remaining offset in units.

    For `sparse` data, the shift is zero wherever the mean is within `max_deviations` standard
    deviations of it.
    """
    xp, mean = get_namespace(statistics.shift), statistics.mean
    if sparse:
        deviation = xp.sqrt(safe_divide(statistics.squares, statistics.weight))
        mean = xp.where(xp.abs(statistics.to_units(mean)) > max_deviations * deviation, mean, 0.0)
    shift = cast(mean, dtype)
    offset = statistics.to_units(statistics.shift) - statistics.to_units(shift) + statistics.offset
    unit = None if statistics.unit is None else cast(statistics.unit, dtype)
    return ShiftScale(shift, unit), offset


def validate_scale(scale: Any, labels: Labels) -> ScaleName | Array:
    """Return a name in `SCALES` or m positive divisors, on the host unless they are tracked."""
    if isinstance(scale, str) and scale in SCALES:
        return SCALES[SCALES.index(scale)]
    m = len(labels)
    if hasattr(scale, "items") and isinstance(labels[0], str):  # a dict or a pandas Series
        divisors_by_name = {str(name): divisor for name, divisor in scale.items()}
        for label in labels:
            if label not in divisors_by_name:
                raise ValueError(f"`scale` has no entry for column {label!r}.")
        scale = [divisors_by_name[str(label)] for label in labels]
    if is_traced(scale) and tuple(scale.shape) == (m,):  # an invalid divisor clears `valid`
        xp = get_namespace(scale)
        return xp.where(xp.isfinite(scale) & (scale > 0), scale, xp.nan)
    divisors = to_host(scale) if compat.is_array_api_obj(scale) else np.asarray(scale)
    if divisors.shape != (m,) or divisors.dtype.kind not in "iuf":
        raise ValueError(
            f"scale must be one of {', '.join(map(repr, SCALES))}, or a number for each of the "
            f"{m} columns; got {scale!r}."
        )
    is_valid = np.isfinite(divisors) & (divisors > 0)
    if not is_valid.all():
        index = int(np.argmin(is_valid))
        raise ValueError(
            f"scale[{index}] is {divisors[index]}, but every scale must be positive and finite. "
            "To negate a column, list it in `flip`."
        )
    return scale if is_tracked(scale) else divisors.astype(np.float64)


def is_zscore(scale: Scale) -> bool:
    return isinstance(scale, str) and scale == "zscore"


def is_uncentered(scale: Scale) -> bool:
    return isinstance(scale, str) and scale == "none"


def compute_scaling(
    statistics: ColumnStatistics,
    scale: ScaleName | Array,
    negated_indices: Sequence[int],
    labels: Labels,
    checks: Checks,
) -> Scaling:
    """Compute the divisor and gain of each column. Constant and empty columns get a gain of 0."""
    collapsed = collapse_constant_columns(statistics)
    if collapsed is None:
        divisor = _compute_divisor(statistics, scale, labels, checks)
        gain = 1 / divisor
    else:
        statistics, xp, varies = collapsed, get_namespace(statistics.shift), collapsed.varies
        divisor = _compute_divisor(statistics, scale, labels, checks)
        checks.require(xp.any(varies, axis=-1), _make_all_constant_error)
        checks.add_notice(varies, lambda: warn_constant_columns(collapsed, labels, checks))
        ones = statistics.to_units(xp.ones_like(divisor))
        divisor = xp.where(varies | (divisor > 0), divisor, ones)
        gain = xp.where(varies, 1 / divisor, 0.0)
    if negated_indices:
        signs = np.ones(len(labels))
        signs[list(negated_indices)] = -1
        gain = gain * asarray_like(signs, gain)
    return Scaling(statistics, divisor, gain, is_centered=not is_uncentered(scale))


def compute_scaled_covariance(
    scatter: Array, scaling: Scaling, checks: Checks
) -> tuple[Array, Array]:
    """Return the covariance matrix (..., m, m) of the scaled variables, and its trace."""
    gain = scaling.gain * (scaling.statistics.n - 1) ** -0.5
    covariance = map_elementwise(
        lambda values, row_gain, column_gain: values * (row_gain * column_gain),
        scatter,
        gain[..., :, None],
        gain[..., None, :],
        dtype=gain.dtype,
    )
    return covariance, _sum_variances(get_diagonal(covariance), scaling.statistics.dtype, checks)


def compute_scaled_variances(scaling: Scaling, checks: Checks) -> tuple[Array, Array]:
    """Return the variances (..., m) of the scaled variables, and their sum."""
    statistics = scaling.statistics
    variances = statistics.squares / (statistics.n - 1) * scaling.gain * scaling.gain
    return variances, _sum_variances(variances, statistics.dtype, checks)


def clip_correlations(correlations: Array) -> Array:
    """Round diagonal entries, and correlations that rounding has moved outside [-1, 1].

    A NumPy array is modified.
    """
    if is_numpy(correlations):
        diagonal = np.einsum("...ii->...i", correlations)
        diagonal[...] = np.round(diagonal)
        return map_elementwise(lambda values: np.clip(values, -1, 1, out=values), correlations)
    xp, m = get_namespace(correlations), correlations.shape[-1]
    index = xp.arange(m, device=get_device(correlations))
    is_rounded = (index[:, None] == index) | (xp.abs(correlations) > 1)
    return xp.where(is_rounded, xp.round(correlations), correlations)


def apply_scaling(x: Array, scaling: Scaling, scale: ScaleName | Array) -> Array:
    """Return the scaled variables of `x` (..., n, m), the data that `scaling` was computed from.

    "minmax" maps each column to [0, 1], and "mean" divides without centering.
    """
    xp, statistics, factor = get_namespace(x), scaling.statistics, scaling.gain
    shift_scale, offset = compute_shift_scale(statistics, statistics.dtype)
    shift = shift_scale.shift
    is_centered = not (isinstance(scale, str) and scale in ("minmax", "mean"))
    if not is_centered:
        is_negated = scaling.gain < 0
        lower_end = xp.where(is_negated, statistics.maximum, statistics.minimum)
        shift = lower_end if scale == "minmax" else xp.zeros_like(lower_end)
        factor = xp.where(is_negated, -scaling.divisor, scaling.divisor)

    def scale_block(
        values: Array, offset: Array, factor: Array, shift: Array, unit: Array | None = None
    ) -> Array:
        z = ShiftScale(shift[..., 0, :], None if unit is None else unit[..., 0, :]).apply(values)
        if not is_centered:  # division, unlike a product, maps the end of a range exactly to 1
            return z / factor + 0.0  # adding zero converts -0.0 to 0.0
        z -= offset
        z *= factor
        return z

    operands = [
        cast(vector, statistics.dtype)[..., None, :]
        for vector in (offset, factor, shift, shift_scale.unit)
        if vector is not None
    ]
    return map_elementwise(scale_block, x, *operands, dtype=statistics.dtype)


def _compute_divisor(
    statistics: ColumnStatistics, scale: ScaleName | Array, labels: Labels, checks: Checks
) -> Array:
    xp, shift = get_namespace(statistics.shift), statistics.shift
    if not isinstance(scale, str):
        return statistics.to_units(xp.zeros_like(shift) + convert_array(scale, shift))
    if scale in ("center", "none"):
        return statistics.to_units(xp.ones_like(shift))
    if scale == "minmax":
        checks.require(~xp.isnan(statistics.minimum), _make_unknown_range_error)
        return statistics.to_units(statistics.maximum) - statistics.to_units(statistics.minimum)
    deviation = safe_sqrt(statistics.squares / (statistics.n - 1))
    if scale == "zscore":
        return deviation
    absolute_mean = xp.abs(statistics.to_units(shift) + statistics.offset)
    threshold = 16 * float(xp.finfo(statistics.dtype).eps) * deviation
    is_usable = ~statistics.varies | (absolute_mean > threshold)
    checks.require(
        is_usable,
        lambda batch_index: ValueError(
            f"Column {labels[find_first_false(is_usable, batch_index)]!r} has a mean of zero, to "
            "within rounding, so `scale='mean'` cannot divide by it. Use `scale='zscore'` or "
            "`scale='minmax'`."
        ),
    )
    return absolute_mean


def _sum_variances(variances: Array, dtype: DType, checks: Checks) -> Array:
    """Return the total variance, and require that `dtype` can represent it."""
    xp = get_namespace(variances)
    total, limits = xp.sum(variances, axis=-1), xp.finfo(dtype)
    checks.require(
        (total >= float(limits.smallest_normal)) & (total <= float(limits.max) / 2),
        lambda batch_index: ValueError(
            f"The variances of the scaled columns are beyond the range of float{limits.bits}. "
            "Use `scale='zscore'`, or change the units of the data"
            + (", or convert it to float64." if limits.bits == 32 else ".")
        ),
    )
    return total


def _make_all_constant_error(batch_index: BatchIndex) -> Exception:
    return ValueError("Every column is constant, so there is no variance to analyze.")


def _make_unknown_range_error(batch_index: BatchIndex) -> Exception:
    return ValueError(
        "`scale='minmax'` divides by the column ranges, but Moments.from_matrix has no ranges. "
        "Pass the ranges as `scale`."
    )
