"""Compute everything that a report shows, as NumPy arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xpca._analysis.adequacy import Adequacy, compute_adequacy
from xpca._analysis.bootstrap import Bootstrap, BootstrapSettings, bootstrap_model
from xpca._analysis.cluster import Clusters, cluster
from xpca._analysis.common.panel import Keys, Panel, build_panel, encode_labels, rank_within_groups
from xpca._analysis.pcr import Regression, fit_regression
from xpca._analysis.rotate import Rotation, negate_rotated_components, rotate
from xpca._analysis.screen_variables import Screening, screen_variables
from xpca._analysis.variance_inflation import compute_variance_inflation
from xpca._core.composite import Convention, is_standardized
from xpca._core.moments.column_statistics import ColumnStatistics
from xpca._core.ranking import rank_scores
from xpca._core.scaling import validate_scale
from xpca._data.files.sheet_options import Sheet
from xpca._data.table import Table
from xpca._fit.fit import fit_model
from xpca._fit.options import DataLike, FitConfig
from xpca._fit.steps import compute_correlation, compute_covariance, read_moments
from xpca._lib.array import is_sparse, to_host
from xpca._lib.errors import XpcaWarning, suppress_warnings
from xpca._lib.i18n import Message, make_message
from xpca._model.model import Model, build_model, get_state
from xpca._model.state_operations import complete_eigenvectors, negate_components
from xpca._report.options import AnalysisOptions
from xpca._report.reading import Dataset, read_dataset, select_table_columns
from xpca._report.selection import Variables

MAX_MATRIX_ORDER = 1000  # With more variables, the matrices and the adequacy tests are omitted.
MAX_STANDARDIZED_SIZE = 10**6


class Scoring(NamedTuple):
    """The scores of n rows on k components, exactly as the composite score uses them."""

    is_rotated: bool
    convention: Convention
    coefficients: np.ndarray  # (m, k): scores = Z @ coefficients
    component_weights: np.ndarray  # (k,): composite = scores @ component_weights
    scores: np.ndarray  # (n, k)
    composite: np.ndarray  # (n,)
    ranking: np.ndarray  # (n,); 0 for a row with no score

    @property
    def variable_weights(self) -> np.ndarray:
        """Shape (m,): composite = Z @ variable_weights."""
        return np.asarray(self.coefficients @ self.component_weights)

    @property
    def prefix(self) -> str:
        """The prefix of its section and figure names."""
        return "rotated_" if self.is_rotated else ""


class _Matrices(NamedTuple):
    correlation: np.ndarray | None = None
    covariance: np.ndarray | None = None
    adequacy: Adequacy | None = None
    dependent_indices: Sequence[int] = ()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Results:
    options: AnalysisOptions
    table: Table  # only the variables
    paths: list[Path]
    is_transposed: bool
    notes: list[Message]
    label_columns: dict[str, list[str]]
    key_names: tuple[str, ...]
    features: list[str]
    symbols: list[str]
    flipped: list[str]
    scale: str | None  # None for the caller's own divisors
    groups: Keys | None
    periods: Keys | None
    panel: Panel | None
    screening: Screening | None
    model: Model
    statistics: ColumnStatistics  # of the observed values, about their means
    correlation: np.ndarray | None  # of the flipped variables
    covariance: np.ndarray | None  # of Z, unless that is the correlation matrix
    adequacy: Adequacy | None  # None if the correlation matrix is singular or omitted
    dependent_features: list[str]
    unrotated: Scoring
    rotation: Rotation | None
    rotated: Scoring | None
    bootstrap: Bootstrap | None
    clusters: Clusters | None
    regression: Regression | None

    @property
    def scorings(self) -> list[Scoring]:
        return [self.unrotated] if self.rotated is None else [self.unrotated, self.rotated]

    @property
    def z_symbols(self) -> list[str]:
        return [symbol.replace("X", "Z") for symbol in self.symbols]

    @cached_property
    def labels(self) -> list[str]:
        """One name for each row."""
        return _join_labels(self.label_columns, self.key_names or [""])

    @cached_property
    def standardized(self) -> np.ndarray | None:
        """Z, shape (n, m), or None if it is too large to report."""
        row_count, variable_count = self.table.values.shape[0], len(self.features)
        is_large = variable_count > MAX_MATRIX_ORDER
        is_large = is_large or row_count * variable_count > MAX_STANDARDIZED_SIZE
        if is_large or is_sparse(self.table.values):
            return None
        # Projecting onto the identity treats missing values exactly as the scores do.
        projector = get_state(self.model).build_projector(np.eye(variable_count), self.features)
        with suppress_warnings(XpcaWarning):
            return np.asarray(projector.transform(self.table))


def compute_results(data: DataLike, config: FitConfig, options: AnalysisOptions) -> Results:
    dataset = read_dataset(data, config, options)
    variables = dataset.variables
    config = config._replace(columns=None, sample_weight=None, flip=variables.flip)
    screening = None
    if options.screening_threshold is not None:
        screening, variables, config = _screen(dataset, options.screening_threshold, config)
    table = select_table_columns(dataset.table, variables.labels)
    model = _fit(table, config, options)
    panel = _find_panel(dataset)

    rotation = rotated = bootstrap = clusters = regression = None
    with suppress_warnings(XpcaWarning):  # The fit has issued the same warnings.
        unrotated = _score(model, table, options.convention or "textbook", dataset.periods)
        if options.rotation is not None:
            rotation = rotate(model, options.rotation)
            rotation = negate_rotated_components(rotation, options.reversals.rotated)
            rotated = _score(rotation, table, options.convention or "standardized", dataset.periods)
        config = config._replace(n_components=int(model.n_components))
        labeled_table = table
        if options.intervals or options.clusters is not None:  # These results name their rows.
            labels = _join_labels(dataset.label_columns, dataset.key_names or [""])
            labeled_table = table._replace(row_labels=(labels,))
        if options.intervals:
            settings = BootstrapSettings(
                seed=options.seed,
                convention=unrotated.convention,
                rank_groups=_get_complete_codes(dataset.periods),
                # The periods of one entity are not independent observations.
                resampling_units=_get_complete_codes(panel.entities if panel else None),
            )
            bootstrap = bootstrap_model(model, labeled_table, config, settings)
        config = config._replace(progress=None)
        if options.clusters is not None:
            clusters = cluster(model, labeled_table, options.clusters, seed=options.seed)
        if options.target is not None:
            regression = _regress(dataset.table, variables, options.target, config)
        matrices = _compute_matrices(model, table, config)
        statistics = _compute_statistics(model, table, config)

    features = [str(label) for label in variables.labels]
    return Results(
        options=options,
        table=table,
        paths=dataset.paths,
        is_transposed=isinstance(data, Sheet) and data.transpose,
        notes=[*dataset.notes, *_describe_fit(model, table)],
        label_columns=dataset.label_columns,
        key_names=dataset.key_names,
        features=features,
        symbols=variables.symbols,
        flipped=[str(label) for label in variables.flip],
        scale=config.scale if isinstance(config.scale, str) else None,
        groups=dataset.groups,
        periods=dataset.periods,
        panel=panel,
        screening=screening,
        model=model,
        statistics=statistics,
        correlation=matrices.correlation,
        covariance=matrices.covariance,
        adequacy=matrices.adequacy,
        dependent_features=[features[index] for index in matrices.dependent_indices],
        unrotated=unrotated,
        rotation=rotation,
        rotated=rotated,
        bootstrap=bootstrap,
        clusters=clusters,
        regression=regression,
    )


def rank_rows(composite: np.ndarray, periods: Keys | None) -> np.ndarray:
    if periods is None:
        return np.asarray(rank_scores(composite))
    return rank_within_groups(composite, periods.codes)


def _screen(
    dataset: Dataset, threshold: float, config: FitConfig
) -> tuple[Screening, Variables, FitConfig]:
    """Screen the variables, and return those that are kept with the configuration to fit them."""
    labels, symbols = dataset.variables.labels, dataset.variables.symbols
    screening = screen_variables(
        select_table_columns(dataset.table, labels),
        threshold,
        scale=config.scale,
        flip=config.flip,
        sign=config.sign,
        missing=config.missing,
    )
    kept = set(screening.kept)
    indices = [index for index, label in enumerate(labels) if label in kept]
    variables = Variables(
        labels=[labels[index] for index in indices],
        symbols=[symbols[index] for index in indices],
        flip=[label for label in config.flip if label in kept],
    )
    scale = validate_scale(config.scale, labels)
    if not isinstance(scale, str):
        scale = to_host(scale)[indices]
    return screening, variables, config._replace(flip=variables.flip, scale=scale)


def _fit(table: Table, config: FitConfig, options: AnalysisOptions) -> Model:
    """Fit the model, check the component numbers in `options`, and apply the reversals."""
    state = get_state(fit_model(table, config))
    # The diagnostics and plots also use components that are not kept.
    model = build_model(state._replace(solution=complete_eigenvectors(state.solution)))
    count, reversals = int(model.n_components), options.reversals
    if (number := max((*reversals.unrotated, *reversals.rotated), default=0) + 1) > count:
        raise ValueError(
            f"`reverse_components` includes component {number}, but the number of components kept "
            f"is {count}. Keep more with `n_components={number}`."
        )
    if (number := max(options.plot_indices) + 1) > max(len(model.eigenvalues), 2):
        raise ValueError(
            f"`plot_components` includes component {number}, but the fit has only "
            f"{len(model.eigenvalues)}."
        )
    if not reversals.unrotated:
        return model
    return build_model(negate_components(get_state(model), reversals.unrotated))


def _score(
    source: Model | Rotation, table: Table, convention: Convention, periods: Keys | None
) -> Scoring:
    whiten = is_standardized(convention)
    if isinstance(source, Rotation):
        coefficients = source.score_coefficients
        if not whiten:
            coefficients = coefficients * np.sqrt(np.abs(source.variances))
    else:
        state = get_state(source)
        coefficients = (state.whitened_components if whiten else state.components).T
    weights = source.contribution_rate[: coefficients.shape[1]]
    composite = source.composite(table, convention)
    return Scoring(
        is_rotated=isinstance(source, Rotation),
        convention=convention,
        coefficients=coefficients,
        component_weights=weights / weights.sum() if convention.endswith("rescaled") else weights,
        scores=source.transform(table, whiten),
        composite=composite,
        ranking=rank_rows(composite, periods),
    )


def _find_panel(dataset: Dataset) -> Panel | None:
    """Find the label columns that name an entity which recurs across the periods."""
    periods = dataset.periods
    if periods is None:
        return None
    others = [name for name in dataset.label_columns if name != periods.title]
    keys = [name for name in dataset.key_names if name != periods.title]
    for names in filter(None, [keys, *([name] for name in others), others]):
        entities = encode_labels(_join_labels(dataset.label_columns, names), " ".join(names))
        if len(entities.names) < len(entities.codes) and (panel := build_panel(entities, periods)):
            return panel
    return None


def _get_complete_codes(keys: Keys | None) -> np.ndarray | None:
    if keys is not None and (keys.codes < 0).any():
        raise ValueError(
            f"`intervals=True` with `rank_by` requires a value of {keys.title!r} in every row."
        )
    return None if keys is None else keys.codes


def _regress(table: Table, variables: Variables, target: str, config: FitConfig) -> Regression:
    regression = fit_regression(
        select_table_columns(table, [*variables.labels, target]), target, config
    )
    if np.isnan(regression.r2):
        raise ValueError(f"`target={target!r}` is constant, so it cannot be regressed.")
    return regression


def _compute_statistics(model: Model, table: Table, config: FitConfig) -> ColumnStatistics:
    solution = get_state(model).solution
    if not solution.scaling.is_centered:  # Its statistics are about the origin.
        centered = fit_model(table, config._replace(n_components=1, scale="center"))
        solution = get_state(centered).solution
    # The moments describe the observed values; the scaling also counts the imputed ones.
    return solution.moments._statistics if solution.moments else solution.scaling.statistics


def _compute_matrices(model: Model, table: Table, config: FitConfig) -> _Matrices:
    if len(table.columns.indices) > MAX_MATRIX_ORDER:
        return _Matrices()
    plain = FitConfig(missing=config.missing, backend=config.backend)
    moments = model.moments or read_moments(table, plain)
    matrices = _Matrices(correlation=compute_correlation(moments, plain._replace(flip=config.flip)))
    if not (isinstance(config.scale, str) and config.scale == "zscore"):
        scaled = plain._replace(flip=config.flip, scale=config.scale)
        matrices = matrices._replace(covariance=compute_covariance(moments, scaled))
    try:
        # Sampling weights have an effective sample size, which only the rows determine.
        adequacy = compute_adequacy(moments if table.weights is None else table, plain)
    except ValueError:  # The report continues, and explains why it has no tests.
        if (
            table.missing == "pairwise"
            or len(table.columns.indices) >= moments._statistics.row_count
        ):
            return matrices
        inflation = compute_variance_inflation(moments, plain)
        return matrices._replace(dependent_indices=np.flatnonzero(np.isinf(inflation)).tolist())
    return matrices._replace(adequacy=adequacy)


def _describe_fit(model: Model, table: Table) -> Iterator[Message]:
    """Describe how centering, weights and missing values entered the fit."""
    if not get_state(model).solution.scaling.is_centered:
        yield make_message(
            "The data is not centered, so the covariance matrix and the eigenvalues are second "
            "moments about zero, and variable-component correlations are cosines."
        )
    if table.weights is not None:
        yield make_message(
            "Rows are weighted, with a total weight of {:,.10g}. Clusters and group means are "
            "unweighted.",
            model.n_samples,
        )
    if table.missing == "em":
        yield make_message("Any missing values are estimated from a low-rank model, fitted by EM.")
    moments = get_state(model).solution.moments
    if moments is not None and moments._pairs is None:  # No value is missing.
        return
    if table.missing == "mean":
        yield make_message(
            "Missing values are replaced by their variable's mean, so Z uses a smaller standard "
            "deviation than that of the observed values."
        )
    elif table.missing == "pairwise":
        yield make_message("Each correlation uses the rows in which both variables are observed.")


def _join_labels(label_columns: dict[str, list[str]], names: Sequence[str]) -> list[str]:
    columns = [label_columns[name] for name in names]
    return [" ".join(filter(None, parts)) for parts in zip(*columns, strict=True)]
