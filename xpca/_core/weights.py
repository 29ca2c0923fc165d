"""Validation of `sample_weight` and `missing`."""

import math
from typing import Any, Literal, get_args

import array_api_compat as compat
import numpy as np

from xpca._backends.contract import Weights
from xpca._backends.transfer import as_kernel_array, convert_array
from xpca._core.value_checks import RowLocator
from xpca._lib.array import Array, cast, get_namespace, get_widest_float, is_numpy, to_host
from xpca._lib.tracing import is_traced
from xpca._lib.validation import validate_choice

type Missing = Literal["raise", "drop", "pairwise", "mean", "em"]
MISSING_POLICIES: tuple[Missing, ...] = get_args(Missing.__value__)
NAN_POLICIES: dict[Missing, Literal["propagate", "drop", "omit"]] = {
    "raise": "propagate",
    "drop": "drop",
    "pairwise": "omit",
    "mean": "omit",
    "em": "omit",
}


def validate_missing(missing: Missing) -> None:
    validate_choice("missing", missing, MISSING_POLICIES)


def as_weight_array(sample_weight: Any) -> Array:
    """Return `sample_weight` as an array of real numbers, in its own namespace."""
    if hasattr(sample_weight, "filled"):  # a masked array
        sample_weight = sample_weight.astype(float).filled(np.nan)
    weights = sample_weight if compat.is_array_api_obj(sample_weight) else np.asarray(sample_weight)
    if not get_namespace(weights).isdtype(weights.dtype, ("bool", "integral", "real floating")):
        raise TypeError(f"`sample_weight` must contain real numbers; got dtype {weights.dtype}.")
    return weights


def check_weight_shape(shape: tuple[int, ...], row_shape: tuple[int, ...]) -> None:
    """Raise `ValueError` unless `shape` is `row_shape`, (..., n), or just (n,)."""
    if shape in (row_shape, row_shape[-1:]):
        return
    expected = f"{row_shape[-1:]} or {row_shape}" if len(row_shape) > 1 else f"{row_shape}"
    raise ValueError(
        f"`sample_weight` must have one weight for each row, shape {expected}; got shape {shape}."
    )


def prepare_weights(
    x: Array, values: Array | None, missing: Missing, locate_row: RowLocator
) -> Weights:
    """Validate the weights `values`, and move them to the device of `x`. Synchronizes a GPU."""
    nan_policy = NAN_POLICIES[missing]
    if values is None:
        return Weights(nan_policy=nan_policy)
    values = convert_array(as_kernel_array(values, "auto") if is_numpy(x) else values, x)
    xp, values = get_namespace(x), cast(values, get_widest_float(x))
    if is_traced(values):  # an invalid weight makes the total NaN, which clears `valid`
        is_valid = (values >= 0) & (values < math.inf)
        return Weights(xp.where(is_valid, values, xp.nan), nan_policy=nan_policy)
    minimum, maximum = to_host(xp.stack([xp.min(values), xp.max(values)])).tolist()
    if not 0 <= minimum <= maximum < math.inf:
        raise _make_invalid_weight_error(to_host(values), locate_row)
    # A power of 4 has an exact square root, so normalizing the weights adds no rounding error.
    _, binary_exponent = math.frexp(maximum)
    factor = 4.0 ** -max(-500, (binary_exponent + 1) // 2)
    return Weights(values, factor=factor, nan_policy=nan_policy)


def _make_invalid_weight_error(weights: np.ndarray, locate_row: RowLocator) -> ValueError:
    index = np.argwhere(~(np.isfinite(weights) & (weights >= 0)))[0].tolist()
    location = locate_row(index[-1])
    if weights.ndim > 1:
        location += f" of batch element {index[:-1]}"
    return ValueError(
        f"`sample_weight`: the weight of {location} is {weights[tuple(index)]:g}. Weights are "
        "frequencies, so they must be finite and not negative."
    )
