"""Validate `n_components`, and count the components that it keeps."""

from typing import Any, Literal

from xpca._core.moments.column_statistics import ColumnStatistics
from xpca._lib.array import Array, cast, get_namespace, to_host
from xpca._lib.tracing import NOT_TRACEABLE, is_traced

type NComponents = float | int | Literal["kaiser", "all"]

_REQUIREMENT = (
    "`n_components` must be a cumulative rate strictly between 0 and 1 (such as 0.85), "
    "an integer, 'kaiser' or 'all'"
)


def validate_n_components(n_components: Any, n: int | None, m: int) -> NComponents:
    """Return a rate as a float, a count as an int, or "kaiser", for n x m data (n may be None)."""
    max_count = m if n is None else min(n - 1, m)
    if isinstance(n_components, str):
        if n_components not in ("kaiser", "all"):
            raise ValueError(f"{_REQUIREMENT}; got {n_components!r}.")
        return max_count if n_components == "all" else "kaiser"
    if getattr(n_components, "shape", None) == ():  # a NumPy scalar or a 0-d array
        if is_traced(n_components):
            raise TypeError(
                "`n_components` determines the shapes of results, so it cannot be traced. "
                "Under jax.jit, list it in static_argnames."
            )
        n_components = to_host(n_components).item()
    if type(n_components) is bool or not isinstance(n_components, (int, float)):
        raise TypeError(f"{_REQUIREMENT}; got {n_components!r}.")
    if isinstance(n_components, float):
        if not 0 < n_components < 1:
            raise ValueError(f"{_REQUIREMENT}; got {n_components!r}.")
    elif not 1 <= n_components <= max_count:
        shape = f"{m:,} columns" if n is None else f"{n:,} rows and {m:,} columns"
        raise ValueError(
            f"`n_components` must be from 1 to {max_count} for data with {shape}; "
            f"got {n_components}."
        )
    return n_components


def count_components(
    n_components: NComponents, rates: Array, statistics: ColumnStatistics
) -> tuple[Any, Any]:
    """Return the count of each batch element and the largest count.

    Both are ints if `n_components` is one, and arrays otherwise. A valid batch element keeps at
    least one component, and an invalid one keeps none.
    """
    if isinstance(n_components, int):
        return n_components, n_components
    if is_traced(rates):
        raise ValueError(f"n_components={n_components!r} {NOT_TRACEABLE} Pass an integer or 'all'.")
    xp = get_namespace(rates)
    tolerance = 32 * float(xp.finfo(statistics.dtype).eps)  # rounding must not decide an exact tie
    if isinstance(n_components, str):
        variable_count = xp.sum(cast(statistics.varies, rates.dtype), axis=-1, keepdims=True)
        keeps_next = rates[..., 1:] * variable_count > 1 + tolerance
    else:
        keeps_next = xp.cumulative_sum(rates, axis=-1)[..., :-1] < n_components - tolerance
    counts = xp.where(xp.isnan(rates[..., 0]), 0, xp.count_nonzero(keeps_next, axis=-1) + 1)
    return counts, 0 if 0 in counts.shape else xp.max(counts)
