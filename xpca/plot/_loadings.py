"""The heat map of loadings."""

import numpy as np
from matplotlib.axes import Axes

from xpca._analysis.rotate import Rotation
from xpca._lib.array import to_host
from xpca._lib.i18n import Language, Translator
from xpca._model.model import Model
from xpca.plot._axes import compute_figure_height, draw_heat_map, prepare_axes
from xpca.plot._inputs import get_base_model, get_component_name, get_variable_names
from xpca.plot._text import wrap_label

MAX_COMPONENT_COUNT = 12
MAX_VARIABLE_COUNT = 40


def loadings(model: Model | Rotation, *, ax: Axes | None = None, lang: Language = "en") -> Axes:
    """Plot a heat map of the loadings, with a color bar.

    It shows the first 12 components, and the 40 variables with the largest loadings on them.

    Parameters
    ----------
    model : Model or Rotation
        A model of one dataset, or its rotation.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, those of a new figure.
    lang : {"en", "zh"}, default "en"
        The language of the axis labels.

    Returns
    -------
    matplotlib.axes.Axes
        The axes of the plot.
    """
    base_model = get_base_model(model, "loadings")
    translate = Translator(lang)
    values = to_host(model.loadings)[:, :MAX_COMPONENT_COUNT]
    by_norm = np.argsort(-np.linalg.norm(values, axis=1), kind="stable")
    indices = np.sort(by_norm[:MAX_VARIABLE_COUNT])
    values = values[indices]
    names = [wrap_label(name) for name in get_variable_names(base_model, indices, translate)]

    limit = float(np.abs(values).max())
    number_format = "z.2f" if 0.1 < limit < 100 else ".2g"
    ax = prepare_axes(ax, compute_figure_height(names, padding=6))
    draw_heat_map(
        ax,
        values,
        annotations=[[format(value, number_format) for value in row] for row in values],
        row_labels=names,
        column_labels=[
            get_component_name(model, index, translate) for index in range(values.shape[1])
        ],
        color_bar_label=translate("loading"),
        limit=1.0 if 0.5 < limit < 1 else limit,  # Correlations get their natural range.
    )
    return ax
