"""The steps of a fit as public functions: moments, covariance and scaling."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from xpca._backends.devices import Device, device_context
from xpca._backends.dispatch import Backend
from xpca._backends.frameworks.entry import entry_point
from xpca._backends.frameworks.promotion import promote_to_tracked
from xpca._backends.transfer import as_kernel_array, convert_array, convert_to_output_namespace
from xpca._core.columns import ColumnKeys
from xpca._core.moments.finalization import EM_REQUIRES_ROWS, FinalizedMoments, finalize_moments
from xpca._core.moments.moments import Moments
from xpca._core.moments.uncentered import uncenter_moments, validate_uncentered_missing
from xpca._core.scaling import (
    Scale,
    apply_scaling,
    clip_correlations,
    compute_scaled_covariance,
    compute_scaling,
    is_uncentered,
    is_zscore,
    validate_scale,
)
from xpca._core.weights import Missing
from xpca._data.in_memory import TableSource, as_table
from xpca._data.integers import check_table_integers
from xpca._data.open import check_size
from xpca._data.source import ExecutionOptions
from xpca._fit.fit import open_fit_source
from xpca._fit.options import DataLike, FitConfig, WeightsLike, validate_config
from xpca._lib.array import Array, cast, is_on_host, is_sparse
from xpca._lib.progress import Progress, open_progress
from xpca._lib.tracing import is_tracked

# Up to this number of columns, the cross-product kernels are faster than the column-sum kernels.
MAX_PRODUCT_KERNEL_COLUMNS = 24


@entry_point
def moments(
    data: DataLike,
    *,
    columns: ColumnKeys | None = None,
    sample_weight: WeightsLike = None,
    missing: Missing = "raise",
    backend: Backend = "auto",
    device: Device = None,
    progress: Progress = None,
) -> Moments:
    """Compute the row count, means, cross-products and extremes of `data` in one pass.

    Parameters
    ----------
    data : array of shape (..., n_samples, n_features), dataframe, stream or Moments
        Any input that `fit` accepts. One row is enough, since moments can be added.
    columns, sample_weight, missing, backend, device, progress
        As in `fit`.

    Returns
    -------
    Moments
        Sufficient statistics for `fit`, `covariance` and `correlation`.

    Examples
    --------
    >>> total = xpca.moments([[1, 2], [3, 5]]) + xpca.moments([[5, 11]])
    >>> total.n_samples, total.mean.tolist()
    (3, [3.0, 6.0])
    """
    config = FitConfig(
        columns=columns,
        sample_weight=sample_weight,
        missing=missing,
        backend=backend,
        device=device,
        progress=progress,
    )
    return read_moments(data, validate_config(config), is_partial=True)


def read_moments(data: Any, config: FitConfig, *, is_partial: bool = False) -> Moments:
    """Return the moments of `data`. The arguments are those of `open_fit_source`."""
    if config.missing == "em" and not isinstance(data, Moments):
        raise ValueError(EM_REQUIRES_ROWS)
    source, config = open_fit_source(data, config, is_partial=is_partial)
    with (
        device_context(source.template, source.should_offload(config.device)),
        open_progress(config.progress) as progress,
    ):
        result = source.compute_moments(ExecutionOptions(config.backend, config.device, progress))
        result.checks.report()
        converted, output_template = convert_to_output_namespace(
            (result.moments,), result.checks.valid, source.template
        )
    return replace(converted, _output_template=output_template)  # type: ignore[no-any-return]


@entry_point
def covariance(
    data: DataLike,
    *,
    columns: ColumnKeys | None = None,
    scale: Scale = "center",
    flip: ColumnKeys | None = (),
    sample_weight: WeightsLike = None,
    missing: Missing = "raise",
    backend: Backend = "auto",
    device: Device = None,
    progress: Progress = None,
) -> Array:
    """Compute the covariance matrix of the flipped and scaled variables, with ``ddof=1``.

    Parameters
    ----------
    data : array of shape (..., n_samples, n_features), dataframe, stream or Moments
        Any input that `fit` accepts.
    columns, scale, flip, sample_weight, missing, backend, device, progress
        As in `fit`, except that the default `scale` is "center".

    Returns
    -------
    array of shape (..., n_features, n_features)
        The covariance matrix. With ``missing="pairwise"``, it may be indefinite.

    Examples
    --------
    >>> xpca.covariance([[1, 2], [3, 6], [5, 10]]).round(6).tolist()
    [[4.0, 8.0], [8.0, 16.0]]
    """
    config = FitConfig(
        columns=columns,
        scale=scale,
        flip=flip,
        sample_weight=sample_weight,
        missing=missing,
        backend=backend,
        device=device,
        progress=progress,
    )
    return compute_covariance(data, validate_config(config))


@entry_point
def correlation(
    data: DataLike,
    *,
    columns: ColumnKeys | None = None,
    flip: ColumnKeys | None = (),
    sample_weight: WeightsLike = None,
    missing: Missing = "raise",
    backend: Backend = "auto",
    device: Device = None,
    progress: Progress = None,
) -> Array:
    """Compute the correlation matrix of the flipped variables.

    Parameters
    ----------
    data : array of shape (..., n_samples, n_features), dataframe, stream or Moments
        Any input that `fit` accepts.
    columns, flip, sample_weight, missing, backend, device, progress
        As in `fit`.

    Returns
    -------
    array of shape (..., n_features, n_features)
        The correlation matrix. The row and the column of a constant variable are zero. With
        ``missing="pairwise"``, the matrix may be indefinite.

    Examples
    --------
    >>> xpca.correlation([[1, 2], [2, 1], [3, 3]]).round(2).tolist()
    [[1.0, 0.5], [0.5, 1.0]]
    """
    config = FitConfig(
        columns=columns,
        flip=flip,
        sample_weight=sample_weight,
        missing=missing,
        backend=backend,
        device=device,
        progress=progress,
    )
    return compute_correlation(data, validate_config(config))


def compute_correlation(data: Any, config: FitConfig) -> Array:
    """Return the correlation matrix of `data` under a validated configuration."""
    return compute_covariance(data, config._replace(scale="zscore"), clip_correlations)


def compute_covariance(
    data: Any, config: FitConfig, postprocess: Callable[[Array], Array] | None = None
) -> Array:
    """Return the covariance matrix of `data` under a validated configuration."""
    source, config = open_fit_source(data, config)
    labels = source.columns.labels
    scale = validate_scale(config.scale, labels)
    flipped_indices = source.columns.get_variable_indices(config.flip, "flip")
    with (
        device_context(source.template, source.should_offload(config.device)),
        open_progress(config.progress) as progress,
    ):
        result = source.compute_moments(ExecutionOptions(config.backend, config.device, progress))
        check_size(source)
        checks = result.checks
        finalized = finalize_moments(
            result.moments, labels, checks, correlations=is_zscore(scale), repair=False
        )
        if is_uncentered(scale):
            validate_uncentered_missing(result.moments._missing)
            finalized = uncenter_moments(finalized)
        scaling = compute_scaling(finalized.statistics, scale, flipped_indices, labels, checks)
        matrix, _ = compute_scaled_covariance(finalized.scatter, scaling, checks)
        checks.report()
        matrix = cast(checks.fill_invalid(matrix), finalized.statistics.dtype)
        return convert_array(postprocess(matrix) if postprocess else matrix, source.template)


@entry_point
def standardize(
    X: DataLike, *, scale: Scale = "zscore", flip: ColumnKeys | None = (), backend: Backend = "auto"
) -> Any:
    """Flip and scale the variables of `X`.

    ``fit(X, scale=s)`` is the covariance PCA of ``standardize(X, scale=s)``. Following the textbook
    definitions, "minmax" maps each column to [0, 1], and "mean" divides without centering.

    Parameters
    ----------
    X : array of shape (..., n_samples, n_features) or dataframe
        Dense data in memory.
    scale, flip, backend
        As in `fit`.

    Returns
    -------
    array of shape (..., n_samples, n_features) or dataframe
        The standardized values, as a dataframe if `X` is one.

    Examples
    --------
    >>> xpca.standardize([[1, 10], [2, 30], [3, 20]]).round(6).tolist()
    [[-1.0, -1.0], [0.0, 1.0], [1.0, 0.0]]
    """
    flip = validate_config(FitConfig(scale=scale, flip=flip, backend=backend)).flip
    if isinstance(X, Moments):
        raise TypeError("standardize requires the rows, and Moments do not hold them.")
    X, backend = promote_to_tracked(X, backend, scale)
    table = as_table(X)
    if is_sparse(table.values):
        raise TypeError(
            "Centering makes a sparse matrix dense. Pass X.toarray() if that is intended."
        )
    source, labels = TableSource(table), table.columns.labels
    check_size(source)
    check_table_integers(table)
    scale = validate_scale(scale, labels)
    flipped_indices = table.columns.get_variable_indices(flip, "flip")
    with device_context(source.template):
        x = as_kernel_array(table.values, backend)
        is_narrow = len(labels) <= min(MAX_PRODUCT_KERNEL_COLUMNS, source.row_count)
        products = is_narrow and is_on_host(x) and not is_tracked(x)
        result = source.compute_moments(ExecutionOptions(backend), products)
        checks = result.checks
        statistics = result.moments._statistics
        if is_uncentered(scale):
            statistics = uncenter_moments(FinalizedMoments(statistics, None)).statistics
        scaling = compute_scaling(statistics, scale, flipped_indices, labels, checks)
        checks.report()
        z = convert_array(checks.fill_invalid(apply_scaling(x, scaling, scale)), source.template)
    return table.wrap(z, labels)
