"""Principal component regression."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple, Unpack

import numpy as np

from xpca._analysis.common.options import (
    Seed,
    make_analysis_config,
    make_generator,
    require_centering,
    require_direct_fit,
    require_single_matrix,
    validate_integer,
)
from xpca._analysis.common.rows import fit_state, get_effective_weights, prepare_table
from xpca._analysis.pcr.cross_validation import cross_validate, split_folds
from xpca._analysis.pcr.regression import Regression, solve_regression
from xpca._analysis.pcr.score_moments import RegressionData, project_joint_moments
from xpca._analysis.pcr.targets import Targets, separate_target_moments, separate_targets
from xpca._analysis.variance_inflation import compute_variance_inflation
from xpca._backends.devices import device_context
from xpca._backends.dispatch import Backend
from xpca._backends.transfer import as_kernel_array, convert_array, make_output_template
from xpca._core.components.count import NComponents
from xpca._core.moments.moments import Moments
from xpca._core.scaling import is_uncentered
from xpca._core.spectrum import SVD_FALLBACK_FACTOR
from xpca._core.value_checks import find_nonfinite_error
from xpca._data.open import check_index_alignment
from xpca._data.source import ExecutionOptions
from xpca._data.table import Table
from xpca._data.types import SupportsShape
from xpca._fit.options import DataLike, FitConfig, FitOptions
from xpca._lib.array import Array, cast, get_namespace, get_widest_float
from xpca._lib.errors import XpcaWarning, suppress_warnings
from xpca._lib.validation import validate_choice
from xpca._model.state import ModelState

__all__ = ["Regression", "fit_regression", "pcr"]


class ComponentSearch(NamedTuple):
    """The validated arguments of ``n_components="cv"``."""

    folds: Any
    max_components: int | None
    rng: np.random.Generator


def pcr(
    X: DataLike,
    y: SupportsShape | Iterable[Any] | str | int,
    n_components: NComponents | Literal["cv"] = 0.85,
    *,
    folds: int | SupportsShape | Iterable[Any] = 10,
    max_components: int | None = None,
    seed: Seed = 0,
    **options: Unpack[FitOptions],
) -> Regression:
    """Regress `y` on the leading principal components of `X`.

    Parameters
    ----------
    X : array of shape (n_samples, n_features), dataframe, chunks, path or Moments
        Any input that `fit` accepts, except a batch. Rows are loaded into memory.
    y : array or dataframe of shape (n_samples,) or (n_samples, n_targets), str or list of str
        The targets, or the names of their columns in `X`. For `Moments`, names or indices.
    n_components : float, int, "kaiser", "all" or "cv", default 0.85
        As in `fit`. "cv" selects the number with the smallest cross-validated error.
    folds : int or array of shape (n_samples,), default 10
        For "cv", the number of random folds, or the fold of each row.
    max_components : int, optional
        The largest number of components that "cv" evaluates.
    seed : int, numpy.random.Generator or None, default 0
        The seed of the random folds.
    **options
        Passed to `fit`. With ``missing="drop"`` or ``"mean"``, rows without a target are dropped.

    Returns
    -------
    Regression
        The coefficients in the units of the data, with a `predict` method.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(50, 3))
    >>> xpca.pcr(X, X @ [1, 2, 3] + 4, "cv").coef.round(6).tolist()
    [1.0, 2.0, 3.0]
    """
    if isinstance(n_components, str):
        validate_choice("n_components", n_components, ("cv", "kaiser", "all"))
    if max_components is not None:
        max_components = validate_integer("max_components", max_components, minimum=1)
    search = None
    if isinstance(n_components, str) and n_components == "cv":
        if np.ndim(folds) == 0:  # type: ignore[arg-type]
            validate_integer("folds", folds, minimum=2)
        check_index_alignment(folds, X, "folds")
        search = ComponentSearch(folds, max_components, make_generator(seed))
        n_components = "all"
    elif max_components is not None:
        raise ValueError(f"`max_components` requires n_components='cv'; got {n_components!r}.")
    config = make_analysis_config("pcr", options, n_components)
    return fit_regression(X, y, config, search)


def fit_regression(
    X: DataLike | Table, y: Any, config: FitConfig, search: ComponentSearch | None = None
) -> Regression:
    """Compute `pcr` under a validated configuration."""
    require_direct_fit("pcr", config)
    require_centering("pcr", not is_uncentered(config.scale))
    if config.missing == "pairwise":
        raise ValueError(
            "A regression requires complete rows, so it does not support `missing='pairwise'`. "
            "Use `missing='drop'` or `missing='mean'`."
        )
    if isinstance(X, Moments):
        if search is not None:
            raise ValueError("n_components='cv' requires the rows, and Moments do not hold them.")
        return _fit_moments(X, y, config)

    separated = separate_targets(X, y, config)
    template, config, cv_error = separated.table.template, separated.config, None
    with device_context(template):
        data = _prepare_data(separated.table, separated.targets, config.backend)
        is_usable = get_effective_weights(data.table, config.backend) > 0
        if search is not None:
            folds = split_folds(search.folds, is_usable, search.rng, data.table.locate_row)
            validation = cross_validate(data, folds, search.max_components, config)
            config = config._replace(n_components=validation.best_component_count)
            cv_error = validation.errors
        state = fit_state(data.table, config)
        row_indices = None if is_usable.all() else np.flatnonzero(is_usable)
        moments = data.compute_score_moments(state, row_indices)
        resolved_vif = _resolve_inflation_factors(state, data.table, config)
        state = state._replace(output_template=make_output_template(template, state.components))
        return solve_regression(state, moments, separated.targets, cv_error, resolved_vif)


def _fit_moments(moments: Moments, y: Any, config: FitConfig) -> Regression:
    separated = separate_target_moments(moments, y, config)
    state = fit_state(separated.joint_moments, separated.config)
    require_single_matrix("pcr", state.batch_shape)
    with device_context(state.output_array):
        score_moments = project_joint_moments(state, separated.joint_moments)
        return solve_regression(state, score_moments, separated.targets)


def _prepare_data(table: Table, targets: Targets, backend: Backend) -> RegressionData:
    """Move the targets to the rows' device, and give zero weight to rows without a target."""
    table = prepare_table(table, backend)
    template, xp = table.template, get_namespace(table.template)
    values = convert_array(as_kernel_array(targets.values, backend), template)
    values = cast(values, get_widest_float(template))
    if not xp.all(xp.isfinite(values)):
        error = find_nonfinite_error(
            values,
            targets.labels,
            None,
            table.locate_row,
            allow_nan=table.missing != "raise",
            weights=table.weights,
        )
        if error is not None:
            raise error
        weights = xp.ones_like(values[:, 0]) if table.weights is None else table.weights
        table = table._replace(weights=xp.where(xp.any(xp.isnan(values), axis=1), 0.0, weights))
    return RegressionData(table=table, targets=values, execution=ExecutionOptions(backend))


def _resolve_inflation_factors(state: ModelState, table: Table, config: FitConfig) -> Array | None:
    """Compute the factors now, while the rows are available, if they will require the SVD."""
    spectrum, statistics = state.spectrum, state.statistics
    if state.solution.moments is None or statistics.rank < state.variable_count:
        return None
    # The ratio of extreme eigenvalues bounds the conditioning without all the eigenvectors.
    limits = state.xp.finfo(state.dtype)
    noise_ratio = SVD_FALLBACK_FACTOR[limits.bits] * float(limits.eps) * state.variable_count
    if spectrum.values[-1] > noise_ratio * spectrum.values[0]:
        return None
    with suppress_warnings(XpcaWarning):
        return compute_variance_inflation(table, config._replace(method="auto", progress=None))
