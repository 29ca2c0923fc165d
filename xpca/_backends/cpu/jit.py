"""Compile numba kernels on first use, once per dtype, and cache them on disk."""

import ctypes
import inspect
import zlib
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, NamedTuple, get_args

import numba
import numpy as np

from xpca._backends.cpu import CompilationError

CACHE_LINE_BYTES = 64

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
_SCALAR_TYPES = {bool: numba.types.boolean, int: numba.types.intp, float: numba.types.float64}

# Decorators for functions that only kernels call.
inline = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
subroutine = numba.njit(no_cpython_wrapper=True, **_OPTIONS)

# numba invalidates its cache when a kernel's own file changes, but not when a callee's does.
_DIRECTORY = Path(__file__).parent
_SOURCES = [*sorted(_DIRECTORY.glob("*.py")), *_DIRECTORY.parent.glob("jacobi_formulas.py")]
_SOURCE_CHECKSUM = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES))


class ArraySpec(NamedTuple):
    """The type of a kernel's array parameter."""

    ndim: int
    dtype: type | None = None  # None for the dtype that the kernel is compiled for
    readonly: bool = False
    layout: str = "A"  # numba's code: "A" accepts every memory layout


Input1D = Annotated[np.ndarray, ArraySpec(1, readonly=True)]
Input2D = Annotated[np.ndarray, ArraySpec(2, readonly=True)]
Input3D = Annotated[np.ndarray, ArraySpec(3, readonly=True)]
Buffer1D = Annotated[np.ndarray, ArraySpec(1)]
Buffer2D = Annotated[np.ndarray, ArraySpec(2)]
Buffer3D = Annotated[np.ndarray, ArraySpec(3)]
Float64Input1D = Annotated[np.ndarray, ArraySpec(1, np.float64, readonly=True)]
Float64Input2D = Annotated[np.ndarray, ArraySpec(2, np.float64, readonly=True)]
Float64Buffer1D = Annotated[np.ndarray, ArraySpec(1, np.float64)]
Float64Buffer2D = Annotated[np.ndarray, ArraySpec(2, np.float64)]
Float64Buffer3D = Annotated[np.ndarray, ArraySpec(3, np.float64)]
BoolBuffer1D = Annotated[np.ndarray, ArraySpec(1, np.bool_)]


class Kernel:
    """Decorator for the entry point of a kernel, whose annotations define its numba signature.

    Each parameter is annotated as `bool`, `int`, `float` or an array with an `ArraySpec`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled: dict[np.dtype[Any], Callable[..., Any]] = {}

    def compile(self, dtype: np.dtype[Any]) -> Callable[..., Any]:
        """Return the kernel compiled for `dtype`, or raise `CompilationError`."""
        if dtype not in self._compiled:
            try:
                self._compiled[dtype] = _compile_function(self._function, dtype)
            except Exception as error:  # numba and LLVM have no common exception type
                name = f"{self._function.__module__}.{self._function.__name__}"
                reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
                raise CompilationError(f"cannot compile {name} for {dtype} ({reason})") from error
        return self._compiled[dtype]


def _get_numba_type(annotation: Any, dtype: np.dtype[Any]) -> Any:
    if annotation in _SCALAR_TYPES:
        return _SCALAR_TYPES[annotation]
    _, spec = get_args(annotation)
    element_type = numba.from_dtype(np.dtype(spec.dtype or dtype))
    return numba.types.Array(element_type, spec.ndim, spec.layout, readonly=spec.readonly)


def _compile_function(function: Any, dtype: np.dtype[Any]) -> Any:
    parameters = inspect.signature(function).parameters.values()
    signature = tuple(_get_numba_type(parameter.annotation, dtype) for parameter in parameters)
    # Cache files are named after the function. A name per dtype keeps two processes that compile
    # different dtypes concurrently from overwriting each other's code.
    renamed = FunctionType(function.__code__, function.__globals__)
    renamed.__qualname__ = f"{function.__name__}_{dtype.name}_{_SOURCE_CHECKSUM:08x}"
    try:
        return _compile_with_cache(renamed, signature)
    except Exception:  # The cache may be unwritable. Any other error is raised again below.
        return numba.njit([signature], **_OPTIONS)(renamed)


def _compile_with_cache(function: Any, signature: tuple[Any, ...]) -> Any:
    compiled = numba.njit(cache=True, **_OPTIONS)(function)
    cache_directory = Path(compiled.stats.cache_path)
    entry_pattern = f"*.{function.__qualname__}-*.nbc"
    for entry in cache_directory.glob(entry_pattern):
        if not _get_checksum_marker(entry).exists():  # numba would run corrupt code unchecked
            entry.unlink(missing_ok=True)
    try:
        compiled.compile(signature)
    except Exception:  # A corrupt index would otherwise make every process recompile.
        compiled.recompile()  # clears the index
        compiled.compile(signature)
    if compiled.stats.cache_misses:
        for entry in cache_directory.glob(entry_pattern):
            _get_checksum_marker(entry).touch()
    compiled.disable_compile()
    return compiled


def _get_checksum_marker(entry: Path) -> Path:
    """Return the path of the empty file whose name records the checksum of a cache entry."""
    return entry.with_suffix(f".{zlib.crc32(entry.read_bytes()):08x}")


def allocate_aligned(size: int, dtype: Any) -> np.ndarray:
    """Return zeros aligned to a cache line. A vector load that spans two lines costs double."""
    buffer = np.zeros(size + 16, dtype)
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer))  # faster than `buffer.ctypes`
    start = -address % CACHE_LINE_BYTES // buffer.itemsize
    return buffer[start : start + size]
