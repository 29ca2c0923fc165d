"""Batched Jacobi eigensolver on the GPU: one thread, part of a warp, or a block per matrix."""

import cupy
import numpy as np

from xpca._backends import jacobi_formulas
from xpca._backends.card import ceil_divide
from xpca._backends.contract import EigenResult
from xpca._backends.cuda import jacobi_registers, jacobi_shared
from xpca._backends.cuda.layout import FULL_PRECISION, as_strided, round_up_to_variant
from xpca._backends.cuda.reduction import WARP_SIZE
from xpca._lib.array import Array

# By itemsize: the largest order that fits in the registers of one thread, and the compiled orders
# of the shared-memory kernel, of which the last fills the 48 KB of static shared memory.
REGISTER_MAX_ORDER = {4: 8, 8: 6}
SHARED_ORDERS = {
    4: (jacobi_shared.WARP_MAX_ORDER, 32, 64),
    8: (jacobi_shared.WARP_MAX_ORDER, 32, 62),
}


def get_variant(a: Array) -> int:
    """Return the matrix order that the kernel for `a` (..., m, m) is compiled for."""
    m = int(a.shape[-1])
    if m <= REGISTER_MAX_ORDER[a.itemsize]:
        return m
    return round_up_to_variant(m, SHARED_ORDERS[a.itemsize])


def eigh(a: Array) -> EigenResult:
    matrices, order = as_strided(a, FULL_PRECISION), get_variant(a)
    batch_size, pair_count = matrices.batch_size, ceil_divide(a.shape[-1], 2)
    if order <= REGISTER_MAX_ORDER[a.itemsize]:
        kernel = jacobi_registers.build_kernel(a.dtype.type, order)
        block_size = matrices_per_block = jacobi_registers.THREAD_COUNT
    else:
        kernel = jacobi_shared.build_kernel(a.dtype.type, order)
        if order == jacobi_shared.WARP_MAX_ORDER:
            block_size, matrices_per_block = WARP_SIZE, WARP_SIZE // pair_count
        else:
            block_size, matrices_per_block = pair_count * jacobi_shared.THREADS_PER_PAIR, 1
    result = EigenResult(
        values=cupy.empty(a.shape[:-1], a.dtype),
        vectors=cupy.empty(a.shape, a.dtype),
        converged=cupy.empty(a.shape[:-2], np.bool_),
    )
    kernel.launch(
        ceil_divide(batch_size, matrices_per_block),
        block_size,
        **matrices.kernel_arguments,
        batch_size=batch_size,
        max_sweeps=jacobi_formulas.MAX_SWEEPS,
        values=result.values,
        vectors=result.vectors,
        converged=result.converged,
    )
    return result
