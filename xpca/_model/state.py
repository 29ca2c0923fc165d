"""The internal view of a model, which analysis functions, reports, plots and estimators use.

`xpca._model.model.get_state` returns it and `build_model` wraps it. Unlike the public attributes
of `Model`, its arrays are not copies: they have the stored precision and namespace, and must not
be modified. Compute with them inside ``device_context(state.output_array)``.
"""

import functools
from typing import NamedTuple

import numpy as np

from xpca._backends.devices import device_context
from xpca._backends.transfer import convert_array
from xpca._core.columns import Columns
from xpca._core.composite import Convention, compute_composite_weights, is_standardized
from xpca._core.em.imputation import Imputer, estimate_factor_model
from xpca._core.moments.column_statistics import ColumnStatistics
from xpca._core.projection import build_inverse_projection, build_projection
from xpca._core.spectrum import Spectrum
from xpca._core.value_checks import Labels
from xpca._data.group_keys import GroupKeys
from xpca._lib.array import Array, DType, Namespace, get_namespace, is_known_true, safe_sqrt
from xpca._model.projector import ProjectionBuilder, Projector
from xpca._model.solution import SelectedComponents, Solution
from xpca._model.whitening import Whiten, compute_zca_matrix, validate_whiten


def get_component_names(component_count: int) -> list[str]:
    """Return ``["PC1", "PC2", ...]``."""
    return [f"PC{index + 1}" for index in range(component_count)]


@functools.lru_cache(16)
def _get_score_columns(component_count: int) -> Columns:
    return Columns(width=component_count, header=tuple(get_component_names(component_count)))


class ModelState(NamedTuple):
    """The fields of a `Model` with m variables and k selected components.

    Attributes
    ----------
    solution : Solution
    selected : SelectedComponents
    output_template : array, optional
        An array of the caller's namespace and device, if they differ from those of `solution`.
    groups : GroupKeys, optional
        The key of each batch element, for a model from `fit_groups` or `rolling`.
    """

    solution: Solution
    selected: SelectedComponents
    output_template: Array | None = None
    groups: GroupKeys | None = None

    @property
    def spectrum(self) -> Spectrum:
        return self.solution.spectrum

    @property
    def statistics(self) -> ColumnStatistics:
        return self.solution.scaling.statistics

    @property
    def xp(self) -> Namespace:
        """The namespace of the stored arrays."""
        return get_namespace(self.selected.components)

    @property
    def dtype(self) -> DType:
        """The floating-point dtype of the fitted data and of public results."""
        return self.solution.scaling.statistics.dtype

    @property
    def output_array(self) -> Array:
        """An array with the namespace and device of public results."""
        return self.selected.components if self.output_template is None else self.output_template

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return tuple(self.selected.components.shape[:-2])

    @property
    def component_count(self) -> int:
        """k, which for a batch is the maximum over its elements."""
        return self.selected.components.shape[-2]  # type: ignore[no-any-return]

    @property
    def variable_count(self) -> int:
        return self.selected.components.shape[-1]  # type: ignore[no-any-return]

    @property
    def source_column_order(self) -> tuple[int, ...] | None:
        """The variable in each column of the fitted data, if `columns` was a permutation.

        `transform` reads an array of that width in the column order of the fitted data.
        """
        columns = self.solution.columns
        if columns.selected and len(columns.selected) == columns.width:
            return tuple(np.argsort(columns.selected).tolist())
        return None

    @property
    def components(self) -> Array:
        """The oriented unit eigenvectors, shape (..., k, m)."""
        return self.selected.components

    @property
    def score_deviations(self) -> Array:
        """The standard deviation of each score, shape (..., k, 1)."""
        return safe_sqrt(self.spectrum.values[..., : self.component_count, None])

    @property
    def loadings(self) -> Array:
        """The transpose of `Model.loadings`, shape (..., k, m)."""
        return self.components * self.score_deviations

    @property
    def whitened_components(self) -> Array:
        """The directions of unit-variance scores, (..., k, m); zero below the noise floor."""
        is_resolved = self.spectrum.is_resolved(self.component_count)
        divisor = self.xp.where(is_resolved[..., None], self.score_deviations, np.inf)
        return self.components / divisor

    def compute_composite_direction(self, convention: Convention = "textbook") -> Array:
        """Return the weight of each scaled variable in the composite score, shape (..., 1, m)."""
        directions = self.whitened_components if is_standardized(convention) else self.components
        rates = self.spectrum.rates[..., : self.component_count]
        return compute_composite_weights(directions, rates, convention)

    def export_result(self, values: Array) -> Array:
        """Copy floating-point `values` to the dtype, namespace and device of public results."""
        xp = get_namespace(values)
        dtype = xp.float32 if self.xp.finfo(self.dtype).bits == 32 else values.dtype
        return convert_array(xp.astype(values, dtype, copy=True), self.output_array)

    def mask_invalid(self, values: Array) -> Array:
        """Replace `values` (..., m) by NaN in the batch elements whose fit failed."""
        return self.xp.where(self.solution.valid[..., None], values, self.xp.nan)

    def require_groups(self) -> GroupKeys:
        """Return the group keys, or raise `ValueError` if the model has none."""
        if self.groups is None:
            raise ValueError(
                "The model has no groups. `by` and group() require a model from fit_groups or "
                "rolling."
            )
        return self.groups

    def replace_solution(self, solution: Solution) -> "ModelState":
        """Return the state of another solution, with components selected by the same rule."""
        selected = solution.select_components(self.selected.n_components)
        return self._replace(solution=solution, selected=selected)

    def build_projector(
        self,
        directions: Array,
        output_labels: Labels | None,
        build: ProjectionBuilder = build_projection,
    ) -> Projector:
        """Return a projector of rows onto `directions` (..., j, m) in the scaled variables.

        `output_labels` names the j outputs. If it is None, j is 1 and that axis is dropped.
        """
        solution, empty_columns = self.solution, None
        if solution.missing in ("drop", "pairwise"):
            with device_context(self.output_array):
                is_empty = self.statistics.is_empty
                empty_columns = None if is_known_true(~is_empty) else is_empty
        return Projector(
            build=build,
            directions=directions,
            scaling=solution.scaling,
            model_template=self.output_array,
            backend=solution.backend,
            missing=solution.missing,
            input_columns=solution.columns,
            output_labels=output_labels,
            imputer=self.build_imputer() if solution.missing == "em" else None,
            empty_columns=empty_columns,
        )

    def build_imputer(self) -> Imputer:
        """Return the model that predicts missing values from the selected components."""
        scaling = self.solution.scaling
        with device_context(self.output_array):
            return Imputer(
                estimate_factor_model(self.spectrum, self.components, scaling),
                scaling,
                self.solution.backend,
            )

    def build_score_projector(self, whiten: Whiten = False) -> Projector:
        """Return the projector of `Model.transform`."""
        validate_whiten(whiten)
        if whiten == "zca":
            with device_context(self.output_array):
                matrix = compute_zca_matrix(self.solution, self.components)
            return self.build_projector(matrix, self.solution.columns.labels)
        directions = self.components
        if whiten:
            with device_context(self.output_array):
                directions = self.whitened_components
        return self.build_projector(directions, _get_score_columns(self.component_count).labels)

    def build_composite_projector(self, convention: Convention = "textbook") -> Projector:
        """Return the projector of `Model.composite`."""
        with device_context(self.output_array):
            return self.build_projector(self.compute_composite_direction(convention), None)

    def build_inverse_projector(self, whiten: Whiten = False) -> Projector:
        """Return the projector of `Model.inverse_transform`."""
        validate_whiten(whiten)
        columns, output_order = self.solution.columns, self.source_column_order
        input_columns = _get_score_columns(self.component_count)
        if whiten == "zca":
            input_columns = Columns(width=self.variable_count, header=columns.names)
        if output_order:
            columns = columns._replace(selected=None)
        with device_context(self.output_array):
            if whiten == "zca":
                directions = compute_zca_matrix(self.solution, self.components, inverse=True)
            else:
                directions = self.loadings if whiten else self.components
        projector = self.build_projector(directions, columns.labels, build_inverse_projection)
        return projector._replace(
            # A missing score cannot be imputed, so its row gives NaN.
            missing="raise" if projector.missing == "raise" else "drop",
            input_columns=input_columns,
            output_order=output_order,
            imputer=None,
            empty_columns=None,
        )
