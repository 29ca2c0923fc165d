"""Cluster rows by their scores, with k-means or agglomerative clustering."""

__lazy_modules__ = ["scipy"]

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import scipy

from xpca._analysis.cluster.kmeans import run_kmeans, sum_by_cluster
from xpca._analysis.common.options import (
    Seed,
    make_generator,
    validate_integer,
    validate_model,
)
from xpca._analysis.common.result import (
    Result,
    convert_to_data_namespace,
    format_count,
    get_row_labels,
    split_columns,
)
from xpca._analysis.common.rows import load_rows_to_score
from xpca._fit.options import DataLike
from xpca._lib.array import Array, to_host
from xpca._lib.tables import DisplayTable
from xpca._lib.validation import validate_choice
from xpca._model.model import Model
from xpca._model.state import get_component_names
from xpca._model.whitening import validate_whiten

type ClusterMethod = Literal["kmeans", "ward", "average", "complete", "single"]
CLUSTER_METHODS = get_args(ClusterMethod.__value__)

MAX_LINKAGE_ROWS = 20_000  # Their pairwise distances take 1.6 GB.


@dataclass(frozen=True, eq=False, repr=False)
class Clusters(Result):
    """The result of `cluster`. Clusters are numbered from 0 by decreasing mean composite score.

    Attributes
    ----------
    method : str
        The clustering method.
    labels : array of int of shape (n_samples,)
        The cluster of each row, or -1 for a row without scores.
    centers : array of shape (n_clusters, n_components)
        The mean scores of each cluster.
    sizes : array of int of shape (n_clusters,)
        The number of rows in each cluster.
    composite : array of shape (n_clusters,)
        The mean composite score of each cluster.
    inertia : float
        The sum of squared distances from each row to its center.
    linkage : ndarray or None
        For agglomerative methods, the linkage matrix of the rows that have scores, as accepted by
        `scipy.cluster.hierarchy.dendrogram`.
    """

    method: ClusterMethod
    labels: Array
    centers: Array
    sizes: Array
    composite: Array
    inertia: float
    linkage: np.ndarray | None
    _row_labels: Sequence[Any]

    def _format_summary(self) -> list[str]:
        rows = format_count(int(to_host(self.sizes).sum()), "row")
        return [f"{format_count(self.sizes.shape[0], 'cluster')} of {rows}, by {self.method}"]

    def _build_tables(self) -> dict[str, DisplayTable]:
        labels = to_host(self.labels)
        centers = split_columns(get_component_names(self.centers.shape[1]), self.centers)
        return {
            "clusters": DisplayTable(
                title="Centers",
                label_header="cluster",
                row_labels=range(self.sizes.shape[0]),
                columns={"size": self.sizes, "composite": self.composite, **centers},
            ),
            "rows": DisplayTable(
                title="Rows",
                label_header="row",
                row_labels=self._row_labels,
                columns={"cluster": labels},
                row_order=np.argsort(labels, kind="stable"),
            ),
        }


def cluster(
    model: Model,
    X: DataLike,
    n_clusters: int,
    *,
    method: ClusterMethod = "kmeans",
    whiten: bool = False,
    seed: Seed = 0,
) -> Clusters:
    """Cluster rows by the Euclidean distance between their scores.

    Parameters
    ----------
    model : Model
        A model of one matrix.
    X : array of shape (n_samples, n_features), dataframe, chunks or path
        The rows to cluster.
    n_clusters : int
        The number of clusters.
    method : {"kmeans", "ward", "average", "complete", "single"}, default "kmeans"
        "kmeans" returns the best of ten k-means++ starts. The others are agglomerative, and
        accept at most 20,000 rows.
    whiten : bool, default False
        Whether to scale each score to unit variance first.
    seed : int, numpy.random.Generator or None, default 0
        The seed of the k-means starts.

    Returns
    -------
    Clusters
        The label of each row, and the center and size of each cluster.

    Examples
    --------
    >>> X = [[1, 1], [2, 1], [8, 9], [9, 9]]
    >>> xpca.cluster(xpca.fit(X, 1), X, 2).labels.tolist()
    [1, 1, 0, 0]
    """
    state = validate_model(model, "cluster")
    cluster_count = validate_integer("n_clusters", n_clusters, minimum=1)
    validate_choice("method", method, CLUSTER_METHODS)
    validate_whiten(whiten, allow_zca=False)
    rng = make_generator(seed)
    table = load_rows_to_score(state, X, "cluster")
    row_count = table.values.shape[0]
    if method != "kmeans" and row_count > MAX_LINKAGE_ROWS:
        raise ValueError(
            f"method={method!r} stores all pairwise distances, and its limit is "
            f"{MAX_LINKAGE_ROWS:,} rows; got {row_count:,}. Use method='kmeans'."
        )

    scores = to_host(state.build_score_projector(whiten).project_table(table))
    composite = to_host(state.build_composite_projector().project_table(table))
    has_score = ~np.isnan(composite)
    points = np.asarray(scores if has_score.all() else scores[has_score], np.float64, order="C")
    _check_distinct_rows(points, cluster_count)
    if method == "kmeans":
        assignments, linkage = run_kmeans(points, cluster_count, rng), None
    else:
        assignments, linkage = _run_agglomerative(points, cluster_count, method)

    sizes = np.bincount(assignments)
    centers = sum_by_cluster(assignments, points, cluster_count) / sizes[:, None]
    mean_composite = np.bincount(assignments, composite[has_score]) / sizes
    order = np.argsort(-mean_composite, kind="stable")
    labels = np.full(row_count, -1)
    labels[has_score] = np.argsort(order)[assignments]
    return Clusters(
        method=method,
        labels=convert_to_data_namespace(labels, table),
        centers=convert_to_data_namespace(centers[order].astype(scores.dtype), table),
        sizes=convert_to_data_namespace(sizes[order], table),
        composite=convert_to_data_namespace(mean_composite[order].astype(scores.dtype), table),
        inertia=float(np.square(points - centers.take(assignments, axis=0)).sum()),
        linkage=linkage,
        _row_labels=get_row_labels(table),
    )


def _check_distinct_rows(points: np.ndarray, cluster_count: int) -> None:
    # A short prefix usually has enough distinct rows, which avoids sorting all of them.
    if len(np.unique(points[: 4 * cluster_count], axis=0)) >= cluster_count:
        return
    distinct_count = len(np.unique(points, axis=0))
    if distinct_count < cluster_count:
        raise ValueError(
            f"`n_clusters` is {cluster_count:,}, but the scores have only "
            f"{format_count(distinct_count, 'distinct row')}."
        )


def _run_agglomerative(
    points: np.ndarray, cluster_count: int, method: ClusterMethod
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the cluster index of each point, and the linkage matrix."""
    if len(points) == 1:
        return np.zeros(1, int), None
    linkage = scipy.cluster.hierarchy.linkage(points, method)
    # Cut by merge order: a height threshold cannot separate merges at equal heights.
    ordered_linkage = linkage.copy()
    ordered_linkage[:, 2] = np.arange(len(linkage))
    threshold = len(points) - cluster_count - 0.5
    return scipy.cluster.hierarchy.fcluster(ordered_linkage, threshold, "distance") - 1, linkage
