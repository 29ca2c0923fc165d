"""Plot the speedup of each benchmark case against the time of its fastest baseline."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

SUITES_BY_PANEL = {
    "fit, correlation": ["tall", "fit", "layouts", "correlation"],
    "batches, eigh": ["batched", "batches", "eigh"],
    "scores, standardize": ["scores", "transform", "inverse_transform", "ranking", "standardize"],
    "streams, pipelines, analysis": ["sources", "shapes", "pipelines", "analysis"],
    "estimator": ["estimator-fit", "estimator-transform", "estimator-fit_transform"],
    "without numba": ["no-numba"],
}


def save_chart(results_by_suite, path):
    figure = Figure(figsize=(10, 6), layout="constrained")
    panels = figure.subplots(2, 3, sharex=True, sharey=True)
    for ax, (title, suites) in zip(panels.flat, SUITES_BY_PANEL.items(), strict=True):
        results = [result for suite in suites for result in results_by_suite.get(suite, ())]
        ax.scatter(
            [result.fastest_baseline_seconds * 1e3 for result in results],
            [result.speedup for result in results],
            s=16,
            c=["#0072b2" if result.speedup >= 1 else "#d55e00" for result in results],
        )
        ax.axhline(1, color="0.3", linewidth=0.8)
        ax.set(title=title, xscale="log", yscale="log")
        ax.grid(color="0.92")
        ax.set_axisbelow(True)
        for axis in ax.xaxis, ax.yaxis:
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    figure.supxlabel("Time of the fastest baseline, ms")
    figure.supylabel("Speedup of xpca")
    figure.savefig(path, dpi=100)
