"""The scree plot."""

import numpy as np
from matplotlib.axes import Axes

from xpca._analysis.common.options import validate_model
from xpca._lib.array import to_host
from xpca._lib.i18n import Language, Translator
from xpca._model.model import Model
from xpca.plot._axes import BLUE, FONT_SIZE, GRAY, TEXT_COLOR, prepare_axes, set_axis_label
from xpca.plot._placement import LabelPlacer

MAX_COMPONENT_COUNT = 20


def scree(model: Model, *, ax: Axes | None = None, lang: Language = "en") -> Axes:
    """Plot the first 20 eigenvalues, with their cumulative explained variance ratios on top.

    Parameters
    ----------
    model : Model
        A model of one dataset. The bars of its kept components are blue.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    lang : {"en", "zh"}, default "en"
        The language of the axis labels.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the plot.
    """
    validate_model(model, "scree")
    translate = Translator(lang)
    eigenvalues = to_host(model.eigenvalues)[:MAX_COMPONENT_COUNT]
    cumulative_rates = to_host(model.cumulative_rate)[:MAX_COMPONENT_COUNT]
    numbers = np.arange(1, len(eigenvalues) + 1)

    ax = prepare_axes(ax, height=3.6)
    colors = [BLUE if number <= int(model.n_components) else GRAY for number in numbers]
    ax.bar(numbers, eigenvalues, 0.6, color=colors, alpha=0.55)
    ax.plot(numbers, eigenvalues, "o-", color=TEXT_COLOR, markersize=4, linewidth=1, clip_on=False)
    ax.set(xticks=numbers, ylim=(0, 1.15 * eigenvalues[0]))
    set_axis_label(ax.xaxis, translate("component"))
    set_axis_label(ax.yaxis, translate("eigenvalue"))
    top_axis = ax.secondary_xaxis("top").xaxis
    decimals = 1 if len(numbers) <= 12 else 0
    rate_texts = [f"{100 * rate:.{decimals}f}" for rate in cumulative_rates]
    top_axis.set_ticks(numbers, rate_texts, fontsize=FONT_SIZE)
    set_axis_label(top_axis, translate("cumulative explained variance (%)"))

    points = np.column_stack([numbers, eigenvalues])
    placer = LabelPlacer(ax)
    placer.add_markers(points)
    placer.add_line(points)
    for point, eigenvalue in zip(points, eigenvalues, strict=True):
        text = f"{eigenvalue:.2f}" if 0.5 < eigenvalues[0] < 100 else f"{eigenvalue:.3g}"
        placer.add_label(
            text, point, color=TEXT_COLOR, font_size=FONT_SIZE, max_distance=14, offset=(4, 12)
        )
    return ax
