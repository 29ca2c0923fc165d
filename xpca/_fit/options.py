"""The options of `fit`: their types, their defaults, and the checks that need no data."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any, NamedTuple, TypedDict

from xpca._backends.devices import Device, validate_device
from xpca._backends.dispatch import BACKENDS, Backend
from xpca._core.columns import ColumnKeys
from xpca._core.components.count import NComponents, validate_n_components
from xpca._core.components.sign import Sign, validate_sign
from xpca._core.eigen import Solver, validate_solver
from xpca._core.moments.moments import Moments
from xpca._core.moments.uncentered import validate_uncentered_missing
from xpca._core.scaling import SCALES, Scale, is_uncentered
from xpca._core.weights import Missing, validate_missing
from xpca._data.types import RowsLike, SupportsShape
from xpca._fit.method_selection import METHODS, Method
from xpca._lib.progress import Progress, validate_progress
from xpca._lib.validation import validate_choice

type DataLike = RowsLike | Moments
type WeightsLike = SupportsShape | Iterable[float] | str | None


class MomentsOptions(TypedDict, total=False):
    """The keyword arguments of `xpca.moments`."""

    columns: ColumnKeys | None
    sample_weight: WeightsLike
    missing: Missing
    backend: Backend
    device: Device
    progress: Progress


class FitOptions(MomentsOptions, total=False):
    """The keyword-only arguments of `xpca.fit`."""

    scale: Scale
    flip: ColumnKeys | None
    sign: Sign
    method: Method
    solver: Solver


class FitConfig(NamedTuple):
    """All arguments of `xpca.fit` except the data. `validate_config` checks and normalizes them."""

    n_components: NComponents = 0.85
    columns: ColumnKeys | None = None
    scale: Scale = "zscore"
    flip: Any = ()  # `ColumnKeys` after validation, which replaces None
    sign: Sign = "sum"
    sample_weight: Any = None
    missing: Missing = "raise"
    method: Method = "auto"
    solver: Solver = "auto"
    backend: Backend = "auto"
    device: Device = None
    progress: Progress = None
    # Internal, for estimators. They discard the unselected eigenpairs, and have already imported
    # `scipy.linalg`, so the partial eigensolvers are worthwhile for smaller matrices.
    selected_only: bool = False


def make_config(
    function_name: str, n_components: NComponents, options: Mapping[str, Any]
) -> FitConfig:
    """Return the validated configuration for the `FitOptions` that `function_name` received."""
    known = FitOptions.__annotations__
    for name in options:
        if name not in known:
            raise TypeError(
                f"{function_name} has no option {name!r}. It passes these to fit: "
                f"{', '.join(known)}."
            )
    return validate_config(FitConfig(n_components, **options))


def validate_config(config: FitConfig) -> FitConfig:
    """Check everything that does not depend on the data, so that no input is consumed in vain."""
    _validate_n_components(config.n_components)
    if isinstance(config.scale, str):
        validate_choice("scale", config.scale, SCALES)
    validate_sign(config.sign)
    validate_missing(config.missing)
    if is_uncentered(config.scale):
        validate_uncentered_missing(config.missing)
    validate_choice("method", config.method, METHODS)
    validate_solver(config.solver)
    validate_choice("backend", config.backend, BACKENDS)
    if config.device is not None:
        validate_device(config.device)
    validate_progress(config.progress)
    if config.columns is not None:
        config = config._replace(columns=_validate_keys("columns", config.columns))
    if not (isinstance(config.flip, tuple) and not config.flip):
        flip = () if config.flip is None else _validate_keys("flip", config.flip)
        config = config._replace(flip=flip)
    return config


def _validate_n_components(n_components: Any) -> None:
    if isinstance(n_components, (int, Integral)) and not isinstance(n_components, bool):
        if int(n_components) < 1:
            raise ValueError(f"`n_components` must be at least 1; got {n_components}.")
    elif isinstance(n_components, str | float) or not hasattr(n_components, "shape"):
        validate_n_components(n_components, None, sys.maxsize)


def _validate_keys(option_name: str, keys: Any) -> ColumnKeys:
    """Check the types of column keys, and return them in a form that can be read repeatedly."""
    if isinstance(keys, Iterator):
        keys = list(keys)
    if not hasattr(keys, "shape"):
        is_collection = isinstance(keys, Iterable) and not isinstance(keys, str | Mapping)
        for key in keys if is_collection else [keys]:
            if not (isinstance(key, str | Integral) or hasattr(key, "shape")):
                received = "a mapping" if isinstance(key, Mapping) else repr(key)
                raise TypeError(
                    f"`{option_name}` must contain column names or indices; got {received}."
                )
    return keys  # type: ignore[no-any-return]
