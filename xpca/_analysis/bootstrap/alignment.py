"""Match the components of each resample to the reference components, in order and sign."""

from typing import NamedTuple

from xpca._backends.transfer import convert_array
from xpca._core.components.sign import CONTINUOUS, orient_components
from xpca._lib.array import Array, cast, get_device, get_namespace
from xpca._model.state import ModelState


class Alignment(NamedTuple):
    state: ModelState  # the batch of resamples, with the k components of the reference
    sign_flips: Array  # (resamples, k), whether the sign rule gives the opposite direction
    swaps: Array  # (resamples, k), whether the matched component has another index


def align_components(reference: ModelState, resamples: ModelState) -> Alignment:
    """Align a batch of fits, each with all of its eigenvectors, to `reference`."""
    xp, solution = resamples.xp, resamples.solution
    eigenvalue_count = reference.spectrum.values.shape[0]
    values = _pad_to_rank(solution.spectrum.values, eigenvalue_count)
    vectors = _pad_to_rank(cast(solution.spectrum.vectors, values.dtype), eigenvalue_count)
    targets = convert_array(reference.components, values)
    component_count, variable_count = targets.shape

    order = _match_greedily(xp.abs(targets @ vectors.mT))
    matched = order[:, :component_count]
    indices = xp.broadcast_to(matched[..., None], (*matched.shape, variable_count))
    vectors = xp.take_along_axis(vectors, indices, axis=1)
    vectors = xp.where(xp.vecdot(vectors, targets)[..., None] < 0, -vectors, vectors)
    values = xp.take_along_axis(values, order[:, :eigenvalue_count], axis=1)

    is_reversed = convert_array(_violates_sign_rule(reference, reference.components), values)

    aligned = solution._replace(
        spectrum=solution.spectrum._replace(values=values, vectors=vectors), sign=CONTINUOUS
    )
    return Alignment(
        state=resamples._replace(
            solution=aligned, selected=aligned.select_components(component_count)
        ),
        # The caller may have reversed a reference component.
        sign_flips=_violates_sign_rule(resamples, vectors) != is_reversed,
        swaps=matched != xp.arange(component_count, device=get_device(order)),
    )


def _violates_sign_rule(state: ModelState, components: Array) -> Array:
    solution = state.solution
    # Matched components are not sorted, so only a single fit can use its eigenvalue gaps.
    eigenvalues = None if state.batch_shape else solution.spectrum.values
    oriented = orient_components(components, solution.sign, state.dtype, eigenvalues)
    return state.xp.vecdot(components, oriented) < 0


def _pad_to_rank(array: Array, rank: int) -> Array:
    """Pad axis 1 with zeros, since a resample with repeated rows has a lower rank."""
    resample_count, length, *trailing_shape = array.shape
    if length >= rank:
        return array
    xp = get_namespace(array)
    shape = (resample_count, rank - length, *trailing_shape)
    return xp.concat([array, xp.zeros(shape, dtype=array.dtype, device=get_device(array))], axis=1)


def _match_greedily(similarities: Array) -> Array:
    """Pair rows and columns of `similarities` (resamples, k, r), most similar first.

    Returns a permutation (resamples, r) of the columns: the match of each row, and then the
    unmatched columns in their original order.
    """
    xp, device = get_namespace(similarities), get_device(similarities)
    resample_count, row_count, column_count = similarities.shape
    rows, columns = xp.arange(row_count, device=device), xp.arange(column_count, device=device)
    sort_keys = xp.broadcast_to(row_count + columns, (resample_count, column_count))
    for _ in range(row_count):
        best = xp.argmax(xp.reshape(similarities, (resample_count, -1)), axis=1, keepdims=True)
        best_row, is_best_column = best // column_count, best % column_count == columns
        sort_keys = xp.where(is_best_column, best_row, sort_keys)
        is_matched = (best_row == rows)[:, :, None] | is_best_column[:, None, :]
        similarities = xp.where(is_matched, -1.0, similarities)
    return xp.argsort(sort_keys, axis=1)
