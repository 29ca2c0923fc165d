"""Register records as pytrees, so that they pass through `jit`, `vmap` and `torch.compile`."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import array_api_compat as compat

from xpca._backends.devices import device_context
from xpca._backends.transfer import convert_record
from xpca._lib import torch_internals
from xpca._lib.array import Array
from xpca._lib.tracing import is_traced

# Hashable nested tuples that hold everything in a record but its arrays: ``()`` for an array,
# ``(value,)`` for a constant, and ``(type, children)`` for a record. Dynamo needs plain tuples.
type TreeSpec = tuple[Any, ...]

# By id, because a compiled graph can refer to a record only through a constant.
LIVE_RECORDS: weakref.WeakValueDictionary[int, "PyTree"] = weakref.WeakValueDictionary()
_RECORD_TYPES: dict[str, type] = {}
_registered_counts: dict[str, int] = {}  # of `_RECORD_TYPES`, by framework module
_registration_lock = threading.Lock()
_jax_copies: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class PyTree:
    """Base of frozen dataclasses that are registered with each framework once it is imported."""

    # An array of the caller's library and device, if the record's arrays are stored in another.
    _output_template: Array | None

    @property
    def _stored_array(self) -> Array:
        """Any one of the record's arrays."""
        raise NotImplementedError

    @property
    def _output_array(self) -> Array:
        return self._stored_array if self._output_template is None else self._output_template

    @property
    def _has_values(self) -> bool:
        return not (_has_placeholders(self) or is_traced(self._stored_array))

    def __init_subclass__(cls) -> None:
        _RECORD_TYPES[cls.__name__] = cls

    def __post_init__(self) -> None:
        if not is_dynamo_compiling():
            LIVE_RECORDS[id(self)] = self
            register_pytrees()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()


def is_dynamo_compiling() -> bool:
    if "torch" not in sys.modules:
        return False
    compiler = getattr(sys.modules["torch"], "compiler", None)  # None while torch is importing
    return compiler is not None and bool(compiler.is_dynamo_compiling())


def register_pytrees() -> None:
    for name, (flatten, unflatten) in _FRAMEWORKS.items():
        if _registered_counts.get(name) != len(_RECORD_TYPES) and (module := sys.modules.get(name)):
            with _registration_lock:
                for record_type in list(_RECORD_TYPES.values())[_registered_counts.get(name, 0) :]:
                    module.register_pytree_node(record_type, flatten, unflatten)
                _registered_counts[name] = len(_RECORD_TYPES)


def _has_placeholders(record: Any) -> bool:
    """Return whether a framework built `record` from leaves that are not arrays, such as axes."""
    return hasattr(record, "_placeholder_tree")


def _collect_leaves(node: Any, is_leaf: Callable[[Any], bool], leaves: list[Array]) -> TreeSpec:
    """Append the arrays in nested records and named tuples to `leaves`, and return the rest."""
    node_type: Any = type(node)
    if isinstance(node, PyTree):
        children = [getattr(node, name) for name in node_type.__match_args__]
        node_type = node_type.__name__  # Dynamo instantiates only classes that it can look up.
    elif isinstance(node, tuple) and hasattr(node, "_fields"):
        children = list(node)
    elif is_leaf(node):
        leaves.append(node)
        return ()
    else:
        return (node,)
    return node_type, tuple([_collect_leaves(child, is_leaf, leaves) for child in children])


def _build_node(spec: TreeSpec, leaves: Iterator[Array]) -> Any:
    if len(spec) < 2:
        return spec[0] if spec else next(leaves)
    node_type, children = spec
    constructor = _RECORD_TYPES[node_type] if isinstance(node_type, str) else node_type
    return constructor(*[_build_node(child, leaves) for child in children])


def _flatten(record: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], TreeSpec]:
    if _has_placeholders(record):
        placeholders, spec = record._placeholder_tree
        return list(placeholders), spec
    leaves: list[Array] = []
    return leaves, _collect_leaves(record, is_leaf, leaves)


def _unflatten(leaves: Any, spec: TreeSpec, is_leaf: Callable[[Any], bool]) -> Any:
    leaves = list(leaves)
    record = _build_node(spec, iter(leaves))
    # Placeholders cannot be told from constants when the framework flattens the record again.
    if not all([is_leaf(leaf) for leaf in leaves]):  # noqa: C419
        vars(record)["_placeholder_tree"] = leaves, spec
    return record


def _convert_to_library(record: Any, template: Array) -> Any:
    with device_context(template):
        return convert_record(replace(record, _output_template=None), template)


def _flatten_for_jax(record: Any) -> tuple[list[Array], TreeSpec]:
    template = record._output_template
    if template is not None and compat.is_jax_array(template):
        if record not in _jax_copies:
            with sys.modules["jax"].ensure_compile_time_eval():
                _jax_copies[record] = _convert_to_library(record, template)
        record = _jax_copies[record]
    elif template is not None and not _has_placeholders(record):
        record = replace(record, _output_template=None)
    return _flatten(record, compat.is_array_api_obj)


def _is_tensor(value: object) -> bool:
    return isinstance(value, sys.modules["torch"].Tensor)


def _flatten_for_torch(record: Any) -> tuple[list[Array], TreeSpec]:
    if not (_has_placeholders(record) or _is_tensor(record._stored_array)):
        # `torch.export` keeps the record that it rebuilds, so the tensors must not be fake.
        with torch_internals.disable_dispatch_modes():
            template = record._output_template
            if not _is_tensor(template):
                template = sys.modules["torch"].zeros(1)
            record = _convert_to_library(record, template)
    return _flatten(record, _is_tensor)


_FRAMEWORKS = {
    "jax.tree_util": (
        _flatten_for_jax,
        lambda spec, leaves: _unflatten(leaves, spec, compat.is_array_api_obj),
    ),
    torch_internals.PYTREE_MODULE: (
        _flatten_for_torch,
        lambda leaves, spec: _unflatten(leaves, spec, _is_tensor),
    ),
}
