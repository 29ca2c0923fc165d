"""Run a decomposition method, and escalate to a more accurate one if its result requires it."""

__lazy_modules__ = ["xpca._core.methods.svd", "xpca._fit.refinement"]

from functools import partial
from typing import NamedTuple

from xpca._backends.devices import Device
from xpca._backends.dispatch import LEADING_MIN_ORDER
from xpca._core.components.count import NComponents
from xpca._core.eigen import Solver, SolverChoice
from xpca._core.methods.cost import ProblemShape, estimate_cost, estimate_pass_cost
from xpca._core.methods.covariance import decompose_covariance
from xpca._core.methods.gram import decompose_gram
from xpca._core.methods.lanczos import MIN_BASIS_BLOCKS, decompose_lanczos
from xpca._core.methods.leading_vectors import diagonalize_with_leading_vectors
from xpca._core.methods.partial import diagonalize_partially
from xpca._core.methods.problem import Decomposition, PartialSolver, Problem
from xpca._core.methods.svd import decompose_svd
from xpca._core.moments.accumulation import fits_in_memory
from xpca._core.spectrum import Plan, Spectrum
from xpca._data.source import Source
from xpca._fit.accuracy import AccuracyCheck, can_use_svd, check_accuracy
from xpca._fit.method_selection import MethodCandidates, get_problem_shape, is_wide
from xpca._fit.options import FitConfig
from xpca._fit.refinement import iter_element_rows, refine_elements
from xpca._fit.stages import (
    Accumulated,
    ResolvedOptions,
    accumulate_moments,
    build_problem,
    get_pass_execution,
    prepare_source,
)
from xpca._lib.array import Array, is_numpy
from xpca._lib.errors import PrecisionWarning, warn
from xpca._model.solution import Solution

# The largest number of components that a rate or "kaiser" may imply, if no direct method fits.
MAX_INFERRED_COMPONENTS = 2048


class Candidate(NamedTuple):
    """One attempt at the decomposition."""

    method: str
    solver: Solver


class Decomposed(NamedTuple):
    """The accepted decomposition and its inputs."""

    method: str
    accumulated: Accumulated
    problem: Problem
    spectrum: Spectrum
    solver_choice: SolverChoice
    accuracy: AccuracyCheck

    @property
    def counts(self) -> tuple[int | Array, int]:
        """The number of selected components of each batch element, and their maximum."""
        return self.accuracy.component_counts, self.accuracy.max_count


def decompose(
    accumulated: Accumulated,
    problem: Problem,
    methods: MethodCandidates,
    options: ResolvedOptions,
    config: FitConfig,
) -> Decomposed:
    """Try the candidates in order. An inaccurate result puts a more accurate candidate first."""
    candidates = [Candidate(method, config.solver) for method in methods.order]
    while True:
        method, solver = candidates.pop(0)
        source, execution = accumulated.source, accumulated.execution
        if method != "covariance":
            source = prepare_source(source, method, config, execution)
            accumulated = accumulated._replace(source=source)
            build_operator = partial(source.build_operator, get_pass_execution(execution))
            problem = problem._replace(build_operator=build_operator)
        elif problem.scatter is None:  # the earlier method needed no cross-products
            accumulated = accumulate_moments(source, method, config, execution)
            problem = build_problem(accumulated, options, config)
        if solver != problem.solver:
            problem = problem._replace(solver=solver)
        partial_solvers: tuple[PartialSolver, ...] = ()
        if solver == "auto" and method in methods.partial_methods:
            partial_solvers += (diagonalize_partially,)
        if solver == "auto" and _can_omit_eigenvectors(method, accumulated, problem, config):
            partial_solvers += (
                partial(diagonalize_with_leading_vectors, has_scipy=config.selected_only),
            )
        if partial_solvers != problem.partial_solvers:
            problem = problem._replace(partial_solvers=partial_solvers)

        decomposition = _run_method(
            method, problem, source, config.device, fallback=methods.order[-1]
        )
        if decomposition is None:  # the iterative method became slower than its fallback
            continue
        moments = accumulated.result.moments
        may_use_svd = partial(can_use_svd, source, moments, methods.automatic)
        accuracy = check_accuracy(method, decomposition, problem, methods.automatic, may_use_svd)
        if accuracy.retry_with_jacobi:
            candidates.insert(0, Candidate(method, "jacobi"))
        elif accuracy.is_badly_scaled:
            candidates.insert(0, Candidate("covariance", config.solver))
        elif not (accuracy.is_unresolved and may_use_svd()):
            spectrum = _complete_spectrum(decomposition, accuracy)
            break
        elif source.template.ndim > 2 and not source.is_tracked:
            spectrum = refine_elements(
                _complete_spectrum(decomposition, accuracy),
                problem.scaling,
                accuracy.unresolved_elements,
                partial(iter_element_rows, source.materialize()),
                config.solver,
                config.backend,
            )
            accuracy = accuracy._replace(is_unresolved=False)
            break
        else:
            candidates.insert(0, Candidate("svd", config.solver))
    if problem.partial_solvers and spectrum.values.shape[-1] < problem.scaling.statistics.rank:
        method = "iterative"  # the name for every fit that has only the leading eigenvalues
    return Decomposed(method, accumulated, problem, spectrum, decomposition.solver_choice, accuracy)


def _can_omit_eigenvectors(
    method: str, accumulated: Accumulated, problem: Problem, config: FitConfig
) -> bool:
    """Return whether a solver may omit the unselected eigenvectors, at no loss to the model.

    The Gram method never stores them, and `Model.select` can recompute those of a covariance.
    """
    # The solver requires NumPy. On a GPU, even its preconditions would cost a synchronization.
    gain = problem.scaling.gain
    if gain.shape[-1] < LEADING_MIN_ORDER or not is_numpy(gain):
        return False
    moments = accumulated.result.moments
    is_observed = moments._pairs is None and moments._missing != "em"
    is_reproducible = problem.scaling.is_centered and is_observed
    return method == "gram" or (
        method == "covariance" and (is_reproducible or config.selected_only)
    )


def _complete_spectrum(decomposition: Decomposition, accuracy: AccuracyCheck) -> Spectrum:
    """Return the spectrum, with the selected eigenvectors if the method deferred them."""
    if decomposition.compute_vectors is None:
        return decomposition.spectrum
    vectors = decomposition.compute_vectors(
        max(accuracy.max_count, 1), accuracy.needs_reorthogonalization
    )
    return decomposition.spectrum._replace(vectors=vectors)


def _run_method(
    method: str, problem: Problem, source: Source, device: Device, fallback: str
) -> Decomposition | None:
    if method == "covariance":
        return decompose_covariance(problem)
    if method == "gram":
        return decompose_gram(problem)
    if method == "svd":
        return decompose_svd(problem, is_wide(source))
    shape = get_problem_shape(source, device)
    if isinstance(problem.n_components, int):
        _check_component_count(shape, problem.n_components, problem.n_components)

    def should_continue(component_count: int, pass_count: float | None) -> bool:
        if fallback == method:
            _check_component_count(shape, problem.n_components, component_count)
            return True
        if pass_count is None:
            remaining_cost = estimate_cost(shape, method, component_count)
        else:
            remaining_cost = pass_count * estimate_pass_cost(shape, component_count)
        return remaining_cost <= estimate_cost(shape, fallback, component_count)

    return decompose_lanczos(problem, should_continue, narrow=shape.prefers_narrow_blocks)


def _check_component_count(shape: ProblemShape, n_components: NComponents, count: int) -> None:
    """Reject an iterative fit of too many components, if no direct method fits in memory."""
    order = min(shape.n, shape.m)
    if fits_in_memory(order):
        return
    size = f"a matrix of {shape.n:,} rows and {shape.m:,} columns"
    if not isinstance(n_components, int) and count > MAX_INFERRED_COMPONENTS:
        raise ValueError(
            f"`n_components={n_components!r}` requires a search of at least {count:,} components, "
            f"and the limit for {size} is {MAX_INFERRED_COMPONENTS:,}. Pass an integer."
        )
    if not fits_in_memory(min(MIN_BASIS_BLOCKS * count, order)):
        raise ValueError(
            f"{count:,} components of {size} exceed the size limit of the eigensolver. Pass a "
            "smaller integer as `n_components`."
        )


def build_solution(decomposed: Decomposed, config: FitConfig) -> Solution:
    """Report the checks, and assemble the solution."""
    result = decomposed.accumulated.result
    result.checks.report()
    if decomposed.accuracy.is_unresolved:
        warn(
            "The smallest selected eigenvalues are below the rounding error of the "
            f"{decomposed.method} method, so their components are not reliable. Reduce "
            "`n_components`, or fit complete rows in an array with `method='svd'`.",
            PrecisionWarning,
        )
    moments = result.moments
    has_cross_products = moments._scatter is not None or moments._pairs is not None
    plan = Plan(
        route=decomposed.method,
        accumulate=result.kernel,
        solver=decomposed.solver_choice.solver,
        eigh=decomposed.solver_choice.kernel.name,
        device=result.device,
    )
    return Solution(
        spectrum=decomposed.spectrum,
        scaling=decomposed.problem.scaling,
        moments=moments if has_cross_products else None,
        valid=result.checks.valid,
        columns=decomposed.accumulated.source.columns,
        plan=plan,
        sign=config.sign,
        backend=config.backend,
        missing=moments._missing,
    )
