"""Horn's parallel analysis: keep the components whose eigenvalues exceed those of noise."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal, Unpack, get_args

import numpy as np

from xpca._analysis.common.options import (
    Seed,
    make_analysis_config,
    make_generator,
    require_centering,
    require_single_matrix,
    validate_integer,
    validate_level,
)
from xpca._analysis.common.result import Result, format_count
from xpca._analysis.common.rows import clear_read_options, fit_state, load_rows
from xpca._analysis.common.weights import WeightType, resolve_weights, validate_weight_type
from xpca._analysis.parallel_analysis import permutation
from xpca._analysis.parallel_analysis.normal_noise import simulate_normal_eigenvalues
from xpca._backends.devices import device_context
from xpca._core.moments.moments import Moments
from xpca._core.scaling import is_uncentered
from xpca._data.table import Table
from xpca._fit.options import DataLike, FitConfig, FitOptions
from xpca._lib.array import Array, to_host
from xpca._lib.errors import PrecisionWarning, XpcaWarning, suppress_warnings, warn
from xpca._lib.memory import get_memory_limit
from xpca._lib.tables import DisplayTable
from xpca._lib.validation import validate_choice
from xpca._model.state import ModelState, get_component_names

type Noise = Literal["auto", "normal", "permutation"]
NOISE_TYPES = get_args(Noise.__value__)

# Permutation holds about this many float64 copies of the data.
PERMUTATION_COPY_COUNT = 6
MAX_BUFFERED_VALUES = 2**23
# An eigenvalue must exceed its threshold by this fraction of the first threshold.
TIE_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False, repr=False)
class ParallelAnalysis(Result):
    """The result of `parallel_analysis`.

    Attributes
    ----------
    n_components : int
        The number of leading eigenvalues that exceed their thresholds. It can be 0.
    eigenvalues : array of shape (n_eigenvalues,)
        The eigenvalues of the data.
    thresholds : array of shape (n_eigenvalues,)
        The quantile at `level` of each eigenvalue of noise.
    means : array of shape (n_eigenvalues,)
        The mean of each eigenvalue of noise, which is Horn's original criterion.
    level : float
        The probability of the quantiles.
    n_simulations : int
        The number of simulated datasets.
    noise : {"normal", "permutation"}
        How they were generated.
    """

    n_components: int
    eigenvalues: Array
    thresholds: Array
    means: Array
    level: float
    n_simulations: int
    noise: Noise

    def _format_summary(self) -> list[str]:
        noun = "normal dataset" if self.noise == "normal" else "permutation"
        return [
            f"Parallel analysis keeps {format_count(self.n_components, 'component')}",
            f"Thresholds are the {self.level * 100:g}% quantiles of "
            f"{format_count(self.n_simulations, noun)}.",
        ]

    def _build_tables(self) -> dict[str, DisplayTable]:
        names = get_component_names(self.eigenvalues.shape[0])
        columns = {
            "eigenvalue": self.eigenvalues,
            "threshold": self.thresholds,
            "noise_mean": self.means,
            "kept": np.arange(len(names)) < self.n_components,
        }
        return {"eigenvalues": DisplayTable("Eigenvalues", "component", names, columns)}


def parallel_analysis(
    data: DataLike,
    *,
    n_simulations: int = 500,
    level: float = 0.95,
    seed: Seed = 0,
    noise: Noise = "auto",
    weight_type: WeightType = "auto",
    **options: Unpack[FitOptions],
) -> ParallelAnalysis:
    """Count the leading components whose eigenvalues exceed those of independent columns.

    Parameters
    ----------
    data : array of shape (n_samples, n_features), dataframe, chunks, path or Moments
        Any input that `fit` accepts, except a batch.
    n_simulations : int, default 500
        The number of noise datasets.
    level : float, default 0.95
        The quantile of the noise eigenvalues that a component must exceed.
    seed : int, numpy.random.Generator or None, default 0
        The seed of the simulation.
    noise : {"auto", "normal", "permutation"}, default "auto"
        "normal" simulates normal columns with the scaled variances of `data`, at a cost that is
        independent of the number of rows. "permutation" shuffles each column, which is valid for
        any distribution but requires the rows in memory. "auto" permutes if the columns are
        skewed or heavy-tailed enough to affect the result.
    weight_type : {"auto", "frequency", "sampling"}, default "auto"
        The meaning of `sample_weight`, as in `adequacy`.
    **options
        Passed to `fit`.

    Returns
    -------
    ParallelAnalysis
        The number of components, with the eigenvalues and their thresholds.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = np.repeat(rng.normal(size=(300, 2)), 3, axis=1) + rng.normal(size=(300, 6))
    >>> xpca.parallel_analysis(X).n_components
    2
    """
    simulation_count = validate_integer("n_simulations", n_simulations, minimum=1)
    level, rng = validate_level(level), make_generator(seed)
    validate_choice("noise", noise, NOISE_TYPES)
    validate_weight_type(weight_type)
    config = make_analysis_config("parallel_analysis", options)
    require_centering("parallel_analysis", not is_uncentered(config.scale))

    rows, config = resolve_weights("parallel_analysis", data, config, weight_type)
    if noise == "permutation":
        rows, config = load_rows("parallel_analysis", rows, config)
    elif noise == "auto" and isinstance(rows, Iterator):
        rows = _buffer_chunks(rows)
    with suppress_warnings(PrecisionWarning):
        state = fit_state(rows, config)
    require_single_matrix("parallel_analysis", state.batch_shape)

    with device_context(state.output_array):
        table = _load_rows_to_permute(rows, config, state, noise)
        with suppress_warnings(XpcaWarning):  # The fit of the data has issued them.
            if table is None:
                batches = simulate_normal_eigenvalues(state, simulation_count, rng)
            else:
                batches = permutation.simulate_permuted_eigenvalues(
                    table, clear_read_options(config), simulation_count, rng
                )
            simulated = np.concatenate(list(batches))
        eigenvalues = to_host(state.spectrum.values)
        padding = max(len(eigenvalues) - simulated.shape[1], 0)
        simulated = np.pad(simulated, [(0, 0), (0, padding)])[:, : len(eigenvalues)]
        thresholds = np.quantile(simulated, level, axis=0)
        exceeds_threshold = eigenvalues > thresholds + TIE_TOLERANCE * thresholds[0]
        return ParallelAnalysis(
            n_components=int(np.logical_and.accumulate(exceeds_threshold).sum()),
            eigenvalues=state.export_result(state.spectrum.values),
            thresholds=state.export_result(thresholds),
            means=state.export_result(simulated.mean(axis=0)),
            level=level,
            n_simulations=simulation_count,
            noise="normal" if table is None else "permutation",
        )


def _buffer_chunks(chunks: Iterator[Any]) -> list[Any] | Iterator[Any]:
    """Return a small iterator as a list, which can be read again, and a large one as it was."""
    buffered, value_count = [], 0
    for chunk in chunks:
        buffered.append(copy.deepcopy(chunk))  # The iterator may reuse its buffer.
        value_count += math.prod(np.shape(chunk))
        if value_count > MAX_BUFFERED_VALUES:
            return chain(buffered, chunks)
    return buffered or chunks


def _load_rows_to_permute(
    data: DataLike | Table, config: FitConfig, state: ModelState, noise: Noise
) -> Table | None:
    """Return the observations to permute, or None if the noise is to be normal."""
    statistics = state.statistics
    if noise == "normal":
        return None
    if noise == "auto" and not permutation.has_influential_extremes(statistics):
        return None
    value_count = max(statistics.row_count, statistics.n_samples) * state.variable_count
    fits_in_memory = 8 * PERMUTATION_COPY_COUNT * value_count <= get_memory_limit()
    if noise == "permutation" and not fits_in_memory:
        raise ValueError(
            f"noise='permutation' cannot hold {value_count:,.0f} values in memory. Pass fewer "
            "rows, or use noise='normal'."
        )
    if isinstance(data, Moments | Iterator) or not fits_in_memory:
        warn(
            "Some columns are skewed or heavy-tailed, so normal noise may keep too many "
            "components, but the rows are not available to permute. Pass rows that fit in memory, "
            "or noise='normal' to accept the approximation.",
            XpcaWarning,
        )
        return None
    with suppress_warnings(XpcaWarning):
        table, _ = load_rows("parallel_analysis", data, config)
    table = permutation.expand_observations(table, config)
    if noise == "auto" and not permutation.has_non_normal_correlations(table):
        return None
    return table
