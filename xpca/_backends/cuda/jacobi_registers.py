"""Jacobi's method with a whole matrix in the registers of one thread, and no barriers."""

import functools
from typing import Any

import numpy as np
from cupy import absolute, fmax
from cupyx import jit

from xpca._backends import jacobi_formulas
from xpca._backends.cuda.jit import Kernel, int32, int64, registers, unrolled
from xpca._backends.cuda.rotations import compute_rotation, compute_unit, needs_rotation, rotate
from xpca._lib.array import Array

THREAD_COUNT = 64


@functools.cache
def build_kernel(real: Any, order: int) -> Kernel:
    limits = jacobi_formulas.compute_limits(np.finfo(real), order)
    eps, tiny, ceiling = real(limits.eps), real(limits.tiny), real(limits.ceiling)

    @Kernel
    def jacobi_in_registers(
        x: Array,
        batch_stride: int,
        row_stride: int,
        column_stride: int,
        batch_size: int,
        max_sweeps: int,
        values: Array,
        vectors: Array,
        converged: Array,
    ) -> None:
        element = int64(jit.blockIdx.x) * THREAD_COUNT + int32(jit.threadIdx.x)
        if element >= batch_size:
            return
        a = v = registers()  # the lower triangle, and the eigenvectors
        largest = real(0)
        nonfinite_flag = real(0)  # becomes NaN if any entry is NaN or infinite
        for i in unrolled(order):
            for j in unrolled(i + 1):
                a[i, j] = x[element * batch_stride + i * row_stride + j * column_stride]
                largest = fmax(largest, absolute(a[i, j]))
                nonfinite_flag += a[i, j] - a[i, j]
        unit = compute_unit(largest, tiny)
        inverse_unit = 1 / unit
        for i in unrolled(order):
            for j in unrolled(i + 1):
                a[i, j] = a[i, j] * inverse_unit * ceiling if nonfinite_flag == 0 else real(0)
            for j in unrolled(order):
                v[i, j] = real(i == j)

        is_unconverged = False
        for sweep in range(max_sweeps + 1):
            is_unconverged = False
            for q in unrolled(order):
                for p in unrolled(q):
                    is_large = needs_rotation(a[p, p], a[q, q], a[q, p], eps, tiny)
                    is_unconverged = is_unconverged | is_large
            if not is_unconverged or sweep == max_sweeps:
                break
            for p in unrolled(order):
                for q in unrolled(p + 1, order):
                    is_large = needs_rotation(a[p, p], a[q, q], a[q, p], eps, tiny)
                    pivot = a[q, p] if is_large else real(0)
                    cosine, sine, change = compute_rotation(a[p, p], a[q, q], pivot, tiny)
                    a[p, p] -= change
                    a[q, q] += change
                    a[q, p] -= pivot
                    for r in unrolled(order):
                        if r != p and r != q:
                            a_rp, a_rq = a[max(r, p), min(r, p)], a[max(r, q), min(r, q)]
                            a_rp, a_rq = rotate(a_rp, a_rq, cosine, sine)
                            a[max(r, p), min(r, p)] = a_rp
                            a[max(r, q), min(r, q)] = a_rq
                        v[r, p], v[r, q] = rotate(v[r, p], v[r, q], cosine, sine)

        converged[element] = nonfinite_flag == 0 and not is_unconverged
        for i in unrolled(order):
            rank = i  # index of eigenvalue i in ascending order
            for j in unrolled(i):
                rank -= int32(a[j, j] > a[i, i])
            for j in unrolled(i + 1, order):
                rank += int32(a[i, i] > a[j, j])
            values[element * order + rank] = a[i, i] / ceiling * unit
            for r in unrolled(order):
                vectors[(element * order + r) * order + rank] = v[r, i]

    return jacobi_in_registers
