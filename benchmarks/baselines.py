"""Minimal implementations, without input checks, that run on NumPy, PyTorch and JAX arrays."""

from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler


def compute_zscores(xp, x):
    centered = x - x.mean(axis=-2, keepdims=True)
    variances = (centered * centered).sum(axis=-2, keepdims=True) / (x.shape[-2] - 1)
    return centered / xp.sqrt(variances)


def compute_correlation(xp, x):
    centered = x - x.mean(axis=-2, keepdims=True)
    scatter = centered.mT @ centered
    norms = xp.sqrt(scatter.diagonal(0, -2, -1))
    return scatter / (norms[..., :, None] * norms[..., None, :])


def decompose_correlation(xp, x):
    """Return the ascending eigenvalues and the eigenvectors of the correlation matrix."""
    return xp.linalg.eigh(compute_correlation(xp, x))


def decompose_gram(xp, x):
    """Return the nonzero ascending eigenvalues and unnormalized components of a wide matrix."""
    zscores = compute_zscores(xp, x)
    eigenvalues, eigenvectors = xp.linalg.eigh(zscores @ zscores.mT)
    return eigenvalues[..., 1:] / (x.shape[-2] - 1), eigenvectors.mT @ zscores


def compute_sklearn_eigenvalues(x, n_components=None):
    """Return the descending eigenvalues of the correlation matrix, from StandardScaler and PCA."""
    estimator = PCA(n_components).fit(StandardScaler().fit_transform(x))
    return estimator.explained_variance_ * (1 - 1 / len(x))  # StandardScaler uses ddof=0
