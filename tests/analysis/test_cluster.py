import numpy as np
import pytest
from sklearn.cluster import AgglomerativeClustering, KMeans

import xpca
from tests.analysis.cases import STATES_DATA
from tests.libraries import assert_close, to_numpy
from tests.references import compute_reference


def assert_same_partition(actual, expected):
    assert len(set(zip(actual, expected, strict=True))) == len(set(actual)) == len(set(expected))


def test_clusters_are_numbered_by_decreasing_composite(lib, rng):
    labels = rng.integers(0, 3, 90)
    x = -9.0 * labels[:, None] + rng.standard_normal((90, 4))
    data = lib.asarray(x)
    actual = xpca.cluster(xpca.fit(data, 2), data, 3)
    assert np.array_equal(to_numpy(actual.labels), labels)
    assert np.array_equal(to_numpy(actual.sizes), np.bincount(labels))
    scores = compute_reference(x).scores[:, :2]
    centers = np.array([scores[labels == label].mean(axis=0) for label in range(3)])
    assert_close(actual.centers, centers, like=data)
    assert actual.inertia == pytest.approx(((scores - centers[labels]) ** 2).sum())


@pytest.mark.parametrize("row_count", [300, pytest.param(70_000, marks=pytest.mark.slow)])
def test_kmeans_inertia_matches_scikit_learn(rng, row_count):
    centers = 3 * rng.standard_normal((6, 3))
    x = rng.standard_normal((row_count, 3)) + centers[rng.integers(0, 6, row_count)]
    model = xpca.fit(x, 3)
    actual = xpca.cluster(model, x, 6, seed=5)
    expected = KMeans(6, n_init=10, random_state=0).fit(model.transform(x))
    assert actual.inertia < 1.02 * expected.inertia_
    assert np.array_equal(actual.labels, xpca.cluster(model, x, 6, seed=5).labels)


def test_subsampling_finds_a_small_distant_cluster(rng):
    x = rng.standard_normal((200_000, 2))
    x[:3] += 1000
    assert xpca.cluster(xpca.fit(x, 2, scale="center"), x, 2).sizes.tolist() == [3, 199_997]


@pytest.mark.parametrize("method", ["ward", "average", "complete", "single"])
def test_agglomerative_methods_match_scikit_learn(method):
    actual = xpca.cluster(xpca.fit(STATES_DATA, 3), STATES_DATA, 5, method=method, whiten=True)
    scores = compute_reference(STATES_DATA).scores[:, :3]
    expected = AgglomerativeClustering(5, linkage=method).fit_predict(scores / scores.std(axis=0))
    assert_same_partition(actual.labels, expected)
    assert actual.linkage.shape == (49, 4)


@pytest.mark.parametrize("method", ["kmeans", "single"])
def test_duplicate_and_unscored_rows_give_the_requested_cluster_count(method):
    x = np.r_[np.repeat(np.arange(4.0), 5)[:, None] * [1, 2], [[np.nan, 0]]]
    model = xpca.fit(x, 1, missing="drop")
    for cluster_count in 1, 3, 4:
        labels = xpca.cluster(model, x, cluster_count, method=method).labels
        assert set(labels[:-1]) == set(range(cluster_count))
        assert labels[-1] == -1
    with pytest.raises(ValueError, match="only 4 distinct rows"):
        xpca.cluster(model, x, 5, method=method)


def test_agglomerative_row_limit_is_enforced():
    with pytest.raises(ValueError, match="limit is 20,000 rows"):
        xpca.cluster(xpca.fit(STATES_DATA), np.tile(STATES_DATA, (401, 1)), 2, method="ward")
