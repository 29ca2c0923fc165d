"""Plots in the plane of two components: the correlation circle, the biplot and the score plot."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from matplotlib import patches
from matplotlib.axes import Axes

from xpca._analysis.common.panel import Keys
from xpca._analysis.rotate import Rotation
from xpca._fit.options import DataLike
from xpca._lib.i18n import Language, Translator
from xpca._model.model import Model
from xpca.plot import _layers as layers
from xpca.plot._axes import GRAY, ORANGE, prepare_axes, set_axis_label
from xpca.plot._inputs import (
    Plane,
    get_base_model,
    get_variable_names,
    read_keys,
    read_rows,
    select_plane,
)
from xpca.plot._layers import Canvas

PLOT_HEIGHT = 5.2  # inches
KEY_HEIGHT_PER_VARIABLE = 0.1  # inches
DEFAULT_ELLIPSE_LEVEL = 0.95
ARROW_COLOR_WITH_GROUPS = "#7a1f1f"  # distinct from every group's color


def circle(
    model: Model | Rotation,
    *,
    components: tuple[int, int] = (0, 1),
    symbols: Sequence[str] | None = None,
    ax: Axes | None = None,
    lang: Language = "en",
) -> Axes:
    """Plot the correlations of the variables with two components, in the unit circle.

    It shows the 20 variables with the longest arrows.

    Parameters
    ----------
    model : Model or Rotation
        A model of one dataset, or its rotation.
    components : tuple of two ints, default (0, 1)
        The components on the x and y axes, counted from 0. A model need not keep them.
    symbols : sequence of str of length n_features, optional
        If a variable's name is long, the arrows are labeled with these symbols and a key lists the
        names. By default X1, X2 and so on.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    lang : {"en", "zh"}, default "en"
        The language of the axis labels.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the plot.
    """
    base_model = get_base_model(model, "circle")
    translate = Translator(lang)
    plane = select_plane(model, components)
    canvas = _draw_variables(
        ax, base_model, plane, plane.get_correlations(), symbols, ORANGE, translate
    )
    canvas.ax.add_patch(patches.Circle((0, 0), 1, fill=False, color=GRAY))
    canvas.ax.update_datalim([(-1, -1), (1, 1)])
    canvas.place_labels(margin=0.06)
    return canvas.ax


def biplot(
    model: Model | Rotation,
    X: DataLike,
    *,
    groups: str | Any | None = None,
    ellipse: bool | float | None = None,
    components: tuple[int, int] = (0, 1),
    labels: Sequence[Any] | bool | None = None,
    symbols: Sequence[str] | None = None,
    ax: Axes | None = None,
    lang: Language = "en",
) -> Axes:
    """Plot the rows' scores as points and the variables' loadings as arrows.

    Both axes have the same scale and all loadings are multiplied by the same factor, so angles are
    not distorted. It shows the 20 variables with the longest arrows.

    Parameters
    ----------
    model : Model or Rotation
        A model of one dataset, or its rotation.
    X : array of shape (n_samples, n_features), dataframe or path
        The rows to score.
    groups : str or array of shape (n_samples,), optional
        Each row's group, or the name of a column of `X`. See `scores`.
    ellipse : bool or float, optional
        Whether to draw ellipses, or their level. See `scores`.
    components : tuple of two ints, default (0, 1)
        The components on the x and y axes, counted from 0. A model need not keep them.
    labels : sequence of length n_samples or bool, optional
        The row labels, or False for none. By default, those of the file or the dataframe's index.
    symbols : sequence of str of length n_features, optional
        The labels of the arrows if a variable's name is long. See `circle`.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    lang : {"en", "zh"}, default "en"
        The language of the axis labels.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the plot.
    """
    base_model = get_base_model(model, "biplot")
    translate = Translator(lang)
    plane = select_plane(model, components)
    rows = read_rows(base_model, X, labels)
    keys = None if groups is None else read_keys(base_model, X, rows, groups, "groups")
    level = _get_ellipse_level(ellipse, keys)
    points = plane.compute_scores(rows.table)

    radii = np.linalg.norm(points[layers.sample_rows(points)], axis=1)
    arrow_length = np.quantile(radii, 0.95) if radii.any() else 1.0
    tips = plane.get_loadings()
    tips *= arrow_length / (np.linalg.norm(tips, axis=1).max() or 1)
    color = ORANGE if keys is None else ARROW_COLOR_WITH_GROUPS
    canvas = _draw_variables(ax, base_model, plane, tips, symbols, color, translate)
    _draw_rows(canvas, points, rows.labels, keys, level)
    canvas.place_labels(margin=0.09)
    return canvas.ax


def scores(
    model: Model | Rotation,
    X: DataLike,
    groups: str | Any | None = None,
    *,
    ellipse: bool | float | None = None,
    components: tuple[int, int] = (0, 1),
    labels: Sequence[Any] | bool | None = None,
    ax: Axes | None = None,
    lang: Language = "en",
) -> Axes:
    """Plot the rows' scores on two components.

    With more than 2,000 rows, it shows the outermost and a random sample of the others. Means and
    ellipses use all rows.

    Parameters
    ----------
    model : Model or Rotation
        A model of one dataset, or its rotation.
    X : array of shape (n_samples, n_features), dataframe or path
        The rows to score.
    groups : str or array of shape (n_samples,), optional
        Each row's group, or the name of a column of `X`. Each group gets a color, a marker and, up
        to 60 groups, a large marker at its mean.
    ellipse : bool or float, optional
        Whether to draw the ellipse that holds 95% of a normal distribution fitted to each group,
        or another level between 0 and 1. By default, ellipses are drawn for up to 20 groups.
    components : tuple of two ints, default (0, 1)
        The components on the x and y axes, counted from 0. A model need not keep them.
    labels : sequence of length n_samples or bool, optional
        The row labels, or False for none. By default, those of the file or the dataframe's index.
        A label is omitted if there is no room for it, and of more than 60 rows only the 15
        outermost are labeled.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    lang : {"en", "zh"}, default "en"
        The language of the axis labels.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the plot.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from xpca import plot
    >>> X = np.random.default_rng(0).normal(size=(40, 3))
    >>> ax = plot.scores(xpca.fit(X, 1), X, ["a", "b"] * 20, labels=False, ax=Figure().subplots())
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['a', 'b']
    """
    base_model = get_base_model(model, "scores")
    translate = Translator(lang)
    plane = select_plane(model, components)
    rows = read_rows(base_model, X, labels)
    keys = None if groups is None else read_keys(base_model, X, rows, groups, "groups")
    level = _get_ellipse_level(ellipse, keys)
    canvas = _create_canvas(ax, plane, PLOT_HEIGHT, translate)
    _draw_rows(canvas, plane.compute_scores(rows.table), rows.labels, keys, level)
    canvas.place_labels(margin=0.06)
    return canvas.ax


def _get_ellipse_level(ellipse: bool | float | None, groups: Keys | None) -> float | None:
    if ellipse is None:
        ellipse = groups is not None and len(groups.names) <= layers.MAX_LEGEND_LENGTH
    if isinstance(ellipse, bool | np.bool_):
        return DEFAULT_ELLIPSE_LEVEL if ellipse else None
    if not (isinstance(ellipse, Real) and 0 < ellipse < 1):
        raise ValueError(f"`ellipse` must be a bool or a level between 0 and 1; got {ellipse!r}.")
    return float(ellipse)


def _create_canvas(ax: Axes | None, plane: Plane, height: float, translate: Translator) -> Canvas:
    ax = prepare_axes(ax, height)
    x_label, y_label = plane.get_axis_labels(translate)
    set_axis_label(ax.xaxis, x_label)
    set_axis_label(ax.yaxis, y_label)
    ax.axhline(0, color=GRAY, linewidth=0.6, zorder=0)
    ax.axvline(0, color=GRAY, linewidth=0.6, zorder=0)
    return Canvas(ax)


def _draw_variables(
    ax: Axes | None,
    model: Model,
    plane: Plane,
    tips: np.ndarray,
    symbols: Sequence[str] | None,
    color: str,
    translate: Translator,
) -> Canvas:
    """Create a canvas with arrows to the longest of `tips` (m, 2)."""
    if symbols is not None and len(symbols) != len(tips):
        raise ValueError(f"`symbols` must have length n_features={len(tips)}; got {len(symbols)}.")
    indices = layers.select_longest_arrows(tips)
    names = get_variable_names(model, indices, translate)
    if not layers.needs_key(names):
        canvas = _create_canvas(ax, plane, PLOT_HEIGHT, translate)
        layers.draw_arrows(canvas, tips[indices], names, color)
        return canvas
    texts = [f"X{index + 1}" if symbols is None else symbols[index] for index in indices]
    height = PLOT_HEIGHT + KEY_HEIGHT_PER_VARIABLE * len(indices)
    canvas = _create_canvas(ax, plane, height, translate)
    layers.draw_arrows(canvas, tips[indices], texts, color)
    layers.draw_key(canvas, texts, names)
    return canvas


def _draw_rows(
    canvas: Canvas,
    points: np.ndarray,
    labels: Sequence[Any],
    groups: Keys | None,
    ellipse_level: float | None,
) -> None:
    rows = layers.sample_rows(points)
    layers.draw_points(canvas, points, rows, groups)
    if groups is not None:
        layers.draw_groups(canvas, points, groups, ellipse_level)
    elif ellipse_level is not None:
        layers.draw_overall_ellipse(canvas, points, ellipse_level)
    layers.label_rows(canvas, points, rows, labels)
