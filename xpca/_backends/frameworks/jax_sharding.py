"""Run the public functions on JAX arrays whose mesh has explicit axes.

With explicit axes, JAX rejects any product or sort along a sharded axis that does not name the
sharding of its result, which array API code cannot do. Each call therefore runs with automatic
axes, where the compiler inserts the collectives. The conversion moves no data.
"""

from collections.abc import Callable
from typing import Any

import jax

from xpca._backends.frameworks.pytrees import PyTree
from xpca._lib.array import is_sharded

# These return one result per input row, sharded like the rows. Other results are replicated.
ROW_WISE_FUNCTIONS = frozenset(
    {
        "standardize",
        "Model.transform",
        "Model.inverse_transform",
        "Model.impute",
        "Model.composite",
        "Model.ranking",
    }
)


def call_with_auto_axes(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Call `function`, with automatic mesh axes if an array argument has explicit ones."""
    arguments = dict(enumerate(args)) | kwargs
    data = next(filter(_has_explicit_axes, arguments.values()), None)
    if data is None:
        return function(*args, **kwargs)
    keys = [
        key
        for key, value in arguments.items()
        if _has_explicit_axes(value._stored_array if isinstance(value, PyTree) else value)
    ]

    def call_with_arrays(*arrays: Any) -> Any:
        values = arguments | dict(zip(keys, arrays, strict=True))
        positional = [values[index] for index in range(len(args))]
        return function(*positional, **{name: values[name] for name in kwargs})

    sharding = jax.typeof(data).sharding if isinstance(data, jax.core.Tracer) else data.sharding
    is_row_wise = function.__qualname__ in ROW_WISE_FUNCTIONS
    spec = jax.P(*tuple(sharding.spec)[: data.ndim - 1]) if is_row_wise else jax.P()
    call = jax.sharding.auto_axes(call_with_arrays, out_sharding=sharding.update(spec=spec))
    if isinstance(data, jax.core.Tracer):
        context = jax.sharding.use_abstract_mesh(sharding.mesh)
    else:
        context = jax.set_mesh(sharding.mesh)
    with context:
        return call(*[arguments[key] for key in keys])


def _has_explicit_axes(value: Any) -> bool:
    return is_sharded(value) and bool(jax.typeof(value).sharding.mesh.explicit_axes)
