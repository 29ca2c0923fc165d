"""Test data, and reference implementations that do not use xpca."""

import math
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import mpmath
import numpy as np

ROOT = Path(__file__).parent.parent
STATES = ROOT / "examples" / "states.csv"
TOLERANCE = {"float64": 1e-10, "float32": 2e-4}
MAX_EXACT_ORDER = 32  # mpmath's eigensolver is too slow for larger matrices


def make_correlated_data(rng, *shape):
    """Return correlated columns with well-separated eigenvalues and unequal means and scales."""
    column_count = shape[-1]
    rotation = np.linalg.qr(rng.standard_normal((column_count, column_count))).Q
    mixed = (rng.standard_normal(shape) * np.geomspace(1, 0.1, column_count)) @ rotation
    return mixed * rng.uniform(1, 5, column_count) + rng.uniform(10, 20, column_count)


def make_data_with_spectrum(rng, n, m, eigenvalues):
    """Return an (n, m) matrix whose covariance has `eigenvalues`, followed by zeros."""
    left = rng.standard_normal((n, len(eigenvalues)))
    right = rng.standard_normal((m, len(eigenvalues)))
    left_vectors = np.linalg.qr(left - left.mean(axis=0)).Q
    right_vectors = np.linalg.qr(right).Q
    return (left_vectors * np.sqrt(np.multiply(eigenvalues, n - 1))) @ right_vectors.T


class ReferencePCA(NamedTuple):
    eigenvalues: np.ndarray
    components: np.ndarray
    scores: np.ndarray

    @property
    def rates(self):
        """Explained variance ratios."""
        return self.eigenvalues / self.eigenvalues.sum()

    def composite(self, k):
        """Return the first `k` scores, weighted by explained variance ratio and summed."""
        return self.scores[:, :k] @ self.rates[:k]


def compute_reference(x, divisor=None):
    """Compute PCA by SVD, without a covariance matrix.

    The centered columns are divided by `divisor`, by default their standard deviations.
    """
    x = np.asarray(x, np.float64)
    centered = x - x.mean(axis=0)
    scaled = centered / (centered.std(axis=0, ddof=1) if divisor is None else divisor)
    degrees_of_freedom = len(x) - 1
    svd = np.linalg.svd(scaled, full_matrices=False)
    components = svd.Vh[:degrees_of_freedom]
    components = components * np.copysign(1, components.sum(axis=1, keepdims=True))
    return ReferencePCA(
        eigenvalues=svd.S[:degrees_of_freedom] ** 2 / degrees_of_freedom,
        components=components,
        scores=scaled @ components.T,
    )


def compute_exact_eigenvalues(matrix):
    """Return the ascending eigenvalues of a symmetric matrix, each to full relative accuracy."""
    with mpmath.workdps(160):
        values = mpmath.eigsy(mpmath.matrix(matrix.astype(float).tolist()), eigvals_only=True)
        return np.sort([float(value) for value in values])


def compute_accurate_eigenvalues(x, scale):
    """Return descending eigenvalues, using power-of-two scaling and exactly rounded sums."""
    row_count, column_count = x.shape
    columns, units = [], []
    for column in np.array(x, np.float64).T:
        if column.min() == column.max():
            continue
        _, exponent = math.frexp(np.abs(column).max())
        unit = math.ldexp(1, exponent - 1)
        column = column / unit
        for _ in range(2):  # the second pass removes the rounding error of the first mean
            column = column - math.fsum(column.tolist()) / row_count
        columns.append(column)
        units.append(unit)
    centered = np.array(columns)
    norms = np.sqrt((centered * centered).sum(axis=1))
    normalized = centered / norms[:, None]
    matrix = normalized @ normalized.T
    if scale != "zscore":
        deviations = norms / math.sqrt(row_count - 1) * units
        matrix = matrix * np.outer(deviations, deviations)
    if column_count <= MAX_EXACT_ORDER:
        ascending = compute_exact_eigenvalues(matrix)
    else:
        ascending = np.linalg.eigvalsh(matrix)
    padded = np.concatenate([ascending[::-1].clip(0), np.zeros(column_count)])
    return padded[: min(row_count - 1, column_count)]


def run_python(*arguments, check=True, cwd=ROOT, **options):
    """Run the current interpreter in a subprocess, and capture its output as text."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(
        command, capture_output=True, text=True, cwd=cwd, timeout=600, **options
    )
    if check:
        assert process.returncode == 0, process.stdout + process.stderr
    return process
