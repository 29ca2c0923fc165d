"""Detect autodiff and tracing in PyTorch and JAX, without importing either.

An array is *tracked* if autodiff or a trace must record every operation on it. It is *traced* if,
in addition, its values cannot be read: under `jit`, `vmap` or `torch.compile`.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import array_api_compat as compat
import numpy as np

from xpca._lib import jax_internals, torch_internals

_UNTRACKED_TYPES = np.ndarray, np.generic, str
NOT_TRACEABLE = "depends on array values, which are unavailable under jit, vmap and torch.compile."

# Set while `torch.compile` runs xpca. Its "eager" back end does that on real tensors.
is_inside_torch_compile: ContextVar[bool] = ContextVar("is_inside_torch_compile", default=False)


def is_tracer(x: object) -> bool:
    """Return whether `x` is a JAX tracer."""
    return isinstance(x, getattr(sys.modules.get("jax.core"), "Tracer", ()))


def is_traced(x: Any) -> bool:
    if isinstance(x, _UNTRACKED_TYPES):
        return False
    if not compat.is_torch_array(x):
        return is_tracer(x) and jax_internals.get_concrete_value(x) is None
    torch = sys.modules["torch"]
    return bool(
        is_inside_torch_compile.get()
        or torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch_internals.is_make_fx_tracing()
        or x.is_meta
        or torch_internals.unwrap_functorch(x).ndim != x.ndim  # vmap hides an axis
    )


def is_transform_wrapped(x: Any) -> bool:
    """Return whether `x` belongs to a trace or function transform, and so cannot be exported."""
    if isinstance(x, _UNTRACKED_TYPES):
        return False
    if not compat.is_torch_array(x):
        return is_tracer(x)
    return is_traced(x) or torch_internals.is_functorch_wrapper(x)


def is_tracked(x: Any) -> bool:
    if isinstance(x, _UNTRACKED_TYPES):
        return False
    if not compat.is_torch_array(x):
        return is_tracer(x)
    torch = sys.modules["torch"]
    return bool(
        (x.requires_grad and torch.is_grad_enabled())
        or is_transform_wrapped(x)
        or torch.autograd.forward_ad.unpack_dual(x).tangent is not None
    )


def detach(x: Any) -> Any:
    """Return `x` without its gradient."""
    if isinstance(x, _UNTRACKED_TYPES):
        return x
    if is_tracer(x):
        return sys.modules["jax"].lax.stop_gradient(x)
    return x.detach() if compat.is_torch_array(x) else x


def run_loop[State: tuple[Any, ...]](
    step: Callable[[State], State],
    state: State,
    iteration_count: int,
    is_done: Callable[[State], Any] = lambda state: False,
) -> State:
    """Apply `step` to `state` `iteration_count` times.

    On JAX tracers this is a `while_loop`, which compiles `step` once and exits early if `is_done`.
    """
    if not any(map(is_tracer, state)):
        for _ in range(iteration_count):
            state = step(state)
        return state
    jax = sys.modules["jax"]

    def should_continue(carry: tuple[Any, State]) -> Any:
        iteration, state = carry
        return (iteration < iteration_count) & jax.numpy.logical_not(is_done(state))

    def run_iteration(carry: tuple[Any, State]) -> tuple[Any, State]:
        iteration, state = carry
        return iteration + 1, step(state)

    _, state = jax.lax.while_loop(should_continue, run_iteration, (0, state))
    return state
