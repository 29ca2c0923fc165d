"""Conventions for combining component scores into one composite score."""

from typing import Literal, get_args

from xpca._lib.array import Array, get_namespace
from xpca._lib.validation import validate_choice

type Convention = Literal["textbook", "rescaled", "standardized", "standardized-rescaled"]
CONVENTIONS = get_args(Convention.__value__)


def validate_convention(convention: Convention) -> None:
    validate_choice("convention", convention, CONVENTIONS)


def is_standardized(convention: Convention) -> bool:
    """Validate `convention`, and return whether it combines scores of unit variance."""
    validate_convention(convention)
    return convention.startswith("standardized")


def compute_composite_weights(directions: Array, rates: Array, convention: Convention) -> Array:
    """Return the sum (..., 1, m) of `directions` (..., k, m), weighted by `rates` (..., k)."""
    xp, rates = get_namespace(directions), rates[..., None]
    if convention.endswith("rescaled"):
        # Batch elements with fewer components are padded with zero directions.
        kept_rates = xp.where(xp.any(directions != 0, axis=-1, keepdims=True), rates, 0.0)
        rates = rates / xp.sum(kept_rates, axis=-2, keepdims=True)
    return xp.sum(directions * rates, axis=-2, keepdims=True)
