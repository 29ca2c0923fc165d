"""The inverse of a correlation matrix, or the linear dependencies that make it singular."""

__lazy_modules__ = ["scipy"]

from typing import NamedTuple

import numpy as np
import scipy

from xpca._analysis.common.options import require_single_matrix
from xpca._analysis.common.rows import fit_state
from xpca._backends.devices import device_context
from xpca._backends.transfer import convert_array
from xpca._core.moments.moments import Moments
from xpca._core.spectrum import NOISE_FLOOR_FACTOR
from xpca._core.value_checks import format_labels
from xpca._data.table import Table
from xpca._fit.options import DataLike, FitConfig
from xpca._fit.steps import compute_correlation
from xpca._lib.array import Array, cast, get_namespace, to_host
from xpca._lib.errors import (
    ConstantColumnWarning,
    IndefiniteMatrixWarning,
    PrecisionWarning,
    suppress_warnings,
)
from xpca._model.state import ModelState

MAX_LISTED_DEPENDENCIES = 10


class InverseCorrelation(NamedTuple):
    """The eigenpairs of a correlation matrix that are above the noise floor.

    Call the methods inside ``device_context(state.output_array)``.
    """

    state: ModelState
    eigenvalues: Array  # (rank,)
    eigenvectors: Array  # (rank, m)

    @property
    def is_singular(self) -> bool:
        return bool(self.eigenvectors.shape[0] < self.state.variable_count)

    def compute_precision_matrix(self) -> Array:
        """Return the pseudoinverse (m, m)."""
        return self.eigenvectors.mT @ (self.eigenvectors / self.eigenvalues[:, None])

    def compute_inflation_factors(self) -> Array:
        """Return the diagonal of the inverse (m,), with infinity for the dependent variables."""
        xp = get_namespace(self.eigenvectors)
        factors = xp.sum(self.eigenvectors**2 / self.eigenvalues[:, None], axis=0)
        if not self.is_singular:
            return factors
        is_dependent = self._compute_null_space_projector().any(axis=0)
        return xp.where(convert_array(is_dependent, factors), xp.inf, factors)

    def describe_singularity(self) -> str:
        """Name the causes of the singularity and the fix."""
        statistics, labels = self.state.statistics, self.state.solution.columns.labels
        if statistics.row_count <= len(labels):
            return (
                f"{statistics.row_count:,} rows have a rank of at most "
                f"{statistics.row_count - 1:,} after centering, and there are {len(labels):,} "
                "variables. Add rows, or select fewer variables with `columns`."
            )
        projector, varies = self._compute_null_space_projector(), to_host(statistics.varies)
        _, set_indices = scipy.sparse.csgraph.connected_components(projector != 0)
        causes = []
        for set_index in np.unique(set_indices[projector.any(axis=0)]):
            indices = np.flatnonzero(set_indices == set_index)
            names = format_labels([labels[index] for index in indices.tolist()])
            if varies[indices[0]]:
                nullity = round(projector.diagonal()[indices].sum())
                causes.append(f"Columns {names} are linearly dependent: exclude {nullity} of them.")
            else:
                causes.append(f"Column {names} is constant: exclude it.")
        description = " ".join(causes[:MAX_LISTED_DEPENDENCIES])
        if len(causes) > MAX_LISTED_DEPENDENCIES:
            description += f" {len(causes) - MAX_LISTED_DEPENDENCIES:,} more are not listed."
        return description

    def _compute_null_space_projector(self) -> np.ndarray:
        """Return the projector (m, m), with zeros for the elements within the rounding error."""
        vectors, spectrum = to_host(self.eigenvectors), self.state.spectrum
        variable_count = self.state.variable_count
        projector = np.eye(variable_count) - vectors.T @ vectors
        eigenvalue_error = to_host(spectrum.rounding).max() + to_host(spectrum.solver_error)
        # A dependency that holds only to within this error involves every variable slightly.
        tolerance = np.sqrt(eigenvalue_error / to_host(self.eigenvalues)[-1])
        tolerance += 10 * variable_count * float(self.state.xp.finfo(spectrum.vectors.dtype).eps)
        return np.where(np.abs(projector) > min(tolerance, 0.5 / variable_count), projector, 0)


def invert_correlation(
    function_name: str, data: DataLike | Table, config: FitConfig
) -> InverseCorrelation:
    """Decompose the correlation matrix, by the SVD if that is necessary and possible."""
    with suppress_warnings(ConstantColumnWarning, IndefiniteMatrixWarning, PrecisionWarning):
        state = fit_state(data, config._replace(n_components="all", scale="zscore"))
    require_single_matrix(function_name, state.batch_shape)
    moments = state.solution.moments
    with device_context(state.output_array):
        if moments is not None and state.solution.missing == "pairwise":
            _check_semidefinite(moments)
        values, vectors = state.spectrum.values, state.spectrum.vectors
        rank = int(to_host(state.spectrum.is_resolved(values.shape[0], NOISE_FLOOR_FACTOR)).sum())
        return InverseCorrelation(
            state=state,
            eigenvalues=values[:rank],
            eigenvectors=cast(vectors[:rank, :], values.dtype),
        )


def _check_semidefinite(moments: Moments) -> None:
    """Reject an indefinite matrix, which the fit makes singular by clipping its eigenvalues."""
    with suppress_warnings(ConstantColumnWarning):
        matrix = to_host(compute_correlation(moments, FitConfig()))
    minimum = np.linalg.eigvalsh(matrix)[0]
    if minimum < -8 * len(matrix) * np.finfo(matrix.dtype).eps:
        raise ValueError(
            "The pairwise correlation matrix is not positive semidefinite (its smallest eigenvalue "
            f"is {minimum:.2g}), so its inverse is meaningless. Use `missing='drop'` or "
            "`missing='mean'`."
        )
