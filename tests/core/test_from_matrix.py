import numpy as np
import pandas as pd
import pytest

import xpca
from tests.libraries import assert_close
from tests.references import compute_reference, make_correlated_data

from_matrix = xpca.Moments.from_matrix


def test_covariance_matrix_gives_same_model_as_its_data(lib, rng):
    x = make_correlated_data(rng, 80, 5)
    matrix = lib.asarray(np.cov(x.T))
    for scale, divisor in ("zscore", None), ("center", 1):
        model = xpca.fit(from_matrix(matrix, 80), 2, scale=scale)
        assert_close(model.eigenvalues, compute_reference(x, divisor).eigenvalues, like=matrix)
        assert_close(
            model.transform(x - x.mean(axis=0)), compute_reference(x, divisor).scores[:, :2]
        )


def test_one_triangle_is_sufficient(rng):
    correlations = np.corrcoef(make_correlated_data(rng, 80, 4).T)
    lower_triangle = [correlations[i, : i + 1].tolist() for i in range(4)]
    for matrix in (
        np.tril(correlations),
        np.triu(correlations),
        np.where(np.tri(4), correlations, np.nan),
        lower_triangle,
    ):
        assert_close(xpca.correlation(from_matrix(matrix, 80)), correlations)


def test_feature_names_come_from_dataframe_or_argument():
    correlations = [[1, 0.5], [0.5, 1]]
    from_dataframe = from_matrix(pd.DataFrame(correlations, columns=["a", "b"]), 9)
    for moments in from_dataframe, from_matrix(correlations, 9, feature_names=["a", "b"]):
        assert_close(xpca.correlation(moments, flip=["b"]), [[1, -0.5], [-0.5, 1]])


def test_result_merges_with_centered_data(rng):
    a, b = (
        x - x.mean(axis=0)
        for x in (make_correlated_data(rng, 30, 3), make_correlated_data(rng, 50, 3))
    )
    merged = from_matrix(np.cov(a.T), 30) + xpca.moments(b)
    assert_close(xpca.covariance(merged), np.cov(np.r_[a, b].T))


def test_indefinite_matrix_is_repaired():
    correlations = [[1, 0.9, 0.9], [0.9, 1, 0.6], [0.9, 0.6, 1]]
    with pytest.warns(
        xpca.IndefiniteMatrixWarning, match=f"{np.linalg.eigvalsh(correlations)[0]:.2g}"
    ):
        moments = from_matrix(correlations, 50)
    assert xpca.fit(moments).cumulative_rate[-1] == pytest.approx(1)
    assert_close(xpca.covariance(moments), correlations, 0.01)
    assert_close(xpca.covariance(moments).diagonal(), np.ones(3))


@pytest.mark.parametrize(
    ("matrix", "n", "message"),
    [
        ([[1, 0.5], [0.4, 1]], 9, "row 0, column 1 is 0.5: .*not symmetric"),
        ([[1, 5], [5, 1]], 9, "beyond 1"),
        ([[1, 0], [0, -1]], 9, "row 1, column 1 .* negative"),
        ([[1, np.nan], [np.nan, 1]], 9, "finite"),
        ([[1, 0, 0], [0, 1, 0]], 9, "square"),
        (np.eye(2), 1, "n_samples"),
        (np.eye(2), 7.5, "n_samples"),
    ],
)
def test_invalid_arguments_are_rejected(matrix, n, message):
    with pytest.raises(ValueError, match=message):
        from_matrix(matrix, n)


def test_minmax_scale_is_rejected():
    with pytest.raises(ValueError, match="no ranges"):
        xpca.fit(from_matrix(np.eye(3), 9), scale="minmax")
