"""Results match the reference for any row order, units, source, method and backend."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

import xpca
from tests.libraries import assert_close, make_dask_array, to_numpy
from tests.references import compute_reference, make_correlated_data

SEEDS = st.integers(0, 2**32 - 1)
METHODS = st.sampled_from(["auto", "covariance", "gram", "svd", "iterative"])
# The fixtures only choose libraries and kernels, so examples can share them.
SUPPRESSED_CHECKS = [HealthCheck.function_scoped_fixture]


def make_transformed_data(rng, n, m):
    """Return a reference PCA, its permuted, rescaled and negated rows, and the negated columns."""
    x, order = make_correlated_data(rng, n, m), rng.permutation(n)
    expected = compute_reference(x)
    gaps = -np.diff(expected.eigenvalues[:3])
    assume(gaps.min() > 0.02 and np.abs(expected.components[:2].sum(axis=1)).min() > 1e-3)
    signs, units = rng.choice([-1, 1], m), 10 ** rng.uniform(-150, 150, m)
    rows = (x[order] + 10 ** rng.uniform(-1, 5, m)) * units * signs
    return (
        expected._replace(scores=expected.scores[order]),
        rows,
        np.flatnonzero(signs < 0).tolist(),
    )


def assert_matches_reference(model, rows, expected):
    assert_close(to_numpy(model.eigenvalues)[:2], expected.eigenvalues[:2], 1e-8)
    assert_close(model.components, expected.components[:2], 1e-6)
    assert_close(model.composite(rows), expected.composite(2), 1e-6)


def split_randomly(rng, x):
    return np.split(x, np.sort(rng.integers(0, len(x), rng.integers(1, 6))))


def write_parts(directory, parts, suffix):
    paths = [directory / f"part{i}.{suffix}" for i in range(len(parts))]
    for path, part in zip(paths, parts, strict=True):
        frame = pd.DataFrame(part).add_prefix("x")
        if suffix == "npy":
            np.save(path, part)
        elif suffix == "csv":
            frame.to_csv(path, index=False)
        else:
            frame.to_parquet(path)
    return paths


SOURCES = {
    "column-major": lambda rng, x, directory: np.asfortranarray(x),
    "strided": lambda rng, x, directory: np.repeat(x, 2, axis=1)[:, ::2],
    "rows": lambda rng, x, directory: x.tolist(),
    "dataframe": lambda rng, x, directory: pd.DataFrame(x).add_prefix("x"),
    "sparse": lambda rng, x, directory: scipy.sparse.csr_array(x),
    "chunks": lambda rng, x, directory: split_randomly(rng, x),
    "iterator": lambda rng, x, directory: iter(split_randomly(rng, x)),
    "moments": lambda rng, x, directory: sum(
        xpca.moments(p) for p in split_randomly(rng, x) if len(p)
    ),
    "dask": lambda rng, x, directory: make_dask_array(x, (int(rng.integers(3, 40)), 5)),
    "npy": lambda rng, x, directory: write_parts(directory, split_randomly(rng, x), "npy"),
    "csv": lambda rng, x, directory: write_parts(directory, split_randomly(rng, x), "csv"),
    "parquet": lambda rng, x, directory: write_parts(directory, split_randomly(rng, x), "parquet"),
}


@pytest.mark.parametrize("source", SOURCES)
@settings(max_examples=8, suppress_health_check=SUPPRESSED_CHECKS)
@given(seed=SEEDS, n=st.integers(8, 60), m=st.integers(3, 40), method=METHODS)
def test_every_source_and_method(tmp_path, source, seed, n, m, method):
    rng = np.random.default_rng(seed)
    expected, rows, flip = make_transformed_data(rng, n, m)
    method = "auto" if source in ("iterator", "moments") else method
    data = SOURCES[source](rng, rows, tmp_path)
    assert_matches_reference(xpca.fit(data, 2, flip=flip, method=method), rows, expected)


@settings(max_examples=6, suppress_health_check=SUPPRESSED_CHECKS)
@given(seed=SEEDS, shape=st.sampled_from([(30, 5), (9, 12)]), method=METHODS)
def test_every_namespace_and_method(lib, seed, shape, method):
    expected, rows, flip = make_transformed_data(np.random.default_rng(seed), *shape)
    rows = lib.asarray(rows)
    assert_matches_reference(xpca.fit(rows, 2, flip=flip, method=method), rows, expected)


@settings(max_examples=15, suppress_health_check=SUPPRESSED_CHECKS)
@given(seed=SEEDS, n=st.integers(8, 3000), m=st.integers(3, 40), order=st.sampled_from("CF"))
def test_every_kernel_alone_and_in_a_batch(kernels, seed, n, m, order):
    rng = np.random.default_rng(seed)
    expected, rows, flip = make_transformed_data(rng, n, m)
    assert_matches_reference(xpca.fit(np.asarray(rows, order=order), 2, flip=flip), rows, expected)
    batch = np.asarray([rng.permutation(rows) for _ in range(14)], order=order)
    assert_matches_reference(xpca.fit(batch, 2, flip=flip)[rng.integers(14)], rows, expected)
