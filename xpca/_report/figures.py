"""The figures of a report, with their captions. Importing this module imports Matplotlib."""

import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpca import plot
from xpca._analysis.common.panel import Keys
from xpca._analysis.rotate import Rotation
from xpca._lib.i18n import Translator
from xpca._model.model import Model, get_state
from xpca._report.formats import GENERATOR
from xpca._report.results import Results, Scoring
from xpca._report.sections.ranking import get_cluster_keys
from xpca.plot._axes import AutoSizedFigure
from xpca.plot._layers import MAX_LABELED_ROW_COUNT, MAX_LEGEND_LENGTH

PNG_DPI = 300
# SVG text stays text, so that it can be edited and a browser can supply the font.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": GENERATOR, "font.size": 9}
METADATA = {
    "png": {"Software": GENERATOR},
    "svg": {"Creator": GENERATOR, "Date": None, "Format": None, "Type": None},
}


class FigureSpec(NamedTuple):
    name: str  # the stem of its file names
    section: str  # where the HTML report shows it
    caption: str
    draw: Callable[..., Any]  # a plot function that still needs `ax` and `lang`


def list_figures(results: Results, translate: Translator) -> list[FigureSpec]:
    caption = translate("Scree plot. The bars of the kept components are blue.")
    figures = [FigureSpec("scree", "eigenvalues", caption, partial(plot.scree, results.model))]
    for scoring in results.scorings:
        source = results.rotation if scoring.is_rotated else results.model
        assert source is not None
        figures += _iter_scoring_figures(results, source, scoring, translate)
    if results.clusters is not None and _can_plot_plane(results, results.model):
        caption = translate("Scores by k-means cluster.")
        keys = get_cluster_keys(results.clusters, translate("cluster"))
        draw = partial(plot.scores, results.model, ellipse=False, **_get_row_options(results, keys))
        figures.append(FigureSpec("clusters", "clusters", caption, draw))
    return figures


def render_figure(spec: FigureSpec, translate: Translator, formats: list[str]) -> dict[str, bytes]:
    """Draw a figure once, and return its contents in each of `formats`, "png" or "svg"."""
    from matplotlib import style

    contents = {}
    with style.context(["default", STYLE]), warnings.catch_warnings():
        # `FontWarning` reports a missing font once, where Matplotlib reports every glyph.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = AutoSizedFigure(layout="constrained")
        spec.draw(ax=figure.subplots(), lang=translate.language)
        for name in formats:
            buffer = io.BytesIO()
            figure.savefig(buffer, format=name, dpi=PNG_DPI, metadata=METADATA[name])
            contents[name] = buffer.getvalue()
    return contents


def _iter_scoring_figures(
    results: Results, source: Model | Rotation, scoring: Scoring, translate: Translator
) -> Iterator[FigureSpec]:
    def make_spec(name: str, section: str, caption: str, draw: Callable[..., Any]) -> FigureSpec:
        if scoring.is_rotated:
            caption = translate("After rotation: {}", caption)
        section = section if section == "groups" else scoring.prefix + section
        return FigureSpec(scoring.prefix + name, section, caption, draw)

    caption = translate("Loadings of the variables on the kept components.")
    yield make_spec("loadings", "loadings", caption, partial(plot.loadings, source))
    caption, draw = _get_ranking_plot(results, source, scoring, translate)
    yield make_spec("ranking", "ranking", caption, draw)

    if results.panel is not None:
        caption = translate(
            "Composite scores (color) and ranks within each {!r} (numbers).",
            results.panel.periods.title,
        )
        draw = partial(
            plot.panel,
            source,
            results.table,
            results.panel.entities,
            results.panel.periods,
            convention=scoring.convention,
        )
        yield make_spec("panel", "panel_ranks", caption, draw)

    if not _can_plot_plane(results, source):
        return
    caption = translate("Correlations of the variables with two components.")
    components, symbols = results.options.plot_indices, results.symbols
    draw = partial(plot.circle, source, components=components, symbols=symbols)
    yield make_spec("circle", "loadings", caption, draw)

    row_options = _get_row_options(results, results.groups)
    section = "ranking" if results.groups is None or scoring.is_rotated else "groups"
    caption = _describe_score_plot(results, translate)
    yield make_spec("scores", section, caption, partial(plot.scores, source, **row_options))
    caption = translate(
        "Biplot of scores (points) and loadings (arrows, multiplied by a common factor)."
    )
    draw = partial(plot.biplot, source, symbols=symbols, **row_options)
    yield make_spec("biplot", section, caption, draw)


def _get_ranking_plot(
    results: Results, source: Model | Rotation, scoring: Scoring, translate: Translator
) -> tuple[str, Callable[..., Any]]:
    """Return the caption and the function of the ranking plot."""
    table, labels, periods = results.table, results.labels, results.periods
    caption = translate("Composite scores, with ranks in parentheses.")
    if periods is not None:
        rows = np.flatnonzero(periods.codes == len(periods.names) - 1)
        table = table._replace(values=table.values[rows], weights=None, row_labels=())
        labels = [labels[row] for row in rows]
        caption = translate(
            "Composite scores for {} = {}, with ranks in parentheses.",
            periods.title,
            periods.names[-1],
        )
    elif results.bootstrap is not None and not scoring.is_rotated:
        caption = translate("Ranks and their bootstrap intervals.")
        return caption, partial(plot.ranking, results.bootstrap, labels=labels)
    draw = partial(plot.ranking, source, table, labels=labels, convention=scoring.convention)
    return caption, draw


def _describe_score_plot(results: Results, translate: Translator) -> str:
    groups = results.groups
    if groups is None or len(groups.names) > MAX_LABELED_ROW_COUNT:
        return translate("Scores of the rows on two components.")
    if len(groups.names) > MAX_LEGEND_LENGTH:
        return translate("Scores by {!r}. Large markers are group means.", groups.title)
    return translate(
        "Scores by {!r}. Large markers are group means, and each ellipse holds 95% of a normal "
        "distribution fitted to its group.",
        groups.title,
    )


def _get_row_options(results: Results, groups: Keys | None) -> dict[str, Any]:
    """Return the arguments that the score plot and the biplot share."""
    # Row numbers only clutter a plot of groups.
    has_labels = results.options.plot_labels and bool(results.key_names or groups is None)
    return {
        "X": results.table,
        "groups": groups,
        "components": results.options.plot_indices,
        "labels": results.labels if has_labels else False,
    }


def _can_plot_plane(results: Results, source: Model | Rotation) -> bool:
    if isinstance(source, Rotation):
        available_count = len(source.variances)
    else:
        available_count = min(get_state(source).spectrum.vectors.shape[0], len(source.eigenvalues))
    return max(results.options.plot_indices) < available_count
