"""The `Moments` class: mergeable sufficient statistics for PCA."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from xpca._backends.devices import device_context
from xpca._backends.frameworks.entry import entry_point
from xpca._backends.frameworks.pytrees import PyTree
from xpca._backends.transfer import (
    convert_array,
    convert_record,
    is_same_device,
    make_output_template,
)
from xpca._core.columns import Columns
from xpca._core.moments.column_statistics import (
    ColumnStatistics,
    limit_extremes,
    mark_observed_columns,
    merge_column_statistics,
)
from xpca._core.moments.from_matrix import parse_matrix
from xpca._core.moments.pairwise import PairwiseMoments, merge_pairwise_moments
from xpca._core.value_checks import format_labels
from xpca._core.weights import Missing
from xpca._lib.array import (
    Array,
    all_true,
    get_diagonal,
    get_namespace,
    map_arrays,
    outer_product,
    take_columns,
    to_host,
)
from xpca._lib.tracing import is_traced, is_tracked


@dataclass(frozen=True, eq=False, repr=False)
class Moments(PyTree):
    """The row count, means, cross-products and extremes of a matrix or a batch of matrices.

    Create one with `xpca.moments` or `Moments.from_matrix`. `fit`, `correlation` and `covariance`
    accept it in place of data.

    ``a + b`` gives the moments of the rows of both operands. ``a * factor`` multiplies the weight
    of every row by a non-negative number, as `sample_weight` would.

    Examples
    --------
    >>> old, new = xpca.moments([[0, 0], [2, 4]]), xpca.moments([[4, 2], [4, 8]])
    >>> (old + new).mean.tolist()
    [2.5, 3.5]
    >>> decayed = old * 0.5 + new
    >>> decayed.n_samples, decayed.mean.tolist()
    (3, [3.0, 4.0])
    """

    _statistics: ColumnStatistics
    # (..., m, m), cross-products about the mean, in `_statistics.unit`. None if `_pairs` is set,
    # and inside a fit whose method needs only the column statistics.
    _scatter: Array
    _columns: Columns
    _output_template: Array | None = None  # the caller's namespace and device, if they differ
    _pairs: PairwiseMoments | None = None  # set if values are missing
    _missing: Missing = "raise"

    __array_ufunc__ = None  # makes a NumPy scalar on the left of `*` defer to `__rmul__`

    @classmethod
    def from_matrix(
        cls, matrix: Any, n_samples: int, *, feature_names: Sequence[str] | None = None
    ) -> "Moments":
        """Create moments, with means of zero, from a correlation or covariance matrix.

        Parameters
        ----------
        matrix : array or dataframe of shape (n_features, n_features), or list of rows
            One triangle is sufficient, with zeros or NaN in the other. A list may omit the upper
            triangle.
        n_samples : int
            The number of rows from which the matrix was computed.
        feature_names : sequence of str, optional
            The names of the variables. The default is the column names of a dataframe.

        Returns
        -------
        Moments
            Moments whose `min` and `max` are NaN, as they are unknown.

        Raises
        ------
        ValueError
            If the matrix is not square, symmetric and finite, or implies a correlation beyond 1.

        Warns
        -----
        IndefiniteMatrixWarning
            If the matrix has negative eigenvalues. They are set to zero.

        Examples
        --------
        >>> moments = xpca.Moments.from_matrix([[1], [0.5, 1]], n_samples=100)
        >>> xpca.fit(moments).eigenvalues.round(2).tolist()
        [1.5, 0.5]
        """
        parsed = parse_matrix(matrix, n_samples, feature_names)
        covariance, zeros = parsed.covariance, np.zeros(len(parsed.covariance))
        scatter = covariance.astype(np.float64) * (parsed.row_count - 1)
        extremes = np.where(covariance.diagonal() > 0, np.nan, 0).astype(covariance.dtype)
        statistics = ColumnStatistics(
            n=parsed.row_count,
            row_count=parsed.row_count,
            shift=zeros,
            offset=zeros,
            unit=None,
            squares=get_diagonal(scatter),
            minimum=extremes,
            maximum=extremes,
        )
        template = make_output_template(parsed.template, zeros)
        return cls(statistics, scatter, parsed.columns, _output_template=template)

    @property
    @entry_point
    def n_samples(self) -> int | float | Array:
        """The number of rows, or their total weight; an array if batch elements can differ."""
        with device_context(self._output_array):
            return map_arrays(
                self._statistics.n_samples, partial(convert_array, like=self._output_template)
            )

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The names of the variables, or None if the data had no column names."""
        return self._columns.names

    @property
    @entry_point
    def mean(self) -> Array:
        """The mean of each column, of shape (..., n_features)."""
        with device_context(self._output_array):
            return self._export_array(self._statistics.mean)

    @property
    @entry_point
    def min(self) -> Array:
        """The minimum of each column, of shape (..., n_features)."""
        return self._export_array(self._statistics.minimum)

    @property
    @entry_point
    def max(self) -> Array:
        """The maximum of each column, of shape (..., n_features)."""
        return self._export_array(self._statistics.maximum)

    def __repr__(self) -> str:
        if not self._has_values:
            return "Moments(without values)"
        *batch_shape, m = self._statistics.minimum.shape
        fields = [f"n_features={m}"]
        if not batch_shape or isinstance(self._statistics.n, int):
            fields.insert(0, f"n_samples={self.n_samples}")
        if batch_shape:
            fields.append(f"batch_shape={tuple(batch_shape)}")
        return f"Moments({', '.join(fields)})"

    @entry_point
    def __add__(self, other: "Moments") -> "Moments":
        if not isinstance(other, Moments):
            return NotImplemented
        names, labels, other_labels = (
            self.feature_names,
            self._columns.labels,
            other._columns.labels,
        )
        if names and names != other_labels and set(names) == set(other_labels):
            other = other._select_columns(other._columns.select(names))
        elif list(labels) != list(other_labels):
            raise ValueError(
                f"Moments with different columns cannot be merged; got {format_labels(labels)} "
                f"and {format_labels(other_labels)}."
            )
        if self._statistics.minimum.shape != other._statistics.minimum.shape:
            raise ValueError(
                f"Batches with different shapes cannot be merged; got {self} and {other}."
            )
        with device_context(self._output_array):
            if is_same_device(self._stored_array, other._stored_array):
                return _merge_moments(self, other)
            if is_tracked(other._stored_array) and not is_tracked(self._stored_array):
                left = convert_record(replace(self, _output_template=None), other._stored_array)
                return _merge_moments(left, other)
            return _merge_moments(self, convert_record(other, self._stored_array))

    def __radd__(self, other: int) -> "Moments":
        """Support the built-in `sum`, which starts from 0."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    @entry_point
    def __mul__(self, factor: float) -> "Moments":
        if getattr(factor, "shape", None) == ():
            if is_tracked(factor):
                raise TypeError(
                    "The factor of a Moments cannot be traced or require a gradient. Pass a Python "
                    "float, or pass tracked weights to xpca.moments as `sample_weight`."
                )
            factor = to_host(factor).item()
        if not isinstance(factor, Real):
            return NotImplemented
        if not 0 <= factor < math.inf:
            raise ValueError(
                f"The factor of a Moments must be finite and not negative; got {factor!r}."
            )
        with device_context(self._output_array):
            if factor == 0:
                xp = get_namespace(self._stored_array)
                return _discard_rows(self, xp.ones_like(self._stored_array[..., :1], dtype=xp.bool))
            limited = replace(self, _statistics=limit_extremes(self._statistics))
            return scale_weights(limited, float(factor))

    def __rmul__(self, factor: float) -> "Moments":
        return self.__mul__(factor)

    @property
    def _stored_array(self) -> Array:
        return self._statistics.squares

    def _export_array(self, values: Array) -> Array:
        """Copy `values` to the dtype, namespace and device of the caller's data."""
        with device_context(self._output_array):
            values = get_namespace(values).astype(values, self._statistics.dtype)
            return convert_array(values, self._output_template)

    def _select_columns(self, columns: Columns) -> "Moments":
        """Return the moments of the variables that `columns` selects, in that order."""
        indices = self._columns.to_variable_indices(columns.indices, "columns")

        def take_submatrix(matrix: Array) -> Array:
            return take_columns(take_columns(matrix, indices).mT, indices).mT

        with device_context(self._output_array):
            return replace(
                self,
                _statistics=map_arrays(self._statistics, lambda row: take_columns(row, indices)),
                _scatter=map_arrays(self._scatter, take_submatrix),
                _pairs=map_arrays(self._pairs, take_submatrix),
                _columns=columns,
            )


def scale_weights(moments: Moments, factor: float | Array) -> Moments:
    """Multiply all row weights by a number, or by one number (..., 1) for each batch element."""
    statistics, pairs, scatter = moments._statistics, moments._pairs, moments._scatter
    xp, column_weight = get_namespace(statistics.squares), statistics.column_weight
    matrix_factor = factor if isinstance(factor, float) else factor[..., None]
    statistics = statistics._replace(
        n=(xp.zeros_like(statistics.squares) + statistics.n) * factor,
        squares=statistics.squares * factor,
        column_weight=None if column_weight is None else column_weight * factor,
    )
    return replace(
        moments,
        _statistics=statistics,
        _scatter=None if scatter is None else scatter * matrix_factor,
        _pairs=None if pairs is None else pairs.scale_weights(matrix_factor),
    )


def _discard_rows(moments: Moments, is_discarded: Array) -> Moments:
    """Remove all rows from the batch elements in `is_discarded` (..., 1)."""
    xp = get_namespace(is_discarded)
    moments = scale_weights(moments, xp.astype(~is_discarded, moments._stored_array.dtype))
    statistics = moments._statistics
    statistics = statistics._replace(
        minimum=xp.where(is_discarded, xp.inf, statistics.minimum),
        maximum=xp.where(is_discarded, -xp.inf, statistics.maximum),
    )
    if not is_traced(is_discarded) and all_true(is_discarded):
        statistics = statistics._replace(row_count=0)
    return replace(moments, _statistics=statistics)


def _merge_moments(left: Moments, right: Moments) -> Moments:
    missing = right._missing if left._missing == "raise" else left._missing
    if right._missing not in ("raise", missing):
        raise ValueError(
            f"Moments computed with missing={missing!r} and missing={right._missing!r} cannot be "
            "merged."
        )
    if missing == "drop" and not (is_traced(left._stored_array) or is_traced(right._stored_array)):
        return _merge_complete_rows(left, right)
    return _merge_rows(left, right, missing)


def _merge_complete_rows(left: Moments, right: Moments) -> Moments:
    """Merge under ``missing="drop"``, which ignores the columns that have no observed value.

    Each side has ignored its own empty columns. If the other side observes one of them, all rows
    of the first side are incomplete after all.
    """
    xp = get_namespace(left._stored_array)
    left_empty, right_empty = left._statistics.is_empty, right._statistics.is_empty
    if all_true((left_empty == right_empty) & (left._statistics.n > 0) & (right._statistics.n > 0)):
        return _merge_rows(left, right, "drop")
    is_empty = left_empty & right_empty

    def discard_incomplete_rows(side: Moments) -> Moments:
        is_incomplete = (side._statistics.is_empty & ~is_empty) | (side._statistics.n == 0)
        return _discard_rows(side, xp.any(is_incomplete, axis=-1, keepdims=True))

    merged = _merge_rows(discard_incomplete_rows(left), discard_incomplete_rows(right), "drop")
    return replace(merged, _statistics=mark_observed_columns(merged._statistics, ~is_empty))


def _merge_rows(left: Moments, right: Moments, missing: Missing) -> Moments:
    merged = merge_column_statistics(left._statistics, right._statistics)
    scatter = pairs = None
    if left._pairs or right._pairs:
        pairs = merge_pairwise_moments(_get_pairwise(left), _get_pairwise(right), merged)
    elif left._scatter is not None:
        if merged.unit_ratios:
            left_ratio, right_ratio = map(outer_product, merged.unit_ratios)
            scatter = left._scatter * left_ratio + right._scatter * right_ratio
        else:
            scatter = left._scatter + right._scatter
        weight = left._statistics.n * merged.right_fraction
        scatter += outer_product(merged.mean_difference * weight**0.5)
    return Moments(
        _statistics=merged.statistics,
        _scatter=scatter,
        _columns=left._columns,
        _output_template=left._output_template,
        _pairs=pairs,
        _missing=missing,
    )


def _get_pairwise(moments: Moments) -> PairwiseMoments:
    if moments._pairs:
        return moments._pairs
    return PairwiseMoments.from_complete_data(moments._statistics, moments._scatter)
