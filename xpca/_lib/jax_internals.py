"""Every use of an undocumented JAX API."""

from typing import Any


def get_concrete_value(tracer: Any) -> Any:
    """Return the value of `tracer` under eager differentiation, or None under `jit` or `vmap`.

    The public `jax.extend.core.concrete_or_error` reports an abstract tracer with an exception,
    whose message takes a search of the whole trace to build.
    """
    return tracer.to_concrete_value()
