"""Every use of a private or experimental PyTorch API. Call these only after importing torch."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

# PyTorch has no public module for registering a pytree node.
PYTREE_MODULE = "torch.utils._pytree"


def is_functorch_wrapper(tensor: Any) -> bool:
    """Return whether a `torch.func` transform, such as `grad` or `vmap`, has wrapped `tensor`."""
    return bool(sys.modules["torch"]._C._functorch.is_functorch_wrapped_tensor(tensor))


def unwrap_functorch(tensor: Any) -> Any:
    """Return the tensor inside all `torch.func` wrappers, to read its shape or its values."""
    while is_functorch_wrapper(tensor):
        tensor = sys.modules["torch"]._C._functorch.get_unwrapped(tensor)
    return tensor


def is_make_fx_tracing() -> bool:
    module = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return module is not None and module.get_proxy_mode() is not None


def get_forward_mode_depth() -> int:
    """Return the number of enclosing `torch.func.jvp` calls."""
    return int(sys.modules["torch"]._functorch.eager_transforms.JVP_NESTING)


def disable_dispatch_modes() -> AbstractContextManager[Any]:
    """Return a context in which new tensors are real, even during a trace with fake tensors."""
    return sys.modules["torch"].utils._python_dispatch._disable_current_modes()  # type: ignore[no-any-return]


def map_tree(function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool]) -> Any:
    return sys.modules[PYTREE_MODULE].tree_map(function, tree, is_leaf=is_leaf)


def nonstrict_trace[Function: Callable[..., Any]](function: Function) -> Function:
    """Apply `torch.compiler.nonstrict_trace`, which PyTorch 2.11 has only in `torch._dynamo`."""
    torch = sys.modules["torch"]
    module = torch.compiler if hasattr(torch.compiler, "nonstrict_trace") else torch._dynamo
    return module.nonstrict_trace(function)  # type: ignore[no-any-return]
