"""The interface between the data layer and its callers."""

__lazy_modules__ = ["xpca._lib.i18n"]

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from xpca._backends.devices import Device
from xpca._backends.dispatch import Backend
from xpca._core.checks import Checks
from xpca._core.columns import Columns
from xpca._core.moments.moments import Moments
from xpca._core.operator import StandardizedOperator
from xpca._core.scaling import Scaling
from xpca._data.table import Table
from xpca._lib.array import Array
from xpca._lib.i18n import Message
from xpca._lib.progress import ProgressCallback, ignore_progress


class ExecutionOptions(NamedTuple):
    """Options that affect where and how a pass runs, but not its result."""

    backend: Backend
    device: Device = None
    progress: ProgressCallback = ignore_progress


class MomentsResult(NamedTuple):
    """The moments of a source, and how they were computed."""

    moments: Moments
    checks: Checks  # invalid values found by the pass; the caller must report them
    kernel: str | None  # None if the moments were precomputed
    device: str


class Source(Protocol):
    """A dataset whose variables have been selected. Implementations inherit the defaults."""

    columns: Columns
    template: Array  # a dense array with the namespace, device, dtype and batch axes of the data
    row_count: int | None  # regardless of weights; None until the rows have been counted

    has_rows: bool = True  # False for precomputed moments
    is_in_memory: bool = False  # whether the rows are already one `Table`
    is_reiterable: bool = True  # whether more than one pass is possible
    read_cost: float = 0.0  # approximate nanoseconds to load one value into memory

    paths: Sequence[Path] = ()  # the files that hold the data
    labels: tuple[str, ...] = ()  # the column names of `Table.row_labels`
    has_text_labels: bool = False  # whether row labels are unparsed text, as in a CSV file

    @property
    def estimated_row_count(self) -> float:
        """`row_count` or an estimate of it; infinity if there is neither."""
        return math.inf if self.row_count is None else self.row_count

    @property
    def density(self) -> float | None:
        """The approximate fraction of stored values, or None for dense data."""
        return None

    @property
    def is_tracked(self) -> bool:
        """Whether the values or the weights are known to require gradients or to be traced."""
        return False

    @property
    def is_zero_copy(self) -> bool:
        """Whether `materialize` allocates no memory for the values."""
        return self.is_in_memory

    def should_offload(self, device: Device) -> bool:
        """Return whether this process sends host rows through a GPU."""

    def compute_moments(self, execution: ExecutionOptions, products: bool = True) -> MomentsResult:
        """Compute the column statistics and, if `products` is true, the cross-products."""

    def build_operator(
        self, execution: ExecutionOptions, scaling: Scaling, total_variance: Array
    ) -> StandardizedOperator:
        """Return the standardized data as a linear operator. Requires `has_rows`."""

    def materialize(self, progress: ProgressCallback = ignore_progress) -> Table:
        """Return all rows as one table in memory. Requires `has_rows`."""

    def describe_reading(self) -> list[Message]:
        """Describe how the files in `paths` were interpreted. Call it after a pass."""
        return []
