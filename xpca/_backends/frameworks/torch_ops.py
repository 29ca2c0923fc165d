"""The optimized kernels as PyTorch operators, for tensors that a gradient or trace tracks.

A trace records each call as one operator, whose implementation receives untracked tensors.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xpca._backends import devices, dispatch, transfer
from xpca._backends.contract import EigenResult, PartialSums, ShiftScale
from xpca._backends.frameworks.torch_rules import as_sums_of
from xpca._lib.array import Array, get_widest_float, get_working_dtype, to_host
from xpca._lib.tracing import is_inside_torch_compile, is_tracked

# Operator schemas are inferred from annotations, which cannot be `type` aliases or named tuples.
_SumTensors = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]  # shift, sum, products, min, max
_EigenTensors = tuple[Tensor, Tensor, Tensor]  # values, vectors, converged


def accumulate(x: Tensor, shift_scale: ShiftScale | None) -> PartialSums:
    shift = None if shift_scale is None else shift_scale.shift
    unit = None if shift_scale is None else shift_scale.unit
    outputs = _call_operator("accumulate", _accumulate, x.detach(), shift, unit)
    shift, total, cross_products, minimum, maximum = outputs
    sums = PartialSums(ShiftScale(shift, unit), total, cross_products, minimum, maximum)
    return as_sums_of(x, sums)


def _solve(solver: str, a: Tensor) -> EigenResult:
    values, vectors, converged = _call_operator("eigh", _eigh, a, solver)
    return EigenResult(values, vectors, converged)


eigh_jacobi = partial(_solve, "jacobi")
eigh_ql = partial(_solve, "ql")
eigh_library = partial(_solve, "library")


def _call_operator(name: str, implementation: Callable[..., Any], x: Tensor, *options: Any) -> Any:
    """Call through the operator only if `x` is tracked, because its first use takes seconds."""
    return (getattr(torch.ops.xpca, name) if is_tracked(x) else implementation)(x, *options)


def _accumulate(x: Tensor, shift: Tensor | None, unit: Tensor | None) -> _SumTensors:
    def compute(view: Array) -> Iterable[Array]:
        accumulator = devices.select_accumulator(view, "auto", is_offloaded=False)
        sums = accumulator.read(view, None if shift is None else ShiftScale(shift, unit))
        return sums.shift_scale.shift, sums.sum, sums.cross_products, sums.minimum, sums.maximum

    return _run_on_view(compute, x)  # type: ignore[no-any-return]


def _eigh(a: Tensor, solver: str) -> _EigenTensors:
    def compute(view: Array) -> Iterable[Array]:
        if a.is_mps:  # which has no eigensolver
            view = to_host(view)
        result = dispatch.select_kernel(dispatch.SOLVERS[solver], view, "auto").run(view)
        return result.values, result.vectors, result.converged

    return _run_on_view(compute, a)  # type: ignore[no-any-return]


def _run_on_view(compute: Callable[[Array], Iterable[Array]], x: Tensor) -> Any:
    """Run `compute` on a NumPy or CuPy view of `x`. A graph requires new, contiguous outputs."""
    token = is_inside_torch_compile.set(False)
    try:
        with torch.no_grad(), devices.device_context(x):
            return tuple(
                transfer.convert_array(result, x).clone(memory_format=torch.contiguous_format)
                for result in compute(transfer.as_kernel_array(x, "auto"))
            )
    finally:
        is_inside_torch_compile.reset(token)


def _make_fake_sums(x: Tensor, shift: Tensor | None, unit: Tensor | None) -> _SumTensors:
    vector_shape, dtype = (*x.shape[:-2], x.shape[-1]), get_working_dtype(x)
    return (
        x.new_empty(vector_shape, dtype=dtype),
        x.new_empty(vector_shape, dtype=get_widest_float(x)),
        x.new_empty((*vector_shape, x.shape[-1]), dtype=get_widest_float(x)),
        x.new_empty(vector_shape, dtype=dtype),
        x.new_empty(vector_shape, dtype=dtype),
    )


def _make_fake_eigenpairs(a: Tensor, solver: str) -> _EigenTensors:
    return a.new_empty(a.shape[:-1]), a.new_empty(a.shape), a.new_empty(a.shape[:-2], dtype=bool)


def _register_operator(
    name: str, implementation: Callable[..., Any], make_fake_outputs: Callable[..., Any]
) -> None:
    # A CUDA graph cannot capture these: CuPy refuses cuBLAS and cuSOLVER calls during capture, and
    # allocates outside the memory pool of the graph.
    operator = torch.library.custom_op(
        f"xpca::{name}", implementation, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
    )
    operator.register_fake(make_fake_outputs)

    @operator.register_vmap
    def call_batched(info: Any, axes: Any, *arguments: Any) -> Any:
        def move_batch_axis(value: Any, axis: int | None) -> Any:
            if not isinstance(value, Tensor):
                return value
            if axis is None:
                return value.expand(info.batch_size, *value.shape)
            return value.movedim(axis, 0)

        outputs = operator(*map(move_batch_axis, arguments, axes))
        return outputs, (0,) * len(outputs)


_register_operator("accumulate", _accumulate, _make_fake_sums)
_register_operator("eigh", _eigh, _make_fake_eigenpairs)
