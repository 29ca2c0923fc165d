"""Benchmark cases for the analysis functions."""

from functools import partial

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import xpca
from benchmarks.baselines import compute_sklearn_eigenvalues, decompose_correlation
from benchmarks.datasets import make_correlated, make_factor_data
from benchmarks.harness import Case, format_shape

RNG = np.random.default_rng(2)
MAX_NUMPY_WINDOW = 500  # the NumPy baseline copies every window


def make_rolling_case(shape, window, missing="raise"):
    x = make_correlated(RNG, shape)
    row_count, column_count = x.shape
    window = min(window, row_count // 2)
    windows = np.lib.stride_tricks.sliding_window_view(x, window, axis=0).mT

    def run_pandas():
        stacked = pd.DataFrame(x).rolling(window).corr().to_numpy()
        matrices = stacked.reshape(row_count, column_count, column_count)
        return np.linalg.eigh(matrices[window - 1 :]).eigenvalues

    baselines = {"pandas": run_pandas}
    if window < MAX_NUMPY_WINDOW:
        baselines["NumPy"] = lambda: decompose_correlation(np, windows).eigenvalues
    suffix = "" if missing == "raise" else f', "{missing}"'
    return Case(
        f"rolling {window:,} of {format_shape(*x.shape)}{suffix}",
        lambda: xpca.rolling(x, window, missing=missing).eigenvalues[:, ::-1],
        baselines,
    )


def make_groups_case(shape, mean_group_size):
    x = make_correlated(RNG, shape)
    row_count, column_count = x.shape
    group_count = max(2, row_count // mean_group_size)
    keys = (group_count * RNG.random(row_count) ** 2).astype(int)

    def run_numpy():
        groups = np.split(x[np.argsort(keys)], np.cumsum(np.bincount(keys))[:-1])
        return np.linalg.eigh([np.corrcoef(group.T) for group in groups]).eigenvalues

    def run_pandas():
        stacked = pd.DataFrame(x).groupby(keys).corr().to_numpy()
        return np.linalg.eigh(stacked.reshape(-1, column_count, column_count)).eigenvalues

    return Case(
        f"{group_count:,} uneven groups of {format_shape(*x.shape)}",
        lambda: xpca.fit_groups(x, keys).eigenvalues[:, ::-1],
        {"NumPy": run_numpy, "pandas": run_pandas},
    )


def make_bootstrap_case(shape, resample_count):
    """The baselines only decompose each resample; xpca also aligns components and ranks rows."""
    x = make_factor_data(RNG, shape)

    def run_baseline(compute_largest_eigenvalue):
        resamples = np.random.default_rng(0).integers(0, len(x), (resample_count, len(x)))
        eigenvalues = [compute_largest_eigenvalue(x[indices]) for indices in resamples]
        return np.quantile(eigenvalues, [0.025, 0.975])

    def run_xpca():
        interval = xpca.bootstrap(x, 3, n_resamples=resample_count).eigenvalues
        return interval.low[0], interval.high[0]

    baselines = {
        "scikit-learn": partial(run_baseline, lambda x: compute_sklearn_eigenvalues(x, 3)[0]),
        "NumPy": partial(run_baseline, lambda x: decompose_correlation(np, x).eigenvalues[-1]),
    }
    name = f"bootstrap {format_shape(*x.shape)}, {resample_count:,} resamples"
    # xpca widens the baselines' percentile interval to correct for the bias of the eigenvalue.
    return Case(name, run_xpca, baselines, tolerance=0.05)


def make_regression_case(shape, k):
    x = make_factor_data(RNG, shape)
    row_count, column_count = x.shape
    folds = RNG.permutation(row_count) % 10
    y = x @ RNG.standard_normal(column_count) + RNG.standard_normal(row_count)
    test_rows = x[:9]
    pipeline = make_pipeline(StandardScaler(), PCA(), LinearRegression())

    def run_grid_search():
        grid = {"pca__n_components": range(1, column_count + 1)}
        return GridSearchCV(pipeline, grid, cv=PredefinedSplit(folds)).fit(x, y).predict(test_rows)

    def run_sklearn():
        return pipeline.set_params(pca__n_components=k).fit(x, y).predict(test_rows)

    def run_numpy():
        mean = x.mean(axis=0)
        centered = x - mean
        scatter = centered.T @ centered
        norms = np.sqrt(scatter.diagonal())
        eigenvalues, eigenvectors = np.linalg.eigh(scatter / np.outer(norms, norms))
        weights = eigenvectors[:, -k:] / norms[:, None]
        coefficients = weights @ (y @ centered @ weights / eigenvalues[-k:])
        return (test_rows - mean) @ coefficients + y.mean()

    if k == "cv":
        baselines = {"scikit-learn": run_grid_search}
    else:
        baselines = {"scikit-learn": run_sklearn, "NumPy": run_numpy}
    name = f"pcr {format_shape(*x.shape)}, k = {k}"
    return Case(name, lambda: xpca.pcr(x, y, k, folds=folds).predict(test_rows), baselines)


def make_parallel_analysis_case(shape, simulation_count):
    x = make_factor_data(RNG, shape)

    def run_numpy():
        eigenvalues = [
            decompose_correlation(np, RNG.standard_normal(x.shape)).eigenvalues
            for _ in range(simulation_count)
        ]
        return np.quantile(eigenvalues, 0.95, axis=0)[::-1]

    return Case(
        f"parallel analysis {format_shape(*x.shape)}, {simulation_count} simulations",
        lambda: xpca.parallel_analysis(x, n_simulations=simulation_count).thresholds,
        {"NumPy": run_numpy},
    )


def make_outliers_case(shape):
    x = make_factor_data(RNG, shape)
    model = xpca.fit(x, 3)
    mean, scale, components = model.mean, model.scale, model.components
    inverse_eigenvalues = 1 / model.eigenvalues[:3]

    def run_numpy():
        residuals = (x - mean) / scale
        scores = residuals @ components.T
        residuals -= scores @ components
        return scores**2 @ inverse_eigenvalues, np.einsum("ij,ij->i", residuals, residuals)

    def run_xpca():
        result = xpca.outliers(model, x)
        return result.t2, result.spe

    return Case(f"outliers {format_shape(*x.shape)}", run_xpca, {"NumPy": run_numpy})


def make_cluster_case(shape, cluster_count):
    x = make_factor_data(RNG, shape)
    centers = 2 * RNG.standard_normal((cluster_count, x.shape[1]))
    x += centers[RNG.integers(0, cluster_count, len(x))]
    model = xpca.fit(x, 3)
    estimator = KMeans(cluster_count, n_init=10, random_state=0)
    return Case(
        f"{cluster_count} clusters of {format_shape(*x.shape)}",
        lambda: xpca.cluster(model, x, cluster_count).inertia,
        {"scikit-learn": lambda: estimator.fit(model.transform(x)).inertia_},
    )


def make_screening_case(shape, factor_count):
    x = make_factor_data(RNG, shape, factor_count)

    def run_numpy():
        correlation = np.corrcoef(x.T)
        kept = list(range(len(correlation)))
        while True:
            eigenvalues, eigenvectors = np.linalg.eigh(correlation[np.ix_(kept, kept)])
            if eigenvalues[0] >= 0.7:
                return kept
            kept.pop(np.argmax(np.abs(eigenvectors[:, 0])))

    name = f"screening {format_shape(*x.shape)}"
    return Case(name, lambda: xpca.screen_variables(x).kept, {"NumPy": run_numpy})


CASES = [
    partial(make_rolling_case, (60_000, 6), window=120),
    partial(make_rolling_case, (60_000, 6), window=120, missing="drop"),
    partial(make_rolling_case, (30_000, 20), window=5000),
    partial(make_groups_case, (1_500_000, 12), mean_group_size=500),
    partial(make_bootstrap_case, (500, 10), resample_count=2000),
    partial(make_bootstrap_case, (20_000, 30), resample_count=200),
    partial(make_regression_case, (500_000, 40), k=3),
    partial(make_regression_case, (20_000, 15), k="cv"),
    partial(make_parallel_analysis_case, (5000, 30), simulation_count=500),
    partial(make_outliers_case, (1_000_000, 24)),
    partial(make_cluster_case, (500_000, 12), cluster_count=6),
    partial(make_cluster_case, (500, 12), cluster_count=6),
    partial(make_screening_case, (500_000, 40), factor_count=10),
    partial(make_screening_case, (2000, 200), factor_count=50),
]
