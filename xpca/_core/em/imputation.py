"""Replace missing values by their conditional means under a fitted model."""

from typing import Any, NamedTuple

from xpca._backends.contract import ShiftScale
from xpca._backends.dispatch import Backend
from xpca._backends.portable import sparse
from xpca._backends.transfer import convert_record
from xpca._core.em.posterior import FactorModel, compute_posterior, estimate_row_size
from xpca._core.scaling import Scaling
from xpca._core.spectrum import Spectrum
from xpca._lib.array import (
    Array,
    cast,
    get_device,
    get_namespace,
    get_working_dtype,
    is_numpy,
    safe_divide,
    safe_sqrt,
)
from xpca._lib.chunking import BLOCK_SIZE, iter_row_slices, split_range
from xpca._lib.parallel import map_ordered

QUANTIZATION_STEP = 2.0**-24  # in standard deviations


class Imputer(NamedTuple):
    model: FactorModel  # of the scaled variables
    scaling: Scaling
    backend: Backend
    keep_empty_columns: bool = False  # whether NaN stays in columns that the fit never observed
    # BLAS rounds a row differently depending on its index. Rounding the imputed values to
    # QUANTIZATION_STEP removes that difference, so that equal rows get equal ranks.
    quantize: bool = False


def estimate_factor_model(spectrum: Spectrum, components: Array, scaling: Scaling) -> FactorModel:
    """Return the probabilistic PCA model of the scaled variables with `components` (..., k, m).

    The noise variance is the mean of the other eigenvalues, of which at least one must remain.
    """
    xp, k, statistics = get_namespace(components), components.shape[-2], scaling.statistics
    variable_count = xp.sum(cast(scaling.gain != 0, components.dtype), axis=-1, keepdims=True)
    index = xp.arange(k, dtype=components.dtype, device=get_device(components))
    # A batch pads the elements that have fewer components with zero vectors.
    is_signal = (index < variable_count - 1) & xp.any(components != 0, axis=-1)
    values, total = xp.where(is_signal, spectrum.values[..., :k], 0.0), spectrum.total[..., None]
    noise = safe_divide(
        total - xp.sum(values, axis=-1, keepdims=True),
        variable_count - xp.sum(cast(is_signal, values.dtype), axis=-1, keepdims=True),
    )
    noise = xp.maximum(noise, 16 * float(xp.finfo(statistics.dtype).eps) * total)
    deviations = safe_sqrt(xp.where(values > noise, values - noise, 0.0))
    loadings = components.mT * deviations[..., None, :]
    mean = statistics.offset * scaling.gain
    is_valid = xp.isfinite(noise)  # False for the batch elements whose fit failed
    return FactorModel(
        loadings=xp.where(is_valid[..., None], loadings, 0.0),
        mean=xp.where(is_valid, mean, 0.0),
        noise_variance=xp.where(is_valid, noise, xp.ones_like(mean)),
    )


def impute_missing(x: Array, imputer: Imputer) -> Array:
    """Return a copy of `x` (..., n, m), in its working dtype, with NaN replaced."""
    xp, imputer = get_namespace(x), convert_record(imputer, x)
    m, k = imputer.model.loadings.shape[-2:]
    block_count = len(list(iter_row_slices(x, copied_fraction=4 * estimate_row_size(m, k) / m)))
    # Blocks of equal size keep the threads equally busy.
    blocks = [x[..., rows, :] for rows in split_range(x.shape[-2], block_count)] or [x]
    parts = list(map_ordered(lambda block: _impute_block(block, imputer), blocks, x))
    return parts[0] if len(parts) == 1 else xp.concat(parts, axis=-2)


def impute_sparse(x: Any, imputer: Imputer) -> Any:
    """Return a copy of the CSR matrix `x` with its stored NaN replaced."""
    data = x.data.copy()
    for rows in split_range(x.shape[0], size=max(BLOCK_SIZE // x.shape[1], 1)):
        block = x[rows]
        imputed = impute_missing(block.toarray(), imputer)
        entries = slice(int(x.indptr[rows.start]), int(x.indptr[rows.stop]))
        data[entries] = imputed[sparse.get_row_indices(block), block.indices]
    return sparse.replace_data(x, data)


def _impute_block(block: Array, imputer: Imputer) -> Array:
    xp, block = get_namespace(block), cast(block, get_working_dtype(block))
    if is_numpy(block) and block.ndim == imputer.model.loadings.ndim == 2:
        is_incomplete = xp.isnan(block).any(axis=-1)
        if 2 * xp.count_nonzero(is_incomplete) <= len(block):  # skip the complete rows
            result = block.copy()
            if is_incomplete.any():
                result[is_incomplete] = _impute_rows(block[is_incomplete], imputer)
            return result
    return _impute_rows(block, imputer)


def _impute_rows(rows: Array, imputer: Imputer) -> Array:
    xp, scaling, statistics = get_namespace(rows), imputer.scaling, imputer.scaling.statistics
    values = ShiftScale(statistics.shift, statistics.unit).apply(rows)
    is_observed = xp.isfinite(values)
    values = xp.where(is_observed, values, 0.0)
    values *= xp.where(xp.isfinite(scaling.gain), scaling.gain, 0.0)[..., None, :]
    observed = cast(is_observed, values.dtype)
    scores = compute_posterior(values, observed, imputer.model, imputer.backend).mean
    inverse_gain = statistics.from_units(xp.sign(scaling.gain) * scaling.divisor)
    predictions = scores.mT @ (imputer.model.loadings * inverse_gain[..., None]).mT
    if imputer.quantize:
        deviation = statistics.from_units(safe_sqrt(statistics.squares / statistics.n))
        step = QUANTIZATION_STEP * deviation[..., None, :]
        predictions = xp.round(safe_divide(predictions, step)) * step
    mean = statistics.mean
    if imputer.keep_empty_columns:
        mean = xp.where(statistics.is_empty, xp.nan, mean)
    predictions += mean[..., None, :]
    return xp.where(xp.isnan(rows), cast(predictions, rows.dtype), rows)
