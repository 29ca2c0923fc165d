"""Synthetic inputs. In quick mode they are smaller than requested, so use the result's shape."""

import numpy as np
import scipy.sparse

from benchmarks.harness import IS_QUICK, limit_shape


def make_correlated(rng, shape, dtype="float64"):
    """Return columns that share one factor and have a mean of 1."""
    x = rng.standard_normal(limit_shape(shape), dtype=dtype)
    x += rng.standard_normal((*x.shape[:-1], 1), dtype=dtype) / 2 + 1
    return x


def make_decaying(rng, shape, dtype="float64", decay=0.5):
    """Return correlated columns, of which column i is scaled by ``i**-decay``."""
    x = make_correlated(rng, shape, dtype)
    x *= (np.arange(1.0, x.shape[-1] + 1) ** -decay).astype(dtype)
    return x


def make_factor_data(rng, shape, factor_count=3, noise=0.6):
    """Return columns that each measure one of `factor_count` factors, with noise."""
    row_count, column_count = limit_shape(shape)
    factors = rng.standard_normal((row_count, factor_count)) * np.geomspace(1, 0.5, factor_count)
    signal = factors[:, np.arange(column_count) % factor_count]
    return signal + noise * rng.standard_normal(signal.shape) + 1


def make_sparse(rng, shape, density, dtype="float64"):
    """Return a CSR matrix whose column i is scaled by ``i**-0.5``."""
    if IS_QUICK:
        density = 0.2  # so that no column is empty
    shape = limit_shape(shape)
    x = scipy.sparse.random_array(shape, density=density, format="csr", dtype=dtype, rng=rng)
    x.data *= (1.0 + x.indices) ** -0.5
    return x
