"""Fit by scikit-learn's `n_components`, and convert the model to scikit-learn's attributes."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from xpca._backends.devices import device_context
from xpca._backends.transfer import convert_array
from xpca._core.components.count import NComponents
from xpca._core.components.sign import orient_components
from xpca._core.spectrum import SAFE_EIGENVALUE_RATIO
from xpca._lib.array import DType, cast, is_numpy, map_arrays, to_host
from xpca._model.model import build_model
from xpca._model.state import ModelState
from xpca.sklearn._probabilistic import estimate_dimension

INTEGER_TYPES = int, Integral  # the test for an abstract class is much slower
ALL_BUT_ONE = -1  # an internal value of n_components: min(n_samples, n_features) - 1
FITTED_ATTRIBUTES = (
    "components_",
    "explained_variance_",
    "explained_variance_ratio_",
    "singular_values_",
    "noise_variance_",
    "n_components_",
    "mean_",
    "var_",
    "scale_",
    "_scaling_details",
)


class DataSize(NamedTuple):
    row_count: int  # of the rows with nonzero weight
    total_weight: float
    feature_count: int

    @property
    def sample_count(self) -> int:
        """The number of rows if each were repeated by its weight."""
        return max(self.row_count, int(self.total_weight))


class ScalingDetails(NamedTuple):
    """The scaling for which scikit-learn has no attribute. Both are NumPy arrays (m,)."""

    signs: np.ndarray  # -1 for a column in `flip`
    mean_residual: np.ndarray  # the rounding error of `mean_`


def fit_attributes(
    fit: Callable[[NComponents], ModelState], n_components: Any, size: DataSize
) -> tuple[ModelState, dict[str, Any]]:
    """Call `fit` as scikit-learn's `n_components` requires, and return the fitted attributes."""
    m = size.feature_count
    max_count, rank = min(size.sample_count, m), min(size.row_count - 1, m)
    if n_components == "mle":
        if max_count < m:
            raise ValueError("n_components='mle' is only supported if n_samples >= n_features")
        state = fit("all")
        values = to_host(state.spectrum.values)
        eps = float(state.xp.finfo(state.dtype).eps)
        k = estimate_dimension(np.pad(values, (0, m - len(values))), size.total_weight, eps)
    elif n_components is None or isinstance(n_components, INTEGER_TYPES):
        if n_components is None:
            k = max_count
        else:
            k = max_count - 1 if n_components == ALL_BUT_ONE else int(n_components)
        check_component_count(k, max_count)
        state = fit("all" if k >= rank else max(k, 1))
    else:
        state = fit(float(n_components))
        k = state.component_count
        # In scikit-learn, the cumulative ratio must exceed n_components, not only reach it.
        if k < rank and to_host(build_model(state).cumulative_rate)[k - 1] <= n_components:
            k += 1
            state = fit(k)
    with device_context(state.output_array):
        return state, _build_attributes(state, k, max_count)


def check_component_count(n_components: Any, max_count: int) -> None:
    if isinstance(n_components, INTEGER_TYPES) and int(n_components) > max_count:
        raise ValueError(
            f"n_components={n_components} must be between 0 and "
            f"min(n_samples, n_features)={max_count}."
        )


def extract_eigenpairs(state: ModelState, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Return k eigenvalues and orthonormal components (k, m), as NumPy arrays.

    Eigenvalues beyond the numerical rank are zero, and their components complete the basis.
    """
    values, components = to_host(state.spectrum.values), to_host(state.components)
    if k == len(components) and values[k - 1] > SAFE_EIGENVALUE_RATIO * values[0]:
        return values[:k].astype(np.float64), components
    is_resolved = to_host(state.spectrum.is_resolved(min(k, len(components))))
    rank = int(np.flatnonzero(is_resolved)[-1]) + 1 if is_resolved.any() else min(k, 1)
    values = np.concatenate([values[:rank], np.zeros(k - rank)])
    dtype = np.float32 if state.xp.finfo(state.dtype).bits == 32 else np.float64
    return values, _complete_components(components[:rank], k, dtype)


def _build_attributes(state: ModelState, k: int, max_count: int) -> dict[str, Any]:
    scaling, template = state.solution.scaling, state.output_array
    if not is_numpy(scaling.gain):
        scaling = map_arrays(scaling, to_host)
    statistics = scaling.statistics
    n_samples, dtype = statistics.n_samples, statistics.dtype
    variances, components = extract_eigenpairs(state, k)
    all_values = to_host(state.spectrum.values).tolist()
    total_variance = float(to_host(state.spectrum.total))
    if len(all_values) == statistics.rank:
        discarded_variance = math.fsum(all_values[k:])
    else:
        discarded_variance = max(total_variance - math.fsum(all_values[:k]), 0.0)
    mean = cast(statistics.mean, dtype)
    arrays = {
        "components_": components,
        "explained_variance_": variances,
        "explained_variance_ratio_": variances / total_variance,
        "singular_values_": np.sqrt(variances * (n_samples - 1)),
        "mean_": mean,
        "scale_": statistics.from_units(scaling.divisor),
    }
    if dtype != np.float64:
        arrays = {name: cast(array, dtype) for name, array in arrays.items()}
    arrays["var_"] = statistics.from_units(statistics.from_units(statistics.squares / n_samples))
    if not is_numpy(template):
        arrays = {name: convert_array(array, template) for name, array in arrays.items()}
    return arrays | {
        "noise_variance_": discarded_variance / (max_count - k) if k < max_count else 0.0,
        "n_components_": k,
        "_scaling_details": ScalingDetails(
            signs=np.copysign(1.0, scaling.gain),
            mean_residual=(statistics.shift - mean) + statistics.from_units(statistics.offset),
        ),
    }


def _complete_components(components: np.ndarray, k: int, dtype: DType) -> np.ndarray:
    """Append orthonormal vectors to `components` (rank, m) until there are k.

    The appended vectors depend only on the span of `components`, so rounding does not change them.
    """
    rank, m = components.shape
    if rank == k:
        return components
    extra = np.random.default_rng(0).standard_normal((k - rank, m))
    for _ in range(2):  # the second pass removes the rounding errors of the first
        extra = np.linalg.qr((extra - (extra @ components.T) @ components).T).Q.T
    return np.concatenate([components, orient_components(extra, "max", dtype)])
