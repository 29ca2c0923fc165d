"""`fit`, and the internal interface through which other packages fit a source."""

__lazy_modules__ = ["xpca._fit.em"]

from collections.abc import Iterator
from typing import Any

from xpca._backends.devices import Device, device_context
from xpca._backends.dispatch import Backend
from xpca._backends.frameworks.entry import entry_point
from xpca._backends.frameworks.promotion import promote_to_tracked
from xpca._backends.transfer import convert_to_output_namespace
from xpca._core.columns import ColumnKeys
from xpca._core.components.count import NComponents
from xpca._core.components.sign import Sign
from xpca._core.eigen import Solver
from xpca._core.scaling import Scale
from xpca._core.weights import Missing
from xpca._data.open import open_source
from xpca._data.read_options import ReadOptions
from xpca._data.source import ExecutionOptions, Source
from xpca._fit.decompose import build_solution, decompose
from xpca._fit.em import fit_incomplete
from xpca._fit.method_selection import Method, check_single_pass, select_methods
from xpca._fit.options import DataLike, FitConfig, WeightsLike, validate_config
from xpca._fit.stages import accumulate_moments, build_problem, resolve_options
from xpca._lib.array import Array
from xpca._lib.progress import Progress, open_progress
from xpca._model.model import Model, build_model
from xpca._model.solution import SelectedComponents, Solution
from xpca._model.state import ModelState


def fit_source(source: Source, config: FitConfig) -> ModelState:
    """Fit an open source under a validated configuration."""
    options = resolve_options(source, config)
    methods = select_methods(
        source,
        config.method,
        options.n_components,
        config.missing,
        config.device,
        selected_only=config.selected_only,
    )
    with (
        device_context(source.template, source.should_offload(config.device)),
        open_progress(config.progress) as progress,
    ):
        execution = ExecutionOptions(config.backend, config.device, progress)
        if config.missing == "em" and source.has_rows:
            fitted = fit_incomplete(source, options, config, execution)
            if fitted is not None:
                return _export_state(fitted.solution, fitted.selected, source.template)
        accumulated = accumulate_moments(source, methods.order[0], config, execution)
        problem = build_problem(accumulated, options, config)  # scales the moments
        decomposed = decompose(accumulated, problem, methods, options, config)
        solution = build_solution(decomposed, config)
        if not solution.scaling.is_centered:  # its statistics no longer describe the moments
            solution = solution._replace(moments=None)
        selected = solution.select_components(decomposed.problem.n_components, decomposed.counts)
        return _export_state(solution, selected, source.template)


def open_fit_source(
    data: Any, config: FitConfig, *, is_partial: bool = False
) -> tuple[Source, FitConfig]:
    """Open `data`: anything that `fit` accepts, a `Table` or an open stream.

    The returned configuration has the portable backend if an option requires gradients.
    `is_partial` is `ReadOptions.is_partial`.
    """
    if config.method != "auto" and isinstance(data, Iterator):
        check_single_pass(config.method)
    if config.missing == "em" and isinstance(data, Iterator):
        raise ValueError(
            "`missing='em'` reads the data more than once, which an iterator does not allow. Pass "
            "a list of the chunks, files or a Dask array, or use `missing='pairwise'`."
        )
    data, backend = promote_to_tracked(data, config.backend, config.sample_weight, config.scale)
    if backend != config.backend:
        config = config._replace(backend=backend)
    options = ReadOptions(
        columns=config.columns,
        weights=config.sample_weight,
        missing=config.missing,
        is_partial=is_partial,
    )
    return open_source(data, options), config


def fit_model(data: Any, config: FitConfig) -> Model:
    """Open `data` with `open_fit_source`, and return the fitted model."""
    source, config = open_fit_source(data, config)
    return build_model(fit_source(source, config))


def _export_state(solution: Solution, selected: SelectedComponents, template: Array) -> ModelState:
    solution, selected, output_template = convert_to_output_namespace(
        (solution, selected), solution.valid, template
    )
    return ModelState(solution=solution, selected=selected, output_template=output_template)


@entry_point
def fit(
    data: DataLike,
    n_components: NComponents = 0.85,
    *,
    columns: ColumnKeys | None = None,
    scale: Scale = "zscore",
    flip: ColumnKeys | None = (),
    sign: Sign = "sum",
    sample_weight: WeightsLike = None,
    missing: Missing = "raise",
    method: Method = "auto",
    solver: Solver = "auto",
    backend: Backend = "auto",
    device: Device = None,
    progress: Progress = None,
) -> Model:
    """Compute the principal components of a matrix, or of each matrix in a batch.

    Parameters
    ----------
    data : array of shape (..., n_samples, n_features), dataframe, stream or Moments
        An array, dataframe, sparse matrix, AnnData object or list of rows; a list or iterator of
        such chunks; a path or a list of paths; an HDF5 or Zarr dataset; or a Dask array or
        dataframe. It is never modified.
    n_components : float, int, "kaiser" or "all", default 0.85
        The cumulative explained variance ratio (contribution rate) to reach, strictly between 0
        and 1; a number of components; those above the mean eigenvalue; or all
        ``min(n_samples - 1, n_features)``.
    columns : names, indices or boolean mask, optional
        The variables. By default, every column, or the only vector column (a column of
        equal-length numeric lists) if there is one.
    scale : {"zscore", "center", "minmax", "mean", "none"} or array, default "zscore"
        The divisor of each centered column: its standard deviation (with ``ddof=1``), 1, its
        range, its absolute mean, or the given number (n_features,). "none" neither centers nor
        scales, as in a truncated SVD: the eigenvalues are the squared singular values over
        ``n_samples - 1``.
    flip : names, indices or boolean mask, optional
        Inverse indicators, for which lower is better. They are negated.
    sign : {"sum", "max"}, default "sum"
        The quantity that is made positive in each eigenvector: the sum of its entries, or the
        entry of largest magnitude.
    sample_weight : array of shape (n_samples,) or (..., n_samples), or str, optional
        Frequency weights, or the name of their column. A row of weight 3 counts as three rows.
    missing : {"raise", "drop", "pairwise", "mean", "em"}, default "raise"
        The treatment of NaN: raise an error, drop its row, drop its row only from the covariances
        of its column, substitute the column mean, or fit a low-rank model to the observed values.
        The model scores rows accordingly.
    method : {"auto", "covariance", "gram", "svd", "iterative"}, default "auto"
        The algorithm: for tall data, wide data, very small eigenvalues, or a few components of a
        large matrix. "auto" selects the fastest one that resolves the selected components.
    solver : {"auto", "jacobi", "library"}, default "auto"
        The eigensolver. "auto" selects Jacobi where it is faster, and for badly scaled columns.
    backend : {"auto", "portable"}, default "auto"
        "portable" forces the array API kernels, in the fit and when the model scores rows.
    device : {None, "cuda", "auto"}, optional
        By default, computation runs on the device of the data. "cuda" streams host data through
        the GPU, and "auto" does so if a GPU is available and expected to be faster.
    progress : bool or callable, optional
        True shows a progress bar for long fits. A callable receives the number of rows processed
        and the total, or None if the total is unknown. The count restarts with each pass.

    Returns
    -------
    Model
        The fitted model. Its arrays have the namespace, device and precision of `data`.

    Raises
    ------
    ValueError, TypeError
        If an option or the data is invalid. A batch element with invalid data instead gets NaN
        results and ``valid=False``, and one `InvalidMemberWarning` is issued.

    Warns
    -----
    PrecisionWarning
        If a selected eigenvalue is below the rounding error, and the SVD cannot be used.

    Examples
    --------
    >>> x = [[150, 38], [162, 56], [163, 51], [157, 49]]
    >>> xpca.fit(x).ranking(x).tolist()
    [4, 1, 2, 3]
    """
    config = FitConfig(
        n_components=n_components,
        columns=columns,
        scale=scale,
        flip=flip,
        sign=sign,
        sample_weight=sample_weight,
        missing=missing,
        method=method,
        solver=solver,
        backend=backend,
        device=device,
        progress=progress,
    )
    return fit_model(data, validate_config(config))
