"""The exceptions and warnings that xpca adds to the built-in ones."""

import importlib
import sys
import warnings
from contextvars import ContextVar
from pathlib import Path
from types import FrameType, ModuleType

import numpy as np

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


class XpcaWarning(UserWarning):
    """Base class of all xpca warnings."""


class ConstantColumnWarning(XpcaWarning):
    """A column is constant, and gets zero weight in every component."""


class ReadingWarning(XpcaWarning):
    """A row, column, sheet or file is excluded from the data."""


class LabelColumnWarning(ReadingWarning):
    """A column of a file is used as row labels instead of as a variable."""


class IndefiniteMatrixWarning(XpcaWarning):
    """A covariance matrix has negative eigenvalues, and is made positive semidefinite."""


class ConvergenceWarning(XpcaWarning):
    """The iteration of ``missing="em"`` reached its pass limit before it converged."""


class PrecisionWarning(XpcaWarning):
    """The eigenvalue of a kept component cannot be distinguished from rounding error."""


class InvalidMemberWarning(XpcaWarning):
    """Some batch elements contain invalid data, and their results are NaN."""


class FontWarning(XpcaWarning):
    """Matplotlib has no font that contains the characters of some labels."""


class BackendWarning(XpcaWarning):
    """An optimized backend is installed but unusable, so a slower one is used."""


class ConvergenceError(np.linalg.LinAlgError):
    """An iterative solver stopped before it reached the required accuracy."""


class DeviceError(RuntimeError):
    """The requested device is unavailable."""


_suppressed_categories: ContextVar[tuple[type[XpcaWarning], ...]] = ContextVar(
    "suppressed_categories", default=()
)


class suppress_warnings:
    """Suppress `categories` in this context only; `warnings` filters can affect every thread."""

    def __init__(self, *categories: type[XpcaWarning]) -> None:
        self._categories = categories

    def __enter__(self) -> None:
        self._token = _suppressed_categories.set(_suppressed_categories.get() + self._categories)

    def __exit__(self, *exception_info: object) -> None:
        _suppressed_categories.reset(self._token)


def warn(message: str, category: type[XpcaWarning]) -> None:
    """Issue a warning that is attributed to the first stack frame outside xpca."""
    if issubclass(category, _suppressed_categories.get()):
        return
    frame: FrameType | None = sys._getframe()
    stacklevel = 1
    while frame is not None and Path(frame.f_code.co_filename).is_relative_to(_PACKAGE_DIRECTORY):
        frame = frame.f_back
        stacklevel += 1
    warnings.warn(message, category, stacklevel=stacklevel)


def import_optional(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional module, or raise an error that names the `extra` to install."""
    package = module.partition(".")[0]
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ModuleNotFoundError(
            f'{purpose} needs {package}. In your xpca clone, run: pip install ".[{extra}]"',
            name=package,
        ) from None
    return importlib.import_module(module)


def make_file_error(action: str, path: object, cause: OSError) -> OSError:
    """Return an error with the type and errno of `cause`, whose message names `path`."""
    error = type(cause)(f"Cannot {action} {path}: {cause.strerror or cause}.")
    error.errno = cause.errno
    return error
