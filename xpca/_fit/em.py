"""The fit for ``missing="em"``: estimate a low-rank model from the observed values."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from xpca._core.checks import Checks
from xpca._core.components.count import NComponents, count_components, validate_n_components
from xpca._core.em import iteration
from xpca._core.em.coordinates import (
    WorkingCoordinates,
    compute_expected_moments,
    compute_expected_statistics,
    compute_low_rank_spectrum,
    make_working_coordinates,
)
from xpca._core.em.initialization import estimate_spectrum, make_initial_model
from xpca._core.moments.accumulation import check_matrix_order
from xpca._core.moments.column_statistics import ColumnStatistics
from xpca._core.moments.finalization import FinalizedMoments, finalize_moments, has_missing_values
from xpca._core.moments.moments import Moments
from xpca._core.moments.uncentered import uncenter_moments
from xpca._core.scaling import compute_scaling, is_uncentered, is_zscore
from xpca._core.spectrum import Plan
from xpca._data.observed_blocks import ObservedBlocks
from xpca._data.open import check_size
from xpca._data.precomputed import MomentsSource
from xpca._data.read_options import ReadOptions
from xpca._data.source import ExecutionOptions, MomentsResult, Source
from xpca._fit.decompose import build_solution, decompose
from xpca._fit.method_selection import MethodCandidates
from xpca._fit.options import FitConfig
from xpca._fit.stages import ResolvedOptions, accumulate_moments, build_problem, get_pass_execution
from xpca._lib.array import Array, to_host
from xpca._lib.errors import (
    ConstantColumnWarning,
    ConvergenceWarning,
    InvalidMemberWarning,
    suppress_warnings,
    warn,
)
from xpca._lib.memory import get_memory_limit
from xpca._lib.tracing import is_tracked
from xpca._model.solution import Solution
from xpca._model.state import ModelState

MAX_RANK = 128  # a pass takes about n * m * k² operations
# Each column's loadings are a regression on k scores, which overfits with too few observed rows.
MIN_ROWS_PER_COMPONENT = 3
# All eigenvalues are computed for up to this many columns, or this many for each component.
FULL_SPECTRUM_MAX_COLUMNS, FULL_SPECTRUM_COLUMNS_PER_COMPONENT = 256, 16
INITIAL_COMPONENT_COUNT = 20  # eigenvalues from which a rate or "kaiser" first estimates the rank


class _Context(NamedTuple):
    """What the fits of every rank share."""

    source: Source
    options: ResolvedOptions
    config: FitConfig
    execution: ExecutionOptions
    first_pass: MomentsResult
    coordinates: WorkingCoordinates
    variable_count: int  # non-constant columns; for a batch, the largest count
    supported_rank: int  # the largest rank that the observed values determine


class _RankFit(NamedTuple):
    solution: Solution
    result: iteration.IterationResult


def fit_incomplete(
    source: Source, options: ResolvedOptions, config: FitConfig, execution: ExecutionOptions
) -> ModelState | None:
    """Fit the observed values of `source`, or return None if no value needs to be imputed."""
    _check_supported(source, options, config)
    execution, labels = get_pass_execution(execution), source.columns.labels
    first_pass = source.compute_moments(execution, products=False)
    check_size(source)
    checks, observed = first_pass.checks, first_pass.moments._statistics
    if not has_missing_values(observed):
        return None
    moments = replace(first_pass.moments, _missing="mean")
    finalized = finalize_moments(moments, labels, checks, correlations=False, repair=False)
    statistics = finalized.statistics
    is_centered = not is_uncentered(options.scale)
    if not is_centered:
        statistics = _uncenter_observed_values(statistics, observed.column_weight)
    n_components = validate_n_components(config.n_components, statistics.row_count, len(labels))
    scaling = compute_scaling(statistics, options.scale, options.flipped_indices, labels, checks)
    checks.report()
    coordinates = make_working_coordinates(
        scaling,
        observed.column_weight,
        checks,
        is_zscore=is_zscore(options.scale),
        is_centered=is_centered,
    )
    fractions = to_host(coordinates.problem.observed_fractions)
    variable_count = int(np.count_nonzero(fractions, axis=-1).max())
    rows_per_column = statistics.row_count * fractions.sum() / max(np.count_nonzero(fractions), 1)
    context = _Context(
        source=source,
        options=options,
        config=config,
        execution=execution,
        first_pass=first_pass,
        coordinates=coordinates,
        variable_count=variable_count,
        supported_rank=max(int(rows_per_column / MIN_ROWS_PER_COMPONENT), 1),
    )

    with suppress_warnings(ConstantColumnWarning, InvalidMemberWarning):  # reported above
        if isinstance(n_components, int):
            fit = _fit_rank(context, n_components)
        else:
            fit = _search_rank(context, n_components)
    if not fit.result.converged:
        warn(
            f"`missing='em'` did not converge in {iteration.MAX_PASSES:,} passes: the estimated "
            f"error of the loadings is {fit.result.error:.1g} standard deviations. The observed "
            "values may not determine this many components. Reduce `n_components`.",
            ConvergenceWarning,
        )
    return ModelState(fit.solution, fit.solution.select_components(n_components))


def _check_supported(source: Source, options: ResolvedOptions, config: FitConfig) -> None:
    if source.is_tracked or is_tracked(options.scale):
        raise ValueError(
            "`missing='em'` has no derivative and cannot be traced. Detach the data, or use "
            "`missing='mean'`."
        )
    if config.method in ("gram", "svd"):
        raise ValueError(
            f"`method={config.method!r}` does not support `missing='em'`. Use `method='auto'`."
        )
    if source.template.ndim > 2 and not isinstance(options.n_components, int):
        raise ValueError(
            "`missing='em'` fits every batch element at the same rank, so `n_components` must be "
            f"an integer; got {config.n_components!r}."
        )


def _uncenter_observed_values(statistics: ColumnStatistics, weight: Array) -> ColumnStatistics:
    """Return sums of squares about the origin, over observed values of total `weight` (..., m)."""
    uncentered = uncenter_moments(FinalizedMoments(statistics._replace(n=weight), None))
    return uncentered.statistics._replace(n=statistics.n)


def _search_rank(context: _Context, n_components: NComponents) -> _RankFit:
    """Refit at the count that each fit's own eigenvalues give, until that count is stable."""
    problem, statistics = context.coordinates.problem, context.coordinates.statistics
    initial = estimate_spectrum(_open_blocks(context, 1).run_pass, problem, INITIAL_COMPONENT_COUNT)
    count, _ = count_components(n_components, initial.values / initial.total, statistics)
    max_rank = min(statistics.rank, context.variable_count)
    k, sufficient_fit = min(int(count), max_rank, context.supported_rank), None
    while True:
        fit = _fit_rank(context, k)
        count = min(_count_required_components(fit.solution, n_components), max_rank)
        if count == k:
            return fit
        if count < k:
            sufficient_fit = fit
        elif sufficient_fit is not None:  # the count alternates, so keep the higher rank
            return sufficient_fit
        elif k < context.supported_rank:
            count = min(count, context.supported_rank)
        elif fit.solution.plan.route == "covariance":  # every eigenvalue, at the highest rank
            return fit
        k = count


def _count_required_components(solution: Solution, n_components: NComponents) -> int:
    """Return the count for `n_components`, or a lower bound if it exceeds the spectrum."""
    spectrum = solution.spectrum
    count, _ = count_components(n_components, spectrum.rates, solution.scaling.statistics)
    rates, count = to_host(spectrum.rates), int(count)
    if solution.plan.route == "covariance" or count < len(rates):
        return count
    if isinstance(n_components, str):  # the next eigenvalue may also be above the mean
        return count + math.ceil(count / 2)
    shortfall = n_components - rates.sum()
    return count + math.ceil(min(shortfall / rates[-1], count)) if shortfall > 0 else count


def _fit_rank(context: _Context, k: int) -> _RankFit:
    """Fit a model that provides at least k components."""
    problem, method = context.coordinates.problem, context.config.method
    m = len(context.source.columns.indices)
    max_columns = max(FULL_SPECTRUM_MAX_COLUMNS, FULL_SPECTRUM_COLUMNS_PER_COMPONENT * k)
    is_full = (
        method == "covariance"
        or (method == "auto" and m <= max_columns)
        or k >= context.variable_count
    )
    rank = k
    if is_full:  # one dimension must remain for the noise
        rank = max(min(k, context.variable_count - 1, context.supported_rank), 1)
        check_matrix_order(m)
    elif k > context.supported_rank:
        raise ValueError(
            f"`n_components={context.config.n_components!r}` requires at least {k} components, "
            f"but the observed values determine only {context.supported_rank}. Pass an integer "
            "of at most that, or use `missing='mean'`."
        )
    _check_rank(rank, math.prod(problem.varies.shape))
    blocks = _open_blocks(context, rank)
    model = make_initial_model(estimate_spectrum(blocks.run_pass, problem, rank), problem, rank)
    result = iteration.run_em(blocks.run_pass, model, problem)
    if is_full:
        return _RankFit(_solve_full(context, blocks, result.estimate, k), result)
    return _RankFit(_solve_low_rank(context, result.estimate), result)


def _check_rank(rank: int, column_count: int) -> None:
    """`column_count` includes every batch element."""
    size = 6 * 8 * column_count * (rank + 1) ** 2  # the normal equations, and their copies
    if rank > MAX_RANK:
        reason = f"the limit is {MAX_RANK}"
    elif size > get_memory_limit():
        reason = f"they require about {size / 2**30:,.1f} GiB, more than this process may use"
    else:
        return
    raise ValueError(
        f"`missing='em'` would fit {rank} components, but {reason}. Pass a smaller integer as "
        "`n_components`, or use `missing='pairwise'`."
    )


def _open_blocks(context: _Context, rank: int) -> ObservedBlocks:
    return ObservedBlocks(context.source, context.coordinates.normalizer, context.execution, rank)


def _solve_full(
    context: _Context, blocks: ObservedBlocks, estimate: iteration.Estimate, k: int
) -> Solution:
    """Decompose the expected covariance matrix of the complete data."""
    statistics, scatter = compute_expected_moments(blocks.run_pass, estimate, context.coordinates)
    if not context.coordinates.problem.is_centered:  # `build_problem` raises the rank bound again
        statistics = statistics._replace(row_count=statistics.row_count - 1)
    moments = Moments(statistics, scatter, context.source.columns, _missing="em")
    config, execution = (
        context.config._replace(n_components=k),
        ExecutionOptions(context.config.backend),
    )
    source, methods = MomentsSource(moments, ReadOptions()), MethodCandidates(["covariance"], False)
    accumulated = accumulate_moments(source, "covariance", config, execution)
    problem = build_problem(accumulated, context.options, config)
    solution = build_solution(
        decompose(accumulated, problem, methods, context.options, config), config
    )
    first_pass = context.first_pass
    return solution._replace(
        plan=solution.plan._replace(accumulate=first_pass.kernel, device=first_pass.device)
    )


def _solve_low_rank(context: _Context, estimate: iteration.Estimate) -> Solution:
    """Take the leading eigenpairs from the loadings, without an m x m matrix."""
    options, config, columns = context.options, context.config, context.source.columns
    statistics = compute_expected_statistics(estimate, context.coordinates)
    checks = Checks(statistics.squares, statistics.squares.shape[:-1])
    scaling = compute_scaling(
        statistics, options.scale, options.flipped_indices, columns.labels, checks
    )
    spectrum = compute_low_rank_spectrum(estimate, context.coordinates, scaling, checks)
    checks.report()
    plan = Plan(
        route="iterative",
        accumulate=context.first_pass.kernel,
        solver="library",
        eigh="svd",
        device=context.first_pass.device,
    )
    return Solution(
        spectrum=spectrum,
        scaling=scaling,
        moments=None,
        valid=checks.valid,
        columns=columns,
        plan=plan,
        sign=config.sign,
        backend=config.backend,
        missing="em",
    )
