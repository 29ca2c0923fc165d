"""Report the ranges of large integer columns, which every reader converts to float64."""

import re
from collections.abc import Mapping

import numpy as np

from xpca._core.columns import Columns
from xpca._data.files.base import File
from xpca._data.table import IntegerRange, IntegerRanges

LARGE_INTEGER = re.compile(r"[-+]?[0-9]{16,40}")


def find_large_integers(file: File, variables: Columns) -> dict[int, IntegerRange]:
    """Return the exact range of the first rows, for each variable of only large integers."""
    ranges = {}
    for variable, index in enumerate(variables.indices if variables.header else ()):
        cells = file.samples[index].present
        if cells and all(LARGE_INTEGER.fullmatch(str(cell)) for cell in cells):
            ranges[variable] = IntegerRange(min(map(int, cells)), max(map(int, cells)))
    return ranges


def extend_ranges(ranges: Mapping[int, IntegerRange], values: np.ndarray) -> IntegerRanges:
    """Extend exact `ranges` by the rounded `values` of a block that lie outside them."""
    extended = {}
    for variable, exact in ranges.items():
        finite = values[np.isfinite(values[:, variable]), variable]
        minimum, maximum = finite.min(initial=np.inf), finite.max(initial=-np.inf)
        extended[variable] = IntegerRange(
            int(minimum) if minimum < float(exact.minimum) else exact.minimum,
            int(maximum) if maximum > float(exact.maximum) else exact.maximum,
        )
    return extended
