"""The arguments and results of every kernel.

``accumulate(x, shift_scale) -> PartialSums``
    `x` is (..., n, m), of any real dtype and layout. With ``shift_scale=None`` the kernel chooses
    a finite shift that is likely to be near the mean. The caller checks whether it was.
``accumulate_column_arrays(columns, shift_scale) -> PartialSums``
    The same for separate NumPy columns, each of shape (n,).
``eigh(a) -> EigenResult``
    `a` is (..., m, m), float32 or float64. Only the lower triangle is read.
``project(x, shift_scale, weights, bias) -> ProjectionResult``
    Computes ``shift_scale.apply(x) @ weights + bias`` for `weights` (..., m, k) and `bias`
    (..., k). Batch axes broadcast. For k = 1, equal rows give identical results at any position.
``accumulate_weighted(x, shift_scale, weights) -> WeightedSums``
    `accumulate` for rows with weights or missing values.
``compute_column_sums(x, shift_scale, weights) -> WeightedSums``
    The same with only the sums of squares as `cross_products`, in O(n m) time.
``compute_pair_sums(x, shift_scale, weights) -> PairSums``
    Sums for each pair of columns, over the rows in which both are observed.
``standardize(x, standardizer, sqrt_weights) -> Array``
    Returns ``z = standardizer.apply(x)``, with each row multiplied by its entry of `sqrt_weights`
    (..., n) if that is given.
``left_multiply(x, standardizer, sqrt_weights, left) -> Array``
    Returns ``left @ z`` for `left` (..., k, n), in the widest float.
``apply_covariance(x, standardizer, sqrt_weights, vectors) -> Array``
    Returns ``vectors @ z.T @ z`` for one matrix and `vectors` (b, m), in the widest float.

Sparse kernels take a CSR matrix of floats, without duplicate entries.

Kernels only compute. They neither raise nor warn about the values in the data.
"""

from typing import Literal, NamedTuple

from xpca._lib.array import Array, cast, get_diagonal, get_namespace, has_inexact_integers, is_numpy


class ShiftScale(NamedTuple):
    """The map ``(x - shift) / unit``, which is applied before any values are multiplied."""

    shift: Array  # (..., m), in the working dtype
    unit: Array | None = None  # (..., m), powers of two, so that division is exact; None for ones

    @property
    def inverse_unit(self) -> Array:
        """``1 / unit``, of shape (..., m)."""
        if self.unit is None:
            return get_namespace(self.shift).ones_like(self.shift)
        return 1 / self.unit

    def apply(self, rows: Array) -> Array:
        dtype = self.shift.dtype
        if not is_numpy(rows) and has_inexact_integers(rows):  # convert the low bits separately
            low_bits = cast(rows % 256, dtype) * self.inverse_unit[..., None, :]
            return self.apply(cast(rows // 256 * 256, dtype)) + low_bits
        rows, shift = cast(rows, dtype), self.shift[..., None, :]
        if self.unit is None:
            return rows - shift
        unit = self.unit[..., None, :]
        return rows / unit - shift / unit  # `rows - shift` could overflow


class PartialSums(NamedTuple):
    """Sums over the rows of ``z = shift_scale.apply(x)``, in the widest float of the device."""

    shift_scale: ShiftScale
    sum: Array  # (..., m)
    cross_products: Array  # (..., m, m); the diagonal is NaN for a column that contains NaN
    minimum: Array  # (..., m), of x, in the working dtype
    maximum: Array

    @property
    def has_products(self) -> bool:
        """Whether `cross_products` is a matrix, and not only the sums of squares."""
        return bool(self.cross_products.ndim > self.sum.ndim)

    @property
    def squares(self) -> Array:
        return get_diagonal(self.cross_products) if self.has_products else self.cross_products

    def merge(self, other: "PartialSums") -> "PartialSums":
        """Add the sums of further rows, which must have the same `shift_scale`."""
        xp = get_namespace(self.sum)
        return PartialSums(
            shift_scale=self.shift_scale,
            sum=self.sum + other.sum,
            cross_products=self.cross_products + other.cross_products,
            minimum=xp.minimum(self.minimum, other.minimum),
            maximum=xp.maximum(self.maximum, other.maximum),
        )


class Weights(NamedTuple):
    """Row weights and the handling of NaN. The values in a row of weight 0 are ignored."""

    values: Array | None = None  # (..., n), in the widest float; None for ones
    factor: float = 1.0  # scales `values` to at most 1, so that no sum overflows
    # "propagate" NaN to the sums of its column, "drop" its row, or "omit" only the value.
    nan_policy: Literal["propagate", "drop", "omit"] = "propagate"

    def select_rows(self, rows: slice) -> "Weights":
        return self if self.values is None else self._replace(values=self.values[..., rows])


class WeightedSums(NamedTuple):
    sums: PartialSums  # a column without values has minimum +inf and maximum -inf
    column_weight: Array  # (..., m), total weight of the observed values in each column
    total_weight: Array  # (...), of all rows
    row_count: Array  # (...), rows with a positive weight

    def merge(self, other: "WeightedSums") -> "WeightedSums":
        return WeightedSums(
            sums=self.sums.merge(other.sums),
            column_weight=self.column_weight + other.column_weight,
            total_weight=self.total_weight + other.total_weight,
            row_count=self.row_count + other.row_count,
        )


class PairSums(NamedTuple):
    """Entry (i, j) of each (..., m, m) array sums column i over the rows that have both i and j."""

    weight: Array
    sum: Array
    squares: Array

    def merge(self, other: "PairSums") -> "PairSums":
        return PairSums(
            weight=self.weight + other.weight,
            sum=self.sum + other.sum,
            squares=self.squares + other.squares,
        )


class Standardizer(NamedTuple):
    """The map to centered, scaled variables. NaN becomes 0, which is the mean."""

    shift_scale: ShiftScale
    offset: Array  # (..., m), the mean of ``shift_scale.apply(x)``
    gain: Array  # (..., m)

    def apply(self, rows: Array) -> Array:
        z = (self.shift_scale.apply(rows) - self.offset[..., None, :]) * self.gain[..., None, :]
        xp = get_namespace(z)
        return xp.where(xp.isnan(z), 0.0, z)


class EigenResult(NamedTuple):
    values: Array  # (..., m), ascending
    vectors: Array  # (..., m, m), in columns
    converged: Array  # (...), False where a matrix is not finite or the solver did not converge


class ProjectionResult(NamedTuple):
    values: Array  # (..., n, k)
    # A boolean array of any shape, all true if `values` is finite. None on an accelerator, where
    # reading it would synchronize, and where every non-finite value is NaN.
    finite: Array | None
