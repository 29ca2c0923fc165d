"""Backward elimination of the variables that are nearly linear combinations of the others."""

__lazy_modules__ = ["scipy"]

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple, Unpack

import numpy as np
import scipy

from xpca._analysis.common.options import (
    get_flipped_labels,
    make_analysis_config,
    require_centering,
    require_covariance_method,
    require_single_matrix,
)
from xpca._analysis.common.result import Result, format_count
from xpca._analysis.common.rows import clear_read_options
from xpca._backends.devices import device_context
from xpca._core.components.count import NComponents, validate_n_components
from xpca._core.scaling import is_uncentered, validate_scale
from xpca._core.value_checks import format_labels
from xpca._fit.eigh import eigh
from xpca._fit.fit import fit_model
from xpca._fit.options import DataLike, FitConfig, FitOptions
from xpca._fit.steps import compute_covariance, read_moments
from xpca._lib.array import Array, get_diagonal, get_namespace, is_numpy, take_columns, to_host
from xpca._lib.errors import ConstantColumnWarning, suppress_warnings
from xpca._lib.tables import DisplayTable, format_number
from xpca._model.model import Model

MAX_VARIABLES = 2048  # Each elimination solves an eigenproblem.
# From this order, LAPACK computes two eigenpairs faster than all of them.
MIN_PARTIAL_SOLVER_ORDER = 48
MAX_PARTNERS = 3
MIN_PARTNER_RATIO = 0.25
MAX_LISTED_VARIABLES = 60


class Drop(NamedTuple):
    """The record of one eliminated variable.

    Attributes
    ----------
    variable : str or int
        Its name, or its column index.
    eigenvalue : float
        The smallest eigenvalue before its elimination.
    share : float
        Its squared entry in the corresponding eigenvector.
    partners : tuple
        The other variables with large entries in that eigenvector.
    """

    variable: str | int
    eigenvalue: float
    share: float
    partners: tuple[str | int, ...]

    @property
    def reason(self) -> str:
        """One sentence that explains the elimination."""
        if not self.eigenvalue and not self.partners:
            return "It is constant."
        partners = f", which also involves {format_labels(self.partners)}" if self.partners else ""
        return (
            f"It accounts for {self.share:.0%} of the smallest component (eigenvalue "
            f"{format_number(self.eigenvalue)}){partners}."
        )


@dataclass(frozen=True, eq=False, repr=False)
class Screening(Result):
    """The result of `screen_variables`.

    Attributes
    ----------
    model : Model
        The fit to the kept variables.
    drops : tuple of Drop
        The eliminated variables in order, with the fields `variable`, `eigenvalue`, `share`,
        `partners` and `reason`.
    threshold : float
        The minimum ratio of the smallest eigenvalue to the mean eigenvalue.
    least_eigenvalue : float
        The smallest eigenvalue of the kept variables.
    """

    model: Model
    drops: tuple[Drop, ...]
    threshold: float
    least_eigenvalue: float
    _kept: tuple[Any, ...]

    @property
    def kept(self) -> list[str | int]:
        """The names of the kept variables, or their column indices."""
        return list(self._kept)

    @property
    def dropped(self) -> list[str | int]:
        """The eliminated variables, in order."""
        return [drop.variable for drop in self.drops]

    @property
    def reasons(self) -> dict[str | int, str]:
        """An explanation for each eliminated variable."""
        return {drop.variable: drop.reason for drop in self.drops}

    def _format_summary(self) -> list[str]:
        variables = format_count(len(self.kept) + len(self.drops), "variable")
        return [
            f"Screening at {self.threshold:g} keeps {len(self.kept):,} of {variables}",
            f"Kept: {format_labels(self.kept, MAX_LISTED_VARIABLES)}",
            f"Their smallest eigenvalue is {format_number(self.least_eigenvalue)}.",
        ]

    def _build_tables(self) -> dict[str, DisplayTable]:
        table = DisplayTable(
            title="Dropped variables, in order",
            label_header="variable",
            row_labels=self.dropped,
            columns={
                "eigenvalue": np.array([drop.eigenvalue for drop in self.drops]),
                "share": np.array([drop.share for drop in self.drops]),
                "beside": [", ".join(map(str, drop.partners)) for drop in self.drops],
            },
            percent_columns=["share"],
        )
        return {"dropped": table}


class _Elimination(NamedTuple):
    kept_indices: list[int]
    drops: list[Drop]
    smallest_eigenvalue: float


def screen_variables(
    data: DataLike,
    threshold: float = 0.7,
    *,
    n_components: NComponents = 0.85,
    **options: Unpack[FitOptions],
) -> Screening:
    """Repeatedly drop the variable that dominates the smallest component.

    Parameters
    ----------
    data : array of shape (n_samples, n_features), dataframe, chunks, path or Moments
        Any input that `fit` accepts, except a batch, with at most 2,048 variables. It is read once.
    threshold : float, default 0.7
        Elimination stops when the smallest eigenvalue is at least this fraction of the mean
        eigenvalue, which is 1 for z-scores.
    n_components : float, int, "kaiser" or "all", default 0.85
        As in `fit`, for the model of the kept variables.
    **options
        Passed to `fit`.

    Returns
    -------
    Screening
        The kept and dropped variables, and a model of the kept ones.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(500, 3))
    >>> xpca.screen_variables(X[:, [0, 1, 0, 2]]).kept
    [0, 1, 3]
    """
    if not (isinstance(threshold, Real) and 0 < threshold <= 1):
        raise ValueError(f"`threshold` must be greater than 0 and at most 1; got {threshold!r}.")
    config = make_analysis_config("screen_variables", options, n_components)
    require_covariance_method("screen_variables", config)
    require_centering("screen_variables", not is_uncentered(config.scale))
    moments = read_moments(data, config)
    require_single_matrix("screen_variables", moments._statistics.squares.shape[:-1])
    labels = moments._columns.labels
    if len(labels) > MAX_VARIABLES:
        raise ValueError(
            f"screen_variables accepts at most {MAX_VARIABLES:,} variables; got {len(labels):,}. "
            "Screen subsets of them with `columns`."
        )
    n_components = validate_n_components(n_components, None, len(labels))
    scale = validate_scale(config.scale, labels)
    flipped_labels = get_flipped_labels(moments._columns, config)
    config = clear_read_options(config)._replace(scale=scale, flip=(), device=None, progress=None)

    # Results use a pandas dataframe's own column names, which need not be strings.
    dataframe_names = getattr(data, "columns", ()) if hasattr(data, "iloc") else ()
    names_by_label = {str(name): name for name in dataframe_names}
    names = [names_by_label.get(str(label), label) for label in labels]
    with suppress_warnings(ConstantColumnWarning), device_context(moments._output_array):
        covariance = compute_covariance(replace(moments, _output_template=None), config)
        elimination = _eliminate_variables(covariance, names, float(threshold), config)

    kept_indices = elimination.kept_indices
    kept_labels = [labels[index] for index in kept_indices]
    if isinstance(n_components, int):
        n_components = min(n_components, len(kept_indices), moments._statistics.row_count - 1)
    config = config._replace(
        n_components=n_components,
        columns=kept_labels,
        flip=[label for label in flipped_labels if label in kept_labels],
        scale=scale if isinstance(scale, str) else take_columns(scale, kept_indices),
    )
    return Screening(
        model=fit_model(moments, config),
        drops=tuple(elimination.drops),
        threshold=float(threshold),
        least_eigenvalue=elimination.smallest_eigenvalue,
        _kept=tuple(names[index] for index in kept_indices),
    )


def _eliminate_variables(
    covariance: Array, names: Sequence[Any], threshold: float, config: FitConfig
) -> _Elimination:
    eps = float(get_namespace(covariance).finfo(covariance.dtype).eps)
    variances = to_host(get_diagonal(covariance))
    kept = np.flatnonzero(variances > 0).tolist()
    drops = [
        Drop(variable=names[index], eigenvalue=0.0, share=1.0, partners=())
        for index in np.flatnonzero(variances <= 0).tolist()
    ]
    tolerance = np.inf  # The rounding error of the eigenvalues, which elimination only reduces.
    while True:
        submatrix = take_columns(take_columns(covariance, kept).mT, kept)
        eigenpairs = _find_isolated_smallest_eigenpair(submatrix, tolerance, config)
        if eigenpairs is None:
            result = eigh(submatrix, solver=config.solver, backend=config.backend)
            eigenpairs = to_host(result.eigenvalues), to_host(result.eigenvectors)
            tolerance = 8 * len(kept) ** 0.5 * eps * float(to_host(result.eigenvalues)[-1])
        values, vectors = eigenpairs
        smallest = float(values[0])
        if smallest >= threshold * variances[kept].mean() - tolerance:
            return _Elimination(kept_indices=kept, drops=drops, smallest_eigenvalue=smallest)

        # The basis of a repeated eigenvalue is arbitrary, but the projector on its space is not.
        basis = vectors[:, values <= smallest + tolerance]
        shares = (basis * basis).mean(axis=1)
        dominant = int(np.flatnonzero(shares >= shares.max() * (1 - eps**0.5))[-1])
        partners = tuple(names[kept[index]] for index in _find_partners(basis, dominant, eps))
        is_exact_dependency = bool(partners) and abs(smallest) <= tolerance
        drops.append(
            Drop(
                variable=names[kept.pop(dominant)],
                eigenvalue=0.0 if is_exact_dependency else smallest,
                share=float(shares[dominant]),
                partners=partners,
            )
        )


def _find_isolated_smallest_eigenpair(
    matrix: Array, tolerance: float, config: FitConfig
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the two smallest eigenpairs, if that is faster and they differ by `tolerance`."""
    allows_lapack = config.solver != "jacobi" and config.backend == "auto" and is_numpy(matrix)
    if not allows_lapack or tolerance == np.inf or len(matrix) < MIN_PARTIAL_SOLVER_ORDER:
        return None
    values, vectors = scipy.linalg.eigh(matrix, subset_by_index=(0, 1), check_finite=False)
    return (values, vectors) if values[1] > values[0] + tolerance else None


def _find_partners(basis: np.ndarray, dominant: int, eps: float) -> list[int]:
    """Return the variables most strongly coupled to `dominant` in the span of `basis` (m, j)."""
    # Rounding makes couplings that are equal up to rounding error sort by column index.
    couplings = np.abs(basis @ basis[dominant]).round(int(-np.log10(eps) / 2))
    partners = [
        index
        for index in np.argsort(-couplings, kind="stable").tolist()
        if index != dominant and couplings[index] >= MIN_PARTNER_RATIO * couplings[dominant]
    ]
    return partners[:MAX_PARTNERS]
