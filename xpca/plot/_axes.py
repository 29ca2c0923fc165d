"""Create and decorate axes in the style that all the plots share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from xpca.plot._text import LINE_SPACING, count_lines, get_text_properties

BLUE, ORANGE, GRAY, TEXT_COLOR = "#2a6fb0", "#b8480a", "#b9c0c8", "#3d444d"
FIGURE_WIDTH = 6.9  # inches, the text width of an A4 or letter page
POINTS_PER_INCH = 72
FONT_SIZE = 8  # of row and variable names


class AutoSizedFigure(Figure):
    """A figure of one plot, which the plot function resizes to fit its contents."""


def prepare_axes(ax: Axes | None, height: float) -> Axes:
    """Style `ax`, or the axes of a new figure that is `height` inches high."""
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=(FIGURE_WIDTH, height), layout="constrained")
    elif isinstance(ax.figure, AutoSizedFigure):
        ax.figure.set_size_inches(FIGURE_WIDTH, height)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    return ax


def compute_figure_height(row_labels: Sequence[str], padding: float) -> float:
    """Return the height in inches for equal rows that fit their label and `padding` points."""
    row_height = LINE_SPACING * FONT_SIZE * count_lines(row_labels) + padding
    return 1 + max(len(row_labels), 4) * row_height / POINTS_PER_INCH


def set_axis_label(axis: Axis, text: str) -> None:
    axis.set_label_text(text, **get_text_properties([text]))


def set_tick_labels(axis: Axis, texts: Sequence[str], start: float = 0) -> None:
    """Put one tick for each of `texts` at `start`, `start + 1` and so on."""
    positions = start + np.arange(len(texts))
    axis.set_ticks(positions, texts, fontsize=FONT_SIZE, **get_text_properties(texts))


def add_legend(ax: Axes, handles: Sequence[Any], texts: Sequence[str], title: str = "") -> None:
    """Add a legend to the right of `ax`."""
    # Matplotlib would omit labels that start with an underscore, so they are set afterward.
    legend = ax.legend(
        handles,
        ["-"] * len(handles),
        title=title or None,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize=FONT_SIZE,
        alignment="left",
    )
    legend.get_title().set(fontsize=FONT_SIZE, **get_text_properties([title]))
    for entry, text in zip(legend.get_texts(), texts, strict=True):
        entry.set(text=text, **get_text_properties([text]))


def draw_heat_map(
    ax: Axes,
    values: np.ndarray,
    *,
    annotations: Sequence[Sequence[str]],
    row_labels: Sequence[str],
    column_labels: Sequence[str],
    color_bar_label: str,
    limit: float,
) -> None:
    """Draw `values` (rows, columns) on a diverging color scale from `-limit` to `limit`."""
    mesh = ax.pcolormesh(
        values, cmap="RdBu", norm=Normalize(-limit, limit), edgecolors="white", linewidth=0.8
    )
    font_size = FONT_SIZE if values.shape[1] <= 8 else FONT_SIZE - 1.5
    for row, texts in enumerate(annotations):
        for column, text in enumerate(texts):
            color = "white" if abs(values[row, column]) > 0.6 * limit else "black"
            x, y = column + 0.5, row + 0.5
            ax.text(x, y, text, ha="center", va="center", color=color, fontsize=font_size)
    set_tick_labels(ax.yaxis, row_labels, start=0.5)
    set_tick_labels(ax.xaxis, column_labels, start=0.5)
    ax.set_ylim(len(row_labels), 0)
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)
    color_bar = ax.figure.colorbar(mesh, ax=ax, fraction=0.04, pad=0.02, aspect=30)
    assert color_bar.solids is not None
    color_bar.solids.set(rasterized=False, edgecolor="face")  # An SVG then embeds no bitmap.
    color_bar.ax.tick_params(labelsize=FONT_SIZE)
    set_axis_label(color_bar.ax.yaxis, color_bar_label)
