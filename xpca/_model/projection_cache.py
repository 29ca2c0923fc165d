"""Reuse a model's projection weights, whose computation dominates a transform of a few rows."""

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from xpca._core.projection import Projection
from xpca._core.scaling import Scaling
from xpca._lib.array import Array, get_dense_template, get_working_dtype, is_numpy, is_sparse
from xpca._model.projector import Projector
from xpca._model.state import ModelState

# Kept outside the model, so that it is no part of the model's pickle or pytree.
_projectors: weakref.WeakKeyDictionary[object, dict[Hashable, Projector]] = (
    weakref.WeakKeyDictionary()
)


def get_cached_projector[Option: Hashable](
    model: object,
    state: ModelState,
    build_projector: Callable[[ModelState, Option], Projector],
    option: Option,
) -> Projector:
    """Return ``build_projector(state, option)``, memoized for the lifetime of `model`.

    Only NumPy storage is cached. Weights on a GPU belong to the stream that computed them, and
    those of PyTorch or JAX to one autograd graph or trace.
    """
    if not is_numpy(state.components):
        return build_projector(state, option)
    cache, key = _projectors.setdefault(model, {}), (build_projector, option)
    if key not in cache:
        projector = build_projector(state, option)
        cache[key] = projector._replace(build=CachedProjectionBuilder(projector))
    return cache[key]


class CachedProjectionBuilder:
    """A `ProjectionBuilder` that memoizes the projections of one projector by type of input."""

    def __init__(self, projector: Projector) -> None:
        self._projector = projector
        self._projections: dict[tuple[Any, ...], Projection] = {}

    def __call__(self, directions: Array, scaling: Scaling, x: Array) -> Projection:
        projector = self._projector
        if directions is not projector.directions or scaling.gain is not projector.scaling.gain:
            return projector.build(directions, scaling, x)  # a projector derived from this one
        if isinstance(x, np.ndarray):
            key: tuple[Any, ...] = (x.dtype,)
        else:
            key = (str(get_working_dtype(get_dense_template(x))), is_sparse(x))
        if key not in self._projections:
            self._projections[key] = projector.build(directions, scaling, x)
        return self._projections[key]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the underlying builder, so that no cached weights are sent to a worker."""
        return partial, (self._projector.build,)
