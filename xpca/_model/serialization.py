"""Save and load a model's state. Every release reads every earlier format version."""

from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from xpca._backends.devices import device_context
from xpca._backends.dispatch import BACKENDS
from xpca._core.columns import Columns
from xpca._core.components.count import NComponents, validate_n_components
from xpca._core.components.sign import CONTINUOUS, SIGNS
from xpca._core.moments.column_statistics import ColumnStatistics
from xpca._core.moments.moments import Moments
from xpca._core.moments.pairwise import PairwiseMoments
from xpca._core.scaling import Scaling
from xpca._core.spectrum import Plan, Spectrum
from xpca._core.weights import MISSING_POLICIES
from xpca._data.files.base import annotate_read_errors
from xpca._data.group_keys import GroupKeys
from xpca._lib.array import get_diagonal, to_host
from xpca._lib.paths import PathLike, atomic_write, expand_path
from xpca._model.archive import Archive, Arrays, read_archive, write_archive
from xpca._model.saved_groups import decode_groups, encode_groups
from xpca._model.schema import (
    ARRAY_KEYS,
    COMPACT_ARRAY_KEYS,
    METADATA_KEYS,
    PLAN_KEYS,
    ArrayKey,
    get_field,
)
from xpca._model.solution import SelectedComponents, Solution
from xpca._model.state import ModelState

MAX_DIMENSION = 2**63  # exclusive bound on the number of rows or columns


def save_state(state: ModelState, path: PathLike, *, compact: bool = False) -> None:
    """Write a model file atomically."""
    with atomic_write(path) as file:
        write_state(file, state, compact=compact)


def write_state(file: BinaryIO, state: ModelState, *, compact: bool = False) -> None:
    """Write a model to an open file, in the oldest format version that can represent it."""
    with device_context(state.output_array):
        arrays = _collect_arrays(state, compact)
    metadata = {name: get_field(state, field) for name, field in METADATA_KEYS.items()}
    if (moments := state.solution.moments) is not None:
        # With missing="pairwise", the statistics of the scaling can have a larger row count.
        metadata["rows"] = moments._statistics.row_count
    elif isinstance(state.statistics.n, int):  # scale="none" also raises the row count
        metadata["rows"] = state.statistics.n
    plan = state.solution.plan
    metadata["plan"] = {name: getattr(plan, field) for name, field in PLAN_KEYS.items()}
    if state.groups is not None:
        metadata["groups"] = encode_groups(state.groups)
    if compact:
        metadata["compact"] = True
    if not state.solution.scaling.is_centered:
        metadata["uncentered"] = True
    version = _get_required_version(metadata)
    write_archive(file, Archive(version=version, metadata=metadata, arrays=arrays))


def load_state(path: PathLike) -> ModelState:
    """Read and validate a model file."""
    file = expand_path(path)
    with annotate_read_errors(file):
        return _restore_state(read_archive(file))


def _get_required_version(metadata: dict[str, Any]) -> int:
    if "compact" in metadata or "uncentered" in metadata or metadata["missing"] == "em":
        return 3
    if "groups" in metadata or metadata["sign"] == CONTINUOUS:
        return 2
    return 1


def _collect_arrays(state: ModelState, compact: bool) -> Arrays:
    arrays = {}
    for name, key in (COMPACT_ARRAY_KEYS if compact else ARRAY_KEYS).items():
        value = get_field(state, key.field)
        if name == "counts" and isinstance(value, int):
            value = np.full(state.batch_shape, value)
        # An int weight equals the row count, which is in the metadata.
        if value is not None and not isinstance(value, int):
            array = to_host(value)
            arrays[name] = array if array.dtype in key.dtypes else array.astype(key.dtypes[0])
    if compact:
        # Replace the zero padding of a batch by eigenvectors, which `select` may need.
        k = state.component_count
        vectors = to_host(state.spectrum.vectors[..., :k, :])
        components = np.where(_get_padding_mask(arrays, k), vectors, arrays["components"])
        arrays["components"] = components.astype(arrays["min"].dtype)
    return arrays


def _get_padding_mask(arrays: Arrays, component_count: int) -> np.ndarray:
    """Return a mask (..., k, 1) of the components beyond the count of each valid batch element."""
    is_padding = np.arange(component_count) >= arrays["counts"][..., None]
    return (is_padding & arrays["valid"][..., None])[..., None]


def _restore_state(archive: Archive) -> ModelState:
    metadata, arrays = archive.metadata, archive.arrays
    is_compact = metadata.get("compact") is True
    keys = COMPACT_ARRAY_KEYS if is_compact else ARRAY_KEYS
    arrays = {name: array for name, array in arrays.items() if name in keys}
    sizes = _validate_arrays(arrays, keys)
    _validate_metadata(metadata, sizes)
    if is_compact:
        vectors = arrays["components"].astype(np.float64, copy=False)
        is_padding = _get_padding_mask(arrays, sizes["k"])
        arrays["eigenvectors"] = vectors
        arrays["components"] = np.where(is_padding, 0.0, vectors) if is_padding.any() else vectors

    statistics = ColumnStatistics(
        n=arrays.get("weight", metadata["rows"]),
        row_count=metadata["rows"],
        shift=arrays["origin"],
        offset=arrays["offset"],
        unit=arrays.get("unit"),
        squares=arrays["squares"],
        minimum=arrays["min"],
        maximum=arrays["max"],
    )
    columns = _restore_columns(metadata, sizes["m"])
    solution = Solution(
        spectrum=Spectrum(
            values=arrays["eigenvalues"],
            vectors=arrays["eigenvectors"],
            variances=arrays["variances"],
            total=arrays["total_variance"],
            rounding=arrays["rounding"],
            solver_error=arrays["solver_error"],
        ),
        scaling=Scaling(
            statistics=statistics._replace(row_count=max(metadata["rows"], metadata["rank"] + 1)),
            divisor=arrays["divisor"],
            gain=arrays["gain"],
            is_centered=metadata.get("uncentered") is not True,
        ),
        moments=_restore_moments(arrays, statistics, columns, metadata["missing"]),
        valid=arrays["valid"],
        columns=columns,
        plan=_restore_plan(metadata),
        sign=metadata["sign"],
        backend=metadata["backend"],
        missing=metadata["missing"],
    )
    n_components = _restore_n_components(metadata, sizes)
    counts_vary = arrays["counts"].ndim > 0 and not isinstance(n_components, int)
    selected = SelectedComponents(
        n_components=n_components,
        components=arrays["components"],
        counts=arrays["counts"] if counts_vary else sizes["k"],
    )
    groups = _restore_groups(metadata, arrays["valid"].shape)
    return ModelState(solution=solution, selected=selected, groups=groups)


def _restore_moments(
    arrays: Arrays, statistics: ColumnStatistics, columns: Columns, missing: Any
) -> Moments | None:
    scatter, pairs = arrays.get("scatter"), None
    if scatter is None:
        if "present" not in arrays:
            return None
        try:
            pairs = PairwiseMoments(
                weight=arrays["pair_weight"],
                offset=arrays["pair_offset"],
                squares=arrays["pair_squares"],
                products=arrays["pair_products"],
            )
        except KeyError as error:
            raise ValueError(f"The file is corrupt: it has no array {error}.") from None
        statistics = statistics._replace(
            squares=get_diagonal(pairs.squares), column_weight=arrays["present"]
        )
    return Moments(
        _statistics=statistics, _scatter=scatter, _columns=columns, _pairs=pairs, _missing=missing
    )


def _restore_columns(metadata: dict[str, Any], variable_count: int) -> Columns:
    width, header, selected = (
        metadata.get("width", 0),
        metadata.get("header"),
        metadata.get("picked"),
    )
    _require(type(width) is int and variable_count <= width < MAX_DIMENSION, "width")
    if header is not None:
        _require(_is_list_of(header, str) and len(header) == width, "header")
        header = tuple(header)
    if selected is None:
        _require(width == variable_count, "picked")
    else:
        _require(_is_list_of(selected, int), "picked")
        _require(all(0 <= index < width for index in selected), "picked")
        _require(len(selected) == len(set(selected)) == variable_count, "picked")
        selected = tuple(selected)
    return Columns(width=width, header=header, selected=selected)


def _restore_plan(metadata: dict[str, Any]) -> Plan:
    plan = metadata.get("plan", {})
    _require(isinstance(plan, dict) and plan.keys() == PLAN_KEYS.keys(), "plan")
    return Plan(**{field: plan[name] for name, field in PLAN_KEYS.items()})


def _restore_n_components(metadata: dict[str, Any], sizes: dict[str, int]) -> NComponents:
    try:
        return validate_n_components(metadata.get("n_components"), sizes["r"] + 1, sizes["m"])
    except (TypeError, ValueError):
        raise _make_invalid_key_error("n_components") from None


def _restore_groups(metadata: dict[str, Any], batch_shape: tuple[int, ...]) -> GroupKeys | None:
    if metadata.get("groups") is None:
        return None
    groups = decode_groups(metadata["groups"])
    shapes = set() if groups is None else {level.shape for level in groups.levels}
    _require(len(batch_shape) == 1 and shapes == {batch_shape}, "groups")
    return groups


def _validate_arrays(arrays: Arrays, keys: Mapping[str, ArrayKey]) -> dict[str, int]:
    """Check the dtype, shape and values of every array, and return the size of each named axis."""
    for name, key in keys.items():
        if name not in arrays and not key.is_optional:
            raise ValueError(f"The file is corrupt: it has no array {name!r}.")
    valid = arrays["valid"]
    _require(valid.dtype == np.bool_, "valid")
    sizes: dict[str, int] = {}
    for name, array in arrays.items():
        key = keys[name]
        _require(array.dtype in key.dtypes and array.ndim == valid.ndim + len(key.axes), name)
        _require(array.shape[: valid.ndim] == valid.shape, name)
        for axis, size in zip(key.axes, array.shape[valid.ndim :], strict=True):
            _require(sizes.setdefault(axis, size) == size, name)
        if name not in ("min", "max"):  # the extremes of a published matrix are NaN
            is_finite = np.isfinite(array).all(axis=tuple(range(valid.ndim, array.ndim)))
            _require(bool((is_finite | ~valid).all()), name)
    _require(arrays["min"].dtype == arrays["max"].dtype, "max")
    _require(0 < sizes["k"] <= sizes.get("v", sizes["k"]) <= sizes["r"] <= sizes["m"], "components")
    _require(bool(((arrays["counts"] >= 0) & (arrays["counts"] <= sizes["k"])).all()), "counts")
    return sizes


def _validate_metadata(metadata: dict[str, Any], sizes: dict[str, int]) -> None:
    row_count, rank = metadata.get("rows"), metadata.get("rank")
    _require(type(row_count) is int and 1 < row_count < MAX_DIMENSION, "rows")
    _require(type(rank) is int and sizes["r"] <= rank <= sizes["m"], "rank")
    _require(metadata.get("sign") in (*SIGNS, CONTINUOUS), "sign")
    _require(metadata.get("missing") in MISSING_POLICIES, "missing")
    _require(metadata.get("backend") in BACKENDS, "backend")


def _is_list_of(value: Any, item_type: type) -> bool:
    return isinstance(value, list) and all(type(item) is item_type for item in value)


def _require(condition: bool, key: str) -> None:
    if not condition:
        raise _make_invalid_key_error(key)


def _make_invalid_key_error(key: str) -> ValueError:
    return ValueError(f"The file is corrupt: the value of {key!r} is invalid.")
