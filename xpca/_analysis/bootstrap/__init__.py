"""Bootstrap confidence intervals for eigenvalues, loadings, composite weights and ranks."""

import math
from functools import partial
from typing import Unpack

import numpy as np

from xpca._analysis.bootstrap.eigenvalue_gaps import Eigenbasis, EigenvalueGaps
from xpca._analysis.bootstrap.intervals import (
    Interval,
    TailAccumulator,
    estimate_buffer_bytes,
    get_min_resample_count,
)
from xpca._analysis.bootstrap.resampling import (
    BootstrapSettings,
    compute_statistics,
    draw_weights,
    fit_resamples,
)
from xpca._analysis.bootstrap.result import Bootstrap, get_ranked_labels
from xpca._analysis.common.options import (
    Seed,
    make_analysis_config,
    make_generator,
    make_replicate_config,
    require_direct_fit,
    validate_integer,
    validate_level,
)
from xpca._analysis.common.result import get_row_labels
from xpca._analysis.common.rows import (
    fit_state,
    load_rows,
    map_batches,
    open_dense_context,
    prepare_table,
)
from xpca._analysis.common.weights import WeightType, validate_weight_type
from xpca._backends.devices import should_offload_to_gpu
from xpca._core.components.count import NComponents
from xpca._core.composite import Convention, is_standardized
from xpca._core.scaling import is_zscore
from xpca._data.groupby import get_batch_size
from xpca._data.materialize import require_dense
from xpca._data.table import Table
from xpca._fit.fit import fit_model
from xpca._fit.options import DataLike, FitConfig, FitOptions
from xpca._lib.errors import XpcaWarning, suppress_warnings
from xpca._lib.memory import get_memory_limit
from xpca._lib.progress import open_progress
from xpca._model.model import Model, get_state
from xpca._model.state import ModelState

__all__ = [
    "Bootstrap",
    "BootstrapSettings",
    "Interval",
    "bootstrap",
    "bootstrap_model",
    "get_ranked_labels",
]

MAX_RESAMPLES = 10**6


def bootstrap(
    data: DataLike,
    n_components: NComponents = 0.85,
    *,
    n_resamples: int = 1000,
    level: float = 0.95,
    seed: Seed = 0,
    convention: Convention = "textbook",
    weight_type: WeightType = "auto",
    **options: Unpack[FitOptions],
) -> Bootstrap:
    """Compute confidence intervals by refitting to rows drawn with replacement.

    The components of each resample are matched to those of the original fit in order and sign,
    and then rank all the original rows.

    Parameters
    ----------
    data : array of shape (n_samples, n_features), dataframe, chunks or path
        Dense rows, which are loaded into memory.
    n_components : float, int, "kaiser" or "all", default 0.85
        As in `fit`. Every resample keeps as many components as the original fit.
    n_resamples : int, default 1000
        The number of resamples, at most 1,000,000.
    level : float, default 0.95
        The confidence level.
    seed : int, numpy.random.Generator or None, default 0
        The seed of the resampling.
    convention : str, default "textbook"
        The composite score that determines the weights and ranks, as in `Model.composite`.
    weight_type : {"auto", "frequency", "sampling"}, default "auto"
        The meaning of `sample_weight`. A row with frequency 3 is resampled as three rows. A row
        with a sampling weight is resampled as one row that keeps its weight. "auto" treats
        integers with a mean of at most 10 as frequencies.
    **options
        Passed to `fit`.

    Returns
    -------
    Bootstrap
        An `Interval` for each statistic, and the stability of each component.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(200, 1)) + 0.5 * rng.normal(size=(200, 4))
    >>> eigenvalues = xpca.bootstrap(X, 1, n_resamples=200).eigenvalues
    >>> bool(eigenvalues.low[0] < 3.4 < eigenvalues.high[0])
    True
    """
    settings = BootstrapSettings(
        n_resamples=validate_integer("n_resamples", n_resamples, minimum=1),
        level=validate_level(level),
        seed=make_generator(seed),
        convention=convention,
        weight_type=weight_type,
    )
    min_count = get_min_resample_count(settings.level)
    if not min_count <= settings.n_resamples <= MAX_RESAMPLES:
        raise ValueError(
            f"For level={level}, `n_resamples` must be between {min_count:,} and "
            f"{MAX_RESAMPLES:,}; got {n_resamples:,}."
        )
    is_standardized(convention)  # Validates `convention`.
    validate_weight_type(weight_type)
    config = make_analysis_config("bootstrap", options, n_components)
    table, config = load_rows("bootstrap", data, config)
    model = fit_model(require_dense(table, "bootstrap"), config._replace(progress=None))
    return bootstrap_model(model, table, config, settings)


def bootstrap_model(
    model: Model, table: Table, config: FitConfig, settings: BootstrapSettings
) -> Bootstrap:
    """Bootstrap the rows of `table`, to which `model` was fitted with `config`."""
    require_direct_fit("bootstrap", config)
    reference, row_count = get_state(model), table.values.shape[0]
    context = open_dense_context("bootstrap", table, config)
    estimates = compute_statistics(reference, table, settings)
    _check_memory(sum(math.prod(array.shape) for array in estimates.values()), settings)
    tails = {name: TailAccumulator(settings.n_resamples, settings.level) for name in estimates}
    resample_config = make_replicate_config(table, config)

    with context, open_progress(config.progress) as progress, suppress_warnings(XpcaWarning):
        is_offloaded = should_offload_to_gpu(table.values, config.device)
        rows = prepare_table(table, config.backend)
        basis = _compute_eigenbasis(reference, rows, resample_config)
        resample_size = _estimate_resample_size(rows)
        batch_size = max(2 * get_batch_size(rows.values) // resample_size, 1)
        batches = map_batches(
            partial(fit_resamples, reference, basis, rows, resample_config, settings),
            draw_weights(rows, settings, make_generator(settings.seed), batch_size),
            None if is_offloaded else rows.values,
            8 * resample_size,
        )
        valid_count = 0
        sign_flip_counts, swap_counts = np.zeros((2, reference.component_count))
        squared_correlation_sums = np.zeros((len(basis.values), len(basis.values)))
        for batch in batches:
            for name, replicates in batch.statistics.items():
                tails[name].add(replicates)
            valid_count += batch.resample_count
            sign_flip_counts += batch.sign_flip_counts
            swap_counts += batch.swap_counts
            squared_correlation_sums += batch.squared_correlation_sums
            progress(valid_count * row_count, settings.n_resamples * row_count)
        if valid_count < get_min_resample_count(settings.level):
            raise ValueError(
                f"Only {valid_count:,} of {settings.n_resamples:,} resamples could be fitted, "
                f"because the data has too few distinct rows (n_samples={row_count:,})."
            )

        intervals = {name: tails[name].compute_interval(estimates[name]) for name in estimates}
        gaps = EigenvalueGaps(basis, squared_correlation_sums / valid_count)
        # Z-scores have a known variance, which bounds the eigenvalues and the loadings.
        max_total = max_loading = math.inf
        if is_zscore(config.scale):
            max_total, max_loading = basis.total_variance, 1.0
        return Bootstrap(
            model=model,
            eigenvalues=gaps.widen_eigenvalues(intervals["eigenvalues"], max_total),
            contribution_rate=gaps.widen_eigenvalues(intervals["contribution_rate"], 1.0),
            loadings=gaps.widen_loadings(intervals["loadings"], settings.level, max_loading),
            composite_weights=intervals["composite_weights"],
            ranks=intervals["ranks"],
            sign_flips=reference.export_result(sign_flip_counts / valid_count),
            swaps=reference.export_result(swap_counts / valid_count),
            level=settings.level,
            n_resamples=valid_count,
            _row_labels=get_row_labels(table),
        )


def _compute_eigenbasis(reference: ModelState, table: Table, config: FitConfig) -> Eigenbasis:
    spectrum, rank = reference.spectrum, reference.statistics.rank
    if spectrum.vectors.shape[0] < rank:  # Some methods compute only the kept eigenvectors.
        spectrum = fit_state(table, config).spectrum
    return Eigenbasis.from_spectrum(spectrum, is_wide=rank < reference.variable_count)


def _estimate_resample_size(table: Table) -> int:
    """Estimate the number of array elements that the fit of one resample allocates."""
    row_count, column_count = table.values.shape
    variable_count = len(table.columns.indices)
    eigenvector_size = variable_count * min(row_count, variable_count)
    return int(8 * row_count + 8 * eigenvector_size + row_count * column_count // 4)


def _check_memory(element_count: int, settings: BootstrapSettings) -> None:
    byte_count = estimate_buffer_bytes(element_count, settings.n_resamples, settings.level)
    if byte_count > get_memory_limit() / 2:
        raise ValueError(
            f"The intervals need about {byte_count / 2**30:,.1f} GiB, which exceeds half of the "
            f"{get_memory_limit() / 2**30:,.1f} GiB memory limit. Reduce `n_resamples` or "
            "increase `level`."
        )
