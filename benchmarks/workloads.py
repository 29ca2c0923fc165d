"""Compare the time and peak memory of complete jobs with faiss, scanpy and statsmodels.

Memory is the peak increase in the resident size during one warm call, so it excludes inputs that
are already loaded. Linux with glibc only.
"""

import argparse
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import anndata
import faiss
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scanpy
import statsmodels.multivariate.pca
from sklearn.decomposition import TruncatedSVD

import xpca
import xpca.sklearn
from benchmarks.datasets import make_decaying, make_factor_data, make_sparse
from benchmarks.harness import (
    Case,
    format_milliseconds,
    format_row,
    format_shape,
    limit_shape,
    measure_resident_peak,
    print_header,
    run_case,
)

TEMPORARY_DIRECTORY = TemporaryDirectory()
EMBEDDING_SHAPE = (100_000, 384)
EMBEDDING_COMPONENT_COUNT = 32


def make_vector_column(x):
    return pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])


def reduce_with_faiss(x):
    """Return the scores and the leading eigenvalues."""
    projection = faiss.PCAMatrix(x.shape[1], EMBEDDING_COMPONENT_COUNT)
    projection.train(x)
    eigenvalues = faiss.vector_to_array(projection.eigenvalues)[:EMBEDDING_COMPONENT_COUNT]
    return projection.apply(x), eigenvalues / eigenvalues[0]


def make_embedding_case(rng):
    x = make_decaying(rng, EMBEDDING_SHAPE, "float32")

    def run_xpca():
        model = xpca.fit(x, EMBEDDING_COMPONENT_COUNT, scale="center")
        model.transform(x)
        return model.eigenvalues[:EMBEDDING_COMPONENT_COUNT] / model.eigenvalues[0]

    def run_faiss():
        _, relative_eigenvalues = reduce_with_faiss(x)
        return relative_eigenvalues

    name = f"embeddings in memory, {format_shape(*x.shape)} to {EMBEDDING_COMPONENT_COUNT}"
    return Case(name, run_xpca, {"faiss": run_faiss})


def make_parquet_embedding_case(rng):
    """Read a vector column, fit it, and write the reduced vectors with their ids."""
    x = make_decaying(rng, EMBEDDING_SHAPE, "float32")
    input_path = Path(TEMPORARY_DIRECTORY.name, "embeddings.parquet")
    output_path = input_path.with_stem("reduced")
    pq.write_table(pa.table({"id": np.arange(len(x)), "vector": make_vector_column(x)}), input_path)

    def run_xpca():
        model = xpca.fit(input_path, EMBEDDING_COMPONENT_COUNT, scale="center", columns=["vector"])
        model.transform_file(input_path, output_path, passthrough=["id"])
        return model.eigenvalues[:EMBEDDING_COMPONENT_COUNT] / model.eigenvalues[0]

    def run_faiss():
        table = pq.read_table(input_path)
        vectors = table["vector"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
        scores, relative_eigenvalues = reduce_with_faiss(vectors)
        output = pa.table({"id": table["id"], "vector": make_vector_column(scores)})
        pq.write_table(output, input_path.with_stem("reduced_by_faiss"))
        return relative_eigenvalues

    name = (
        f"embeddings, Parquet to Parquet, {format_shape(*x.shape)} to {EMBEDDING_COMPONENT_COUNT}"
    )
    return Case(name, run_xpca, {"pyarrow, faiss": run_faiss})


def make_single_cell_case(rng, k=40):
    data = anndata.AnnData(make_sparse(rng, (30_000, 2000), density=0.08, dtype="float32"))

    def run_xpca():
        model = xpca.fit(data, k, scale="center")
        data.obsm["X_pca"] = model.transform(data)
        return model.eigenvalues[:k]

    def run_scanpy():
        scanpy.pp.pca(data, k)
        return data.uns["pca"]["variance"]

    return Case(
        f"AnnData, {format_shape(*data.shape)}, 8% stored, {k} scores",
        run_xpca,
        {"scanpy": run_scanpy},
    )


def make_lsi_case(rng, k=30):
    x = make_sparse(rng, (50_000, 20_000), density=0.002)

    def fit_transform(estimator):
        estimator.fit_transform(x)
        return estimator.singular_values_

    return Case(
        f"LSI, {format_shape(*x.shape)}, 0.2% stored, {k} scores",
        partial(fit_transform, xpca.sklearn.TruncatedSVD(k)),
        {
            "scikit-learn, default": partial(fit_transform, TruncatedSVD(k, random_state=0)),
            "scikit-learn, arpack": partial(fit_transform, TruncatedSVD(k, algorithm="arpack")),
        },
    )


def make_imputation_case(rng, k=5):
    x = make_factor_data(rng, (10_000, 50), factor_count=k, noise=0.02)
    x[rng.random(x.shape) < 0.2] = np.nan

    def run_statsmodels():
        result = statsmodels.multivariate.pca.PCA(x, k, standardize=False, missing="fill-em")
        return np.where(np.isnan(x), result.projection, x)

    return Case(
        f"EM imputation, {format_shape(*x.shape)}, 20% missing, k = {k}",
        lambda: xpca.fit(x, k, scale="center", missing="em").impute(x),
        {"statsmodels": run_statsmodels},
    )


def make_normals_case(rng):
    points = rng.standard_normal(limit_shape((100_000, 20, 3))) * [1, 1, 0.01]
    points[::100, :, 2] = points[::100, :, 0] / 2  # 1% of the neighborhoods are exactly planar

    def run_numpy():
        centered = points - points.mean(axis=1, keepdims=True)
        return np.abs(np.linalg.eigh(centered.mT @ centered).eigenvectors[:, :, 0])

    return Case(
        f"surface normals, {format_shape(*points.shape)}",
        lambda: np.abs(xpca.fit(points, 3, scale="center").components[:, 2]),
        {"NumPy": run_numpy},
    )


def make_rolling_case(rng, window=252, step=5, halflife=60, k=5):
    x = make_factor_data(rng, (1250, 300), factor_count=k)
    weights = 0.5 ** (np.arange(window)[::-1] / halflife)

    def run_xpca():
        models = xpca.rolling(x, window, step, n_components=k, scale="center", halflife=halflife)
        return models.eigenvalues[:, :k]

    def run_numpy():
        covariances = (
            np.cov(x[start : start + window].T, aweights=weights)
            for start in range(0, len(x) - window + 1, step)
        )
        return [np.linalg.eigh(covariance).eigenvalues[::-1][:k] for covariance in covariances]

    name = f"rolling factors, {format_shape(*x.shape)}, window {window}, step {step}, k = {k}"
    return Case(name, run_xpca, {"NumPy": run_numpy})


CASES = {
    "embeddings": make_embedding_case,
    "parquet": make_parquet_embedding_case,
    "single-cell": make_single_cell_case,
    "lsi": make_lsi_case,
    "imputation": make_imputation_case,
    "normals": make_normals_case,
    "rolling": make_rolling_case,
}


def measure_peak_megabytes(call):
    pa.default_memory_pool().release_unused()
    return round(measure_resident_peak(call) / 1e6)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, help="default: all")
    names = parser.parse_args().cases or CASES
    print_header(
        ["Job", "Baseline"], ["xpca, ms", "Baseline, ms", "Speedup", "xpca, MB", "Baseline, MB"]
    )
    for name in names:
        case = CASES[name](np.random.default_rng(0))
        result = run_case(case, round_count=2)
        megabytes = measure_peak_megabytes(case.run_xpca)
        for baseline, seconds in result.baseline_seconds.items():
            row = format_row(
                case.name,
                baseline,
                format_milliseconds(result.seconds),
                format_milliseconds(seconds),
                f"{seconds / result.seconds:.1f}",
                megabytes,
                measure_peak_megabytes(case.baselines[baseline]),
            )
            print(row, flush=True)


if __name__ == "__main__":
    main()
