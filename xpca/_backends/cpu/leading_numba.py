"""The two most expensive steps of `leading`, compiled by numba.

The reduction reads the matrix once for each reflector, where LAPACK reads it twice. The QL
iteration is limited by latency, so it solves several matrices at once, one in each SIMD lane.
"""

from collections.abc import Sequence

import numpy as np

from xpca._backends import jacobi_formulas
from xpca._backends.cpu import jit, leading, ql, simd
from xpca._backends.cpu.leading import Eigenpairs, Tridiagonal
from xpca._backends.cpu.partition import pad_length
from xpca._backends.cpu.ql import GROUP_REGISTERS
from xpca._backends.cpu.simd import Pointer, Vector, advance, load, store

DTYPE = np.dtype(np.float64)
EPS = float(np.finfo(DTYPE).eps)
LANE_COUNT = simd.REGISTER_BYTES // DTYPE.itemsize
GROUP_SIZE = GROUP_REGISTERS * LANE_COUNT


def eigh_leading(a: np.ndarray, k: int, min_eigenvalues: np.ndarray) -> Eigenpairs | None:
    if a.ndim == 2:
        return leading.eigh_leading(a, k, min_eigenvalues, reduce_matrix)
    return leading.eigh_leading(
        a, k, min_eigenvalues, reduce_matrix, compute_eigenvalues, GROUP_SIZE
    )


def reduce_matrix(matrix: np.ndarray, scale: float) -> Tridiagonal:
    m, kernel = len(matrix), reduction_kernel.compile(DTYPE)
    width = pad_length(m, LANE_COUNT)
    reflectors = jit.allocate_aligned(width * width, DTYPE).reshape(width, width)
    np.divide(matrix, scale, out=reflectors[:m, :m])
    form = Tridiagonal(reflectors, diagonal=np.zeros(m), subdiagonal=np.zeros(m), tau=np.zeros(m))
    scratch = jit.allocate_aligned(4 * width, DTYPE)
    kernel(reflectors, form.diagonal, form.subdiagonal, form.tau, scratch)
    return form


def compute_eigenvalues(forms: Sequence[Tridiagonal]) -> list[np.ndarray | None]:
    """Solve up to `GROUP_SIZE` forms."""
    if not forms:
        return []
    m = len(forms[0].diagonal)
    # Both arrays start with a row of zeros, which the iteration reads.
    d, e = jit.allocate_aligned(2 * (m + 1) * GROUP_SIZE, DTYPE).reshape(2, m + 1, GROUP_SIZE)
    for lane, form in enumerate(forms):
        d[1:, lane], e[1:, lane] = form.diagonal, form.subdiagonal
    eigenvalues_kernel.compile(DTYPE)(d[1:], e[1:], jacobi_formulas.MAX_SWEEPS)
    return [None if e[1:, lane].any() else np.sort(d[1:, lane]) for lane in range(len(forms))]


@jit.Kernel
def eigenvalues_kernel(d: jit.Buffer2D, e: jit.Buffer2D, max_sweeps: int) -> None:
    diagonal, subdiagonal = simd.get_pointer(d), simd.get_pointer(e)
    zero = simd.zeros(diagonal, GROUP_REGISTERS)
    ql.iterate_ql(zero, len(d), max_sweeps, EPS, diagonal, subdiagonal, diagonal, 0)


@jit.inline
def _make_reflector(row: Pointer, i: int, m: int, v: Pointer) -> tuple[float, float]:
    """Write to `v` and `row` the reflector that zeroes ``row[i + 2:]``. Return its tau and beta."""
    first, other_squares = row[i + 1], 0.0
    for j in range(i + 2, m):
        other_squares += row[j] * row[j]
    tau, beta, factor = 0.0, first, 0.0
    if other_squares > EPS**4:
        beta = -np.copysign(np.sqrt(first * first + other_squares), first)
        tau, factor = (beta - first) / beta, 1 / (first - beta)
    v[i + 1] = 1.0
    for j in range(i + 2, m):
        row[j] = v[j] = row[j] * factor
    return tau, beta


@jit.inline
def _update_and_multiply(
    zero: Vector, a: Pointer, width: int, start: int, u: Pointer, w: Pointer, v: Pointer, y: Pointer
) -> None:
    """From row `start` on, subtract ``outer(u, w) + outer(w, u)`` from A, and add ``A @ v`` to `y`.

    Only the upper triangle and the square blocks on the diagonal, one register wide, are stored.
    """
    lane_count = simd.count_lanes(zero)
    for i in range(start // 2 * 2, width, 2):
        upper, lower = advance(a, i * width), advance(a, (i + 1) * width)
        upper_u, upper_w, upper_v = u[i], w[i], v[i]
        lower_u, lower_w, lower_v = u[i + 1], w[i + 1], v[i + 1]
        upper_sum = lower_sum = zero
        diagonal_block = i // lane_count * lane_count
        for j in range(diagonal_block, width, lane_count):
            uj, wj, vj = load(zero, u, j), load(zero, w, j), load(zero, v, j)
            upper_entries = load(zero, upper, j) - wj * upper_u - uj * upper_w
            lower_entries = load(zero, lower, j) - wj * lower_u - uj * lower_w
            store(upper, j, upper_entries)
            store(lower, j, lower_entries)
            upper_sum, lower_sum = upper_sum + upper_entries * vj, lower_sum + lower_entries * vj
            if j > diagonal_block:
                store(y, j, load(zero, y, j) + upper_entries * upper_v + lower_entries * lower_v)
        y[i] += simd.reduce_sum(upper_sum)
        y[i + 1] += simd.reduce_sum(lower_sum)


@jit.Kernel
def reduction_kernel(
    matrix: jit.Buffer2D,
    diagonal: jit.Buffer1D,
    subdiagonal: jit.Buffer1D,
    tau: jit.Buffer1D,
    scratch: jit.Buffer1D,
) -> None:
    """Reduce `matrix`, which is padded with zeros to a multiple of the register width.

    The rank-two update by the reflector `u` is applied in the pass that multiplies by the next.
    """
    m, width, a, u = len(diagonal), len(matrix), simd.get_pointer(matrix), simd.get_pointer(scratch)
    w, v, y = advance(u, width), advance(u, 2 * width), advance(u, 3 * width)
    zero = simd.zeros(a, 1)
    lane_count = simd.count_lanes(zero)
    for i in range(m):
        row, ui, wi = advance(a, i * width), u[i], w[i]
        for j in range(i, m):
            row[j] -= ui * w[j] + wi * u[j]
        diagonal[i] = row[i]
        if i == m - 1:
            break
        u[i] = w[i] = v[i] = 0.0  # so that the pass leaves row i as it is
        tau[i], subdiagonal[i] = _make_reflector(row, i, m, v)
        start = i // lane_count * lane_count
        for j in range(start, width):
            y[j] = 0.0
        _update_and_multiply(zero, a, width, i + 1, u, w, v, y)
        products = zero
        for j in range(start, width, lane_count):
            products = products + load(zero, y, j) * load(zero, v, j)
        factor, correction = tau[i], tau[i] * simd.reduce_sum(products) / 2
        for j in range(i + 1, m):
            u[j], w[j] = v[j], factor * (y[j] - correction * v[j])
