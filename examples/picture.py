"""Draw the README's figure: python examples/picture.py"""

from matplotlib.figure import Figure

import xpca
from xpca import plot

DATA_PATH = "examples/states.csv"

result = xpca.analyze(DATA_PATH, flip=["Illiteracy", "Murder"], intervals=True)
figure = Figure((12, 6.8), layout="constrained")
biplot_axes, ranking_axes = figure.subplots(1, 2, width_ratios=(2, 1))
plot.ranking(result.bootstrap, ax=ranking_axes)
plot.biplot(result.model, DATA_PATH, ax=biplot_axes)
figure.savefig("docs/states.png", dpi=100)
