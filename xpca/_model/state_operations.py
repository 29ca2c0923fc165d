"""Operations on a model state: select, negate, convert, index and export."""

from collections.abc import Collection
from typing import Any, NoReturn

import numpy as np

from xpca._backends.devices import device_context
from xpca._backends.dispatch import EIGH_LEADING
from xpca._backends.transfer import as_kernel_array, convert_record, make_output_template
from xpca._core.checks import Checks
from xpca._core.components.count import NComponents, count_components
from xpca._core.methods.covariance import decompose_covariance
from xpca._core.methods.problem import Problem
from xpca._core.moments.finalization import finalize_moments
from xpca._core.spectrum import NOISE_FLOOR_FACTOR, Spectrum
from xpca._lib.array import (
    Array,
    Namespace,
    asarray_like,
    cast,
    get_namespace,
    get_widest_float,
    is_numpy,
    map_arrays,
    take_columns,
    to_host,
)
from xpca._lib.errors import PrecisionWarning, warn
from xpca._lib.tracing import is_traced, is_tracked
from xpca._model.solution import SelectedComponents, Solution
from xpca._model.state import ModelState
from xpca._model.whitening import Whiten


def reselect_components(state: ModelState, n_components: NComponents) -> ModelState:
    """Select components from the stored spectrum by the validated rule `n_components`."""
    solution = state.solution
    with device_context(state.output_array):
        is_stored = (
            isinstance(n_components, int) and n_components <= solution.spectrum.values.shape[-1]
        )
        if not is_stored and _can_complete_spectrum(solution):
            solution = _complete_spectrum(solution)
            state = state._replace(solution=solution)
        elif _lacks_eigenvectors(solution):
            spectrum = solution.spectrum
            _, max_count = count_components(n_components, spectrum.rates, state.statistics)
            if int(max_count) > spectrum.vectors.shape[-2]:
                solution = complete_eigenvectors(solution)
                state = state._replace(solution=solution)
        counted = solution.count_components(n_components)
        selected = solution.select_components(n_components, counted)
        # The SVD resolves all that the data determines, and the fit checked its own components.
        if solution.plan.route != "svd" and not is_traced(selected.components):
            _warn_new_unresolved_components(state, selected)
        return state._replace(selected=selected)


def _can_complete_spectrum(solution: Solution) -> bool:
    """Return whether the fit formed the covariance but computed only its leading eigenpairs."""
    has_covariance = solution.moments is not None and solution.missing != "em"
    return has_covariance and solution.plan.route == "iterative"


def _complete_spectrum(solution: Solution) -> Solution:
    checks = Checks(solution.spectrum.variances, ())
    spectrum = _diagonalize_moments(solution, checks)
    checks.report()
    return solution._replace(spectrum=spectrum, plan=solution.plan._replace(route="covariance"))


def _lacks_eigenvectors(solution: Solution) -> bool:
    """Return whether the moments can supply eigenvectors that the fit omitted."""
    return (
        solution.moments is not None
        and any(kernel.name == solution.plan.eigh for kernel in EIGH_LEADING)
        and (solution.spectrum.vectors.shape[-2] < solution.spectrum.values.shape[-1])
    )


def complete_eigenvectors(solution: Solution) -> Solution:
    """Return `solution` with an eigenvector for each eigenvalue, if its moments allow that."""
    if not _lacks_eigenvectors(solution):
        return solution
    checks = Checks(solution.spectrum.variances, tuple(solution.valid.shape))
    vectors = _diagonalize_moments(solution, checks).vectors  # The fit has reported the checks.
    vectors = get_namespace(vectors).where(solution.valid[..., None, None], vectors, np.nan)
    return solution._replace(spectrum=solution.spectrum._replace(vectors=vectors))


def _diagonalize_moments(solution: Solution, checks: Checks) -> Spectrum:
    """Diagonalize the stored covariance in full."""
    assert solution.moments is not None
    finalized = finalize_moments(
        solution.moments, solution.columns.labels, checks, correlations=False, repair=False
    )
    problem = Problem(
        scaling=solution.scaling,
        scatter=finalized.scatter,
        build_operator=_reject_data_access,
        n_components=solution.scaling.statistics.rank,
        solver="auto",
        backend=solution.backend,
        checks=checks,
        unit_diagonal=False,
    )
    return decompose_covariance(problem).spectrum


def _reject_data_access(*arguments: Any) -> NoReturn:
    raise AssertionError("The covariance method does not read the data.")


def _warn_new_unresolved_components(state: ModelState, selected: SelectedComponents) -> None:
    xp, spectrum, varies = state.xp, state.spectrum, state.statistics.varies
    is_unresolved = spectrum.has_unresolved_components(selected.counts, varies, NOISE_FLOOR_FACTOR)
    if bool(
        xp.any(is_unresolved & (selected.counts > state.selected.counts) & state.solution.valid)
    ):
        warn(
            f"`n_components={selected.n_components!r}` keeps eigenvalues that "
            f"method={state.solution.plan.route!r} cannot distinguish from rounding error, so "
            "their components are unreliable. Keep fewer, or fit again with `method='svd'`.",
            PrecisionWarning,
        )


def compute_affine_map(state: ModelState, whiten: Whiten) -> tuple[Array, Array]:
    """Return the weight (..., k, m) and bias (..., k) of the map from rows to scores."""
    projector, xp = state.build_score_projector(whiten), state.xp
    with device_context(state.output_array):
        projection = projector.build(projector.directions, projector.scaling, state.components)
        shift_scale = projection.shift_scale
        weight = projection.weights.mT * shift_scale.inverse_unit[..., None, :]
        # The bias comes from the rounded weight, so that the mean still maps to zero.
        rounded_weight = cast(cast(weight, state.dtype), weight.dtype)
        bias = projection.bias - xp.sum(rounded_weight * shift_scale.shift[..., None, :], axis=-1)
        if state.source_column_order:
            weight = take_columns(weight, state.source_column_order)
        if is_numpy(weight):
            weight = np.ascontiguousarray(weight)
        return state.export_result(weight), state.export_result(bias)


def negate_components(state: ModelState, indices: Collection[int]) -> ModelState:
    """Reverse the signs of the selected components at the 0-based `indices`.

    Selecting components again restores the signs of the model's sign rule.
    """
    signs = np.ones((state.component_count, 1))
    signs[list(indices)] = -1
    with device_context(state.output_array):
        # Adding zero turns -0.0 into 0.0.
        components = state.components * asarray_like(signs, state.components) + 0.0
    return state._replace(selected=state.selected._replace(components=components))


def convert_state(state: ModelState, xp: Namespace, device: Any) -> ModelState:
    """Return a state whose public results are arrays of the namespace `xp` on `device`."""
    if not hasattr(xp, "zeros"):
        raise TypeError(
            f"xp must be an array namespace, such as numpy, torch or jax.numpy; got {xp!r}."
        )
    template = xp.zeros(1)
    if device is not None:  # CuPy's own constructors have no `device` parameter.
        template = get_namespace(template).asarray([0.0], device=device)
    with device_context(state.output_array), device_context(template):
        if is_tracked(state.components) and get_namespace(template) is state.xp:
            storage, output_template = template, None
        else:
            storage = as_kernel_array(template, state.solution.backend)
            if get_widest_float(storage) == get_namespace(storage).float32:
                storage = np.zeros(1)  # float32 storage would round the means
            output_template = make_output_template(template, storage)
        return state._replace(
            solution=convert_record(state.solution, storage),
            selected=convert_record(state.selected, storage),
            output_template=output_template,
        )


def index_batch(state: ModelState, index: Any) -> ModelState:
    """Apply a NumPy-style `index` to the batch axes."""
    batch_shape = state.batch_shape
    if not batch_shape:
        raise TypeError("Only a batched model can be indexed; this model was fitted to one matrix.")
    items = index if isinstance(index, tuple) else (index,)
    # Validate the index with NumPy, since JAX clamps one that is out of range.
    items = tuple(map_arrays(item, to_host) for item in items)
    result_ndim = np.broadcast_to(False, batch_shape)[items].ndim
    groups = state.groups[items] if state.groups is not None and result_ndim == 1 else None
    if not any(item is ... for item in items):
        items = (*items, ...)

    def index_array(array: Array) -> Array:
        trailing_axes = [slice(None)] * (array.ndim - len(batch_shape))
        return array[(*items, *trailing_axes)]

    with device_context(state.output_array):
        items = tuple(convert_record(item, state.components) for item in items)
        solution: Solution = map_arrays(state.solution, index_array)
        return state.replace_solution(solution)._replace(groups=groups)
