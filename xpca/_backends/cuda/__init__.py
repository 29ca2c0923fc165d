"""Optimized kernels for CuPy arrays, written with cupyx.jit and cuBLAS."""
