"""Mark the public functions, which `torch.compile` and JAX's mesh conversion treat as units."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from xpca._backends.frameworks.pytrees import is_dynamo_compiling
from xpca._lib.array import is_sharded

ENTRY_POINTS: dict[str, Callable[..., Any]] = {}


def entry_point[**Params, Result](function: Callable[Params, Result]) -> Callable[Params, Result]:
    name = function.__qualname__
    ENTRY_POINTS[name] = function

    @functools.wraps(function)
    def wrapper(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        if is_dynamo_compiling():
            from xpca._backends.frameworks import dynamo

            return dynamo.call_entry_point(name, args, kwargs)  # type: ignore[no-any-return]
        if "jax" in sys.modules and any(map(is_sharded, (*args, *kwargs.values()))):
            from xpca._backends.frameworks import jax_sharding

            return jax_sharding.call_with_auto_axes(function, args, kwargs)  # type: ignore[no-any-return]
        return function(*args, **kwargs)

    return wrapper
