"""Projection of rows onto components, computed in blocks."""

import math

from xpca._backends.contract import ProjectionResult, ShiftScale
from xpca._lib.array import Array, get_namespace, is_on_host
from xpca._lib.chunking import BLOCK_SIZE, can_split_rows, iter_row_blocks


def project(x: Array, shift_scale: ShiftScale, weights: Array, bias: Array) -> ProjectionResult:
    xp = get_namespace(x)
    multiply = multiply_single_column if weights.shape[-1] == 1 else xp.matmul

    def project_block(block: Array) -> Array:
        return multiply(shift_scale.apply(block), weights) + bias[..., None, :]

    if not can_split_rows(x) or math.prod(x.shape) <= BLOCK_SIZE:
        scores = project_block(x)
    else:
        blocks = iter_row_blocks(x, min_rows=64)
        scores = xp.concat([project_block(block) for block in blocks], axis=-2)
    if is_on_host(scores):
        return ProjectionResult(scores, xp.isfinite(scores))
    return ProjectionResult(xp.where(xp.isfinite(scores), scores, xp.nan), None)


def multiply_single_column(z: Array, weights: Array) -> Array:
    """Return ``z @ weights`` for `weights` (..., m, 1), bitwise equal for equal rows.

    It uses only elementwise operations. BLAS and library reductions sum the rows at the edge of a
    block in a different order, which would break ties in a ranking.
    """
    terms, remainder = z * weights.mT, 0.0
    while (width := terms.shape[-1]) > 1:
        half = width // 2
        if width % 2:
            remainder = remainder + terms[..., -1:]
        terms = terms[..., :half] + terms[..., half : 2 * half]
    return terms + remainder
