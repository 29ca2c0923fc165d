"""Rotation criteria. Each function returns a matrix T such that ``loadings @ T`` is simple."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from xpca._lib.array import Array, get_device, get_namespace, take_columns, to_host
from xpca._lib.errors import ConvergenceError

MAX_SVD_ITERATIONS = 500
MAX_SWEEPS = 5000
MAX_OBLIMIN_ITERATIONS = 50_000
# A larger element of the oblique rotation matrix means that two axes have become collinear.
MAX_OBLIQUE_ELEMENT = 1e3
LINE_SEARCH_HISTORY = 10
SUFFICIENT_DECREASE = 1e-4
MAX_AXIS_STEP = 0.3


class ObliminIterate(NamedTuple):
    axes: Array  # (k, k), with columns of unit length
    rotation: Array  # (k, k), the inverse transpose of `axes`
    criterion: float
    gradient: Array  # (k, k), projected on the unit-length constraint


def solve_orthomax(loadings: Array, gamma: float) -> Array:
    """Maximize ``sum(z**4) - gamma * sum(sum(z**2, axis=0)**2)`` over ``z = loadings @ T``.

    `gamma` is 1 / m for varimax and 0 for quartimax. The first phase is the SVD iteration of R's
    `varimax`, so that both reach the same local optimum. It can converge slowly, cycle or stop
    at a saddle point, so exact planar rotations complete the optimization.
    """
    xp, tolerance = get_namespace(loadings), _get_tolerance(loadings)
    rotation = _make_identity(loadings)
    for _ in range(MAX_SVD_ITERATIONS):
        rotated = loadings @ rotation
        squares = rotated * rotated
        gradient = loadings.mT @ (rotated * (squares - gamma * xp.sum(squares, axis=0)))
        left_vectors, _, right_vectors = xp.linalg.svd(gradient)
        previous_rotation, rotation = rotation, left_vectors @ right_vectors
        if _compute_max_abs(rotation - previous_rotation) < tolerance**0.5:
            break
    gradient_tolerance = tolerance * _compute_sum(loadings**4)
    for _ in range(MAX_SWEEPS):
        rotation, has_changed = _sweep_column_pairs(loadings, rotation, gamma, gradient_tolerance)
        if not has_changed:
            return rotation
    raise ConvergenceError(
        f"The rotation did not converge in {MAX_SWEEPS:,} sweeps. Reduce `n_components`."
    )


def solve_promax(varimax_loadings: Array, target_base: Array, power: float) -> Array:
    """Fit `varimax_loadings` (m, k) by least squares to the signed `power` of `target_base`."""
    xp = get_namespace(varimax_loadings)
    # The scale of each target column is arbitrary, and a maximum of 1 prevents underflow.
    magnitudes = xp.abs(target_base) / xp.max(xp.abs(target_base), axis=0)
    q, r = xp.linalg.qr(varimax_loadings)
    rotation = xp.linalg.solve(r, q.mT @ (target_base * magnitudes ** (power - 1)))
    rotation = rotation / xp.linalg.vector_norm(rotation, axis=0)
    # Scale the rotated components to unit variance.
    return rotation * xp.linalg.vector_norm(xp.linalg.inv(rotation), axis=1)


def solve_oblimin(loadings: Array, gamma: float) -> Array:
    """Minimize the direct oblimin criterion by Jennrich's gradient projection.

    The step sizes are Barzilai-Borwein's, which continue to converge after the change in the
    criterion becomes too small to guide a line search.
    """
    xp, criterion_scale = get_namespace(loadings), _compute_sum(loadings**4)
    tolerance = 10 * _get_tolerance(loadings) * criterion_scale
    current = _evaluate_oblimin(loadings, _make_identity(loadings), gamma)
    step_size = 1 / criterion_scale
    recent_criteria = deque([current.criterion], LINE_SEARCH_HISTORY)
    for _ in range(MAX_OBLIMIN_ITERATIONS):
        if _compute_max_abs(current.gradient) < tolerance:
            return current.rotation
        if _compute_max_abs(current.rotation) > MAX_OBLIQUE_ELEMENT:
            break
        axes = current.axes - step_size * current.gradient
        trial = _evaluate_oblimin(loadings, axes / xp.linalg.vector_norm(axes, axis=0), gamma)
        required_decrease = SUFFICIENT_DECREASE * step_size * _compute_sum(current.gradient**2)
        if not trial.criterion < max(recent_criteria) + tolerance - required_decrease:
            step_size /= 2
            continue
        step = trial.axes - current.axes
        curvature = _compute_sum(step * (trial.gradient - current.gradient))
        step_size = min(
            _compute_sum(step * step) / curvature if curvature > 0 else 2 * step_size,
            MAX_AXIS_STEP / max(_compute_max_abs(trial.gradient), tolerance),
        )
        current = trial
        recent_criteria.append(trial.criterion)
    raise ConvergenceError(
        "The oblimin rotation did not converge, or its components became collinear. "
        "Use normalize=True and gamma <= 0, or reduce `n_components`."
    )


def _evaluate_oblimin(loadings: Array, axes: Array, gamma: float) -> ObliminIterate:
    xp = get_namespace(loadings)
    rotation = xp.linalg.inv(axes).mT
    rotated = loadings @ rotation
    squares = rotated * rotated
    other_squares = xp.sum(squares, axis=1, keepdims=True) - squares
    other_squares = other_squares - gamma / loadings.shape[0] * xp.sum(other_squares, axis=0)
    gradient = -rotation @ ((rotated * other_squares).mT @ rotated)
    return ObliminIterate(
        axes=axes,
        rotation=rotation,
        criterion=_compute_sum(squares * other_squares) / 4,
        gradient=gradient - axes * xp.sum(axes * gradient, axis=0),
    )


def _sweep_column_pairs(
    loadings: Array, rotation: Array, gamma: float, tolerance: float
) -> tuple[Array, bool]:
    """Rotate every pair of columns to its optimum. Also return whether any angle was nonzero."""
    xp = get_namespace(rotation)
    variable_count, component_count = loadings.shape
    stacked = xp.concat([loadings @ rotation, rotation], axis=0)
    has_changed = False
    for first, second in _iter_disjoint_pairs(component_count):
        x, y = take_columns(stacked, first), take_columns(stacked, second)
        u, v = (x * x - y * y)[:variable_count, :], (2 * x * y)[:variable_count, :]
        u_sum, v_sum = xp.sum(u, axis=0), xp.sum(v, axis=0)
        numerator = 2 * (xp.sum(u * v, axis=0) - gamma * u_sum * v_sum)
        denominator = xp.sum(u * u - v * v, axis=0) - gamma * (u_sum**2 - v_sum**2)
        # At a saddle point both directions are equivalent; rounding must not select one.
        numerator = xp.where(xp.abs(numerator) > tolerance, numerator, 0.0)
        needs_rotation = (numerator != 0) | (denominator < -tolerance)
        angles = xp.where(needs_rotation, xp.atan2(numerator, denominator) / 4, 0.0)
        if not _compute_max_abs(angles):
            continue
        has_changed = True
        cosines, sines = xp.cos(angles), xp.sin(angles)
        unpaired = sorted(set(range(component_count)) - {*first, *second})
        columns = [cosines * x + sines * y, cosines * y - sines * x]
        columns += [stacked[:, index : index + 1] for index in unpaired]
        stacked = take_columns(xp.concat(columns, axis=1), np.argsort(first + second + unpaired))
    return stacked[variable_count:, :], has_changed


def _iter_disjoint_pairs(count: int) -> Iterator[tuple[list[int], list[int]]]:
    """Yield a round-robin schedule of all index pairs, as lists of first and second indices."""
    order = list(range(count + count % 2))
    for _ in range(len(order) - 1):
        pairs = [(i, j) for i, j in zip(order, reversed(order), strict=True) if i < j < count]
        if pairs:
            yield [i for i, _ in pairs], [j for _, j in pairs]
        order.insert(1, order.pop())


def _make_identity(loadings: Array) -> Array:
    xp = get_namespace(loadings)
    return xp.eye(loadings.shape[1], dtype=loadings.dtype, device=get_device(loadings))


def _get_tolerance(loadings: Array) -> float:
    return 32 * float(get_namespace(loadings).finfo(loadings.dtype).eps)


def _compute_max_abs(values: Array) -> float:
    xp = get_namespace(values)
    return float(to_host(xp.max(xp.abs(values))))


def _compute_sum(values: Array) -> float:
    return float(to_host(get_namespace(values).sum(values)))
