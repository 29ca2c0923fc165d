"""Moments of each pair of columns over the rows in which both are observed."""

from typing import NamedTuple

import numpy as np

from xpca._backends.contract import PartialSums, ShiftScale
from xpca._core.dense import DenseMatrix
from xpca._core.moments.column_statistics import ColumnStatistics, MergedStatistics
from xpca._lib.array import (
    Array,
    cast,
    get_device,
    get_namespace,
    safe_divide,
    take_columns,
    to_host,
)
from xpca._lib.tracing import is_traced

# A pair's sum of squares is a difference, in which at most this fraction of the digits may cancel.
MAX_CANCELED_FRACTION = 0.2


class PairwiseMoments(NamedTuple):
    """Arrays (..., m, m). Entry (i, j) is over the rows with both columns, in the units of i."""

    weight: Array
    offset: Array  # the mean of column i in those rows, minus its overall mean
    squares: Array  # the sum of squares of column i about its mean in those rows
    products: Array  # the cross-product of both columns about their means in those rows

    @classmethod
    def from_complete_data(cls, statistics: ColumnStatistics, scatter: Array) -> "PairwiseMoments":
        zeros = get_namespace(scatter).zeros_like(scatter)
        weight = statistics.n if isinstance(statistics.n, int) else statistics.n[..., None]
        return cls(
            weight=zeros + weight,
            offset=zeros,
            squares=zeros + statistics.squares[..., None],
            products=scatter,
        )

    def scale_weights(self, factor: float | Array) -> "PairwiseMoments":
        return self._replace(
            weight=self.weight * factor,
            squares=self.squares * factor,
            products=self.products * factor,
        )


def compute_pairwise_moments(
    matrix: DenseMatrix, sums: PartialSums, statistics: ColumnStatistics
) -> PairwiseMoments:
    """Complete `sums`, in which missing values counted as the shift, with a second pass."""
    xp, pair_sums = get_namespace(sums.sum), matrix.compute_pair_sums(sums.shift_scale)
    eps, wide_eps = float(xp.finfo(statistics.dtype).eps), float(xp.finfo(sums.sum.dtype).eps)
    # Kernels get the weights by subtraction, which leaves rounding error where a pair has no rows.
    weight = (pair_sums.weight + pair_sums.weight.mT) / 2
    has_rows = weight > 64 * wide_eps * xp.max(pair_sums.weight, axis=(-2, -1), keepdims=True)
    weight, total = xp.where(has_rows, weight, 0.0), xp.where(has_rows, pair_sums.sum, 0.0)
    mean = safe_divide(total, weight)
    correction = (total * mean.mT + total.mT * mean) / 2
    pairs = PairwiseMoments(
        weight=weight,
        offset=mean,
        squares=xp.where(has_rows, pair_sums.squares - total * mean, 0.0),
        products=xp.where(has_rows, sums.cross_products - correction, 0.0),
    )

    error = eps * pair_sums.squares + wide_eps * sums.squares[..., None]
    is_inaccurate = has_rows & (pairs.squares < error / eps ** (1 - MAX_CANCELED_FRACTION))
    if not is_traced(is_inaccurate):  # a trace allows only missing="mean", which is unaffected
        is_inaccurate = to_host(is_inaccurate | is_inaccurate.mT)
        needs_retry = np.logical_or.reduce(is_inaccurate.reshape(-1, matrix.m, matrix.m))
        if needs_retry.any():
            pairs = _recompute_pairs(matrix, sums.shift_scale, pairs, needs_retry)
    offset = xp.where(has_rows, pairs.offset - statistics.offset[..., None], 0.0)
    return pairs._replace(offset=offset).scale_weights(1 / matrix.weights.factor)


def merge_pairwise_moments(
    left: PairwiseMoments, right: PairwiseMoments, merged: MergedStatistics
) -> PairwiseMoments:
    if merged.unit_ratios:
        left_ratio, right_ratio = merged.unit_ratios
        left, right = _convert_units(left, left_ratio), _convert_units(right, right_ratio)
    weight = left.weight + right.weight
    right_fraction = safe_divide(right.weight, weight)
    left_offset = left.offset - (merged.mean_difference * merged.right_fraction)[..., None]
    mean_difference = merged.mean_difference[..., None] + (right.offset - left.offset)
    correction = mean_difference * (left.weight * right_fraction) ** 0.5
    return PairwiseMoments(
        weight=weight,
        offset=left_offset + mean_difference * right_fraction,
        squares=left.squares + right.squares + correction * correction,
        products=left.products + right.products + correction * correction.mT,
    )


def _recompute_pairs(
    matrix: DenseMatrix, shift_scale: ShiftScale, pairs: PairwiseMoments, needs_retry: np.ndarray
) -> PairwiseMoments:
    """Recompute the pairs in the symmetric mask `needs_retry` (m, m) about their own means.

    An outlier in a row that a pair excludes can move the shift far from the mean of that pair.
    """
    xp, wide_dtype, m = get_namespace(pairs.offset), pairs.offset.dtype, matrix.m
    first_columns, second_columns = np.nonzero(needs_retry)
    flat_indices = first_columns * m + second_columns
    transposed_indices = np.searchsorted(flat_indices, second_columns * m + first_columns)
    host_matrix = matrix._replace(is_offloaded=False)
    inverse_unit = cast(shift_scale.inverse_unit, wide_dtype)
    shift = take_columns(cast(shift_scale.shift, wide_dtype) * inverse_unit, first_columns)

    def gather_pairs(values: Array) -> Array:
        return take_columns(xp.reshape(values, (*values.shape[:-2], m * m)), flat_indices)

    weight, mean = gather_pairs(pairs.weight), gather_pairs(pairs.offset)
    for _ in range(2):  # the first pass finds the means, and the second centers on them
        total = squares = products = 0.0
        center = shift + mean
        for rows in host_matrix.split_rows_for_copy(
            1, copied_fraction=max(len(flat_indices) / m, 1)
        ):
            block = cast(host_matrix.get_block(rows), wide_dtype) * inverse_unit[..., None, :]
            row_weights = matrix.weights.select_rows(rows).values
            if row_weights is None:
                row_weights = xp.ones_like(block[..., 0])
            row_weights = matrix.weights.factor * row_weights[..., None]
            z = take_columns(block, first_columns) - center[..., None, :]
            is_used = ~xp.isnan(z + take_columns(z, transposed_indices)) & (row_weights > 0)
            z = xp.where(is_used, z, 0.0)
            cross = z * take_columns(z, transposed_indices)
            total = total + xp.sum(row_weights * z, axis=-2)
            squares = squares + xp.sum(row_weights * z * z, axis=-2)
            products = products + xp.sum(row_weights * cross, axis=-2)
        offset = safe_divide(total, weight)
        mean = (center - shift) + offset

    source_indices = np.maximum(np.cumsum(needs_retry) - 1, 0)
    mask = xp.asarray(needs_retry, device=get_device(mean))

    def scatter_pairs(new: Array, old: Array) -> Array:
        return xp.where(mask, xp.reshape(take_columns(new, source_indices), old.shape), old)

    products = products - total * take_columns(offset, transposed_indices)
    return pairs._replace(
        offset=scatter_pairs(mean, pairs.offset),
        squares=scatter_pairs(squares - total * offset, pairs.squares),
        products=scatter_pairs(products, pairs.products),
    )


def _convert_units(pairs: PairwiseMoments, unit_ratio: Array) -> PairwiseMoments:
    ratio = unit_ratio[..., None]
    return pairs._replace(
        offset=pairs.offset * ratio,
        squares=pairs.squares * ratio * ratio,
        products=pairs.products * (ratio * ratio.mT),
    )
