"""Dense blocks of the variables of an in-memory matrix, as the kernels take them."""

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

from xpca._backends import devices, dispatch, transfer
from xpca._backends.contract import PairSums, ShiftScale, WeightedSums, Weights
from xpca._backends.portable.accumulate import SAMPLE_ROW_COUNT
from xpca._backends.portable.weighted import estimate_weighted_shift, mask_incomplete_rows
from xpca._lib.array import (
    Array,
    get_dense_template,
    get_namespace,
    is_sparse,
    map_arrays,
    take_columns,
)
from xpca._lib.chunking import BLOCK_SIZE, iter_row_slices, split_range

_ALL = slice(None)
_KERNEL_SELECTION_ROWS = 8192  # more rows do not change which CUDA kernel is selected


class DenseMatrix(NamedTuple):
    """A matrix with its row weights. A sparse matrix is expanded one block at a time."""

    x: Array  # (..., n, width), a result of `as_kernel_array`; or a CSR matrix
    selected: Sequence[int] | None  # indices of the variables, if `x` has other columns too
    weights: Weights
    backend: dispatch.Backend
    is_offloaded: bool = False  # whether blocks of host data are processed on the GPU

    @property
    def m(self) -> int:
        return len(self.selected) if self.selected else int(self.x.shape[-1])

    @property
    def template(self) -> Array:
        """A dense array with the library and device of the data."""
        return get_dense_template(self.x)

    def get_block(self, rows: slice = _ALL, columns: slice = _ALL) -> Array:
        """Return some rows of some variables, on the device that processes them."""
        if is_sparse(self.x):
            if cuda := dispatch.select_cuda_sparse(self.x, self.backend, self.is_offloaded):
                return cuda.densify(self.x, rows, columns)
            return self.x[rows, columns].toarray()
        block = self.x[..., rows, :]
        if self.selected:
            block = take_columns(block, self.selected[columns])
        else:
            block = block[..., columns]
        return transfer.upload_array(block) if self.is_offloaded else block

    def split_rows(self, min_rows: int = 1) -> list[slice]:
        """Split the rows into bounded blocks if `get_block` copies them, and otherwise not."""
        if self.selected or self.is_offloaded or is_sparse(self.x):
            return self.split_rows_for_copy(min_rows, self.m / self.x.shape[-1] / 4)
        return [slice(0, self.x.shape[-2])]

    def split_rows_for_copy(self, min_rows: int, copied_fraction: float) -> list[slice]:
        """Split the rows, for temporaries of `copied_fraction` times the size of a block."""
        card = devices.get_card(self.template, self.is_offloaded)
        if not (self.is_offloaded or is_sparse(self.x)):
            return list(iter_row_slices(self.x, min_rows, copied_fraction=copied_fraction))
        size = BLOCK_SIZE if card is None else card.buffer_bytes // 32
        row_size = self.x.shape[-1] * (1 if self.x.ndim == 2 else self.x[..., 0, 0].size)
        height = max(int(size / copied_fraction) // row_size, min_rows)
        return split_range(self.x.shape[-2], size=height)

    def select_kernel(self, kernels: Sequence[dispatch.Kernel]) -> dispatch.Kernel:
        """Return the one of `kernels` that processes the first block of rows."""
        rows = self.split_rows()[0]
        if self.is_offloaded or is_sparse(self.x):
            rows = slice(0, min(rows.stop, _KERNEL_SELECTION_ROWS))
        return dispatch.select_kernel(kernels, self.get_block(rows), self.backend)

    def run(self, kernels: Sequence[dispatch.Kernel], block: Array, *arguments: Any) -> Any:
        """Run an operation on `block`, after moving the other arguments to its device."""
        arguments = tuple(transfer.convert_record(argument, block) for argument in arguments)
        return dispatch.select_kernel(kernels, block, self.backend).run(block, *arguments)

    def accumulate(
        self, kernels: Sequence[dispatch.Kernel], shift_scale: ShiftScale | None
    ) -> WeightedSums:
        """Run `ACCUMULATE_WEIGHTED` or `COLUMN_SUMS` on all rows."""
        if shift_scale is None and len(self.split_rows()) > 1:  # all blocks need the same shift
            rows = slice(None, None, self.x.shape[-2] // SAMPLE_ROW_COUNT | 1)
            sample = self._replace(is_offloaded=False).get_block(rows)
            shift_scale = estimate_weighted_shift(sample, self.weights.select_rows(rows))
        min_rows = self.m if kernels is dispatch.ACCUMULATE_WEIGHTED else 1
        sums = reduce(WeightedSums.merge, self._run_on_blocks(kernels, shift_scale, min_rows))
        return transfer.convert_record(sums, self.template)  # type: ignore[no-any-return]

    def compute_pair_sums(self, shift_scale: ShiftScale) -> PairSums:
        """Run `PAIR_SUMS` on all rows."""
        sums = reduce(PairSums.merge, self._run_on_blocks(dispatch.PAIR_SUMS, shift_scale, self.m))
        return transfer.convert_record(sums, self.template)  # type: ignore[no-any-return]

    def mask_incomplete_rows(self, ignored_columns: Array | None = None) -> "DenseMatrix":
        """Replace the NaN policy "drop" with zero weights for the rows that it drops.

        NaN in the `ignored_columns` (..., m) does not make a row incomplete.
        """
        if self.weights.nan_policy != "drop":
            return self
        if ignored_columns is not None:
            ignored_columns = transfer.convert_array(ignored_columns, self.template)
        local = self._replace(is_offloaded=False)
        parts = [
            mask_incomplete_rows(
                local.get_block(rows), self.weights.select_rows(rows), ignored_columns
            )
            for rows in local.split_rows()
        ]
        values = get_namespace(self.template).concat([part.values for part in parts], axis=-1)
        return self._replace(weights=parts[0]._replace(values=values))

    def _run_on_blocks(
        self, kernels: Sequence[dispatch.Kernel], shift_scale: ShiftScale | None, min_rows: int
    ) -> Iterator[Any]:
        for rows in self.split_rows(min_rows):
            weights = self.weights.select_rows(rows)
            yield self.run(kernels, self.get_block(rows), shift_scale, weights)


def slice_record(record: Any, indices: slice) -> Any:
    """Slice the last axis of every array in a record."""
    return map_arrays(record, lambda values: values[..., indices])
