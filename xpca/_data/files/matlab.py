"""One matrix of a MATLAB file, read with SciPy."""

import math
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from xpca._core.columns import Columns, suggest_name
from xpca._core.value_checks import format_labels
from xpca._data.files.base import annotate_read_errors
from xpca._data.files.matrix import MatrixFile
from xpca._data.files.sheet_options import Sheet
from xpca._lib.array import is_sparse
from xpca._lib.i18n import make_message
from xpca._lib.memory import get_memory_limit

INTEGER_CLASSES = (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
NUMERIC_CLASSES = {"double", "single", "logical", "sparse", *INTEGER_CLASSES}
CONTAINER_CLASSES = {"struct", "cell"}


class MatlabFile(MatrixFile):
    def __init__(self, path: Path, sheet: Sheet) -> None:
        self.path, self.sheet = path, sheet
        shapes, has_objects = self._list_arrays()
        matrices = [name for name, shape in shapes.items() if len(shape) == 2]
        name = max(matrices, key=lambda name: math.prod(shapes[name]), default=None)
        if sheet.name is not None:
            if (name := str(sheet.name)) not in matrices:
                raise ValueError(f"The file has no matrix {name!r}. {suggest_name(name, matrices)}")
        elif name is None or (
            min(shapes[name]) == 1 and (has_objects or len(matrices) < len(shapes))
        ):
            raise ValueError(
                "The file has no numeric matrix of several rows and columns. Convert a table with "
                "table2array, or select a vector with `sheet`."
            )
        elif others := [other for other in shapes if other != name]:
            note = make_message(
                "Other variables also hold numbers: {}. Select one with `sheet`.",
                format_labels(others),
            )
            self.add_note(note, is_warning=True)
        if 8 * math.prod(shapes[name]) > get_memory_limit() / 3:
            raise ValueError(f"Matrix {name!r} would take over a third of the available memory.")
        self._name = name
        self.row_count, width = shapes[name]
        self.columns = Columns(width, tuple(f"X{index + 1}" for index in range(width)))
        self.description = make_message("matrix {!r}", name)
        self.add_note(make_message("No header found. The variables are named X1, X2, ..."))

    def load_matrix(self) -> Any:
        variable = self._name.partition(".")[0].partition("{")[0]
        with annotate_read_errors(self.path), self._open() as file:
            return _load_arrays(file, variable)[self._name]

    def _list_arrays(self) -> tuple[dict[str, tuple[int, ...]], bool]:
        """Return the shape of each numeric array, and whether there are also MATLAB objects."""
        from scipy import io  # slow to import

        shapes, has_objects = dict[str, tuple[int, ...]](), False
        with self._open() as file:
            try:
                variables = io.whosmat(file)
            except TypeError:  # whosmat fails on an object, such as a string or a table
                variables = []
                for _, stream in io.matlab.varmats_from_mat(file):
                    try:
                        variables += io.whosmat(stream)
                    except TypeError:
                        has_objects = True
            for name, shape, matlab_class in variables:
                if matlab_class in CONTAINER_CLASSES:
                    shapes |= {key: each.shape for key, each in _load_arrays(file, name).items()}
                elif matlab_class in NUMERIC_CLASSES and not name.startswith("__"):
                    shapes[name] = shape
        return {name: shape for name, shape in shapes.items() if min(shape)}, has_objects

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        from scipy.io.matlab import MatReadError

        try:
            with self.path.open("rb") as file:
                yield file
        except NotImplementedError:
            raise ValueError(
                "MATLAB format 7.3 is not supported. Save with the option -v7."
            ) from None
        except (MatReadError, zlib.error, TypeError, IndexError, ValueError) as error:
            raise EOFError(error) from None


def _load_arrays(file: IO[bytes], variable: str) -> dict[str, Any]:
    from scipy import io

    file.seek(0)
    value = io.loadmat(file, variable_names=[variable], spmatrix=False)[variable]
    return dict(_iter_arrays(variable, value))


def _iter_arrays(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the numeric arrays in `value`, under names such as data.x and data{2}."""
    if is_sparse(value):
        yield name, value
    elif type(value) is not np.ndarray:  # a MATLAB object
        return
    elif value.dtype.kind in "biufc":
        yield name, value
    elif value.dtype.names and value.size == 1:
        for field in value.dtype.names:
            yield from _iter_arrays(f"{name}.{field}", value[field].item())
    elif value.dtype.kind in "OV":
        items = value.ravel(order="F")
        for index in range(len(items)):
            item = items[index : index + 1] if value.dtype.names else items[index]
            yield from _iter_arrays(f"{name}{{{index + 1}}}", item)
