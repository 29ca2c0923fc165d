"""Validate the arguments of the plot functions, and convert them to NumPy."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from xpca._analysis.common.options import validate_model
from xpca._analysis.common.panel import Keys, encode_keys
from xpca._analysis.common.result import get_row_labels
from xpca._analysis.rotate import Rotation
from xpca._core.composite import Convention
from xpca._data.materialize import MaterializedData, materialize_for_scoring
from xpca._data.table import Table
from xpca._fit.options import DataLike
from xpca._lib.array import to_host
from xpca._lib.i18n import Translator
from xpca._model.model import Model, get_state


class Rows(NamedTuple):
    table: Table
    labels: Sequence[Any]


class Plane(NamedTuple):
    """Two components of a model or rotation, as the x and y axes of a plot."""

    # For each axis, a result that has the component. A kept component comes from the caller's
    # model, since `Model.select` would reset a reversed sign.
    sources: list[Model | Rotation]
    indices: list[int]

    def get_axis_labels(self, translate: Translator) -> list[str]:
        return [
            f"{get_component_name(source, index, translate)} "
            f"({to_host(source.contribution_rate)[index]:.1%})"
            for source, index in zip(self.sources, self.indices, strict=True)
        ]

    def get_loadings(self) -> np.ndarray:
        return self._stack_columns([source.loadings for source in self.sources])

    def get_correlations(self) -> np.ndarray:
        return self._stack_columns([_get_correlations(source) for source in self.sources])

    def compute_scores(self, table: Table) -> np.ndarray:
        return self._stack_columns([source.transform(table) for source in self.sources])

    def _stack_columns(self, matrices: list[Any]) -> np.ndarray:
        pairs = zip(matrices, self.indices, strict=True)
        return np.column_stack([to_host(matrix)[:, index] for matrix, index in pairs]).astype(float)


def get_base_model(model: Model | Rotation, function_name: str) -> Model:
    """Return `model`, or the model that it rotates, after checking that it is of one dataset."""
    base_model = model.model if isinstance(model, Rotation) else model
    validate_model(base_model, function_name)
    return base_model


def get_component_name(model: Model | Rotation, index: int, translate: Translator) -> str:
    return f"RC{index + 1}" if isinstance(model, Rotation) else translate("PC{}", index + 1)


def get_variable_names(model: Model, indices: np.ndarray, translate: Translator) -> list[str]:
    """Return the names of the variables at `indices`, marking those that are flipped."""
    names = get_state(model).solution.columns.labels
    is_flipped = to_host(get_state(model).solution.scaling.gain) < 0
    return [
        translate("{} (flipped)", names[index]) if is_flipped[index] else str(names[index])
        for index in indices.tolist()
    ]


def select_plane(model: Model | Rotation, components: tuple[int, int]) -> Plane:
    """Check `components`. Those of a model need not be among the ones that it keeps."""
    count = model.contribution_rate.shape[0]
    indices = list(components) if np.iterable(components) else []
    is_in_range = all(isinstance(index, Integral) and 0 <= index < count for index in indices)
    if len(indices) != 2 or not is_in_range or indices[0] == indices[1]:
        raise ValueError(
            f"`components` must be two different indices from 0 to {count - 1}; got {components!r}."
        )
    if isinstance(model, Rotation) or max(indices) < int(model.n_components):
        return Plane(sources=[model, model], indices=indices)
    extended = model.select(int(max(indices)) + 1)
    sources: list[Model | Rotation] = [
        model if index < int(model.n_components) else extended for index in indices
    ]
    return Plane(sources=sources, indices=indices)


def _get_correlations(model: Model | Rotation) -> np.ndarray:
    if isinstance(model, Rotation):
        inverse = np.linalg.inv(to_host(model.rotation_matrix))
        return np.asarray(to_host(model.model.correlations) @ inverse.T)
    return to_host(model.correlations)


def compute_composite(
    model: Model | Rotation, table: Table, convention: Convention | None
) -> np.ndarray:
    if convention is None:  # A model and a rotation have different defaults.
        return to_host(model.composite(table))
    return to_host(model.composite(table, convention))


def read_rows(model: Model, X: DataLike | None, labels: Any = None) -> Rows:
    """Read the rows to plot. `labels` is None or True for the data's own, or False for none."""
    if X is None:
        raise TypeError("`X`, the rows to score, is required with a model or rotation.")
    table = _materialize(model, X).table.without_wrapper()
    if labels is None or labels is True:
        return Rows(table=table, labels=get_row_labels(table))
    if labels is False:
        return Rows(table=table, labels=())
    return Rows(table=table, labels=validate_labels(labels, table.values.shape[0]))


def validate_labels(labels: Any, row_count: int) -> Sequence[Any]:
    if isinstance(labels, str) or not hasattr(labels, "__len__"):
        raise TypeError(f"`labels` must be a sequence with one label per row; got {labels!r}.")
    if len(labels) != row_count:
        raise ValueError(f"`labels` must have length n_samples={row_count}; got {len(labels)}.")
    return labels if isinstance(labels, list) else list(labels)


def read_keys(model: Model, X: DataLike, rows: Rows, keys: Any, argument_name: str) -> Keys:
    """Encode `keys`, which is one value for each row or the name of a column of `X`."""
    if isinstance(keys, Keys):
        return keys
    name = getattr(keys, "name", None)
    if isinstance(keys, str):
        try:
            name, (keys,) = keys, _materialize(model, X, by=keys).key_columns
        except ValueError as error:
            raise ValueError(str(error).replace("`by`", f"`{argument_name}`")) from None
    title = name if isinstance(name, str) else ""
    return encode_keys(keys, rows.table.values.shape[0], argument_name, title)


def _materialize(model: Model, X: DataLike, by: str | None = None) -> MaterializedData:
    solution = get_state(model).solution
    return materialize_for_scoring(X, solution.columns, solution.missing, "xpca.plot", by)
