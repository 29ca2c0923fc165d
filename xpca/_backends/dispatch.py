"""Kernel selection: an ordered table for each operation, with the portable kernel last.

The choice depends on type, dtype, shape and device, never on values or on earlier calls. Every
predicate tests the size first, so that small inputs do not pay for importing numba.
"""

import functools
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import array_api_compat as compat

from xpca._backends import availability
from xpca._backends.contract import ShiftScale
from xpca._backends.cpu import CompilationError
from xpca._lib.array import (
    Array,
    cast,
    get_namespace,
    get_widest_float,
    get_working_dtype,
    is_numpy,
    is_sharded,
)
from xpca._lib.tracing import is_tracer, is_tracked
from xpca._lib.validation import validate_choice

type Backend = Literal["auto", "portable"]
BACKENDS = get_args(Backend.__value__)

# Sizes are in elements. Importing numba takes a fraction of a second, so NumPy keeps the inputs
# that it handles in a millisecond.
NUMBA_MIN_SIZE = 2**17
NUMBA_MIN_BATCH_SIZE = 2**14  # of a batch of square matrices
NUMBA_MIN_FILE_BYTES = 2**28
THREADED_MIN_SIZE = 2**13  # below this, choosing blocks and memory layouts costs more than it saves
DISPATCH_MIN_SIZE = 2**12  # below this, so does searching a table
BLAS_MIN_COLUMNS, BLAS_MIN_ROW_BYTES = 384, 2560  # from here, a block of rows exceeds the L2 cache
SIMD_JACOBI_MAX_ORDER = 64  # up to here, vectorizing across a batch is faster than along rows
# The orders at which the batched QL method is faster than Jacobi and, by itemsize, than LAPACK.
QL_MIN_ORDER, QL_MAX_ORDER = 4, {4: 256, 8: 128}
# Computing only k eigenvectors: the smallest order, the largest k as a fraction of it, and the
# smallest value of batch size * order**3 that justifies importing scipy.linalg or numba.
LEADING_MIN_ORDER, LEADING_MAX_FRACTION, LEADING_MIN_COST = 40, 1 / 5, 2**26
LEADING_NUMBA_MAX_ORDER = 1536  # beyond it, the matrix exceeds the cache, and LAPACK has threads
CUDA_JACOBI_MAX_ORDER = {4: 64, 8: 62}  # by itemsize: the limit of shared memory

_is_numba_skipped = ContextVar("is_numba_skipped", default=False)


class Kernel(NamedTuple):
    """One implementation of an operation. Its module is imported at first use."""

    name: str
    accepts: Callable[..., bool]
    target: str  # "module:function", relative to this package
    probe: str | None = None  # a function that tests the kernel at first use
    fallback: str = ""  # the target that completes a call in which numba fails to compile

    def run(self, *arguments: Any) -> Any:
        try:
            return _load(self.target)(*arguments)
        except CompilationError as error:
            availability.disable_numba(f"numba {error}")
        return _load(self.fallback)(*arguments)


@functools.cache
def _load(target: str) -> Any:
    return pkgutil.resolve_name(f"xpca._backends.{target}")


@contextmanager
def skip_numba_for_small_files(paths: Iterable[Path]) -> Iterator[None]:
    """Do not import numba if `paths`, all that the process reads, are too small to benefit."""
    total_bytes = sum(path.stat().st_size for path in paths if path.is_file())
    token = _is_numba_skipped.set(total_bytes < NUMBA_MIN_FILE_BYTES)
    try:
        yield
    finally:
        _is_numba_skipped.reset(token)


def _can_use_numba() -> bool:
    if _is_numba_skipped.get() or availability.NUMBA_FAILURES:
        return False
    return availability.get_numba_error() is None


def _has_many_registers() -> bool:
    return bool(_load("cpu.simd:REGISTER_COUNT") > 16)


def _accept_all(x: Array, *sizes: int) -> bool:
    return True


def _is_cupy(x: Array, *sizes: int) -> bool:
    return not is_numpy(x) and compat.is_cupy_array(x) and x.size > 0


def _suits_tensor_cores(x: Array) -> bool:
    if not _is_cupy(x):
        return False
    card = _load("cuda.context:get_card")(x.device.id)
    return bool(card.prefers_split(x.shape[-2], x.shape[-1], get_working_dtype(x).itemsize))


def _fits_shared_memory(a: Array) -> bool:
    return _is_cupy(a) and a.shape[-1] <= CUDA_JACOBI_MAX_ORDER[a.itemsize]


def _is_tracked_tensor(x: Array) -> bool:
    return compat.is_torch_array(x) and x.device.type in ("cpu", "cuda") and is_tracked(x)


def _needs_torch_eigensolver(a: Array) -> bool:
    return _is_tracked_tensor(a) or (compat.is_torch_array(a) and a.is_mps)


def _suits_numba(x: Array) -> bool:
    return is_numpy(x) and x.size >= NUMBA_MIN_SIZE and _can_use_numba()


def _suits_threads(x: Array) -> bool:
    return is_numpy(x) and x.size >= THREADED_MIN_SIZE


def is_sliding_window_view(x: Array) -> bool:
    """Return whether a batch is a view of windows of one matrix that overlap 16 times or more."""
    if not (is_numpy(x) and x.ndim == 3 and x.dtype.char in "fd" and x.dtype.isnative):
        return False
    (window_count, n, m), (batch_stride, row_stride, column_stride) = x.shape, x.strides
    if not row_stride or not x.flags.aligned:
        return False
    if batch_stride % row_stride or row_stride % x.itemsize or column_stride % x.itemsize:
        return False
    overlaps = 0 < 16 * (batch_stride // row_stride) <= n and window_count >= 16
    return bool(overlaps) and m <= SIMD_JACOBI_MAX_ORDER and _suits_numba(x)


def _suits_register_tiles(x: Array) -> bool:
    """With only 16 vector registers, BLAS is faster on wide matrices."""
    if not _suits_numba(x):
        return False
    column_limit = min(BLAS_MIN_COLUMNS, BLAS_MIN_ROW_BYTES // get_working_dtype(x).itemsize)
    return x.shape[-1] < column_limit or _has_many_registers()


def _has_long_columns(n: int, m: int) -> bool:
    return n >= 1024 and m < BLAS_MIN_COLUMNS and n * m >= NUMBA_MIN_SIZE and _can_use_numba()


def _suits_column_kernel(x: Array) -> bool:
    """Accept contiguous columns, and rows that are too short to fill a vector register."""
    if not is_numpy(x):
        return False
    has_short_rows = x.shape[-1] <= (6 if x.dtype == "float32" else 3)
    return (has_short_rows or x.strides[-2] == x.itemsize) and _has_long_columns(*x.shape[-2:])


def _get_projection_size(x: Array, k: int) -> int:
    """Return the size of the input or of its k scores per row, whichever is larger."""
    return int(x.size // x.shape[-1] * max(x.shape[-1], k))


def _suits_fused_projection(x: Array, k: int = 1) -> bool:
    """With only 16 vector registers, BLAS is faster once the weights exceed the inner caches."""
    if not (is_numpy(x) and _get_projection_size(x, k) >= NUMBA_MIN_SIZE and _can_use_numba()):
        return False
    return x.shape[-1] * k < 2**16 or k == 1 or _has_many_registers()


def _suits_threaded_projection(x: Array, k: int = 1) -> bool:
    return is_numpy(x) and _get_projection_size(x, k) >= THREADED_MIN_SIZE


def _suits_sparse_numba(x: Any) -> bool:
    return is_numpy(x.data) and x.nnz >= NUMBA_MIN_SIZE and _can_use_numba()


def _suits_row_systems(packed: Array) -> bool:
    return is_numpy(packed) and packed.size >= NUMBA_MIN_BATCH_SIZE and _can_use_numba()


def _is_large_batch(a: Array) -> bool:
    m = a.shape[-1]
    min_size = max(NUMBA_MIN_BATCH_SIZE, max(8, m // 3) * m * m)
    return is_numpy(a) and a.size >= min_size and _can_use_numba()


def _suits_simd_jacobi(a: Array) -> bool:
    return a.shape[-1] <= SIMD_JACOBI_MAX_ORDER and _is_large_batch(a)


def _suits_row_jacobi(a: Array) -> bool:
    return is_numpy(a) and a.size * a.shape[-1] >= 100**3 and _can_use_numba()


def _is_large_float32_matrix(a: Array) -> bool:
    return is_numpy(a) and a.ndim == 2 and a.shape[-1] >= 256 and a.itemsize == 4


def _suits_thread_per_matrix(a: Array) -> bool:
    m = a.shape[-1]
    return is_numpy(a) and a.size >= DISPATCH_MIN_SIZE and (m <= 384 or a.size >= 8 * m * m)


def _suits_numba_reduction(a: Array) -> bool:
    m = a.shape[-1]
    return m <= LEADING_NUMBA_MAX_ORDER and a.size * m >= LEADING_MIN_COST and _can_use_numba()


def _make_cuda_kernel(target: str, probe: str) -> Kernel:
    return Kernel("cuda", _is_cupy, f"cuda.{target}", f"cuda.probe:{probe}")


def _make_tensor_core_kernel(target: str, probe: str) -> Kernel:
    return Kernel("cuda-tensor-core", _suits_tensor_cores, f"cuda.{target}", f"cuda.probe:{probe}")


def _make_host_kernels(accepts: Callable[[Array], bool], target: str) -> tuple[Kernel, Kernel]:
    """Return the numba and portable kernels of an operation, which have the same name."""
    return (
        Kernel("numba", accepts, f"cpu.{target}", fallback=f"portable.{target}"),
        Kernel("portable", _accept_all, f"portable.{target}"),
    )


ACCUMULATE = (
    _make_tensor_core_kernel("accumulate:accumulate_split", "check_accumulate_split"),
    _make_cuda_kernel("accumulate:accumulate", "check_accumulate"),
    Kernel(
        "numba-windows",
        is_sliding_window_view,
        "cpu.accumulate_windows:accumulate",
        fallback="cpu.accumulate_blas:accumulate",
    ),
    Kernel(
        "numba-columns",
        _suits_column_kernel,
        "cpu.accumulate_columns:accumulate",
        fallback="cpu.accumulate_blas:accumulate",
    ),
    Kernel(
        "numba",
        _suits_register_tiles,
        "cpu.accumulate:accumulate",
        fallback="cpu.accumulate_blas:accumulate",
    ),
    Kernel("blas", _suits_threads, "cpu.accumulate_blas:accumulate"),
    Kernel("torch-op", _is_tracked_tensor, "frameworks.torch_ops:accumulate"),
    Kernel("jax-sharded", is_sharded, "frameworks.jax_ops:accumulate_sharded"),
    Kernel("jax-op", is_tracer, "frameworks.jax_ops:accumulate"),
    Kernel("portable", _accept_all, "portable.accumulate:accumulate"),
)
ACCUMULATE_COLUMN_ARRAYS = Kernel(
    "numba-columns",
    _has_long_columns,
    "cpu.accumulate_columns:accumulate_column_arrays",
    fallback="cpu.accumulate_blas:accumulate_column_arrays",
)
ACCUMULATE_WEIGHTED = (
    _make_tensor_core_kernel("weighted:accumulate_weighted_split", "check_weighted_split"),
    _make_cuda_kernel("weighted:accumulate_weighted", "check_weighted"),
    Kernel(
        "numba",
        _suits_numba,
        "cpu.weighted:accumulate_weighted",
        fallback="portable.weighted:accumulate_weighted",
    ),
    Kernel("blas", _suits_threads, "portable.weighted:accumulate_weighted_with_dispatch"),
    Kernel("portable", _accept_all, "portable.weighted:accumulate_weighted"),
)
COLUMN_SUMS = (
    _make_cuda_kernel("weighted:compute_column_sums", "check_weighted"),
    *_make_host_kernels(_suits_numba, "weighted:compute_column_sums"),
)
PAIR_SUMS = _make_host_kernels(_suits_numba, "weighted:compute_pair_sums")
PROJECT = (
    _make_cuda_kernel("project:project", "check_project"),
    Kernel(
        "numba", _suits_fused_projection, "cpu.project:project", fallback="cpu.project_blas:project"
    ),
    Kernel("blas", _suits_threaded_projection, "cpu.project_blas:project"),
    Kernel("portable", _accept_all, "portable.project:project"),
)
PROJECT_OFFLOADED = Kernel("cuda-stream", _accept_all, "cuda.stream:project")
STANDARDIZE = (
    _make_cuda_kernel("standardized:standardize", "check_weighted"),
    *_make_host_kernels(_suits_numba, "standardized:standardize"),
)
LEFT_MULTIPLY = (
    _make_cuda_kernel("standardized:left_multiply", "check_weighted"),
    *_make_host_kernels(lambda x: x.ndim == 2 and _suits_numba(x), "standardized:left_multiply"),
)
APPLY_COVARIANCE = (
    _make_cuda_kernel("standardized:apply_covariance", "check_weighted"),
    *_make_host_kernels(_suits_numba, "standardized:apply_covariance"),
)
SPARSE_COLUMN_SUMS = _make_host_kernels(_suits_sparse_numba, "sparse:compute_column_sums")
SPARSE_CROSS_PRODUCTS = _make_host_kernels(_suits_sparse_numba, "sparse:compute_cross_products")
SPARSE_APPLY_COVARIANCE = _make_host_kernels(_suits_sparse_numba, "sparse:apply_covariance")
SPARSE_PROJECT = _make_host_kernels(_suits_sparse_numba, "sparse:project")
SOLVE_ROW_SYSTEMS = _make_host_kernels(_suits_row_systems, "row_systems:solve_row_systems")
JACOBI = (
    Kernel("cuda", _fits_shared_memory, "cuda.jacobi:eigh", "cuda.probe:check_jacobi"),
    Kernel("numba-stack", _suits_simd_jacobi, "cpu.jacobi:eigh", fallback="portable.jacobi:eigh"),
    Kernel(
        "numba-rows", _suits_row_jacobi, "cpu.jacobi_large:eigh", fallback="portable.jacobi:eigh"
    ),
    Kernel("torch-op", _needs_torch_eigensolver, "frameworks.torch_ops:eigh_jacobi"),
    Kernel("portable", _accept_all, "portable.jacobi:eigh"),
)
LIBRARY = (
    Kernel("cusolver", _is_cupy, "cuda.library:eigh"),
    Kernel("lapack-float32", _is_large_float32_matrix, "cpu.library:eigh_single_precision"),
    Kernel("lapack-threads", _suits_thread_per_matrix, "cpu.library:eigh_threaded"),
    Kernel("torch-op", _needs_torch_eigensolver, "frameworks.torch_ops:eigh_library"),
    Kernel("portable", _accept_all, "portable.library:eigh"),
)
QL = (
    Kernel("numba-ql", _is_large_batch, "cpu.ql:eigh", fallback="cpu.library:eigh_threaded"),
    Kernel("torch-op", _needs_torch_eigensolver, "frameworks.torch_ops:eigh_ql"),
    *LIBRARY,
)
EIGH_LEADING = (
    Kernel(
        "numba-tridiagonal",
        _suits_numba_reduction,
        "cpu.leading_numba:eigh_leading",
        fallback="cpu.leading:eigh_leading",
    ),
    Kernel("lapack-tridiagonal", _accept_all, "cpu.leading:eigh_leading"),
)
SOLVERS = {"jacobi": JACOBI, "ql": QL, "library": LIBRARY}


def select_kernel(kernels: Sequence[Kernel], x: Array, backend: Backend, *sizes: int) -> Kernel:
    """Return the first of `kernels` that accepts `x`. For a projection, `sizes` is k."""
    if backend != "auto":
        validate_choice("backend", backend, BACKENDS)
        return kernels[-1]
    if is_numpy(x) and x.size * (sizes[0] if sizes else 1) < DISPATCH_MIN_SIZE:
        return kernels[-1]
    for kernel in kernels:
        if kernel.accepts(x, *sizes) and (kernel.probe is None or _load(kernel.probe)(x, *sizes)):
            break
    return kernel


def select_cuda_sparse(x: Any, backend: Backend, is_offloaded: bool) -> Any:
    """Return the module of CUDA operations for the CSR matrix `x`, or None if they do not apply."""
    uses_gpu = is_offloaded or (backend == "auto" and not is_numpy(x.data))
    return _load("cuda.sparse") if uses_gpu and _load("cuda.probe:check_sparse")(x) else None


def prefers_leading_solver(m: float, k: int, batch_size: int, *, has_scipy: bool) -> bool:
    """Return whether k eigenvectors of matrices of order m cost less than all of them.

    `has_scipy` says that the caller has imported `scipy.linalg` in any case.
    """
    is_worth_importing = has_scipy or batch_size * m**3 >= LEADING_MIN_COST
    return m >= LEADING_MIN_ORDER and k <= LEADING_MAX_FRACTION * m and is_worth_importing


def select_leading_solver(a: Array, k: int, *, has_scipy: bool = False) -> Kernel | None:
    """Return a kernel of `EIGH_LEADING` for `a` (..., m, m), or None to compute all vectors."""
    m = a.shape[-1]
    if not (is_numpy(a) and prefers_leading_solver(m, k, a.size // m**2, has_scipy=has_scipy)):
        return None
    is_faster = select_fastest_solver(a, "auto") == "library"
    return select_kernel(EIGH_LEADING, a, "auto") if is_faster else None


def select_fastest_solver(a: Array, backend: Backend) -> str:
    """Return the key in `SOLVERS` of the fastest solver for the matrices `a` (..., m, m)."""
    m = a.shape[-1]
    if backend != "auto" or a.ndim == 2:
        return "library"
    cpu_solver = "jacobi" if m < QL_MIN_ORDER else "ql"
    if is_numpy(a):
        return cpu_solver if m <= QL_MAX_ORDER[a.itemsize] and _is_large_batch(a) else "library"
    if not _is_tracked_tensor(a):
        has_kernel = _fits_shared_memory(a) and select_kernel(JACOBI, a, backend).name == "cuda"
        return "jacobi" if has_kernel else "library"
    if m > 32 or a.numel() < NUMBA_MIN_BATCH_SIZE:
        return "library"
    if a.is_cuda:
        return "library" if availability.get_cuda_error(a.device.index) else "jacobi"
    return "library" if availability.get_numba_error() else cpu_solver


def compute_cross_products(z: Array, backend: Backend) -> Array:
    """Return ``z.mT @ z`` in the widest float, for `z` (..., n, m) that is already centered."""
    if backend == "auto" and _is_cupy(z):
        no_shift = ShiftScale(get_namespace(z).zeros_like(z[..., 0, :]))
        return select_kernel(ACCUMULATE, z, backend).run(z, no_shift).cross_products
    return cast(multiply_matrices(z.mT, z), get_widest_float(z))


def multiply_matrices(a: Array, b: Array) -> Array:
    """Return ``a @ b`` for operands with the same batch shape."""
    is_large_batch = is_numpy(a) and a.ndim > 2 and len(a) >= 16 and a.size >= NUMBA_MIN_SIZE
    return _load("cpu.library:multiply_matrices")(a, b) if is_large_batch else a @ b
