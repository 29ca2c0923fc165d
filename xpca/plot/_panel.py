"""The entity-by-period heat map of a panel."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from xpca._analysis.common.panel import build_panel, rank_within_groups
from xpca._analysis.rotate import Rotation
from xpca._core.composite import Convention
from xpca._fit.options import DataLike
from xpca._lib.i18n import Language, Translator
from xpca._lib.tables import get_display_width, select_head_and_tail
from xpca._model.model import Model
from xpca.plot._axes import compute_figure_height, draw_heat_map, prepare_axes
from xpca.plot._inputs import compute_composite, get_base_model, read_keys, read_rows
from xpca.plot._text import wrap_label

MAX_ENTITY_COUNT = 60
MAX_PERIOD_COUNT = 30
MAX_HEADER_WIDTH = 56  # display columns of period labels that fit side by side


def panel(
    model: Model | Rotation,
    X: DataLike,
    entities: str | Any,
    periods: str | Any,
    *,
    convention: Convention | None = None,
    ax: Axes | None = None,
    lang: Language = "en",
) -> Axes:
    """Plot an entity-by-period heat map of composite scores, with the rank within each period.

    Entities are ordered by their mean score. It shows the last 30 periods and, with more than 60
    entities, the first 30 and the last 30.

    Parameters
    ----------
    model : Model or Rotation
        A model fitted to the pooled rows of all periods, or its rotation.
    X : array of shape (n_samples, n_features), dataframe or path
        The rows to score, at most one for each entity and period.
    entities, periods : str or array of shape (n_samples,)
        Each row's entity, such as a province, and its period, such as a year. A string names a
        column of `X`.
    convention : str, optional
        The convention of the composite score. By default, that of `model.composite`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    lang : {"en", "zh"}, default "en"
        The language of the color bar's label.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the plot.
    """
    base_model = get_base_model(model, "panel")
    translate = Translator(lang)
    rows = read_rows(base_model, X)
    entity_keys = read_keys(base_model, X, rows, entities, "entities")
    period_keys = read_keys(base_model, X, rows, periods, "periods")
    layout = build_panel(entity_keys, period_keys)
    if layout is None:
        raise ValueError(
            "`entities` and `periods` must identify each row once, and fill most of their table."
        )
    composite = compute_composite(model, rows.table, convention)
    scores = layout.pivot(composite, np.nan)
    ranks = layout.pivot(rank_within_groups(composite, period_keys.codes), 0)

    shown = select_head_and_tail(layout.sort_entities(composite), MAX_ENTITY_COUNT)
    period_labels = [wrap_label(name, 20) for name in period_keys.names[-MAX_PERIOD_COUNT:]]
    values = np.full((len(shown), len(period_labels)), np.nan)
    annotations: list[list[str]] = [[] for _ in shown]
    for position, entity in enumerate(shown):
        if entity is not None:
            values[position] = scores[entity, -MAX_PERIOD_COUNT:]
            annotations[position] = [str(rank or "") for rank in ranks[entity, -MAX_PERIOD_COUNT:]]
    names = ["…" if entity is None else wrap_label(entity_keys.names[entity]) for entity in shown]

    ax = prepare_axes(ax, compute_figure_height(names, padding=3))
    draw_heat_map(
        ax,
        values,
        annotations=annotations,
        row_labels=names,
        column_labels=period_labels,
        color_bar_label=translate("composite score"),
        limit=float(np.nanmax(np.abs(values), initial=0)) or 1.0,
    )
    if sum(get_display_width(label) + 1 for label in period_labels) > MAX_HEADER_WIDTH:
        ax.tick_params(axis="x", labelrotation=90)
    return ax
