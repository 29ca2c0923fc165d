"""The `whiten` argument, and the ZCA whitening matrix with its derivatives."""

from typing import Literal

import numpy as np

from xpca._core.moments.accumulation import fits_in_memory
from xpca._lib.array import (
    Array,
    cast,
    get_device,
    get_namespace,
    outer_product,
    safe_divide,
)
from xpca._lib.tracing import detach, is_traced, is_tracked
from xpca._model.solution import Solution

type Whiten = bool | Literal["zca"]

DERIVATIVE_ORDER = 2  # the highest order for which derivatives of the ZCA matrix are exact


def validate_whiten(whiten: object, *, allow_zca: bool = True) -> None:
    """Raise `ValueError` unless `whiten` is a bool or, if allowed, "zca"."""
    if isinstance(whiten, (bool, np.bool_)):
        return
    if allow_zca and isinstance(whiten, str) and whiten == "zca":
        return
    choices = "False, True or 'zca'" if allow_zca else "False or True"
    raise ValueError(f"whiten must be {choices}; got {whiten!r:.80}.")


def compute_zca_matrix(solution: Solution, components: Array, *, inverse: bool = False) -> Array:
    """Return the covariance matrix to the power -1/2, or 1/2 if `inverse`, shape (..., m, m).

    The power is taken on the span of those `components` (..., k, m) that are above the noise
    floor. The result is zero on its orthogonal complement.
    """
    xp, spectrum = get_namespace(components), solution.spectrum
    k, m = components.shape[-2:]
    if not fits_in_memory(m):
        raise ValueError(
            f"`whiten='zca'` requires a {m:,} x {m:,} matrix, which does not fit in memory. "
            "Use `whiten=True`, and multiply the scores by `components`."
        )
    # The components of a batch element are padded with zeros.
    is_kept = spectrum.is_resolved(k) & xp.any(components != 0, axis=-1)
    values = spectrum.values[..., :k]
    if is_tracked(components):
        covariance = _get_covariance(solution)
        if covariance is not None:
            return _differentiate_zca_matrix(solution, covariance, is_kept, inverse)
        values = _guard_equal_eigenvalues(solution, values, is_kept)
    powers = xp.where(is_kept, values, 1.0) ** (0.5 if inverse else -0.5)
    return components.mT @ (xp.where(is_kept, powers, 0.0)[..., None] * components)


def _get_covariance(solution: Solution) -> Array | None:
    """Return the matrix that was diagonalized, if it and all its nonzero eigenpairs are stored."""
    moments, scaling = solution.moments, solution.scaling
    if moments is None or moments._scatter is None or solution.missing == "em":
        return None
    if solution.spectrum.vectors.shape[-2] < scaling.statistics.rank:
        return None
    return moments._scatter * outer_product(scaling.gain * (scaling.statistics.n - 1) ** -0.5)


def _differentiate_zca_matrix(
    solution: Solution, covariance: Array, is_kept: Array, inverse: bool
) -> Array:
    """Compute the ZCA matrix as a differentiable function of `covariance`.

    Eigenvectors have no derivative at equal eigenvalues, but this matrix has one. In a constant
    eigenbasis, the covariance is a diagonal matrix plus a perturbation whose value is zero. The
    projector onto the kept subspace and the inverse square root each solve an equation, and a
    Newton step from the unperturbed solution leaves its value unchanged while making one more
    order of derivatives exact. No step divides by the gap between two kept eigenvalues.
    """
    xp, spectrum = get_namespace(covariance), solution.spectrum
    m = covariance.shape[-1]
    basis = _complete_basis(cast(detach(spectrum.vectors), covariance.dtype), solution.valid)
    values = _pad_last_axis(detach(spectrum.values), m)
    is_kept = _pad_last_axis(is_kept, m)
    identity = xp.eye(m, dtype=covariance.dtype, device=get_device(covariance))
    matrix = identity * values[..., None] + basis @ (covariance - detach(covariance)) @ basis.mT

    # P commutes with the matrix, which fixes its off-diagonal blocks, and P @ P = P fixes the rest.
    kept = cast(is_kept, covariance.dtype)
    block_signs = kept[..., :, None] + kept[..., None, :] - 1  # 0 in the off-diagonal blocks
    gaps = xp.where(block_signs == 0, values[..., :, None] - values[..., None, :], 0.0)
    inverse_gaps = xp.sign(gaps) * safe_divide(xp.ones_like(gaps), xp.abs(gaps))
    projector = identity * kept[..., None]
    for _ in range(DERIVATIVE_ORDER):
        commutator = matrix @ projector - projector @ matrix
        excess = projector @ projector - projector
        projector = projector - commutator * inverse_gaps - excess * block_signs

    # Y @ definite @ Y = I, where the discarded eigenvalues are replaced by the largest one.
    largest = values[..., :1]
    definite = matrix @ projector + largest[..., None] * (identity - projector)
    deviations = xp.sqrt(xp.where(is_kept, values, largest))
    deviation_sums = deviations[..., :, None] + deviations[..., None, :]
    inverse_root = identity / deviations[..., None]
    for _ in range(DERIVATIVE_ORDER):
        residual = inverse_root @ definite @ inverse_root - identity
        inverse_root = inverse_root - residual / deviation_sums

    result = projector @ inverse_root
    return basis.mT @ (matrix @ result if inverse else result) @ basis


def _complete_basis(vectors: Array, valid: Array) -> Array:
    """Extend orthonormal rows (..., r, m) to an orthogonal matrix (..., m, m)."""
    xp, (r, m) = get_namespace(vectors), vectors.shape[-2:]
    if r == m:
        return vectors
    # The eigenvalues of the projector ascend, so its null space comes first.
    projector = xp.where(valid[..., None, None], vectors.mT @ vectors, 0.0)
    _, eigenvectors = xp.linalg.eigh(projector)
    return xp.concat([vectors, eigenvectors[..., : m - r].mT], axis=-2)


def _pad_last_axis(values: Array, size: int) -> Array:
    xp = get_namespace(values)
    shape = (*values.shape[:-1], size - values.shape[-1])
    zeros = xp.zeros(shape, dtype=values.dtype, device=get_device(values))
    return xp.concat([values, zeros], axis=-1)


def _guard_equal_eigenvalues(solution: Solution, values: Array, is_kept: Array) -> Array:
    """Prevent a wrong gradient through the eigenvectors of equal kept eigenvalues (..., k).

    Raises `ValueError`, or under a trace returns `values` with a gradient that is not finite.
    """
    xp = get_namespace(values)
    tolerance = float(xp.finfo(solution.scaling.statistics.dtype).eps) ** 0.75
    is_close = values[..., :-1] - values[..., 1:] <= tolerance * values[..., :-1]
    has_tie = xp.any(is_close & is_kept[..., 1:], axis=-1, keepdims=True)
    if is_traced(values):
        # The square root of zero is zero, and its derivative is infinite.
        root = xp.sqrt(xp.where(has_tie, values - detach(values), 1.0))
        return values + xp.where(has_tie, root, 0.0)
    if bool(xp.any(has_tie)):
        raise ValueError(
            "The gradient of `whiten='zca'` at equal eigenvalues requires a stored covariance "
            "matrix. Fit complete rows with `method='covariance'` and a `scale` other than 'none'."
        )
    return values
