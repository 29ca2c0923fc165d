"""Products with the standardized matrix Z, which is never stored in full.

Z is centered, scaled, weighted and normalized: ``Z.T @ Z`` is the covariance divided by its trace.
"""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Protocol

from xpca._backends import dispatch
from xpca._backends.card import ceil_divide, round_up
from xpca._backends.contract import Standardizer
from xpca._backends.transfer import convert_array
from xpca._core.dense import DenseMatrix, slice_record
from xpca._core.scaling import Scaling, compute_shift_scale
from xpca._lib.array import (
    Array,
    DType,
    cast,
    get_namespace,
    get_widest_float,
    get_working_dtype,
    is_numpy,
    is_on_host,
    safe_sqrt,
)
from xpca._lib.chunking import BLOCK_SIZE, DEVICE_BLOCK_SIZE, split_range
from xpca._lib.parallel import map_ordered, map_sum
from xpca._lib.tracing import is_tracked

FUSED_MAX_VECTORS = 32  # above this, BLAS on a standardized copy is faster than the fused kernel
_ALL = slice(None)


class StandardizedOperator(Protocol):
    """Results have the widest float, on the device of the scaling.

    Streams implement only the first two methods.
    """

    def apply_covariance(self, vectors: Array) -> Array:
        """Return ``vectors @ Z.T @ Z`` for `vectors` (b, m)."""

    def compute_qr_r(self) -> Array:
        """Return the factor R of a QR factorization of Z."""

    def compute_transposed_qr_r(self) -> Array:
        """Return the factor R of a QR factorization of ``Z.T``."""

    def compute_gram(self) -> Array:
        """Return ``Z @ Z.T``."""

    def left_multiply(self, left: Array) -> Array:
        """Return ``left @ Z`` for `left` (..., k, n)."""


def compute_operator_gain(scaling: Scaling, total_variance: Array, weight_factor: float) -> Array:
    """Return the column gains of Z, for rows whose weights were multiplied by `weight_factor`."""
    degrees_of_freedom = (scaling.statistics.n - 1) * weight_factor
    total_deviation = get_namespace(total_variance).sqrt(total_variance)
    return scaling.gain / total_deviation[..., None] / degrees_of_freedom**0.5


def compute_qr_r(z: Array) -> Array:
    """Return the factor R of a QR factorization."""
    xp = get_namespace(z)
    return xp.linalg.qr(z, mode="r") if is_numpy(z) else xp.linalg.qr(z)[1]


def merge_qr_r(a: Array, b: Array) -> Array:
    """Return the factor R of two blocks of rows together, given that of each."""
    return compute_qr_r(get_namespace(a).concat([a, b], axis=-2))


class DenseOperator:
    """A `StandardizedOperator` that standardizes dense blocks of rows or of columns."""

    def __init__(self, matrix: DenseMatrix, scaling: Scaling, total_variance: Array) -> None:
        self._matrix = matrix = matrix.mask_incomplete_rows(scaling.statistics.is_empty)
        self._scaling = scaling
        self._output_template = total_variance
        weights = matrix.weights
        self._sqrt_weights = None
        if weights.values is not None:
            self._sqrt_weights = safe_sqrt(weights.values * weights.factor)
        self._gain = compute_operator_gain(scaling, total_variance, weights.factor)
        self._standardizer = self._build_standardizer(scaling.statistics.dtype)
        # Blocks are processed in parallel if this is a NumPy array.
        self._block_template = None if matrix.is_offloaded else matrix.template

    def apply_covariance(self, vectors: Array) -> Array:
        def apply_to_block(rows: slice) -> Array:
            block = self._matrix.get_block(rows)
            dtype = convert_array(self._standardizer.gain[..., :0], block).dtype
            if get_working_dtype(block) != dtype:  # a float32 chunk of a float64 stream
                block = cast(block, dtype)
            sqrt_weights = slice_record(self._sqrt_weights, rows)
            return self._matrix.run(
                dispatch.APPLY_COVARIANCE, block, self._standardizer, sqrt_weights, vectors
            )

        row_slices = self._matrix.split_rows(4 * vectors.shape[0])
        return convert_array(map_sum(apply_to_block, row_slices, None), self._output_template)

    def compute_qr_r(self) -> Array:
        standardizer, m = self._build_standardizer(self._output_template.dtype), self._matrix.m
        factors = self._map_blocks(
            lambda rows: compute_qr_r(self._standardize(standardizer, rows=rows)),
            self._matrix.split_rows_for_copy(4 * m, m / self._matrix.x.shape[-1]),
            self._estimate_bytes(m, 4 * m),
        )
        return convert_array(reduce(merge_qr_r, factors), self._output_template)

    def compute_transposed_qr_r(self) -> Array:
        standardizer = self._build_standardizer(self._output_template.dtype)
        n = self._matrix.x.shape[-2]
        factors = self._map_blocks(
            lambda columns: compute_qr_r(self._standardize(standardizer, columns=columns).mT),
            self._split_columns(4 * n),
            self._estimate_bytes(n, 4 * n),
        )
        return convert_array(reduce(merge_qr_r, factors), self._output_template)

    def compute_gram(self) -> Array:
        def multiply_block(columns: slice) -> Array:
            z = self._standardize(self._standardizer, columns=columns)
            return dispatch.compute_cross_products(z.mT, self._matrix.backend)

        n = self._matrix.x.shape[-2]
        min_columns = min(4 * n, 4096)
        gram = map_sum(
            multiply_block,
            self._split_columns(min_columns),
            self._block_template,
            self._estimate_bytes(n, min_columns),
        )
        return convert_array(gram, self._output_template)

    def left_multiply(self, left: Array) -> Array:
        matrix = self._matrix
        uses_copy = is_numpy(matrix.x) and (left.ndim > 2 or left.shape[0] > FUSED_MAX_VECTORS)

        def multiply_block(columns: slice) -> Array:
            if uses_copy and not matrix.is_offloaded:
                z = self._standardize(self._standardizer, columns=columns)
                return cast(dispatch.multiply_matrices(cast(left, z.dtype), z), get_widest_float(z))
            block = matrix.get_block(columns=columns)
            standardizer = slice_record(self._standardizer, columns)
            return matrix.run(dispatch.LEFT_MULTIPLY, block, standardizer, self._sqrt_weights, left)

        # The fused CPU kernel copies nothing, and is faster on long stretches of each row.
        is_fused = (
            is_numpy(matrix.x)
            and not (uses_copy or matrix.selected or matrix.is_offloaded)
            and matrix.select_kernel(dispatch.LEFT_MULTIPLY).name == "numba"
        )
        column_slices = self._split_columns(8192 if is_fused else 256)
        block_bytes = self._estimate_bytes(left.shape[-1], 256)
        parts = list(self._map_blocks(multiply_block, column_slices, block_bytes))
        product = parts[0] if len(parts) == 1 else get_namespace(parts[0]).concat(parts, axis=-1)
        return convert_array(product, self._output_template)

    def _build_standardizer(self, dtype: DType) -> Standardizer:
        shift_scale, offset = compute_shift_scale(self._scaling.statistics, dtype)
        return Standardizer(shift_scale, cast(offset, dtype), cast(self._gain, dtype))

    def _standardize(
        self, standardizer: Standardizer, rows: slice = _ALL, columns: slice = _ALL
    ) -> Array:
        return self._matrix.run(
            dispatch.STANDARDIZE,
            self._matrix.get_block(rows, columns),
            slice_record(standardizer, columns),
            slice_record(self._sqrt_weights, rows),
        )

    def _split_columns(self, min_columns: int) -> list[slice]:
        matrix, shape = self._matrix, self._matrix.x.shape
        if is_tracked(matrix.template):
            return [slice(0, matrix.m)]
        is_on_cpu = is_on_host(matrix.template) and not matrix.is_offloaded
        block_size = BLOCK_SIZE if is_on_cpu else 4 * DEVICE_BLOCK_SIZE
        if len(shape) > 2:
            min_columns = max(shape[-2], 128)
        block_count = ceil_divide(matrix.m, max(block_size // math.prod(shape[:-1]), min_columns))
        if block_count > 4:
            block_count = round_up(block_count, 4)  # so that threads get equal shares
        return split_range(matrix.m, block_count)

    def _estimate_bytes(self, order: int, block_length: int) -> int:
        """Return the size of a square result of that `order` and of one block, in float64."""
        return 8 * math.prod(self._matrix.x.shape[:-2]) * order * (order + block_length)

    def _map_blocks(
        self, function: Callable[[slice], Array], slices: list[slice], block_bytes: int
    ) -> Iterator[Array]:
        item_bytes = max(block_bytes, 16 * BLOCK_SIZE)
        return map_ordered(function, slices, self._block_template, item_bytes)
