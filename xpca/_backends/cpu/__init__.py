"""Multithreaded kernels for NumPy arrays, compiled by numba or built on BLAS and LAPACK.

Each module implements the operation of the same name in `portable`. A suffix marks a variant.
"""


class CompilationError(RuntimeError):
    """numba failed to compile a kernel. Raised before the kernel has any effect."""
