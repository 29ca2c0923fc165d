"""Functions of one matrix for the frameworks to differentiate, vectorize and compile."""

import numpy as np
from array_api_compat import array_namespace

import xpca

SHAPE = 14, 4
UNTRACKED_DATA = np.random.default_rng(1).standard_normal(SHAPE)


def _make_case(get_result, k=2, **options):
    return lambda x: get_result(xpca.fit(x, k, **options), x)


def _make_scores_case(k=2, **options):
    return _make_case(lambda model, x: model.transform(x), k, **options)


def _asarray_like(x, values):
    return x.new_tensor(values) if hasattr(x, "new_tensor") else np.array(values)


def _make_missing_case(missing):
    def compute_scores(x):
        nan_mask = np.zeros(SHAPE)
        nan_mask[1, 2] = nan_mask[5, 0] = np.nan
        x = x + _asarray_like(x, nan_mask)
        return xpca.fit(x, 2, missing=missing).transform(x)[6:]

    return compute_scores


CASES = {
    "scores": _make_scores_case(),
    "whitened": _make_case(lambda model, x: model.transform(x, whiten=True), "all"),
    "inverse": _make_case(lambda model, x: model.inverse_transform(model.transform(x))),
    "composite": _make_case(lambda model, x: model.composite(x), flip=[1], sign="max"),
    "correlations": _make_case(lambda model, x: model.correlations, scale="center"),
    "rates": _make_case(lambda model, x: model.cumulative_rate[:-1], scale="mean"),
    "select": _make_case(lambda model, x: model.select(3).components, scale="minmax"),
    "columns": _make_scores_case(columns=[3, 0, 1], scale=[1.0, 2.0, 3.0]),
    "tracked_scale": lambda x: xpca.fit(x, 2, scale=1 + x[0] ** 2).transform(x),
    "weights": lambda x: xpca.fit(x[:, 1:], 2, sample_weight=1 + x[:, 0] ** 2).loadings,
    "drop": _make_missing_case("drop"),
    "mean": _make_missing_case("mean"),
    "jacobi": _make_scores_case(solver="jacobi"),
    "portable": _make_scores_case(backend="portable"),
    "gram": _make_scores_case(method="gram"),
    "svd": _make_scores_case(method="svd"),
    "wide": lambda x: xpca.fit(x.T, 2).transform(x.T),
    "wide_svd": lambda x: xpca.fit(x.T, 2, method="svd").components,
    "batch": lambda x: xpca.fit(x.reshape(2, 7, 4), 2)[1].transform(x),
    "batch_svd": lambda x: xpca.fit(x.reshape(2, 7, 4), 2, method="svd").loadings,
    "chunks": lambda x: xpca.fit([x[:1], x[1:6], x[6:]], 2).transform(x),
    "merged": lambda x: xpca.fit(xpca.moments(x[:5]) + xpca.moments(x[5:]), 2).transform(x),
    "standardize": lambda x: xpca.standardize(x, flip=[0]),
    "correlation": xpca.correlation,
    "eigh": lambda x: xpca.eigh(x[:4]).eigenvectors ** 2,
}


# Functions of a tracked and an untracked matrix.
MIXED_CASES = {
    "moments": lambda x, untracked: xpca.fit(xpca.moments(untracked) + xpca.moments(x), 2).loadings,
    "chunks": lambda x, untracked: xpca.fit([untracked, x], 2).transform(x),
    "materialized": lambda x, untracked: xpca.fit([untracked, x], 2, method="gram").transform(x),
    "scale": lambda x, untracked: (
        xpca.fit(xpca.moments(untracked), 2, scale=1 + x[0] ** 2).loadings
    ),
    "weights": lambda x, untracked: xpca.fit(untracked, 2, sample_weight=1 + x[:, 0] ** 2).loadings,
    "converted": lambda x, untracked: xpca.fit(x, 2).to(array_namespace(x)).transform(untracked),
}


def compute_directional_derivative(function, x, direction, step=1e-6):
    """Return the derivative by central differences, computed with NumPy."""
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


def make_data_with_repeated_eigenvalues(rng):
    """Return a matrix whose covariance eigenvalues are proportional to 9, 4, 1, 1, 0 and 0."""
    from scipy.linalg import hadamard

    x = hadamard(16)[:, 1:7] * np.array([3.0, 2, 1, 1, 0, 0])
    return x[rng.permutation(16)]
