"""LAPACK's routines for the tridiagonal eigenproblem, called without holding the GIL.

The wrappers in `scipy.linalg.lapack` hold it, so threads could not solve matrices in parallel.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import LowLevelCallable
from scipy.linalg import cython_lapack

from xpca._lib import threads

# SciPy can be built with 32-bit or 64-bit LAPACK integers.
_signature = LowLevelCallable.from_cython(cython_lapack, "dsterf").signature
_Integer = ctypes.c_int if _signature.startswith("void (int *") else ctypes.c_int64
INTEGER_DTYPE = np.dtype(_Integer)

_CONVERTERS: dict[type, Callable[[Any], object]] = {
    bytes: bytes,
    int: lambda value: ctypes.byref(_Integer(value)),
    np.ndarray: lambda array: ctypes.byref(ctypes.c_char.from_buffer(array)),
}


def _load_routine(name: str) -> Callable[..., int]:
    """Return a function that calls the routine `name` and returns its INFO argument.

    Its array arguments must be writable, C-contiguous and not empty.
    """
    routine = LowLevelCallable.from_cython(cython_lapack, name)
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (routine.signature.count(",") + 1))
    function = prototype(get_pointer(routine.function, routine.signature.encode()))

    def call_routine(*arguments: bytes | int | np.ndarray) -> int:
        info = _Integer()
        function(*[_CONVERTERS[type(value)](value) for value in arguments], ctypes.byref(info))
        return int(info.value)

    return call_routine


dsytrd, dsterf, dstein, dormtr = map(_load_routine, ("dsytrd", "dsterf", "dstein", "dormtr"))
threads.register_loaded_blas()  # SciPy's wheels contain their own OpenBLAS.
