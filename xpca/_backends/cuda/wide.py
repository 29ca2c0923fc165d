"""Cross-products above 32 columns: standardize runs of rows into a buffer, and call cuBLAS.

Each run is one matrix of a batched product. That fills the GPU even when the result is a single
tile, and keeps every float32 sum short. The covariance, gram and weighted paths all use this
module, with ordinary products or with the split products of `runs` on tensor cores.
"""

from typing import NamedTuple

import cupy
import numpy as np

from xpca._backends.card import ceil_divide, choose_panel_width, get_max_run_length, round_up
from xpca._backends.cuda.context import get_card
from xpca._backends.cuda.layout import StridedBatch
from xpca._backends.cuda.reduction import FIELD_COUNT, reduce_column_sums, reduce_products
from xpca._backends.cuda.runs import SPLIT_DTYPE, KernelParameters, standardize_runs
from xpca._lib.array import Array
from xpca._lib.chunking import split_range

# cuBLAS uses tensor cores only if the sizes and strides of float16 matrices are multiples of 8.
ALIGNMENT = 8


class Totals(NamedTuple):
    """Sums over all rows of a flattened batch, in float64."""

    column_sums: Array  # (batch, FIELD_COUNT, m)
    cross_products: Array  # (batch, m, m)


def accumulate(matrices: StridedBatch, parameters: KernelParameters, *, is_split: bool) -> Totals:
    """Return the column sums and the cross-products of the values that `parameters` defines."""
    n, m = matrices.array.shape[-2:]
    batch_size, dtype = matrices.batch_size, parameters.table.dtype
    min_run_count = ceil_divide(n, get_max_run_length(m, is_split=is_split))
    run_length = round_up(ceil_divide(n, min_run_count), ALIGNMENT)
    run_count = ceil_divide(n, run_length)
    width = round_up(m, ALIGNMENT) if is_split else m
    order = 2 * width if is_split else m
    bytes_per_run = (run_length * width + order * order) * dtype.itemsize + FIELD_COUNT * m * 8
    capacity = max(1, get_card().buffer_bytes // bytes_per_run)
    runs_per_step = ceil_divide(run_count, ceil_divide(run_count, capacity))
    elements_per_step = min(batch_size, max(1, capacity // run_count))

    slot_count = elements_per_step * runs_per_step
    buffer = cupy.empty((slot_count, run_length, width), SPLIT_DTYPE if is_split else dtype)
    column_buffer = cupy.empty((slot_count, FIELD_COUNT, m), np.float64)
    product_buffer = cupy.empty((slot_count, order, order), dtype)
    totals = Totals(
        column_sums=cupy.empty((batch_size, FIELD_COUNT, m), np.float64),
        cross_products=cupy.empty((batch_size, m, m), np.float64),
    )
    for elements in split_range(batch_size, size=elements_per_step):
        for rows in split_range(n, size=runs_per_step * run_length):
            element_count = elements.stop - elements.start
            used_count = element_count * ceil_divide(rows.stop - rows.start, run_length)
            runs, products = buffer[:used_count], product_buffer[:used_count]
            column_sums = column_buffer[:used_count].reshape(element_count, -1, FIELD_COUNT, m)
            standardize_runs(
                matrices.select(elements, rows),
                parameters.select(elements, rows),
                run_length,
                column_sums=column_sums,
                out=runs.reshape(element_count, -1, width),
            )
            multiply_runs(runs.view(np.float16) if is_split else runs, products)
            reduce_column_sums(column_sums, totals.column_sums[elements], is_first=rows.start == 0)
            reduce_products(
                products.reshape(element_count, -1, order, order),
                totals.cross_products[elements],
                column_sums if is_split else None,
                is_first=rows.start == 0,
                is_last=rows.stop == n,
            )
    return totals


def multiply_runs(runs: Array, products: Array) -> None:
    """Write the lower triangles of ``runs.mT @ runs`` to `products`. Both are C-ordered.

    `cupy.matmul` would copy the transposed operand, and compute both triangles. cuBLAS is
    column-major: it sees a run as a (width, rows) matrix Z, and rows a to b of the result as
    columns a to b of ``Z[:b] @ Z.T``.
    """
    run_count, run_length, width = runs.shape
    cublas, runtime = cupy.cuda.cublas, cupy.cuda.runtime
    cuda_types = {2: runtime.CUDA_R_16F, 4: runtime.CUDA_R_32F, 8: runtime.CUDA_R_64F}
    is_float64 = products.itemsize == 8
    alpha, beta = np.ones((), products.dtype), np.zeros((), products.dtype)
    handle = cupy.cuda.Device().cublas_handle
    for panel in split_range(width, size=choose_panel_width(width)):
        cublas.gemmStridedBatchedEx(
            handle=handle,
            transa=cublas.CUBLAS_OP_N,
            transb=cublas.CUBLAS_OP_T,
            m=panel.stop,
            n=panel.stop - panel.start,
            k=run_length,
            alpha=alpha.ctypes.data,
            A=runs.data.ptr,
            Atype=cuda_types[runs.itemsize],
            lda=width,
            strideA=run_length * width,
            B=runs.data.ptr + panel.start * runs.itemsize,
            Btype=cuda_types[runs.itemsize],
            ldb=width,
            strideB=run_length * width,
            beta=beta.ctypes.data,
            C=products.data.ptr + panel.start * width * products.itemsize,
            Ctype=cuda_types[products.itemsize],
            ldc=width,
            strideC=width * width,
            batchCount=run_count,
            computeType=cublas.CUBLAS_COMPUTE_64F if is_float64 else cublas.CUBLAS_COMPUTE_32F,
            algo=cublas.CUBLAS_GEMM_DEFAULT,
        )
