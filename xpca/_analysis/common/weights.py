"""Frequency weights and sampling weights, which give the same fit but different inference.

A frequency weight is a number of independent observations of a row. A sampling (survey) weight
is the number of population units that a single observation represents.
"""

from typing import Literal, get_args

import numpy as np

from xpca._analysis.common.rows import get_effective_weights, load_rows, prepare_table
from xpca._backends.devices import device_context
from xpca._core.moments.column_statistics import ColumnStatistics
from xpca._core.moments.moments import Moments
from xpca._data.table import Table
from xpca._fit.options import DataLike, FitConfig
from xpca._lib.array import to_host
from xpca._lib.validation import validate_choice
from xpca._model.state import ModelState

type WeightType = Literal["auto", "frequency", "sampling"]
WEIGHT_TYPES = get_args(WeightType.__value__)

# Counts of identical multivariate rows are small, and survey expansion factors are large.
MAX_MEAN_FREQUENCY = 10


def validate_weight_type(weight_type: WeightType) -> None:
    validate_choice("weight_type", weight_type, WEIGHT_TYPES)


def are_sampling_weights(weights: np.ndarray, weight_type: WeightType) -> bool:
    """Resolve `weight_type`. Under "auto", only small integers are frequencies."""
    if weight_type != "auto":
        return weight_type == "sampling"
    is_integral = np.array_equal(weights, np.rint(weights))
    return not is_integral or bool(weights.sum() > MAX_MEAN_FREQUENCY * np.count_nonzero(weights))


def has_sampling_weights(statistics: ColumnStatistics) -> bool:
    """Apply the "auto" rule to the total weight, when the individual weights are unavailable."""
    total = float(statistics.n_samples)
    return not total.is_integer() or total > MAX_MEAN_FREQUENCY * statistics.row_count


def normalize_weights(table: Table, config: FitConfig, weight_type: WeightType) -> Table:
    """Rescale sampling weights to sum to Kish's effective sample size, ``sum(w)**2 / sum(w**2)``.

    The total weight is then the sample size for inference, as it is for frequency weights.
    """
    if table.weights is None or weight_type == "frequency":
        return table
    with device_context(table.template):
        weights = get_effective_weights(prepare_table(table, config.backend), config.backend)
    if not weights.any() or not are_sampling_weights(weights, weight_type):
        return table
    weights = weights / weights.max()
    return table._replace(weights=weights * (weights.sum() / (weights @ weights)))


def resolve_weights(
    function_name: str, data: DataLike, config: FitConfig, weight_type: WeightType
) -> tuple[DataLike | Table, FitConfig]:
    """Return data whose total weight is its sample size, and the configuration to read it."""
    if weight_type == "frequency":
        return data, config
    if isinstance(data, Moments):
        statistics = data._statistics
        is_single = statistics.squares.ndim == 1
        with device_context(statistics.squares):
            if is_single and (weight_type == "sampling" or has_sampling_weights(statistics)):
                raise ValueError(
                    f"{function_name} needs the effective sample size of sampling weights, which "
                    "Moments do not store. Pass the rows and `sample_weight`, or "
                    "weight_type='frequency' if the total weight is the sample size."
                )
        return data, config
    if config.sample_weight is None and not isinstance(data, Table):
        return data, config
    table, config = load_rows(function_name, data, config)
    return normalize_weights(table, config, weight_type), config


def get_pair_weights(state: ModelState) -> np.ndarray | None:
    """Return the weight (m, m) behind each correlation, if the fit used pairwise deletion."""
    moments = state.solution.moments
    if moments is None or moments._pairs is None or state.solution.missing != "pairwise":
        return None
    return to_host(moments._pairs.weight)
