"""Sections on the components and their rotation."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from xpca._analysis.rotate import Rotation
from xpca._lib.i18n import make_message
from xpca._lib.tables import HEADER_SEPARATOR, DisplayLimits, DisplayTable
from xpca._model.model import Model, get_state
from xpca._report.sections.base import Context, Section, name_columns

ROTATION_NAMES = {
    "varimax": make_message("varimax"),
    "quartimax": make_message("quartimax"),
    "promax": make_message("promax"),
    "oblimin": make_message("oblimin"),
}
OBLIQUE_ROTATIONS = "promax", "oblimin"
MAX_LISTED_COMPONENTS = 20  # in text and HTML, if there are many variables


def build_eigenvalues(context: Context) -> Section:
    translate, model = context.translate, context.results.model
    count = len(model.eigenvalues)
    rates = _get_rate_columns(context, model)
    columns = {
        translate("eigenvalue"): model.eigenvalues,
        **rates,
        translate("kept"): np.arange(count) < context.component_count,
    }
    lines = [
        translate(
            "Components kept: {}, with a cumulative explained variance ratio (cumulative "
            "contribution rate) of {:.2%}.",
            context.component_count,
            model.cumulative_rate[context.component_count - 1],
        )
    ]
    reversals = context.results.options.reversals
    reversed_names = [context.component_names[index] for index in reversals.unrotated]
    reversed_names += [context.rotated_names[index] for index in reversals.rotated]
    if reversed_names:
        lines.append(translate("Signs reversed on request: {}.", ", ".join(reversed_names)))
    names = translate.get_component_names(count)
    title = translate("Eigenvalues")
    return _make_section(context, "eigenvalues", title, names, columns, list(rates), lines)


def build_total_variance(context: Context) -> Section:
    """Build the table of SPSS: the initial, extracted and rotated variances side by side."""
    translate, model, rotation = context.translate, context.results.model, context.results.rotation
    count, kept_count = len(model.eigenvalues), context.component_count
    columns: dict[str, np.ndarray] = {}
    percent_columns: list[str] = []

    def add_columns(group: str, variances: np.ndarray, source: Model | Rotation) -> None:
        parts = {
            translate("total"): variances,
            translate("% of variance"): source.contribution_rate[: len(variances)],
            translate("cumulative %"): source.cumulative_rate[: len(variances)],
        }
        for name, values in parts.items():
            header = f"{group}{HEADER_SEPARATOR}{name}"
            columns[header] = np.pad(values, (0, count - len(values)), constant_values=np.nan)
            if values is not variances:
                percent_columns.append(header)

    add_columns(translate("Initial eigenvalues"), model.eigenvalues, model)
    add_columns(translate("Extraction sums of squares"), model.eigenvalues[:kept_count], model)
    lines = []
    if rotation is not None:
        add_columns(translate("Rotation sums of squares"), rotation.variances, rotation)
        if rotation.method in OBLIQUE_ROTATIONS:
            lines = [
                translate(
                    "The rotated components are correlated. Their variances are sums of pattern "
                    "times structure loadings, which add up to the extracted variance."
                )
            ]
    title, numbers = translate("Total variance explained"), range(1, count + 1)
    return _make_section(context, "total_variance", title, numbers, columns, percent_columns, lines)


def build_component_matrices(context: Context) -> Iterator[Section]:
    translate, model, names = context.translate, context.results.model, context.component_names
    columns = name_columns(names, model.components.T)
    yield context.make_variable_section("eigenvectors", translate("Eigenvectors"), columns)

    columns = name_columns(names, model.loadings) | {translate("communality"): model.communalities}
    lines = [translate("Loading (component matrix) = eigenvector * sqrt(eigenvalue).")]
    yield context.make_variable_section("loadings", translate("Loadings"), columns, lines)

    if not context.is_dimensionless:  # For z-scores, these equal the loadings.
        title = translate("Variable-component correlations")
        columns = name_columns(names, model.correlations)
        yield context.make_variable_section("variable_correlations", title, columns)

    columns = name_columns(names, get_state(model).whitened_components.T)
    lines = [
        translate(
            "Coefficient = eigenvector / sqrt(eigenvalue). Applied to Z, these give scores with "
            "variance 1."
        )
    ]
    title = translate("Score coefficients")
    yield context.make_variable_section("score_coefficients", title, columns, lines)


def build_rotation(context: Context, rotation: Rotation) -> Iterator[Section]:
    translate, names = context.translate, context.rotated_names
    lines = [translate("Rotation: {}, with Kaiser normalization.", ROTATION_NAMES[rotation.method])]
    title, columns = translate("Rotated loadings"), name_columns(names, rotation.loadings)
    yield context.make_variable_section("rotated_loadings", title, columns, lines)

    rates = _get_rate_columns(context, rotation)
    columns, lines = {translate("variance"): rotation.variances, **rates}, []
    if rotation.method in OBLIQUE_ROTATIONS:
        columns |= name_columns(names, rotation.component_correlations)
        lines = [translate("The last columns are the correlations between the components.")]
    title = translate("Rotated variances")
    yield _make_section(context, "rotated_variances", title, names, columns, list(rates), lines)

    title = translate("Rotated score coefficients")
    columns = name_columns(names, rotation.score_coefficients)
    lines = [translate("Applied to Z, these give rotated scores with variance 1.")]
    yield context.make_variable_section("rotated_score_coefficients", title, columns, lines)


def _get_rate_columns(context: Context, source: Model | Rotation) -> dict[str, np.ndarray]:
    translate = context.translate
    return {
        translate("contribution rate"): source.contribution_rate,
        translate("cumulative rate"): source.cumulative_rate,
    }


def _make_section(
    context: Context,
    name: str,
    title: str,
    row_labels: Sequence[Any],
    columns: Mapping[str, Any],
    percent_columns: Sequence[str],
    lines: Sequence[str],
) -> Section:
    """Create a section whose table has one row for each component."""
    translate = context.translate
    table = DisplayTable(
        title=title,
        label_header=translate("component"),
        row_labels=row_labels,
        columns=columns,
        percent_columns=percent_columns,
        fixed_point=context.is_dimensionless,
        missing_text="",
        has_two_level_header=name == "total_variance",
    )
    limits = DisplayLimits(max_rows=MAX_LISTED_COMPONENTS) if context.has_many_variables else None
    return Section(name=name, title=title, lines=lines, table=table, limits=limits)
