"""Sparse matrices, centered and scaled implicitly.

Cancellation can occur only in a column whose mean is far from zero, and such a column is nearly
dense, so it is centered explicitly. For the other columns, the contribution of the mean is
subtracted from each product afterwards.
"""

from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

from xpca._backends import dispatch
from xpca._backends.contract import PartialSums, ShiftScale, Standardizer, WeightedSums, Weights
from xpca._backends.cpu.elementwise import map_elementwise
from xpca._backends.portable import sparse
from xpca._backends.transfer import convert_array, convert_record
from xpca._core.dense import DenseMatrix
from xpca._core.moments.column_statistics import ColumnStatistics
from xpca._core.operator import (
    DenseOperator,
    StandardizedOperator,
    compute_operator_gain,
    compute_qr_r,
    merge_qr_r,
)
from xpca._core.scaling import Scaling, compute_shift_scale
from xpca._core.value_checks import Labels, RowLocator, find_nonfinite_error
from xpca._lib.array import Array, DType, cast, get_namespace, to_host
from xpca._lib.chunking import BLOCK_SIZE, split_range
from xpca._lib.threads import limit_blas_threads

# A mean within this many standard deviations of zero is subtracted implicitly, which loses the
# square of it in precision. By itemsize, for sums in float64: of cross-products, and of the
# iterative method, whose tolerance is far above the rounding error.
MAX_DEVIATIONS = 2
PRODUCTS_MAX_DEVIATIONS = {4: 2**10, 8: MAX_DEVIATIONS}
ITERATIVE_MAX_DEVIATIONS = {4: 2**10, 8: 2**5}
MAX_DEFERRED_UNIT = 2.0**200  # float64 sums of products in such units cannot overflow


class CenteredSparse(NamedTuple):
    """The weighted, centered matrix ``values * gain - outer(sqrt_weights, offset)``."""

    values: Any  # CSR, (n, m)
    sqrt_weights: Array  # (n,)
    offset: Array  # (m,)
    gain: Array  # (m,), ones unless the division by the column units was deferred


class _IterativeOperands(NamedTuple):
    values: Any  # CSR, (n, m)
    gain: Array  # (m,)
    dtype: DType  # of the products
    correction: tuple[Array, Array] | None  # (m, 2) and (2, m), whose product centers the result


class SparseMatrix(NamedTuple):
    """A CSR matrix with its row weights."""

    x: Any
    weights: Weights  # the NaN policy "drop" has been replaced by zero weights
    backend: dispatch.Backend
    is_offloaded: bool = False  # whether blocks of a host matrix are processed on the GPU

    @classmethod
    def create(
        cls, x: Any, weights: Weights, backend: dispatch.Backend, is_offloaded: bool = False
    ) -> "SparseMatrix":
        matrix = cls(x, weights, backend, is_offloaded)
        if weights.nan_policy != "drop":
            return matrix
        has_nan = convert_array((matrix.cuda or sparse).find_nan_rows(x), x.data)
        values = 1.0 if weights.values is None else weights.values
        values = get_namespace(x.data).where(has_nan, 0.0, values)
        return matrix._replace(weights=Weights(values, weights.factor, "omit"))

    @property
    def cuda(self) -> Any:
        """The module of CUDA operations, or None if they are not used for this matrix."""
        return dispatch.select_cuda_sparse(self.x, self.backend, self.is_offloaded)

    @property
    def kernel_name(self) -> str:
        """The name of the kernel that computes the column sums."""
        return "cuda" if self.cuda else self.select_kernel(dispatch.SPARSE_COLUMN_SUMS).name

    def select_kernel(self, kernels: Sequence[dispatch.Kernel]) -> dispatch.Kernel:
        return dispatch.select_kernel(kernels, self.x, self.backend)

    def as_dense_blocks(self) -> DenseMatrix:
        return DenseMatrix(self.x, None, self.weights, self.backend, self.is_offloaded)

    def build_operator(self, scaling: Scaling, total_variance: Array) -> StandardizedOperator:
        scaling = convert_record(scaling, self.x.data)
        total_variance = convert_array(total_variance, self.x.data)
        return (CudaSparseOperator if self.cuda else SparseOperator)(self, scaling, total_variance)

    def accumulate(self, shift_scale: ShiftScale | None) -> WeightedSums:
        """Return the column sums of the stored entries and the implicit zeros together."""
        (n, m), xp, weights = self.x.shape, get_namespace(self.x.data), self.weights
        shift_scale = shift_scale or ShiftScale(xp.zeros(m, dtype=self.x.dtype))
        if cuda := self.cuda:
            stored = cuda.compute_column_sums(self.x, shift_scale, weights)
            stored = convert_record(stored, self.x.data)
        else:
            stored = self.select_kernel(dispatch.SPARSE_COLUMN_SUMS).run(
                self.x, shift_scale, weights
            )
        if weights.values is None:
            total_weight, row_count = xp.asarray(float(n)), xp.asarray(n)
        else:
            total_weight = weights.values.sum() * weights.factor
            row_count = xp.count_nonzero(weights.values)
        has_zeros = stored.row_count < row_count  # a difference of weights would not be exact
        zero_weight = xp.where(has_zeros, xp.maximum(total_weight - stored.total_weight, 0), 0)
        z = xp.where(has_zeros, -cast(shift_scale.shift * shift_scale.inverse_unit, float), 0)
        sums = PartialSums(
            shift_scale=shift_scale,
            sum=stored.sums.sum + zero_weight * z,
            cross_products=stored.sums.cross_products + zero_weight * z * z,
            minimum=xp.where(has_zeros & (stored.sums.minimum > 0), 0, stored.sums.minimum),
            maximum=xp.where(has_zeros & (stored.sums.maximum < 0), 0, stored.sums.maximum),
        )
        return WeightedSums(sums, stored.column_weight + zero_weight, total_weight, row_count)

    def center(
        self, statistics: ColumnStatistics, max_deviations: float, *, sums_in_float64: bool = False
    ) -> CenteredSparse:
        """Center the matrix. It is copied only for weights, NaN or an explicit shift."""
        x, xp, weights = self.x, get_namespace(self.x.data), self.weights
        shift_scale, offset = compute_shift_scale(
            statistics, x.dtype, sparse=True, max_deviations=max_deviations
        )
        if weights.nan_policy == "omit":
            x = fill_missing(x, cast(statistics.mean, x.dtype))
        gain = xp.ones_like(offset)
        if sums_in_float64 and shift_scale.unit is not None:
            unit = cast(shift_scale.unit, float)
            if xp.all(
                (unit < MAX_DEFERRED_UNIT)
                & (unit > 1 / MAX_DEFERRED_UNIT)
                & (shift_scale.shift == 0)
            ):
                shift_scale, gain = shift_scale._replace(unit=None), 1 / unit
        x = sparse.apply_shift_scale(x, shift_scale)
        if weights.values is None:
            return CenteredSparse(x, xp.ones(x.shape[0]), offset, gain)
        sqrt_weights = xp.sqrt(weights.values * weights.factor)
        factors = cast(sqrt_weights, x.dtype)[sparse.get_row_indices(x)]
        x = sparse.replace_data(x, xp.where(factors > 0, x.data, 0) * factors)
        return CenteredSparse(x, sqrt_weights, offset, gain)

    def compute_scatter(self, statistics: ColumnStatistics) -> Array:
        """Return the cross-products about the mean, of shape (m, m)."""
        centered = self.center(
            statistics, PRODUCTS_MAX_DEVIATIONS[self.x.dtype.itemsize], sums_in_float64=True
        )
        gain, mean = centered.gain / self.weights.factor**0.5, centered.offset * statistics.n**0.5
        return map_elementwise(
            _scale_and_center,
            _compute_cross_products(centered.values, self.backend),
            gain[:, None],
            gain[None, :],
            mean[:, None],
            mean[None, :],
        )


class SparseOperator:
    """A `StandardizedOperator` on the sparse products of SciPy or CuPy."""

    def __init__(self, matrix: SparseMatrix, scaling: Scaling, total_variance: Array) -> None:
        self._matrix, self._statistics = matrix, scaling.statistics
        self._gain = compute_operator_gain(scaling, total_variance, matrix.weights.factor)
        self._kernel = matrix.select_kernel(dispatch.SPARSE_APPLY_COVARIANCE)

    def apply_covariance(self, vectors: Array) -> Array:
        vectors = convert_array(vectors, self._gain)
        operands = self._iterative_operands
        scaled_vectors = cast(vectors * operands.gain, operands.dtype)
        products = self._kernel.run(operands.values, scaled_vectors) * operands.gain
        if operands.correction is None:
            return products
        left, right = operands.correction
        with limit_blas_threads(4 * vectors.size):
            return products - (vectors @ left) @ right

    @cached_property
    def _iterative_operands(self) -> _IterativeOperands:
        xp, dtype, max_deviations = get_namespace(self._gain), self._matrix.x.dtype, MAX_DEVIATIONS
        # Products in the data's dtype are fastest, but float64 sums can make a copy unnecessary.
        shift_scale, _ = compute_shift_scale(self._statistics, dtype, sparse=True)
        needs_copy = shift_scale.unit is not None or bool(shift_scale.shift.any())
        sums_in_float64 = needs_copy and self._kernel.name == "numba"
        if sums_in_float64:
            dtype, max_deviations = xp.float64, ITERATIVE_MAX_DEVIATIONS[dtype.itemsize]
        centered = self._matrix.center(
            self._statistics, max_deviations, sums_in_float64=sums_in_float64
        )
        dtype = xp.result_type(dtype, self._statistics.dtype)  # for a chunk of a float64 stream
        values, sqrt_weights = centered.values, centered.sqrt_weights
        gain, mean, correction = centered.gain * self._gain, centered.offset * self._gain, None
        if mean.any():
            # `sums` differs from the total weight times the mean if this is one chunk of a stream.
            sums = sparse.left_multiply(values, sqrt_weights) * gain
            residual = sums - (sqrt_weights**2).sum() * mean
            correction = xp.stack([sums, mean]).T, xp.stack([mean, residual])
        return _IterativeOperands(values=values, gain=gain, dtype=dtype, correction=correction)

    @cached_property
    def _centered(self) -> CenteredSparse:
        return self._matrix.center(self._statistics, MAX_DEVIATIONS)

    @property
    def _mean(self) -> Array:
        return self._centered.offset * self._gain

    def compute_qr_r(self) -> Array:
        return _compute_qr_r(self._scale_values(), self._centered.sqrt_weights, self._mean)

    def compute_transposed_qr_r(self) -> Array:
        transposed = self._scale_values().T.tocsr()
        return _compute_qr_r(transposed, self._mean, self._centered.sqrt_weights)

    def compute_gram(self) -> Array:
        scaled, sqrt_weights, mean = self._scale_values(), self._centered.sqrt_weights, self._mean
        half = (scaled @ mean - sqrt_weights * (mean @ mean / 2))[:, None] * sqrt_weights
        return _compute_cross_products(scaled.T.tocsr(), self._matrix.backend) - (half + half.T)

    def left_multiply(self, left: Array) -> Array:
        products = (self._centered.values.T @ left.T).T * self._gain
        return products - (left @ self._centered.sqrt_weights)[:, None] * self._mean

    def _scale_values(self) -> Any:
        values = self._centered.values
        return sparse.replace_data(values, values.data * self._gain[values.indices])


class CudaSparseOperator(DenseOperator):
    """Applies the covariance with the sparse CUDA kernels, and expands blocks for the rest."""

    def __init__(self, matrix: SparseMatrix, scaling: Scaling, total_variance: Array) -> None:
        super().__init__(matrix.as_dense_blocks(), scaling, total_variance)
        statistics = scaling.statistics
        shift_scale, offset = compute_shift_scale(statistics, matrix.x.dtype, sparse=True)
        squares = statistics.squares + statistics.n * offset * offset
        self._cuda = matrix.cuda
        self._sparse_standardizer = Standardizer(shift_scale, offset, self._gain)
        self._column_norms = get_namespace(squares).sqrt(squares * matrix.weights.factor)
        self._nan_values = statistics.mean if matrix.weights.nan_policy == "omit" else None

    def apply_covariance(self, vectors: Array) -> Array:
        product = self._cuda.apply_covariance(
            self._matrix.x,
            self._sparse_standardizer,
            self._sqrt_weights,
            vectors,
            self._column_norms,
            self._nan_values,
        )
        return convert_array(product, self._output_template)


def _compute_cross_products(x: Any, backend: dispatch.Backend) -> Array:
    return dispatch.select_kernel(dispatch.SPARSE_CROSS_PRODUCTS, x, backend).run(x)


def _scale_and_center(
    products: Array, row_gain: Array, column_gain: Array, row_mean: Array, column_mean: Array
) -> Array:
    products *= row_gain
    products *= column_gain
    products -= row_mean * column_mean
    return products


def _compute_qr_r(x: Any, left: Array, right: Array) -> Array:
    """Return the factor R of ``x - outer(left, right)``, from dense blocks of rows."""
    n, m = x.shape
    factors = (
        compute_qr_r(x[rows].toarray() - left[rows, None] * right)
        for rows in split_range(n, size=max(BLOCK_SIZE // m, 4 * m))
    )
    return reduce(merge_qr_r, factors)


def fill_missing(x: Any, mean: Array) -> Any:
    """Return the CSR matrix `x` with each NaN replaced by its column's entry of `mean`."""
    xp = get_namespace(x.data)
    is_nan = xp.isnan(x.data)
    return sparse.replace_data(x, xp.where(is_nan, mean[x.indices], x.data)) if is_nan.any() else x


def find_sparse_nonfinite_error(
    x: Any, labels: Labels, locate_row: RowLocator, weights: Array | None, *, allow_nan: bool
) -> ValueError | None:
    """Return an error for the first infinite entry or, unless `allow_nan`, the first NaN."""
    xp = get_namespace(x.data)
    rows = sparse.get_row_indices(x)[xp.isinf(x.data) if allow_nan else ~xp.isfinite(x.data)]
    if weights is not None:
        rows = rows[weights[rows] > 0]
    if not rows.size:
        return None
    row = int(to_host(rows[0]))
    return find_nonfinite_error(
        x[row : row + 1].toarray(),
        labels,
        locate_row=lambda _: locate_row(row),
        allow_nan=allow_nan,
    )
