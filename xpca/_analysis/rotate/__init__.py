"""Rotate the kept components to a simple structure, where each variable loads on few of them."""

from collections.abc import Collection
from numbers import Real

import numpy as np

from xpca._analysis import ROTATIONS, RotationMethod
from xpca._analysis.common.options import validate_flag, validate_model
from xpca._analysis.rotate.criteria import solve_oblimin, solve_orthomax, solve_promax
from xpca._analysis.rotate.rotation import Rotation
from xpca._backends.devices import device_context
from xpca._core.components.sign import Sign, orient_components
from xpca._core.composite import compute_composite_weights
from xpca._lib.array import Array, asarray_like, take_columns, to_host
from xpca._lib.validation import validate_choice
from xpca._model.model import Model, get_state
from xpca._model.state import ModelState

__all__ = ["Rotation", "negate_rotated_components", "rotate"]

MAX_PROMAX_POWER = 100
MAX_OBLIMIN_GAMMA = 0.8


def rotate(
    model: Model,
    method: RotationMethod = "varimax",
    *,
    normalize: bool = True,
    power: float = 4,
    gamma: float = 0,
    normalize_target: bool = False,
) -> Rotation:
    """Rotate the kept components of a model, iterating to convergence.

    Parameters
    ----------
    model : Model
        A model of one matrix.
    method : {"varimax", "quartimax", "promax", "oblimin"}, default "varimax"
        The first two are orthogonal. The last two are oblique: components can be correlated.
    normalize : bool, default True
        Whether to apply Kaiser normalization, which gives each variable equal weight regardless
        of its communality. For promax, it applies to the initial varimax rotation.
    power : float, default 4
        The promax exponent, from 1 to 100. A larger value allows higher correlations.
    gamma : float, default 0
        The oblimin parameter, at most 0.8. A larger value allows higher correlations, and 0 is
        direct quartimin.
    normalize_target : bool, default False
        Whether promax builds its target from Kaiser-normalized loadings, as SPSS does. The
        default is the definition of R's `stats::promax`.

    Returns
    -------
    Rotation
        The rotated loadings, with methods that score and rank rows.

    Raises
    ------
    ConvergenceError
        If the rotation does not converge.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = np.repeat(rng.normal(size=(500, 2)), [3, 2], axis=1) + 0.2 * rng.normal(size=(500, 5))
    >>> xpca.rotate(xpca.fit(X, 2)).loadings.argmax(axis=1).tolist()
    [0, 0, 0, 1, 1]
    """
    state = validate_model(model, "rotate")
    validate_choice("method", method, ROTATIONS)
    normalize = validate_flag("normalize", normalize)
    if validate_flag("normalize_target", normalize_target) and method != "promax":
        raise ValueError(f"normalize_target=True requires method='promax'; got {method!r}.")
    if not (isinstance(power, Real) and 1 <= power <= MAX_PROMAX_POWER):
        raise ValueError(f"`power` must be between 1 and {MAX_PROMAX_POWER}; got {power!r}.")
    if not (isinstance(gamma, Real) and -np.inf < gamma <= MAX_OBLIMIN_GAMMA):
        raise ValueError(f"`gamma` must be finite and at most {MAX_OBLIMIN_GAMMA}; got {gamma!r}.")

    with device_context(state.output_array):
        _check_components_resolved(state)
        xp, loadings = state.xp, _get_nonzero_loadings(state)
        row_norms = xp.linalg.vector_norm(loadings, axis=1, keepdims=True)
        weighted = loadings / (row_norms if normalize else xp.max(row_norms))
        rotation = solve_orthomax(weighted, 0 if method == "quartimax" else 1 / loadings.shape[0])
        if method == "promax":
            varimax = loadings @ rotation
            target_base = varimax / row_norms if normalize_target else varimax
            rotation = rotation @ solve_promax(varimax, target_base, float(power))
        elif method == "oblimin":
            rotation = rotation @ solve_oblimin(weighted @ rotation, float(gamma))
        return _build_rotation(model, state, method, _sort_and_orient(state, rotation))


def negate_rotated_components(result: Rotation, indices: Collection[int]) -> Rotation:
    """Reverse the signs of the rotated components at the 0-based `indices`."""
    state = get_state(result.model)
    signs = np.ones(state.component_count)
    signs[list(indices)] = -1
    with device_context(state.output_array):
        rotation = result._rotation * asarray_like(signs, result._rotation)
        return _build_rotation(result.model, state, result.method, rotation)


def _check_components_resolved(state: ModelState) -> None:
    is_resolved = to_host(state.spectrum.is_resolved(state.component_count))
    if not is_resolved.all():
        resolved_count = int(np.argmin(is_resolved))
        raise ValueError(
            f"The variance of component {resolved_count + 1} is below the noise floor, so it "
            f"cannot be rotated. Use `n_components={resolved_count}`."
        )


def _get_nonzero_loadings(state: ModelState) -> Array:
    """Return the loadings (variables, k) of the variables that can be normalized."""
    communalities = state.xp.sum(state.loadings**2, axis=0)
    indices = np.flatnonzero(to_host(communalities > state.spectrum.rounding))
    return take_columns(state.loadings, indices).mT


def _sort_and_orient(state: ModelState, rotation: Array) -> Array:
    """Sort the columns of `rotation` by summed squared loadings and apply the model's sign rule."""
    xp = state.xp
    loadings = rotation.mT @ state.loadings
    norms = xp.linalg.vector_norm(loadings, axis=1)
    directions = loadings / norms[:, None]
    sign_rule: Sign = "max" if state.solution.sign == "max" else "sum"
    signs = xp.sign(xp.vecdot(directions, orient_components(directions, sign_rule, state.dtype)))

    # Components whose norms are equal up to rounding are ordered by their dominant variable.
    tie_ratio = 1 - float(xp.finfo(state.dtype).eps) ** 0.5
    norms, magnitudes = to_host(norms), np.abs(to_host(directions))
    is_dominant = magnitudes >= tie_ratio * magnitudes.max(axis=1, keepdims=True)
    dominant_variables = np.argmax(is_dominant, axis=1)
    order = np.argsort(-norms)
    tie_groups = np.cumsum(np.r_[0, norms[order[1:]] < tie_ratio * norms[order[:-1]]])
    order = order[np.lexsort((dominant_variables[order], tie_groups))]
    return take_columns(rotation * signs, order)


def _build_rotation(
    model: Model, state: ModelState, method: RotationMethod, rotation: Array
) -> Rotation:
    xp, export = state.xp, state.export_result
    inverse = xp.linalg.inv(rotation)
    loadings = state.loadings.mT @ rotation
    structure = state.loadings.mT @ inverse.mT
    directions = inverse @ state.whitened_components
    variances = xp.sum(loadings * structure, axis=0)
    rates = variances / state.spectrum.total
    composite_weights = compute_composite_weights(directions, rates, "standardized")
    return Rotation(
        method=method,
        model=model,
        loadings=export(loadings),
        structure=export(structure),
        component_correlations=export(inverse @ inverse.mT),
        rotation_matrix=export(rotation),
        variances=export(variances),
        contribution_rate=export(rates),
        cumulative_rate=export(xp.cumulative_sum(rates)),
        score_coefficients=export(directions.mT),
        composite_weights=export(composite_weights[0, :]),
        _rotation=rotation,
        _directions=directions,
        _variances=variances,
    )
