"""Seeded k-means with restarts, built on SciPy's nearest-center search.

SciPy's own k-means functions use a single start or a fixed iteration count, and can return an
empty cluster.
"""

__lazy_modules__ = ["scipy"]

from functools import partial
from typing import NamedTuple

import numpy as np
import scipy

from xpca._lib.chunking import split_range
from xpca._lib.parallel import map_ordered

START_COUNT = 10
MAX_ITERATIONS = 300
# The starts are compared on a subsample of this many rows, in total and for each cluster.
MIN_SUBSAMPLE_SIZE = 2**13
SUBSAMPLE_ROWS_PER_CLUSTER = 64
BLOCK_ROWS = 2**16
# Convergence threshold on the squared center shift, relative to the mean variance.
RELATIVE_TOLERANCE = 1e-4


class Partition(NamedTuple):
    inertia: float
    centers: np.ndarray
    labels: np.ndarray


def run_kmeans(points: np.ndarray, cluster_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the cluster index of each row of `points` (n, k)."""
    points = points - points.mean(axis=0)
    squared_norms = np.einsum("ij,ij->i", points, points)
    subsample_size = max(MIN_SUBSAMPLE_SIZE, SUBSAMPLE_ROWS_PER_CLUSTER * cluster_count)
    if len(points) <= subsample_size or not squared_norms.any():
        return _find_best_start(points, None, cluster_count, 0.0, rng).labels

    # Importance sampling favors distant rows, so that small clusters are represented.
    probabilities = (1 / len(points) + squared_norms / squared_norms.sum()) / 2
    indices = rng.choice(len(points), subsample_size, p=probabilities)
    tolerance = RELATIVE_TOLERANCE * squared_norms.sum() / points.size
    weights = 1 / probabilities[indices]
    best = _find_best_start(points[indices], weights, cluster_count, tolerance, rng)
    return _run_lloyd(points, None, best.centers, tolerance).labels


def sum_by_cluster(labels: np.ndarray, points: np.ndarray, cluster_count: int) -> np.ndarray:
    """Return the sum of the `points` (n, k) in each cluster, shape (cluster_count, k)."""
    return np.stack([np.bincount(labels, column, cluster_count) for column in points.T], axis=1)


def _find_best_start(
    points: np.ndarray,
    weights: np.ndarray | None,
    cluster_count: int,
    tolerance: float,
    rng: np.random.Generator,
) -> Partition:
    starts = (_initialize_centers(points, weights, cluster_count, rng) for _ in range(START_COUNT))
    partitions = (_run_lloyd(points, weights, centers, tolerance) for centers in starts)
    return min(partitions, key=lambda partition: partition.inertia)


def _initialize_centers(
    points: np.ndarray, weights: np.ndarray | None, cluster_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Choose initial centers by greedy k-means++."""
    if weights is None:
        weights = np.ones(len(points))
    center_indices = np.empty(cluster_count, np.intp)
    squared_distances = np.full(len(points), np.inf)
    for cluster_index in range(cluster_count):
        masses, candidate_count = weights, 1
        if cluster_index > 0:
            candidate_count = 2 + int(np.log(cluster_count))
            if squared_distances.any():
                masses = weights * squared_distances
        candidates = rng.choice(len(points), candidate_count, p=masses / masses.sum())
        updated_distances = np.minimum(
            scipy.spatial.distance.cdist(points[candidates], points, "sqeuclidean"),
            squared_distances,
        )
        best = np.argmin(updated_distances @ weights)
        center_indices[cluster_index] = candidates[best]
        squared_distances = updated_distances[best]
    return points[center_indices]


def _run_lloyd(
    points: np.ndarray, weights: np.ndarray | None, centers: np.ndarray, tolerance: float
) -> Partition:
    """Run Lloyd's algorithm until the squared shift of the centers is at most `tolerance`."""
    cluster_count = len(centers)
    blocks = [points[rows] for rows in split_range(len(points), size=BLOCK_ROWS)]
    weighted_points = np.asfortranarray(points if weights is None else points * weights[:, None])
    for _ in range(MAX_ITERATIONS):
        assign_block = partial(scipy.cluster.vq.vq, code_book=centers, check_finite=False)
        label_blocks, distance_blocks = zip(*map_ordered(assign_block, blocks, points), strict=True)
        labels = np.concatenate(label_blocks, dtype=np.intp)
        distances = np.concatenate(distance_blocks)
        # Move the most distant point of a cluster with several points into each empty cluster.
        for empty_index in np.flatnonzero(np.bincount(labels, minlength=cluster_count) == 0):
            is_movable = np.bincount(labels)[labels] > 1
            farthest = np.argmax(np.where(is_movable, distances, -1))
            labels[farthest], distances[farthest] = empty_index, 0
        previous_centers = centers
        sums = sum_by_cluster(labels, weighted_points, cluster_count)
        centers = sums / np.bincount(labels, weights)[:, None]
        if np.square(centers - previous_centers).sum() <= tolerance:
            break
    inertia = float(np.average(distances**2, weights=weights))
    return Partition(inertia=inertia, centers=centers, labels=labels)
