"""Keep float32 products accurate under PyTorch's autocast, TF32 and bfloat16 settings.

`torch.set_float32_matmul_precision` is process-wide, and it also applies to backward passes and
compiled graphs, which run after xpca has returned. Changing it temporarily would not reach those,
so the affected products are computed in float64 instead.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

_PRODUCTS = frozenset(
    ["matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "tensordot", "einsum", "linalg_vecdot"]
)


def enforce_full_precision(contexts: ExitStack, device_type: str) -> None:
    """Add to `contexts` whatever the current settings require on "cpu", "cuda" or "mps"."""
    if torch.is_autocast_enabled(device_type):
        contexts.enter_context(torch.autocast(device_type, enabled=False))
    if device_type != "mps":
        backend = torch.backends.cuda if device_type == "cuda" else torch.backends.mkldnn
        if backend.matmul.fp32_precision in ("tf32", "bf16"):
            contexts.enter_context(_Float64Products())


class _Float64Products(torch.overrides.TorchFunctionMode):
    """Context in which this thread computes the products of float32 tensors in float64."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") not in _PRODUCTS or not any(map(_is_float32, args)):
            return function(*args, **kwargs)
        operands = [value.double() if _is_float32(value) else value for value in args]
        return function(*operands, **kwargs).float()


def _is_float32(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.float32
