"""Arrange the results of an analysis as sections, in one language."""

from collections.abc import Iterator

from xpca._lib.i18n import Translator
from xpca._report.diagnostics import find_cautions
from xpca._report.results import Results
from xpca._report.sections import components, ranking, variables
from xpca._report.sections.base import Context, Section

__all__ = ["Section", "build_ranking_sections", "build_sections"]


def build_sections(results: Results, translate: Translator) -> list[Section]:
    """Return every section of the report, in the order of the textbook's steps."""
    return list(_iter_sections(Context(results, translate)))


def build_ranking_sections(results: Results, translate: Translator) -> list[Section]:
    """Return the ranking and, after a rotation, the rotated ranking."""
    context = Context(results, translate)
    return [ranking.build_ranking(context, scoring) for scoring in results.scorings]


def _iter_sections(context: Context) -> Iterator[Section]:
    results, translate = context.results, context.translate
    yield Section(name="data", title=translate("Data"), lines=translate.format_all(results.notes))
    if results.groups is not None:
        yield ranking.build_groups(context, results.groups)
    if results.screening is not None:
        yield variables.build_screening(context, results.screening)
    yield variables.build_descriptive(context)
    yield variables.build_standardized(context)
    yield from variables.build_matrices(context)
    yield from variables.build_adequacy(context)
    yield components.build_eigenvalues(context)
    yield components.build_total_variance(context)
    yield from components.build_component_matrices(context)
    for scoring in results.scorings:
        if scoring.is_rotated and results.rotation is not None:
            yield from components.build_rotation(context, results.rotation)
        yield ranking.build_formulas(context, scoring)
        yield ranking.build_weights(context, scoring)
        if results.panel is not None:
            yield from ranking.build_panel_tables(context, scoring, results.panel)
        yield ranking.build_ranking(context, scoring)
    if results.clusters is not None:
        yield ranking.build_clusters(context, results.clusters)
    if results.regression is not None:
        yield ranking.build_regression(context, results.regression)
    if cautions := find_cautions(results):
        title = translate("Cautions")
        yield Section(name="cautions", title=title, lines=translate.format_all(cautions))
