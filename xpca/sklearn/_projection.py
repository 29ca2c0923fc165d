"""Project rows with an estimator's public attributes, which its user may have modified."""

from typing import Any, NamedTuple

import numpy as np

from xpca._backends.contract import ShiftScale
from xpca._backends.devices import device_context
from xpca._core.columns import Columns
from xpca._core.moments.column_statistics import ColumnStatistics
from xpca._core.projection import (
    Projection,
    RowContext,
    build_inverse_projection,
    build_projection,
    project,
)
from xpca._core.scaling import Scaling
from xpca._core.value_checks import describe_row
from xpca._data.open import is_dask
from xpca._data.read_options import match_model_columns
from xpca._lib.array import Array, cast, get_working_dtype, is_known_true, is_numpy, to_host
from xpca._model.projector import ProjectionBuilder, Projector
from xpca._model.whitening import validate_whiten
from xpca.sklearn._validation import translate_nonfinite_errors


class Standardization(NamedTuple):
    """The scaled variables are ``(x - mean - mean_residual) * gain``. All are NumPy (m,)."""

    mean: np.ndarray  # in the dtype of the fitted data
    mean_residual: np.ndarray
    gain: np.ndarray
    variances: np.ndarray  # these decide which columns of a sparse matrix are centered explicitly

    @classmethod
    def from_mean(cls, mean: np.ndarray) -> "Standardization":
        """Return the standardization that only subtracts `mean`."""
        zeros = np.zeros(mean.shape)
        return cls(mean=mean, mean_residual=zeros, gain=np.ones(mean.shape), variances=zeros)


def get_standardization(estimator: Any) -> Standardization:
    """Read the attributes of a PCA. One whose attributes were assigned has only scikit-learn's."""
    mean = to_host(estimator.mean_)
    details = getattr(estimator, "_scaling_details", None)
    if details is None:
        return Standardization.from_mean(mean)
    return Standardization(
        mean=mean,
        mean_residual=details.mean_residual,
        gain=details.signs / to_host(estimator.scale_),
        variances=to_host(estimator.var_),
    )


def compute_scores(estimator: Any, x: Any) -> Array:
    """Return the scores of a PCA for the validated rows `x`."""
    components, deviations = _get_components_and_deviations(estimator)
    if deviations is not None:
        components = components / np.where(deviations > 0, deviations, np.inf)
    return project_rows(estimator, x, components, get_standardization(estimator))


def reconstruct_rows(estimator: Any, scores: Any) -> Array:
    """Invert `compute_scores`."""
    components, deviations = _get_components_and_deviations(estimator)
    if deviations is not None:
        components = components * deviations
    return project_rows(estimator, scores, components, get_standardization(estimator), inverse=True)


def project_rows(
    estimator: Any,
    x: Any,
    directions: np.ndarray,
    standardization: Standardization,
    *,
    inverse: bool = False,
) -> Array:
    """Map rows to scores along `directions` (k, m), or scores to rows if `inverse`."""
    mean, gain = standardization.mean, standardization.gain
    if is_numpy(x) and x.dtype == np.float32:  # scikit-learn returns the wider of the two dtypes
        x = x.astype(mean.dtype, copy=False)
    is_host_matrix = type(x) is np.ndarray and x.shape[1] == len(mean)
    if is_host_matrix and not inverse and get_working_dtype(x).itemsize >= mean.itemsize:
        with translate_nonfinite_errors(x, estimator), device_context(x):
            return _project_host_rows(x, directions, standardization)
    directions = directions.astype(np.float64, copy=False)
    statistics = ColumnStatistics(
        n=1,
        row_count=1,
        shift=mean.astype(np.float64),
        offset=standardization.mean_residual,
        unit=None,
        squares=standardization.variances,
        minimum=mean,
        maximum=mean,
    )
    build: ProjectionBuilder = build_inverse_projection if inverse else build_projection
    projector = Projector(
        build=build,
        directions=directions,
        scaling=Scaling(statistics=statistics, divisor=1 / abs(gain), gain=gain),
        model_template=directions,
        backend="auto",
        missing="raise",
        input_columns=Columns(directions.shape[0] if inverse else directions.shape[1]),
        output_labels=(),
    )
    with translate_nonfinite_errors(x, estimator):
        if is_dask(x):
            output_count = directions.shape[1] if inverse else directions.shape[0]
            return projector._replace(output_labels=range(output_count)).transform(x).compute()
        if (stream := projector.open_stream(x)) is not None:
            return stream.collect_scores(projector.project_table)
        return projector.project_table(match_model_columns(x, projector.input_columns))


def _project_host_rows(
    x: np.ndarray, directions: np.ndarray, standardization: Standardization
) -> Array:
    """Project rows whose working dtype holds the mean exactly, without a copy of `directions`."""
    dtype, gain = get_working_dtype(x), standardization.gain
    weights = cast(directions if is_known_true(gain == 1) else directions * gain, dtype).T
    projection = Projection(
        shift_scale=ShiftScale(cast(standardization.mean, dtype)),
        weights=weights,
        bias=cast(-standardization.mean_residual, dtype) @ weights,
    )
    context = RowContext(labels=range(x.shape[1]), locate_row=describe_row, missing="raise")
    return project(x, projection, context, "auto")


def _get_components_and_deviations(estimator: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the components (k, m) and, if whitening, the standard deviations (k, 1)."""
    validate_whiten(estimator.whiten, allow_zca=False)
    components = to_host(estimator.components_)
    if not estimator.whiten:
        return components, None
    return components, np.sqrt(to_host(estimator.explained_variance_), dtype=np.float64)[:, None]
