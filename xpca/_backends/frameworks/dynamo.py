"""Pass whole calls to `torch.compile`, which then traces only their tensor operations.

Dynamo interprets this module's bytecode, so it uses only simple Python constructs.
"""

from functools import partial
from typing import Any

import torch

from xpca._backends.frameworks.entry import ENTRY_POINTS
from xpca._backends.frameworks.pytrees import LIVE_RECORDS, PyTree, register_pytrees
from xpca._lib import torch_internals
from xpca._lib.tracing import is_inside_torch_compile

register_pytrees()

# These accept a symbolic row count.
SCORING_METHODS = "Model.transform", "Model.inverse_transform", "Model.composite"


def call_entry_point(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    record_ids = [str(id(value)) if _is_constant_record(value) else "" for value in args]
    inputs = [record_id or value for record_id, value in zip(record_ids, args, strict=True)]
    options = {option: value for option, value in kwargs.items() if value is not None}
    if _is_graph_input([*inputs, *options.values()]) and _has_static_shapes(name, args, kwargs):
        return _call_in_graph(name, record_ids, inputs, options)
    return _call_eagerly(name, args, kwargs)


def _is_graph_input(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all([_is_graph_input(item) for item in value])  # noqa: C419
    is_supported = isinstance(value, (torch.Tensor, PyTree, str, int, float))
    return is_supported and not _is_constant_record(value)


def _has_static_shapes(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name not in ("fit", "Model.select"):
        return True
    n_components = args[1] if len(args) > 1 else kwargs.get("n_components")
    return isinstance(n_components, int) or n_components == "all"


def _is_record(value: Any) -> bool:
    return isinstance(value, PyTree)


def _is_constant_record(value: Any) -> bool:
    """Return whether `value` is a record of NumPy or CuPy arrays, which cannot be graph inputs."""
    return _is_record(value) and not isinstance(value._stored_array, torch.Tensor)


def _specialize(value: Any, has_dynamic_rows: bool) -> Any:
    """Convert Dynamo's symbolic numbers to constants, which guards the graph on their values."""
    if isinstance(value, torch.Tensor):
        dynamic_ndim = max(value.ndim - 1, 0) if has_dynamic_rows else 0
        return value.view((*value.shape[:dynamic_ndim], *map(int, value.shape[dynamic_ndim:])))
    if isinstance(value, torch.SymInt):
        return int(value)
    return float(value) if isinstance(value, torch.SymFloat) else value


@torch_internals.nonstrict_trace
def _call_in_graph(
    name: str, record_ids: list[str], inputs: list[Any], options: dict[str, Any]
) -> Any:
    args = [
        LIVE_RECORDS[int(record_id)] if record_id else value
        for record_id, value in zip(record_ids, inputs, strict=True)
    ]
    specialize = partial(_specialize, has_dynamic_rows=name in SCORING_METHODS)
    args, options = torch_internals.map_tree(specialize, (args, options), is_leaf=_is_record)
    token = is_inside_torch_compile.set(True)
    try:
        return ENTRY_POINTS[name](*args, **options)
    finally:
        is_inside_torch_compile.reset(token)


@torch.compiler.disable(
    reason="xpca compiles only calls on tensors, with an integer or 'all' as n_components"
)
def _call_eagerly(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return ENTRY_POINTS[name](*args, **kwargs)
