"""NumPy's npy files, in C or Fortran order."""

import math
from collections.abc import Generator
from functools import partial
from io import BufferedReader
from pathlib import Path
from tokenize import TokenError
from typing import IO, Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy

from xpca._core.columns import Columns
from xpca._data.arrays import as_real_array
from xpca._data.files.base import File, ReadPlan, RowBlock, annotate_read_errors
from xpca._data.files.sheet_options import Sheet
from xpca._data.streams.base import choose_chunk_rows
from xpca._lib.chunking import split_range
from xpca._lib.parallel import Job


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    offset: int  # of the first element, in bytes


def read_header(file: IO[bytes], size: int) -> NpyHeader:
    """Read the header of an npy file of `size` bytes, and check that the size matches it."""
    is_version_1 = npy.read_magic(file) == (1, 0)
    read_fields = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    try:
        shape, fortran_order, dtype = read_fields(file)
    except (SyntaxError, TokenError, TypeError, ValueError) as error:
        raise ValueError(f"The array's header is damaged: {error!s:.100}") from None
    if dtype.hasobject:
        raise ValueError("The array holds pickled objects, which are never loaded.")
    expected_size = file.tell() + math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or expected_size > size:
        raise ValueError(
            f"The file is truncated: an array of shape {shape} takes {expected_size:,} bytes; got "
            f"{size:,}."
        )
    if expected_size < size:
        raise ValueError(
            f"The file has {size - expected_size:,} bytes after the end of its array. If it holds "
            "several arrays, save each in a separate file."
        )
    return NpyHeader(shape=shape, fortran_order=fortran_order, dtype=dtype, offset=file.tell())


class NpyFile(File):
    def __init__(self, path: Path, sheet: Sheet) -> None:
        self.path, self.sheet = path, sheet
        with path.open("rb") as file:
            self._header = read_header(file, path.stat().st_size)
        shape, dtype = self._header.shape, self._header.dtype
        if len(shape) != 2:
            hint = " For a batch, pass numpy.load(path, mmap_mode='r')." if len(shape) > 2 else ""
            raise ValueError(f"The array must have 2 dimensions; got shape {shape}.{hint}")
        if dtype.kind in "SU":
            raise TypeError("The array holds text, but PCA needs real numbers.")
        as_real_array(np.empty((0, 0), dtype))
        self.row_count, self.columns = shape[0], Columns(shape[1])

    def get_dtype(self, columns: Columns) -> np.dtype:
        return self._header.dtype

    def iter_blocks(self, plan: ReadPlan, min_rows: int) -> Generator[Job[RowBlock]]:
        header = self._header
        width = len(plan.columns.indices) if header.fortran_order else self.columns.width
        row_bytes = header.dtype.itemsize * width
        height = choose_chunk_rows(row_bytes, min_rows)
        for rows in split_range(header.shape[0], size=height):
            yield Job(partial(self._read_block, plan.columns, rows), height * row_bytes)

    def map_array(self) -> np.ndarray:
        header = self._header
        order: Literal["C", "F"] = "F" if header.fortran_order else "C"
        mapping = np.memmap(self.path, header.dtype, "r", header.offset, header.shape, order)
        return np.asarray(mapping)

    def _read_block(self, columns: Columns, rows: slice) -> RowBlock:
        header, height = self._header, rows.stop - rows.start
        with annotate_read_errors(self.path), self.path.open("rb") as file:
            if header.fortran_order:
                values = np.empty((height, len(columns.indices)), header.dtype, order="F")
                for column, index in zip(values.T, columns.indices, strict=True):
                    self._read_into(column, file, index * header.shape[0] + rows.start)
            else:
                values = np.empty((height, columns.width), header.dtype)
                self._read_into(values, file, rows.start * columns.width)
                if columns.selected is not None:
                    values = values.take(columns.selected, axis=1)
        return RowBlock(values, range(rows.start + 1, rows.stop + 1))

    def _read_into(self, values: np.ndarray, file: BufferedReader, element_offset: int) -> None:
        file.seek(self._header.offset + element_offset * values.itemsize)
        if file.readinto(values.view(np.uint8).data) != values.nbytes:
            raise ValueError("The file was truncated while it was being read.")
