"""Plots of a fitted model on Matplotlib axes. Importing this module imports Matplotlib.

Each function draws on `ax`, or on a new figure, and returns the axes.
"""

from xpca._lib.errors import import_optional

import_optional("matplotlib", extra="cli", purpose="xpca.plot")

from xpca.plot._loadings import loadings
from xpca.plot._panel import panel
from xpca.plot._ranking import ranking
from xpca.plot._scatter import biplot, circle, scores
from xpca.plot._scree import scree

__all__ = ["biplot", "circle", "loadings", "panel", "ranking", "scores", "scree"]
