"""Benchmark cases on arrays. The baselines run in NumPy, in PyTorch, and in JAX under jit."""

from functools import partial
from unittest import mock

import jax
import numpy as np
import torch

import xpca
from benchmarks import baselines
from benchmarks.datasets import make_correlated
from benchmarks.harness import Case, format_shape, make_jitted_call
from xpca._backends import dispatch

jax.config.update("jax_enable_x64", True)
RNG = np.random.default_rng(1)
LAYOUT_SUFFIXES = {"C": "", "F": ", column-major", "strided": ", strided"}


def make_input(shape, dtype, layout="C"):
    if np.dtype(dtype).kind == "f":
        x = make_correlated(RNG, shape, dtype)
    else:
        x = (make_correlated(RNG, shape, "float32") * 16 + 100).clip(0, 255).astype(dtype)
    if layout == "strided":
        return np.repeat(x, 2, axis=-1)[..., ::2]
    return np.asarray(x, order=layout)


def make_baselines(function, x, *constants):
    """Bind ``function(xp, x, *constants)`` to each library. Its first output is compared.

    The copy of `x` to JAX is not timed. The conversion of integers to floats is.
    """

    def run(xp, x, constants):
        floats = x if "float" in str(x.dtype) else xp.asarray(x, dtype=xp.float64)
        return function(xp, floats, *constants)

    tensor = torch.from_numpy(x)
    constant_tensors = [torch.from_numpy(constant) for constant in constants]
    return {
        "NumPy": lambda: run(np, x, constants)[0],
        "JAX": make_jitted_call(lambda x: run(jax.numpy, x, constants), jax.numpy.asarray(x)),
        "PyTorch": lambda: run(torch, tensor, constant_tensors)[0],
    }


def format_name(operation, x, layout="C"):
    return f"{operation} {format_shape(*x.shape)}, {x.dtype}{LAYOUT_SUFFIXES[layout]}"


def make_fit_case(shape, dtype, layout="C", include_sklearn=False):
    x = make_input(shape, dtype, layout)
    is_wide = x.shape[-2] <= x.shape[-1]
    decompose = baselines.decompose_gram if is_wide else baselines.decompose_correlation
    calls = make_baselines(decompose, x)
    if include_sklearn:
        calls["scikit-learn"] = lambda: baselines.compute_sklearn_eigenvalues(x)[::-1]
    return Case(format_name("fit", x, layout), lambda: xpca.fit(x).eigenvalues[..., ::-1], calls)


def make_case_without_numba(make_case):
    case = make_case()
    run_xpca = mock.patch.object(dispatch, "NUMBA_MIN_SIZE", np.inf)(case.run_xpca)
    return case._replace(name=f"{case.name}, no numba", run_xpca=run_xpca)


def make_eigh_case(matrix_count, order, dtype):
    x = make_correlated(RNG, (matrix_count, 2 * order, order), dtype)
    matrices = x.mT @ x
    calls = make_baselines(lambda xp, matrices: xp.linalg.eigh(matrices), matrices)
    return Case(format_name("eigh", matrices), lambda: xpca.eigh(matrices)[0], calls)


def make_correlation_case(shape, dtype, layout="C"):
    x = make_input(shape, dtype, layout)
    calls = make_baselines(lambda xp, x: [baselines.compute_correlation(xp, x)], x)
    return Case(format_name("correlation", x, layout), lambda: xpca.correlation(x), calls)


def make_standardize_case(shape, dtype, layout="C"):
    x = make_input(shape, dtype, layout)
    calls = make_baselines(lambda xp, x: [baselines.compute_zscores(xp, x)], x)
    return Case(format_name("standardize", x, layout), lambda: xpca.standardize(x), calls)


def fit_model(x, n_components=3):
    return xpca.fit(x, min(n_components, x.shape[-2] - 1, x.shape[-1]))


def make_transform_case(shape, dtype, layout="C", n_components=3):
    def transform(xp, x, mean, weights):
        return [(x - mean) @ weights]

    x = make_input(shape, dtype, layout)
    model = fit_model(x, n_components)
    weights = (model.components / model.scale[..., None, :]).mT.copy()
    calls = make_baselines(transform, x, model.mean[..., None, :], weights)
    name = f"{format_name('transform', x, layout)}, k = {model.n_components}"
    return Case(name, lambda: model.transform(x), calls)


def make_inverse_transform_case(shape, dtype, layout="C"):
    def reconstruct(xp, scores, mean, weights):
        return [scores @ weights + mean]

    x = make_input(shape, dtype, layout)
    model = fit_model(x)
    scores = model.transform(x)
    weights = model.components * model.scale[..., None, :]
    calls = make_baselines(reconstruct, scores, model.mean[..., None, :], weights)
    return Case(format_name("inverse_transform", x), lambda: model.inverse_transform(scores), calls)


def make_ranking_case(shape, dtype, layout="C"):
    def rank_rows(xp, x, mean, weights):
        return [xp.argsort(xp.argsort(-((x - mean) @ weights)[..., 0])) + 1]

    x = make_input(shape, dtype, layout)
    model = fit_model(x)
    weights = (model.composite_weights / model.scale)[..., None]
    calls = make_baselines(rank_rows, x, model.mean[..., None, :], weights)
    return Case(format_name("ranking", x, layout), lambda: model.ranking(x), calls)


TALL_CASES = [
    partial(make_fit_case, shape, dtype, layout, include_sklearn=True)
    for shape, dtype, layout in [
        ((4_000_000, 8), "float64", "C"),
        ((2_000_000, 16), "float32", "C"),
        ((1_000_000, 32), "float64", "C"),
        ((500_000, 128), "float32", "C"),
        ((30_000, 1024), "float32", "C"),
        ((1_000_000, 23), "float64", "F"),
        ((100, 10), "float64", "C"),
    ]
]
BATCHED_CASES = [
    partial(make_fit_case, (20_000, 60, 8), "float64"),
    partial(make_eigh_case, 200_000, 3, "float64"),
    partial(make_eigh_case, 30_000, 8, "float64"),
    partial(make_eigh_case, 8000, 16, "float32"),
    partial(make_eigh_case, 2000, 32, "float64"),
]
SCORE_CASES = [
    partial(make_transform_case, (4_000_000, 8), "float64"),
    partial(make_transform_case, (500_000, 128), "float32"),
    partial(make_transform_case, (30_000, 1024), "float32", n_components=800),
]
