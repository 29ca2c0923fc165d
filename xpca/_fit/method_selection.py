"""Which methods can fit a source, and which of them is fastest."""

import math
from typing import Literal, NamedTuple, get_args

from xpca._backends import devices
from xpca._core.components.count import NComponents
from xpca._core.methods.cost import ProblemShape, prefers_partial_solver, rank_methods
from xpca._core.moments.accumulation import check_matrix_order, fits_in_memory
from xpca._core.weights import Missing
from xpca._data.source import Source
from xpca._lib.array import get_namespace, get_working_dtype
from xpca._lib.memory import get_memory_limit

type Method = Literal["auto", "covariance", "gram", "svd", "iterative"]
METHODS: tuple[Method, ...] = get_args(Method.__value__)

# Up to this many columns, no other method is faster: for any matrix, and for a tall one.
COVARIANCE_ONLY_COLUMNS, TALL_COVARIANCE_ONLY_COLUMNS = 32, 128
# Limit on a stream that a method loads into memory: a fraction of the memory, and at most 8 GiB.
MATERIALIZED_FRACTION, MAX_MATERIALIZED_BYTES = 1 / 8, 2**33
_SINGLE_PASS_REASON = (
    "reads the data more than once, which an iterator does not allow. Use `method='covariance'`, "
    "or pass a list of the chunks, files or a Dask array."
)


class MethodCandidates(NamedTuple):
    order: list[str]  # the method to run, and possibly a fallback
    automatic: bool
    partial_methods: tuple[str, ...] = ()  # those that should try the partial eigensolver first


def select_methods(
    source: Source,
    method: Method,
    n_components: NComponents,
    missing: Missing,
    device: devices.Device = None,
    *,
    selected_only: bool = False,
) -> MethodCandidates:
    if method != "auto":
        check_method(source, method, missing)
        return MethodCandidates([method], automatic=False)
    m = len(source.columns.indices)
    if m <= COVARIANCE_ONLY_COLUMNS or (m <= TALL_COVARIANCE_ONLY_COLUMNS and not is_wide(source)):
        return MethodCandidates(["covariance"], automatic=True)
    shape = get_problem_shape(source, device)._replace(selected_only=selected_only)
    matrix_orders = {"covariance": shape.m, "gram": shape.n, "iterative": 0}
    methods = [
        name
        for name, order in matrix_orders.items()
        if fits_in_memory(order) and not get_unsupported_reason(source, name, missing)
    ]
    if not methods:
        return MethodCandidates(["covariance"], automatic=True)
    if not (isinstance(n_components, int) and "iterative" in methods):
        return MethodCandidates(rank_methods(shape, n_components, methods), automatic=True)
    shape = shape._replace(allows_partial=True)
    ranked = rank_methods(shape, n_components, methods)
    direct_method = ranked[-1]
    if direct_method != "iterative" and prefers_partial_solver(shape, direct_method, n_components):
        return MethodCandidates(ranked, automatic=True, partial_methods=(direct_method,))
    return MethodCandidates(ranked, automatic=True)


def check_method(source: Source, method: str, missing: Missing) -> None:
    """Raise `ValueError` unless `method` can fit `source`."""
    if reason := get_unsupported_reason(source, method, missing):
        raise ValueError(f"`method={method!r}` {reason}")


def check_single_pass(method: Method) -> None:
    """Raise `ValueError` unless `method` can fit an iterator."""
    if method not in ("auto", "covariance"):
        raise ValueError(f"`method={method!r}` {_SINGLE_PASS_REASON}")


def get_unsupported_reason(source: Source, method: str, missing: Missing) -> str | None:
    """Return why `method` cannot fit `source`, with a suggested fix, or None if it can."""
    if method == "covariance":
        return None
    if not source.has_rows:
        return "needs the rows, which Moments do not hold. Use 'covariance', or pass the data."
    if not source.is_reiterable:
        return _SINGLE_PASS_REASON
    if missing == "pairwise":
        return (
            "does not support `missing='pairwise'`, which needs every pair of columns. Use "
            "`method='covariance'` or `missing='mean'`."
        )
    if method == "iterative" and source.is_tracked:
        return "has no derivative and cannot be traced. Use 'auto', or detach the data."
    if method == "iterative" and source.template.ndim > 2:
        return "fits one matrix, not a batch. Use 'auto', or fit each batch element separately."
    if source.is_in_memory:
        return None
    if method == "svd" and source.is_tracked:
        return "has no derivative for chunks. Use 'covariance', or concatenate them."
    if requires_materialization(source, method) and not _can_materialize(source):
        return (
            "needs the whole matrix in memory, and this stream is sparse or too large to load. Use "
            "`method='iterative'`, or save the data as one npy file, which is memory-mapped."
        )
    return None


def is_wide(source: Source) -> bool:
    return source.estimated_row_count < len(source.columns.indices)


def requires_materialization(source: Source, method: str) -> bool:
    """Return whether `method` reads the matrix in blocks of columns."""
    return method == "gram" or (method == "svd" and is_wide(source))


def check_memory(source: Source, method: str) -> None:
    """Raise `ValueError` if the square matrices of "gram" or "svd" would not fit in memory."""
    if requires_materialization(source, method):
        check_matrix_order(source.row_count or 0, axis_name="rows")
    elif method == "svd":
        check_matrix_order(len(source.columns.indices))


def get_problem_shape(source: Source, device: devices.Device = None) -> ProblemShape:
    template, is_offloaded = source.template, source.should_offload(device)
    return ProblemShape(
        n=source.estimated_row_count,
        m=len(source.columns.indices),
        bits=int(get_namespace(template).finfo(get_working_dtype(template)).bits),
        density=source.density,
        read_cost=source.read_cost,
        batch_size=math.prod(template.shape[:-2]),
        card=devices.get_card(template, is_offloaded),
        is_offloaded=is_offloaded,
        offloads_only_covariance=is_offloaded and device == "auto",
    )


def _can_materialize(source: Source) -> bool:
    """A stream of unknown length passes, and is checked again after its rows are counted."""
    if source.is_zero_copy:
        return True
    byte_count = source.estimated_row_count * len(source.columns.indices) * 8
    limit = min(MATERIALIZED_FRACTION * get_memory_limit(), MAX_MATERIALIZED_BYTES)
    return source.density is None and (math.isinf(byte_count) or byte_count <= limit)
