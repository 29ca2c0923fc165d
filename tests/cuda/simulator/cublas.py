"""cuBLAS for the simulator: its documented column-major rules, and the rounding of tensor cores."""

import ctypes
from pathlib import Path

import numpy as np
from cupy.cuda import runtime

from tests.cuda.simulator.compiler import load_standalone_library

DTYPES = {
    runtime.CUDA_R_16F: np.dtype(np.float16),
    runtime.CUDA_R_32F: np.dtype(np.float32),
    runtime.CUDA_R_64F: np.dtype(np.float64),
}


def multiply_on_tensor_cores(left, right):
    """Return the float32 product of two float16 matrices, with truncated sums."""
    library = load_standalone_library(Path(__file__).with_name("tensor_core.cc"))
    padding = -left.shape[1] % 16
    left = np.pad(left.astype(np.float32, order="C"), [(0, 0), (0, padding)])
    right = np.pad(right.astype(np.float32, order="C"), [(0, padding), (0, 0)])
    out = np.empty((left.shape[0], right.shape[1]), np.float32)
    pointers = left.ctypes.data, right.ctypes.data, out.ctypes.data
    library.multiply(*map(ctypes.c_longlong, (*pointers, *out.shape, left.shape[1])))
    return out


def view_matrices(address, dtype, rows, columns, leading_dimension, stride, count):
    """Return a view (count, rows, columns) of column-major matrices at a raw address."""
    assert leading_dimension >= rows
    size = (count - 1) * stride + (columns - 1) * leading_dimension + rows
    values = np.frombuffer((ctypes.c_char * (size * dtype.itemsize)).from_address(address), dtype)
    strides = np.array([stride, 1, leading_dimension]) * dtype.itemsize
    return np.lib.stride_tricks.as_strided(values, (count, rows, columns), strides)


class Cublas:
    """The names that xpca uses, with the values and parameter names of CuPy's binding."""

    CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
    CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F = 68, 70
    CUBLAS_GEMM_DEFAULT = -1

    def __init__(self, simulator):
        self._simulator = simulator

    def gemmStridedBatchedEx(
        self, handle, transa, transb, m, n, k, alpha, A, Atype, lda, strideA, B, Btype, ldb,
        strideB, beta, C, Ctype, ldc, strideC, batchCount, computeType, algo,
    ):  # fmt: skip
        sizes = m, n, k, lda, ldb, ldc, batchCount
        assert all(type(size) is int and 0 < size < 2**31 for size in sizes)
        assert (transa, transb, Atype) == (self.CUBLAS_OP_N, self.CUBLAS_OP_T, Btype)
        dtype, result_dtype = DTYPES[Atype], DTYPES[Ctype]
        assert result_dtype == np.promote_types(dtype, np.float32)
        assert computeType == (
            self.CUBLAS_COMPUTE_64F if dtype == "f8" else self.CUBLAS_COMPUTE_32F
        )
        scalars = [
            view_matrices(value, result_dtype, 1, 1, 1, 0, 1).item() for value in (alpha, beta)
        ]
        assert scalars == [1, 0]
        left = view_matrices(A, dtype, m, k, lda, strideA, batchCount)
        right = view_matrices(B, dtype, n, k, ldb, strideB, batchCount).mT
        out = view_matrices(C, result_dtype, m, n, ldc, strideC, batchCount)
        if dtype == np.float16:
            assert not any(size % 8 for size in (m, n, k, lda, ldb, ldc, strideA)), "misaligned"
            assert A % 16 == B % 16 == C % 16 == 0, "misaligned"
            out[...] = list(map(multiply_on_tensor_cores, left, right))
        else:
            out[...] = left @ right
        counters = self._simulator.counters
        counters.gemm_operations[dtype.name] += 2 * m * n * k * batchCount
        counters.launches += 1
        # The right operand is a part of the left one, so memory is read once for both.
        assert A <= B < A + m * dtype.itemsize
        counters.traffic_bytes += left.nbytes + out.nbytes
