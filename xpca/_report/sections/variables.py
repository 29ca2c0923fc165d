"""Sections on the variables before the decomposition."""

from collections.abc import Iterator

import numpy as np

from xpca._analysis.screen_variables import Screening
from xpca._core.value_checks import format_labels
from xpca._lib.i18n import make_message
from xpca._lib.tables import DisplayLimits, DisplayTable
from xpca._report.results import MAX_MATRIX_ORDER, MAX_STANDARDIZED_SIZE
from xpca._report.sections.base import SHORT_TABLE_LIMITS, Context, Section, name_columns

MAX_STANDARDIZED_ROWS = 60  # A longer standardized matrix is shortened in text and HTML.
SCALE_FORMULAS = {
    "zscore": make_message("Z = (X - mean) / standard deviation."),
    "center": make_message("Z = X - mean."),
    "minmax": make_message("Z = (X - mean) / (maximum - minimum)."),
    "mean": make_message("Z = (X - mean) / |mean|."),
    "none": make_message("Z = X, neither centered nor scaled."),
    None: make_message("Z = (X - mean) / the given scale."),
}


def describe_scaling(context: Context) -> list[str]:
    """Define Z, the standardized variables."""
    translate = context.translate
    lines = translate.format_all([SCALE_FORMULAS[context.results.scale]])
    if context.results.flipped:
        lines.append(translate("Z is negated for an inverse indicator (a flipped variable)."))
    return lines


def build_screening(context: Context, screening: Screening) -> Section:
    translate = context.translate
    title = translate("Variable screening")
    line = translate(
        "The variable with the largest coefficient in the smallest component was removed until "
        "the smallest eigenvalue reached {:g} times the mean eigenvalue. Variables removed: {:,}. "
        "The rest of the report uses the other {:,}.",
        screening.threshold,
        len(screening.drops),
        len(screening.kept),
    )
    if not screening.drops:
        return Section(name="screening", title=title, lines=[line])
    share = translate("squared coefficient")
    table = DisplayTable(
        title=title,
        label_header=translate("variable"),
        row_labels=[str(drop.variable) for drop in screening.drops],
        columns={
            translate("smallest eigenvalue"): np.array([d.eigenvalue for d in screening.drops]),
            share: np.array([drop.share for drop in screening.drops]),
        },
        percent_columns=[share],
    )
    limits = SHORT_TABLE_LIMITS
    return Section(name="screening", title=title, lines=[line], table=table, limits=limits)


def build_descriptive(context: Context) -> Section:
    translate = context.translate
    statistics = context.results.statistics
    counts = np.broadcast_to(statistics.weight, statistics.minimum.shape)
    deviations = statistics.from_units(np.sqrt(statistics.squares / np.maximum(counts - 1, 1)))
    are_integers = np.allclose(counts, counts.round(), rtol=1e-12) and counts.max() < 2**53
    columns = {
        translate("symbol"): context.results.symbols,
        translate("count"): counts.round().astype(int) if are_integers else counts,
        translate("mean"): statistics.mean,
        translate("std. dev."): deviations,
        translate("minimum"): statistics.minimum,
        translate("maximum"): statistics.maximum,
    }
    title = translate("Descriptive statistics")
    return context.make_variable_section("descriptive", title, columns, has_units=True)


def build_standardized(context: Context) -> Section:
    translate, results = context.translate, context.results
    title, lines = translate("Standardized data"), describe_scaling(context)
    if results.standardized is None:
        reason = translate(
            "The matrix is omitted for sparse data, and above {:,} variables or {:,} values.",
            MAX_MATRIX_ORDER,
            MAX_STANDARDIZED_SIZE,
        )
        return Section(name="standardized", title=title, lines=[*lines, reason])
    table = context.make_row_table(title, name_columns(results.z_symbols, results.standardized))
    limits = context.short_limits
    if limits is None and table.row_count > MAX_STANDARDIZED_ROWS:
        limits = DisplayLimits(max_rows=10, max_columns=len(table.columns))
    return Section(name="standardized", title=title, lines=lines, table=table, limits=limits)


def build_matrices(context: Context) -> Iterator[Section]:
    """Yield the matrix that is decomposed, and then the correlation matrix if that differs."""
    translate, results = context.translate, context.results
    if results.covariance is not None:
        line = translate("The components are the eigenvectors of this covariance matrix of Z.")
        title = translate("Covariance matrix")
        yield _build_matrix(context, "covariance", title, results.covariance, [line])
    if results.correlation is not None:
        title = translate("Correlation matrix")
        yield _build_matrix(context, "correlation", title, results.correlation, [])


def _build_matrix(
    context: Context, name: str, title: str, matrix: np.ndarray, lines: list[str]
) -> Section:
    translate, symbols = context.translate, context.results.symbols
    table = DisplayTable(
        title=title,
        label_header=translate("variable"),
        row_labels=context.variable_names,
        columns={translate("symbol"): symbols, **name_columns(symbols, matrix)},
        fixed_point=name == "correlation",
        missing_text="",
    )
    limits = DisplayLimits(max_rows=9, max_columns=10) if context.has_many_variables else None
    return Section(name=name, title=title, lines=lines, table=table, limits=limits)


def build_adequacy(context: Context) -> Iterator[Section]:
    translate, adequacy = context.translate, context.results.adequacy
    title = translate("KMO and Bartlett's test")
    if adequacy is None:
        yield Section(name="kmo_bartlett", title=title, lines=[_explain_missing_adequacy(context)])
        return
    statistics = {
        translate("Kaiser-Meyer-Olkin measure of sampling adequacy"): float(adequacy.kmo),
        translate("Bartlett's test of sphericity: approx. chi-square"): float(adequacy.chi2),
        translate("Bartlett's test of sphericity: df"): int(adequacy.df),
        translate("Bartlett's test of sphericity: p-value"): float(adequacy.p_value),
    }
    table = DisplayTable(
        title=title,
        label_header=translate("statistic"),
        row_labels=list(statistics),
        columns={translate("value"): list(statistics.values())},
        fixed_point=True,
    )
    lines = [translate("Report the p-value as p < 0.001.")] if adequacy.p_value < 0.001 else []
    yield Section(name="kmo_bartlett", title=title, lines=lines, table=table)
    columns = {"KMO": adequacy.kmo_per_variable, "VIF": adequacy.vif}
    yield context.make_variable_section("adequacy", translate("KMO and VIF by variable"), columns)


def _explain_missing_adequacy(context: Context) -> str:
    translate, results = context.translate, context.results
    if results.correlation is None:
        return translate(
            "These tests and the correlation matrix are omitted for more than {:,} variables.",
            MAX_MATRIX_ORDER,
        )
    if results.dependent_features:
        return translate(
            "The tests are undefined, because these variables are constant or linearly "
            "dependent: {}.",
            format_labels(results.dependent_features),
        )
    return translate(
        "The tests are undefined, because there are too few variables or complete rows."
    )
