"""The plot of composite scores or ranks, in rank order."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from xpca._analysis.bootstrap import Bootstrap, get_ranked_labels
from xpca._analysis.rotate import Rotation
from xpca._core.composite import Convention
from xpca._core.ranking import rank_scores
from xpca._fit.options import DataLike
from xpca._lib.array import to_host
from xpca._lib.i18n import Language, Translator
from xpca._lib.tables import select_head_and_tail
from xpca._model.model import Model
from xpca.plot._axes import (
    BLUE,
    GRAY,
    ORANGE,
    TEXT_COLOR,
    compute_figure_height,
    prepare_axes,
    set_axis_label,
    set_tick_labels,
)
from xpca.plot._inputs import compute_composite, get_base_model, read_rows, validate_labels
from xpca.plot._text import wrap_label

MAX_ROW_COUNT = 60


class RankedRows(NamedTuple):
    ax: Axes
    indices: list[int]  # of the rows that are drawn
    positions: list[int]  # their y coordinates


def ranking(
    model: Model | Rotation | Bootstrap,
    X: DataLike | None = None,
    *,
    labels: Sequence[Any] | None = None,
    convention: Convention | None = None,
    ax: Axes | None = None,
    lang: Language = "en",
) -> Axes:
    """Plot composite scores in rank order, or bootstrap ranks with their intervals.

    With more than 60 rows, it shows the first 30 and the last 30.

    Parameters
    ----------
    model : Model, Rotation or Bootstrap
        A model or rotation gives bars of composite scores, and a bootstrap gives rank intervals.
    X : array of shape (n_samples, n_features), dataframe or path, optional
        The rows to score. Not needed with a bootstrap.
    labels : sequence of length n_samples, optional
        The row labels. By default, those of the file or the dataframe's index.
    convention : str, optional
        The convention of the composite score. By default, that of `model.composite`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    lang : {"en", "zh"}, default "en"
        The language of the axis labels.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the plot.
    """
    translate = Translator(lang)
    if isinstance(model, Bootstrap):
        return _draw_intervals(model, labels, ax, translate)
    rows = read_rows(get_base_model(model, "ranking"), X, labels)
    composite = compute_composite(model, rows.table, convention)
    ranked = _prepare_ranked_rows(ax, rank_scores(composite), rows.labels)
    values = composite[ranked.indices]
    ranked.ax.barh(ranked.positions, values, 0.7, color=np.where(values >= 0, BLUE, ORANGE))
    ranked.ax.axvline(0, color=TEXT_COLOR, linewidth=0.6)
    set_axis_label(ranked.ax.xaxis, translate("composite score"))
    return ranked.ax


def _draw_intervals(
    bootstrap: Bootstrap, labels: Sequence[Any] | None, ax: Axes | None, translate: Translator
) -> Axes:
    ranks = to_host(bootstrap.ranks.estimate)
    labels = get_ranked_labels(bootstrap) if labels is None else validate_labels(labels, len(ranks))
    ranked = _prepare_ranked_rows(ax, ranks, labels)
    low = to_host(bootstrap.ranks.low)[ranked.indices]
    high = to_host(bootstrap.ranks.high)[ranked.indices]
    ranked.ax.hlines(ranked.positions, low, high, BLUE, linewidth=3, alpha=0.4, capstyle="round")
    ranked.ax.plot(ranks[ranked.indices], ranked.positions, "o", color=BLUE, markersize=3.5)
    ranked.ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    set_axis_label(ranked.ax.xaxis, translate("rank, with its {:.0%} interval", bootstrap.level))
    return ranked.ax


def _prepare_ranked_rows(ax: Axes | None, ranks: np.ndarray, labels: Sequence[Any]) -> RankedRows:
    """Label the y axis with the rows in rank order. Rank 0, a row with no score, is omitted."""
    order = np.argsort(ranks, kind="stable")
    shown = select_head_and_tail(order[ranks[order] > 0], MAX_ROW_COUNT)
    texts = ["…" if row is None else f"{wrap_label(labels[row])} ({ranks[row]:,})" for row in shown]
    ax = prepare_axes(ax, compute_figure_height(texts, padding=1))
    set_tick_labels(ax.yaxis, texts)
    ax.set_ylim(max(len(shown), 1) - 0.3, -0.7)
    ax.tick_params(axis="y", length=0)
    ax.grid(axis="x", color=GRAY, linewidth=0.4)
    return RankedRows(
        ax=ax,
        indices=[row for row in shown if row is not None],
        positions=[position for position, row in enumerate(shown) if row is not None],
    )
