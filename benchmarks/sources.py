"""Benchmark cases for streams, and for large, sparse, weighted or incomplete matrices."""

import json
import subprocess
import sys
from functools import partial, reduce
from pathlib import Path
from tempfile import TemporaryDirectory

import dask.array as da
import numpy as np
import pandas as pd
from dask_ml.decomposition import PCA as DaskPCA
from sklearn.decomposition import PCA, IncrementalPCA

import xpca
from benchmarks.baselines import decompose_correlation
from benchmarks.datasets import make_correlated, make_decaying, make_sparse
from benchmarks.harness import Case, format_shape

RNG = np.random.default_rng(1)
TEMPORARY_DIRECTORY = TemporaryDirectory()
POLARS_SCRIPT = """
import sys, numpy as np, polars as pl
x = pl.read_csv(sys.argv[1]).to_numpy()
print(np.linalg.eigh(np.corrcoef(x.T)).eigenvalues[::-1].tolist())
"""


def make_top_k_case(shape, dtype, k, density=None):
    """scikit-learn selects its solver: randomized for dense input, ARPACK for sparse input."""
    if density is None:
        x = make_decaying(RNG, shape, dtype)
        description = dtype
    else:
        x = make_sparse(RNG, shape, density, dtype)
        description = f"{dtype}, {density:.2%} stored"
    return Case(
        f"fit {format_shape(*x.shape)}, {description}, k = {k}",
        lambda: xpca.fit(x, k, scale="center").eigenvalues[:k],
        {"scikit-learn": lambda: PCA(k, random_state=0).fit(x).explained_variance_},
    )


def make_weighted_case(shape):
    x = make_correlated(RNG, shape)
    counts = RNG.integers(1, 5, len(x))
    return Case(
        f"covariance {format_shape(*x.shape)}, weighted",
        lambda: xpca.covariance(x, sample_weight=counts),
        {"NumPy": lambda: np.cov(x.T, fweights=counts)},
    )


def make_missing_values_case(shape, missing):
    x = make_correlated(RNG, shape)
    x[RNG.random(x.shape) < 0.01] = np.nan
    baselines_by_policy = {
        "drop": {"NumPy": lambda: np.corrcoef(x[~np.isnan(x).any(axis=1)].T)},
        "mean": {"NumPy": lambda: np.corrcoef(np.where(np.isnan(x), np.nanmean(x, axis=0), x).T)},
        "pairwise": {"pandas": pd.DataFrame(x).corr},
    }
    return Case(
        f'correlation {format_shape(*x.shape)}, 1% missing, "{missing}"',
        lambda: xpca.correlation(x, missing=missing),
        baselines_by_policy[missing],
    )


def make_generator_case(shape, chunk_rows):
    x = make_correlated(RNG, shape)

    def iter_chunks():
        return (x[start : start + chunk_rows] for start in range(0, len(x), chunk_rows))

    def run_sklearn():
        estimator = reduce(IncrementalPCA.partial_fit, iter_chunks(), IncrementalPCA())
        return estimator.explained_variance_

    return Case(
        f"fit {format_shape(*x.shape)}, a generator of {chunk_rows:,} rows",
        lambda: xpca.fit(iter_chunks(), scale="center").eigenvalues,
        {"IncrementalPCA": run_sklearn},
    )


def make_dask_case(shape, block_count):
    values = make_correlated(RNG, shape)
    x = da.from_array(values, chunks=(len(values) // block_count, -1)).persist()
    return Case(
        f"fit {format_shape(*x.shape)}, {block_count} Dask blocks",
        lambda: xpca.fit(x, scale="center").eigenvalues,
        {"dask-ml": lambda: DaskPCA(svd_solver="tsqr").fit(x).explained_variance_},
    )


def make_parquet_case(shape):
    path = Path(TEMPORARY_DIRECTORY.name, "data.parquet")
    frame = pd.DataFrame(make_correlated(RNG, shape)).add_prefix("x")
    frame.to_parquet(path)

    def run_pandas():
        return decompose_correlation(np, pd.read_parquet(path).to_numpy()).eigenvalues[::-1]

    return Case(
        f"fit {format_shape(*frame.shape)}, a Parquet file",
        lambda: xpca.fit(path).eigenvalues,
        {"pandas, NumPy": run_pandas},
    )


def make_command_case(shape):
    """Both implementations start a process, read a CSV file and compute its eigenvalues."""
    data_path = Path(TEMPORARY_DIRECTORY.name, "data.csv")
    model_path = data_path.with_suffix(".npz")
    frame = pd.DataFrame(make_correlated(RNG, shape)).add_prefix("x")
    frame.to_csv(data_path, index=False)

    def run_xpca():
        command = [sys.executable, "-m", "xpca", "fit", data_path, "-o", model_path]
        subprocess.run(command, capture_output=True, check=True)
        return xpca.load(model_path).eigenvalues

    def run_polars():
        return json.loads(subprocess.check_output([sys.executable, "-c", POLARS_SCRIPT, data_path]))

    name = f"`xpca fit`, {format_shape(*frame.shape)} in CSV, a new process"
    return Case(name, run_xpca, {"Polars, NumPy": run_polars})


STREAM_CASES = [
    partial(make_generator_case, (1_500_000, 24), chunk_rows=50_000),
    partial(make_generator_case, (200_000, 24), chunk_rows=500),
    partial(make_dask_case, (1_500_000, 24), block_count=12),
    partial(make_parquet_case, (1_500_000, 24)),
    partial(make_command_case, (50, 7)),
    partial(make_command_case, (500_000, 24)),
]
SHAPE_CASES = [
    partial(make_top_k_case, (300, 150_000), "float32", k=10),
    partial(make_top_k_case, (12_000, 5000), "float32", k=25),
    partial(make_top_k_case, (150_000, 30_000), "float64", k=20, density=0.0015),
    partial(make_top_k_case, (8000, 3000), "float64", k=5),
    partial(make_weighted_case, (1_000_000, 24)),
    partial(make_missing_values_case, (1_000_000, 24), "drop"),
    partial(make_missing_values_case, (1_000_000, 24), "mean"),
    partial(make_missing_values_case, (1_000_000, 24), "pairwise"),
]
