"""The GPU benchmark cases. Each builder returns its implementations and a float64 reference."""

import functools
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

import xpca
from benchmarks.harness import format_shape

SOLVER_CHUNK = 2**15  # matrices per call: the batched solvers overflow on larger batches
REFERENCE_BLOCK_SIZE = 2**27
FACTOR_COUNT = 64


class Case(NamedTuple):
    name: str
    run_xpca: Callable  # returns the values to compare, and a description of the plan
    baselines: dict[str, Callable]
    expected: np.ndarray  # the leading entries of every result
    input_bytes: int


def draw_normal(env, shape, dtype, seed=0):
    return env.cupy.asarray(env.cupy.random.default_rng(seed).standard_normal(shape, dtype=dtype))


def make_matrix(env, shape, dtype):
    """Return noise with mean 1, plus factors whose variances decay as 1 / i."""
    working_dtype = "float64" if dtype == "float64" else "float32"
    x, m = draw_normal(env, shape, working_dtype), shape[-1]
    factor_count = min(FACTOR_COUNT, m)
    decay = env.cupy.arange(1, factor_count + 1, dtype=working_dtype)[:, None] ** -0.5
    loadings = draw_normal(env, (factor_count, m), working_dtype, seed=1) * decay
    x += x[..., :factor_count] @ loadings
    x += 1
    return x.astype(dtype, copy=False)


def split_rows(n, m):
    height = max(REFERENCE_BLOCK_SIZE // m, 1)
    return [slice(start, start + height) for start in range(0, n, height)]


def compute_reference_eigenvalues(env, get_block, n, m):
    """Return the descending eigenvalues of the covariance, in float64."""
    cupy, total, products = env.cupy, 0, 0
    if n < m:
        z = get_block(slice(None)).astype("float64")
        z -= cupy.ones(n) @ z / n
        return env.to_numpy(cupy.linalg.eigvalsh(z @ z.T / (n - 1)))[::-1]
    for rows in split_rows(n, m):
        block = get_block(rows).astype("float64")
        total, products = total + cupy.ones(block.shape[0]) @ block, products + block.T @ block
    covariance = (products - total[:, None] * total / n) / (n - 1)
    return env.to_numpy(cupy.linalg.eigvalsh(covariance))[::-1]


def compute_centered_eigenvalues(xp, x):
    """Center, multiply and diagonalize, in any of the three libraries."""
    z = x - x.mean(-2)[..., None, :]
    products = z.mT @ z if x.shape[-2] >= x.shape[-1] else z @ z.mT
    return xp.flip(xp.linalg.eigh(products / (x.shape[-2] - 1))[0], (-1,))


def compute_uncentered_eigenvalues(xp, x):
    """Subtract the mean after multiplying, as scikit-learn's `covariance_eigh` does."""
    n, mean = x.shape[0], x.mean(0)
    return xp.flip(xp.linalg.eigh((x.T @ x - n * mean[:, None] * mean) / (n - 1))[0], (-1,))


def make_jax_call(env, function, arrays):
    """Return a blocking call of ``jax.jit(function)`` on each array, compiled at first use."""

    @functools.cache
    def prepare():
        import jax

        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_default_matmul_precision", "highest")
        return jax.jit(functools.partial(function, jax.numpy)), list(map(env.to_jax, arrays))

    def call():
        compiled, inputs = prepare()
        return [compiled(x).block_until_ready() for x in inputs]

    return call


def fit_with_cuml(x, k):
    from cuml.decomposition import PCA

    return PCA(n_components=k).fit(x).explained_variance_


def fit_with_rapids_singlecell(x, k):
    import anndata
    import rapids_singlecell

    data = anndata.AnnData(x)
    rapids_singlecell.pp.pca(data, n_comps=k)
    return data.uns["pca"]["variance"]


def make_xpca_fit(x, k, **options):
    def run():
        model = xpca.fit(x, k, scale="center", **options)
        return model.eigenvalues, f"{model.plan.route}, {model.plan.accumulate}"

    return run


def build_fit(env, n, m, dtype, k):
    n, m = env.limit_shape(n, m)
    k, x = min(k, m, n - 1), make_matrix(env, (n, m), dtype)
    torch, tensor, upcast = env.torch, env.to_torch(x), np.promote_types(dtype, "float32").name

    def convert_tensor():
        return tensor.to(getattr(torch, upcast))

    baselines = {
        "CuPy": lambda: compute_centered_eigenvalues(env.cupy, x.astype(upcast, copy=False)),
        "PyTorch": lambda: compute_centered_eigenvalues(torch, convert_tensor()),
        "JAX": make_jax_call(
            env, lambda xp, x: compute_centered_eigenvalues(xp, x.astype(upcast)), [x]
        ),
    }
    if n >= m:
        baselines["uncentered"] = lambda: compute_uncentered_eigenvalues(torch, convert_tensor())
    if k < m:
        baselines["pca_lowrank"] = lambda: torch.pca_lowrank(convert_tensor(), k)[1] ** 2 / (n - 1)
    if find_spec("cuml"):
        baselines["cuML"] = lambda: fit_with_cuml(x.astype(upcast, copy=False), k)
    expected = compute_reference_eigenvalues(env, lambda rows: x[rows], n, m)[:k]
    name = f"fit {format_shape(n, m)}, {dtype}, k = {k}"
    return Case(name, make_xpca_fit(x, k), baselines, expected, x.nbytes)


def build_sparse_fit(env, n, m, density, k):
    cupy, (n, m) = env.cupy, env.limit_shape(n, m)
    k, row_entries = min(k, m // 4), max(round(density * m), 2)
    # One entry in each of `row_entries` ranges of columns; the values of a row share factors.
    bounds = cupy.arange(row_entries + 1) * m // row_entries
    uniform = cupy.asarray(cupy.random.default_rng(0).random((n, row_entries)))
    indices = (bounds[:-1] + (uniform * cupy.diff(bounds)).astype("int64")).astype("int32")
    values = make_matrix(env, (n, row_entries), "float32")
    indptr = cupy.arange(n + 1, dtype="int32") * row_entries
    x = env.make_csr(values.ravel(), indices.ravel(), indptr, (n, m))

    def fit_densified():
        total, products = 0, 0
        for rows in split_rows(n, m):
            block = x[rows].toarray()
            total = total + cupy.ones(block.shape[0], "float32") @ block
            products = products + block.T @ block
        return cupy.linalg.eigh((products - total[:, None] * total / n) / (n - 1))[0][::-1]

    baselines = {"densified blocks": fit_densified}
    if find_spec("rapids_singlecell"):
        baselines["rapids-singlecell"] = lambda: fit_with_rapids_singlecell(x, k)
    expected = compute_reference_eigenvalues(env, lambda rows: x[rows].toarray(), n, m)[:k]
    name = f"fit sparse {format_shape(n, m)}, {density:.0%} stored, k = {k}"
    return Case(name, make_xpca_fit(x, k), baselines, expected, values.nbytes + indices.nbytes)


def build_host_fit(env, n, m, dtype, k):
    n, m = env.limit_shape(n, m)
    k, x = min(k, m), make_matrix(env, (n, m), dtype)
    host = env.to_numpy(x)
    baselines = {
        "CuPy": lambda: compute_centered_eigenvalues(env.cupy, env.cupy.asarray(host)),
        "xpca on the CPU": lambda: xpca.fit(host, k, scale="center").eigenvalues,
    }
    expected = compute_reference_eigenvalues(env, lambda rows: x[rows], n, m)[:k]
    name = f"fit {format_shape(n, m)} from the host, {dtype}, k = {k}"
    return Case(name, make_xpca_fit(host, k, device="cuda"), baselines, expected, host.nbytes)


def make_chunked_baselines(env, function, x):
    chunks = [x[start : start + SOLVER_CHUNK] for start in range(0, x.shape[0], SOLVER_CHUNK)]
    tensors = list(map(env.to_torch, chunks))
    return {
        "CuPy": lambda: [function(env.cupy, chunk) for chunk in chunks],
        "PyTorch": lambda: [function(env.torch, tensor) for tensor in tensors],
        "JAX": make_jax_call(env, function, chunks),
    }


def build_batched_fit(env, batch_size, n, m, dtype):
    shape = env.limit_shape(batch_size, n, m)
    x = make_matrix(env, shape, dtype)
    baselines = make_chunked_baselines(env, compute_centered_eigenvalues, x)
    expected = compute_centered_eigenvalues(np, env.to_numpy(x[:1000]).astype("float64"))
    name = f"fit {format_shape(*shape)}, {dtype}"
    return Case(name, make_xpca_fit(x, 2), baselines, expected, x.nbytes)


def build_eigh(env, batch_size, m, dtype):
    shape = env.limit_shape(batch_size, m, m)
    half = draw_normal(env, shape, dtype)
    a = half + half.mT
    baselines = make_chunked_baselines(env, lambda xp, a: xp.linalg.eigh(a)[0], a)
    expected = np.linalg.eigvalsh(env.to_numpy(a[:1000]).astype("float64"))
    name = f"eigh {format_shape(*shape)}, {dtype}"
    return Case(name, lambda: (xpca.eigh(a).eigenvalues, ""), baselines, expected, a.nbytes)


def build_transform(env, n, m, dtype, k):
    n, m = env.limit_shape(n, m)
    k, x = min(k, m), make_matrix(env, (n, m), dtype)
    model = xpca.fit(make_matrix(env, (4 * m, m), dtype), k, scale="center")
    mean, weights = model.mean, env.cupy.ascontiguousarray(model.components.T)
    tensor, tensor_mean, tensor_weights = map(env.to_torch, (x, mean, weights))
    baselines = {
        "CuPy": lambda: (x - mean) @ weights,
        "PyTorch": lambda: (tensor - tensor_mean) @ tensor_weights,
        "uncentered": lambda: env.torch.addmm(
            -tensor_mean @ tensor_weights, tensor, tensor_weights
        ),
    }
    expected = env.to_numpy((x[:1000].astype("float64") - mean) @ weights.astype("float64"))
    name = f"transform {format_shape(n, m)}, {dtype}, k = {k}"
    return Case(name, lambda: (model.transform(x), ""), baselines, expected, x.nbytes)


class Row(NamedTuple):
    build: Callable
    arguments: tuple
    target: float | None = None  # speedup over the fastest accurate baseline, on an H100


HEADLINE_ROWS = [
    Row(build_fit, (10**6, 1024, "float32", 50), 3),
    Row(build_fit, (10**7, 128, "float32", 128), 1.8),
    Row(build_fit, (10**8, 16, "float32", 16), 4),
    Row(build_sparse_fit, (10**6, 2000, 0.08, 50), 3),
    Row(build_eigh, (10**6, 8, "float32"), 5),
]
OTHER_ROWS = [
    Row(build_fit, (3 * 10**6, 384, "float32", 50)),
    Row(build_fit, (2 * 10**6, 768, "float32", 50), 3),
    Row(build_fit, (3 * 10**5, 4096, "float32", 50), 3),
    Row(build_fit, (3 * 10**6, 768, "float16", 50), 3),
    Row(build_fit, (2 * 10**7, 64, "float32", 64), 1.8),
    Row(build_fit, (2 * 10**7, 32, "float64", 32), 4),
    Row(build_fit, (5 * 10**6, 128, "float64", 128), 1.8),
    Row(build_fit, (10**5, 10**4, "float32", 10)),
    Row(build_fit, (1000, 10**6, "float32", 10)),
    Row(build_batched_fit, (2 * 10**5, 90, 6, "float32")),
    Row(build_eigh, (10**6, 3, "float64"), 5),
    Row(build_eigh, (10**5, 16, "float32"), 5),
    Row(build_eigh, (10**5, 32, "float32")),
    Row(build_transform, (10**7, 128, "float32", 10)),
    Row(build_transform, (10**6, 768, "float32", 256)),
    Row(build_host_fit, (10**6, 1024, "float32", 50)),
    Row(build_fit, (1797, 64, "float32", 10)),
    Row(build_fit, (150, 4, "float64", 4)),
    Row(build_transform, (1, 768, "float32", 256)),
]
