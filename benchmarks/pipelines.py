"""Benchmark cases for the scikit-learn estimators, dataframes, PyTorch and JAX."""

from functools import partial, reduce

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import torch
from sklearn import decomposition

import xpca
import xpca.sklearn
from benchmarks.baselines import compute_sklearn_eigenvalues, decompose_correlation
from benchmarks.datasets import make_correlated, make_decaying
from benchmarks.harness import IS_QUICK, Case, format_shape, make_jitted_call

RNG = np.random.default_rng(2)
DATAFRAME_CONSTRUCTORS = {
    "pandas": pd.DataFrame,
    "pandas, mixed dtypes": lambda columns: pd.DataFrame(columns).astype({"x0": "Float64"}),
    "Polars": pl.DataFrame,
    "Arrow": pa.table,
}


def make_estimator_case(shape, dtype, n_components, method_name="fit_transform"):
    x = make_decaying(RNG, shape, dtype)

    def bind(estimator_class):
        fitted = estimator_class(n_components, random_state=0).fit(x)
        calls = {
            "fit": lambda: fitted.fit(x).explained_variance_,
            "fit_transform": lambda: fitted.fit_transform(x)[:100, :2],
            "transform": lambda: fitted.transform(x)[:100, :2],
        }
        return calls[method_name]

    return Case(
        f"`PCA({n_components or ''}).{method_name}`, {format_shape(*x.shape)}, {dtype}",
        bind(xpca.sklearn.PCA),
        {"scikit-learn": bind(decomposition.PCA)},
    )


def make_partial_fit_case(shape, chunk_rows):
    x = make_decaying(RNG, shape)
    row_count, column_count = x.shape
    # scikit-learn needs at least as many rows as columns in the first chunk.
    chunks = np.split(x, range(column_count, row_count, chunk_rows))

    def fit_chunks(estimator_class):
        return reduce(estimator_class.partial_fit, chunks, estimator_class()).explained_variance_

    return Case(
        f"`partial_fit`, {format_shape(*x.shape)}, {chunk_rows:,} at a time",
        partial(fit_chunks, xpca.sklearn.IncrementalPCA),
        {"IncrementalPCA": partial(fit_chunks, decomposition.IncrementalPCA)},
    )


def make_dataframe_case(shape, library):
    x = make_correlated(RNG, shape)
    columns = {f"x{index}": column.copy() for index, column in enumerate(x.T)}
    frame = DATAFRAME_CONSTRUCTORS[library](columns)
    baselines = {
        "NumPy": lambda: decompose_correlation(np, np.asarray(frame, float)).eigenvalues[::-1],
        "scikit-learn": lambda: compute_sklearn_eigenvalues(frame),
    }
    name = f"fit {format_shape(*x.shape)}, {library}"
    return Case(name, lambda: xpca.fit(frame).eigenvalues, baselines)


def sum_largest_eigenvalues(x):
    return xpca.fit(x, 2).eigenvalues[..., 0].sum()


def sum_largest_baseline_eigenvalues(xp, x):
    return decompose_correlation(xp, x).eigenvalues[..., -1].sum()


def make_torch_case(shape, mode):
    x = torch.from_numpy(make_correlated(RNG, shape, "float32"))
    if mode == "bfloat16":
        x = x.bfloat16()

    def compute_gradient(function):
        leaf = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(function(leaf), leaf)
        return gradient

    def bind(function):
        if mode == "backward":
            return partial(compute_gradient, function)
        if mode == "compile":
            backend = "aot_eager" if IS_QUICK else "inductor"
            function = torch.compile(function, fullgraph=True, backend=backend)
        return partial(function, x)

    return Case(
        f"fit {format_shape(*x.shape)}, PyTorch, {mode}",
        bind(sum_largest_eigenvalues),
        {"PyTorch": bind(lambda x: sum_largest_baseline_eigenvalues(torch, x.float()))},
    )


def make_jax_case(shape, mode):
    x = jax.numpy.asarray(make_correlated(RNG, shape, "float32"))

    def bind(function):
        if mode == "jit of grad":
            function = jax.grad(function)
        return make_jitted_call(lambda x: [function(x)], x)

    return Case(
        f"fit {format_shape(*x.shape)}, JAX, {mode}",
        bind(sum_largest_eigenvalues),
        {"JAX": bind(partial(sum_largest_baseline_eigenvalues, jax.numpy))},
    )


CASES = [
    partial(make_estimator_case, (1_500_000, 21), "float32", n_components=3),
    partial(make_estimator_case, (200_000, 100), "float64", n_components=None),
    partial(make_estimator_case, (400, 20_000), "float64", n_components=10),
    partial(make_estimator_case, (5000, 50), "float64", n_components=5),
    partial(make_estimator_case, (150, 4), "float64", n_components=2),
    partial(make_partial_fit_case, (500_000, 40), chunk_rows=5000),
    partial(make_partial_fit_case, (1000, 40), chunk_rows=1),
    *[partial(make_dataframe_case, (1_000_000, 27), name) for name in DATAFRAME_CONSTRUCTORS],
    partial(make_dataframe_case, (500, 12), "pandas"),
    partial(make_torch_case, (1_000_000, 24), "bfloat16"),
    partial(make_torch_case, (1_000_000, 24), "backward"),
    partial(make_torch_case, (1_000_000, 24), "compile"),
    partial(make_torch_case, (10_000, 50, 6), "backward"),
    partial(make_jax_case, (1_000_000, 24), "jit"),
    partial(make_jax_case, (1_000_000, 24), "jit of grad"),
]
