"""Deferred data checks: an error for one matrix, or NaN results and one warning for a batch."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xpca._lib.array import (
    Array,
    get_device,
    get_namespace,
    is_known_true,
    is_numpy,
    is_on_host,
    to_host,
)
from xpca._lib.errors import InvalidMemberWarning, warn
from xpca._lib.tracing import is_traced

type BatchIndex = tuple[int, ...]
type ErrorFactory = Callable[[BatchIndex], Exception]


class _Requirement(NamedTuple):
    condition: Array  # (*batch_shape)
    make_error: ErrorFactory


class _Notice(NamedTuple):
    condition: Array
    emit_warning: Callable[[], None]


class Checks:
    """Conditions on the data, evaluated together with one device-to-host synchronization.

    Traced conditions cannot be evaluated, so their failures appear only in `valid`.

    Parameters
    ----------
    template : array
        Gives the namespace and device of the conditions.
    batch_shape : tuple of int
        Leading dimensions of the data; empty for one matrix.

    Attributes
    ----------
    valid : bool array of shape `batch_shape`
        Which batch elements have met every requirement so far.
    """

    def __init__(self, template: Array, batch_shape: tuple[int, ...]) -> None:
        self._xp, self._batch_shape = get_namespace(template), tuple(batch_shape)
        self._requirements: list[_Requirement] = []
        self._notices: list[_Notice] = []
        # The results of the last `evaluate`; `_is_all_valid` is None while they are out of date.
        self._is_all_valid: bool | None = None
        self._notice_results: list[int] = []
        self.valid: Array = np.True_
        if self._batch_shape or not is_numpy(template):
            self.valid = self._xp.ones(
                self._batch_shape, dtype=self._xp.bool, device=get_device(template)
            )

    @property
    def traced(self) -> bool:
        return is_traced(self.valid)

    def require(self, condition: Array, make_error: ErrorFactory) -> None:
        """Add a condition that each batch element, or each of its columns, must meet."""
        if is_known_true(condition):
            return
        if condition.ndim > len(self._batch_shape):
            condition = self._xp.all(condition, axis=-1)
        self._requirements.append(_Requirement(condition, make_error))
        self.valid, self._is_all_valid = self.valid & condition, None

    def add_notice(self, condition: Array, emit_warning: Callable[[], None]) -> None:
        """Add a condition whose failure is only a warning."""
        if not is_known_true(condition):
            self._notices.append(_Notice(condition, emit_warning))
            self._is_all_valid = None

    def evaluate(self, *scalars: Array | int) -> list[int]:
        """Return `scalars` as integers, and evaluate the conditions in the same synchronization.

        A traced scalar evaluates to 0.
        """
        xp, has_conditions = self._xp, bool(self._requirements or self._notices)
        if not has_conditions and is_numpy(self.valid):
            self._is_all_valid = True
            return list(map(int, scalars))
        if self.traced:
            return [scalar if isinstance(scalar, int) else 0 for scalar in scalars]
        if not has_conditions:
            self._is_all_valid = True
            return self._read_integers(list(scalars))
        masks = [self.valid, *(notice.condition for notice in self._notices)]
        results = self._read_integers([*map(xp.all, masks), *scalars])
        self._is_all_valid, self._notice_results = bool(results[0]), results[1 : len(masks)]
        return results[len(masks) :]

    def fill_invalid(self, values: Array, fill_value: float = np.nan) -> Array:
        """Replace the `values` (*batch_shape, ...) of the batch elements that have failed."""
        if not self._requirements or self._is_all_valid:
            return values
        new_axes = [None] * (values.ndim - len(self._batch_shape))
        return self._xp.where(self.valid[(..., *new_axes)], values, fill_value)

    def report(self) -> None:
        """Raise or warn for every condition that has failed."""
        if self._is_all_valid is None:
            self.evaluate()
        if self.traced:
            return
        if not self._is_all_valid:
            self._report_failures()
        for is_met, notice in zip(self._notice_results, self._notices, strict=True):
            if not is_met:
                notice.emit_warning()

    def raise_if_invalid(self, *, synchronize: bool = True) -> None:
        """Raise the error of an unbatched matrix now, before expensive work starts.

        Without `synchronize`, conditions on a GPU are not evaluated.
        """
        if not self._requirements or self._batch_shape or self.traced:
            return
        if (synchronize or is_on_host(self.valid)) and not to_host(self.valid):
            self._report_failures()

    def _read_integers(self, scalars: list[Array | int]) -> list[int]:
        xp, arrays = self._xp, [scalar for scalar in scalars if not isinstance(scalar, int)]
        if arrays and not is_on_host(self.valid):
            arrays = list(to_host(xp.stack([xp.astype(array, xp.int32) for array in arrays])))
        values = iter(arrays)
        return [scalar if isinstance(scalar, int) else int(next(values)) for scalar in scalars]

    def _report_failures(self) -> None:
        failed_indices = np.argwhere(~to_host(self.valid))
        batch_index = tuple(failed_indices[0].tolist())
        error = next(
            requirement.make_error(batch_index)
            for requirement in self._requirements
            if not to_host(requirement.condition)[batch_index]
        )
        if not self._batch_shape:
            raise error
        warn(
            f"{len(failed_indices):,} of {np.prod(self._batch_shape):,} batch elements are "
            f"invalid and have NaN results. The first is element {list(batch_index)}: {error}",
            InvalidMemberWarning,
        )


def find_first_false(condition: Array, batch_index: BatchIndex) -> int:
    """Return the first column of a batch element at which `condition` (..., m) is False."""
    return int(np.argmin(to_host(condition[(*batch_index, ...)])))
