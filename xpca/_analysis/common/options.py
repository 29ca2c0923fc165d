"""Argument validation for the analysis functions. None of it reads data."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np

from xpca._core.columns import Columns
from xpca._core.components.count import NComponents
from xpca._data.table import Table
from xpca._fit.options import FitConfig, make_config
from xpca._model.model import Model, get_state
from xpca._model.state import ModelState

type Seed = int | np.random.Generator | np.random.SeedSequence | None


def make_analysis_config(
    function_name: str, options: Mapping[str, Any], n_components: NComponents = "all"
) -> FitConfig:
    """Validate the options that an analysis function passes to the fit."""
    config = make_config(function_name, n_components, options)
    require_direct_fit(function_name, config)
    return config


def require_direct_fit(function_name: str, config: FitConfig) -> None:
    """Reject the EM fit, which has no moments of the rows and depends on `n_components`."""
    if config.missing == "em":
        raise ValueError(
            f"{function_name} does not support `missing='em'`. Use `missing='drop'`, or fill the "
            "missing values first: xpca.fit(X, k, missing='em').impute(X)."
        )


def require_centering(function_name: str, is_centered: bool) -> None:
    if not is_centered:
        raise ValueError(
            f"{function_name} is defined for centered variables, so it does not support "
            "`scale='none'`. Use `scale='center'`."
        )


def make_replicate_config(table: Table, config: FitConfig) -> FitConfig:
    """Return the configuration that fits all components of a batch of replicates of `table`."""
    method = config.method
    if method in ("auto", "iterative"):
        # An explicit method prevents an SVD of every replicate that is rank-deficient.
        is_tall = len(table.columns.indices) <= table.values.shape[0]
        method = "covariance" if is_tall or table.missing == "pairwise" else "gram"
    return config._replace(n_components="all", method=method, progress=None)


def require_covariance_method(function_name: str, config: FitConfig) -> None:
    if config.method not in ("auto", "covariance"):
        raise ValueError(
            f"{function_name} works from the covariance matrix, so `method` must be 'auto' or "
            f"'covariance'; got {config.method!r}."
        )


def require_single_matrix(function_name: str, batch_shape: tuple[int, ...]) -> None:
    if batch_shape:
        raise ValueError(
            f"{function_name} takes one matrix; got a batch of shape {tuple(batch_shape)}. "
            "Pass one batch element."
        )


def get_flipped_labels(columns: Columns, config: FitConfig) -> list[str | int]:
    """Return `config.flip` as labels, which stay valid when other columns are excluded."""
    return [columns.labels[index] for index in columns.get_variable_indices(config.flip, "flip")]


def validate_model(model: object, function_name: str) -> ModelState:
    """Return the state of `model`, which must be a valid model of one matrix."""
    if not isinstance(model, Model):
        raise TypeError(
            f"The first argument of {function_name} must be a model from xpca.fit; got "
            f"{type(model).__name__}."
        )
    state = get_state(model)
    if state.batch_shape:
        raise ValueError(
            f"{function_name} takes a model of one matrix; got batch shape {state.batch_shape}. "
            "Select one batch element with model[i]."
        )
    if not model.valid:
        raise ValueError("model.valid is False: the fit of this batch element failed.")
    return state


def validate_integer(name: str, value: object, *, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"`{name}` must be an integer; got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}; got {value}.")
    return int(value)


def validate_flag(name: str, value: object) -> bool:
    if not (isinstance(value, Integral | np.bool_) and value in (False, True)):
        raise TypeError(f"`{name}` must be True or False; got {value!r}.")
    return bool(value)


def validate_level(level: object) -> float:
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise ValueError(f"`level` must be strictly between 0 and 1, such as 0.95; got {level!r}.")
    return float(level)


def make_generator(seed: Seed) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise ValueError(
            f"`seed` must be a non-negative integer, a NumPy Generator or None; got {seed!r}."
        ) from None
