"""The stages of a fit that precede the decomposition: resolve options, accumulate and scale."""

import math
from functools import partial
from typing import NamedTuple

from xpca._core.components.count import NComponents, validate_n_components
from xpca._core.methods.problem import Problem
from xpca._core.moments.finalization import finalize_moments
from xpca._core.moments.uncentered import uncenter_moments, validate_uncentered_missing
from xpca._core.scaling import ScaleName, compute_scaling, is_uncentered, is_zscore, validate_scale
from xpca._data.in_memory import TableSource
from xpca._data.open import check_size
from xpca._data.source import ExecutionOptions, MomentsResult, Source
from xpca._fit.method_selection import check_memory, check_method, requires_materialization
from xpca._fit.options import FitConfig
from xpca._lib.array import Array


class ResolvedOptions(NamedTuple):
    """The options that depend on the columns of the source."""

    n_components: NComponents  # provisional, since weights and missing values change the row count
    scale: ScaleName | Array
    flipped_indices: list[int]


class Accumulated(NamedTuple):
    """A source after its first pass."""

    source: Source
    execution: ExecutionOptions
    result: MomentsResult


def resolve_options(source: Source, config: FitConfig) -> ResolvedOptions:
    """Check the options against the columns of `source`, before any pass over its rows."""
    labels = source.columns.labels
    # Dropped rows can only lower the rank, but a pairwise matrix may have full rank.
    row_count = None if config.missing == "pairwise" else source.row_count
    if row_count is not None and is_uncentered(config.scale):
        row_count += 1  # Without centering, the rank can equal the row count.
    return ResolvedOptions(
        n_components=validate_n_components(config.n_components, row_count, len(labels)),
        scale=validate_scale(config.scale, labels),
        flipped_indices=source.columns.get_variable_indices(config.flip, "flip"),
    )


def prepare_source(
    source: Source, method: str, config: FitConfig, execution: ExecutionOptions
) -> Source:
    """Return `source`, as one table in memory if that is free or `method` requires it."""
    if method == "covariance":
        return source
    if source.is_in_memory or requires_materialization(source, method):
        if math.isinf(source.estimated_row_count):
            return source  # decided again after the first pass has counted the rows
        if not source.is_in_memory:
            check_method(
                source, method, "raise" if config.missing == "pairwise" else config.missing
            )
        source = TableSource(source.materialize(execution.progress))
    check_memory(source, method)
    return source


def accumulate_moments(
    source: Source, method: str, config: FitConfig, execution: ExecutionOptions
) -> Accumulated:
    """Compute the column statistics and, for the covariance method, the cross-products."""
    if method == "covariance":
        result = source.compute_moments(execution)
    else:
        source = prepare_source(source, method, config, execution)
        result = source.compute_moments(get_pass_execution(execution), products=False)
    if not source.is_in_memory and source.has_rows:
        check_size(source)  # the rows have now been counted
    return Accumulated(source, execution, result)


def build_problem(accumulated: Accumulated, options: ResolvedOptions, config: FitConfig) -> Problem:
    """Finalize and scale the moments."""
    source, checks = accumulated.source, accumulated.result.checks
    labels, is_correlation = source.columns.labels, is_zscore(options.scale)
    finalized = finalize_moments(
        accumulated.result.moments, labels, checks, correlations=is_correlation, repair=True
    )
    if is_uncentered(options.scale):
        validate_uncentered_missing(accumulated.result.moments._missing)
        finalized = uncenter_moments(finalized)
    statistics = finalized.statistics
    n_components = validate_n_components(config.n_components, statistics.row_count, len(labels))
    return Problem(
        scaling=compute_scaling(statistics, options.scale, options.flipped_indices, labels, checks),
        scatter=finalized.scatter,
        build_operator=partial(source.build_operator, get_pass_execution(accumulated.execution)),
        n_components=n_components,
        solver=config.solver,
        backend=config.backend,
        checks=checks,
        unit_diagonal=is_correlation,
    )


def get_pass_execution(execution: ExecutionOptions) -> ExecutionOptions:
    """Resolve ``device="auto"`` for memory-bound passes, which are slower across the PCIe bus."""
    return execution._replace(device=None) if execution.device == "auto" else execution
