import os
import pickle
import warnings

import numpy as np
import pytest
import scipy.sparse
import scipy.stats

from tests.libraries import assert_close, make_dask_array
from tests.references import (
    compute_reference,
    make_correlated_data,
    make_data_with_spectrum,
    run_python,
)

sklearn = pytest.importorskip("sklearn", minversion="1.10")

from sklearn import decomposition  # noqa: E402
from sklearn.exceptions import NotFittedError  # noqa: E402
from sklearn.linear_model import Ridge  # noqa: E402
from sklearn.model_selection import GridSearchCV  # noqa: E402
from sklearn.pipeline import make_pipeline  # noqa: E402
from sklearn.utils.estimator_checks import parametrize_with_checks  # noqa: E402

from xpca.sklearn import PCA, IncrementalPCA  # noqa: E402

ARRAY_ATTRIBUTES = (
    "components_ explained_variance_ explained_variance_ratio_ singular_values_ mean_"
)


def assert_attributes_close(actual, expected, tolerance=1e-8):
    assert (actual.n_components_, actual.n_samples_) == (
        expected.n_components_,
        expected.n_samples_,
    )
    for name in ARRAY_ATTRIBUTES.split():
        assert_close(getattr(actual, name), getattr(expected, name), tolerance)
    assert actual.noise_variance_ == pytest.approx(expected.noise_variance_, rel=1e-6)


def make_reference(*arguments, **options):
    return decomposition.PCA(*arguments, svd_solver="full", **options)


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([PCA(), IncrementalPCA(), PCA(1, whiten=True, scale="zscore")])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("whiten", [False, True])
@pytest.mark.parametrize(
    ("shape", "n_components"),
    [*[((200, 9), k) for k in (None, 3, 0.9, "mle")], ((20, 70), 5), ((20, 70), 0.8)],
)
def test_results_match_scikit_learn(rng, shape, n_components, whiten):
    x, new = make_correlated_data(rng, *shape), make_correlated_data(rng, 7, shape[1])
    actual, expected = PCA(n_components, whiten=whiten), make_reference(n_components, whiten=whiten)
    assert_close(actual.fit_transform(x), expected.fit_transform(x), 1e-8)
    assert_attributes_close(actual, expected)
    scores = expected.transform(new)
    assert_close(actual.transform(new), scores, 1e-8)
    assert_close(actual.inverse_transform(scores), expected.inverse_transform(scores), 1e-8)
    assert list(actual.get_feature_names_out()) == list(expected.get_feature_names_out())
    expected.set_params(whiten=False)  # with whitening, its likelihood squares the variances
    assert_close(actual.get_covariance(), expected.get_covariance(), 1e-8)
    assert_close(actual.get_precision(), expected.get_precision(), 1e-6)
    assert actual.score(new) == pytest.approx(expected.score(new), rel=1e-6)


@pytest.mark.parametrize("rank", [1, 4, 11])
def test_mle_matches_scikit_learn(rng, rank):
    x = rng.standard_normal((300, rank)) @ rng.standard_normal((rank, 14))
    for noise in 0.3, 2.0:
        noisy = x + noise * rng.standard_normal(x.shape)
        assert PCA("mle").fit(noisy).n_components_ == make_reference("mle").fit(noisy).n_components_
    assert PCA("mle").fit(x).n_components_ == rank


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("level_count", [4, 5, 8])
@pytest.mark.parametrize("unit", [1e-9, 1, 1e4])
def test_mle_of_balanced_one_hot_columns_is_their_rank(level_count, dtype, unit):
    x = np.tile(np.eye(level_count, dtype=dtype) * unit, (30, 1))
    assert PCA("mle").fit(x).n_components_ == level_count - 1


@pytest.mark.parametrize("eigenvalues", [[9, 9, 9, 1, 1, 1, 1], [9, 5, 4, 1, 1, 1, 1]])
def test_mle_separates_signal_from_tied_noise(rng, eigenvalues):
    assert PCA("mle").fit(make_data_with_spectrum(rng, 200, 7, eigenvalues)).n_components_ == 3


def test_variance_ratio_must_be_exceeded_and_zero_components_are_allowed(rng):
    x = make_correlated_data(rng, 50, 4)
    ratio = PCA().fit(x).explained_variance_ratio_.cumsum()[1]
    assert PCA(ratio + 1e-15).fit(x).n_components_ == 3
    empty = PCA(0).fit(x)
    assert empty.transform(x).shape == (50, 0)
    assert empty.score(x) == pytest.approx(make_reference(0).fit(x).score(x))


@pytest.mark.parametrize("shape", [(6, 40), (5, 5), (30, 6)])
def test_zero_variance_components_complete_the_basis_without_a_warning(rng, shape):
    x = make_correlated_data(rng, *shape)
    x[:, 1], x[:, 2] = 7, x[:, 0]
    pca = PCA(whiten=True).fit(x)
    assert_close(pca.components_ @ pca.components_.T, np.eye(min(shape)))
    assert_close(pca.explained_variance_, make_reference().fit(x).explained_variance_)
    assert not pca.transform(x)[:, -1].any()
    assert_close(pca.inverse_transform(pca.transform(x)), x)


def test_scale_flip_and_weights_match_repeated_rows(rng):
    pandas = pytest.importorskip("pandas")
    x, weights = make_correlated_data(rng, 60, 4), rng.integers(0, 4, 60)
    dataframe, repeated = pandas.DataFrame(x, columns=list("abcd")), np.repeat(x, weights, axis=0)
    pca = PCA(scale="zscore", flip=["b"]).fit(dataframe, sample_weight=weights)
    expected = compute_reference(repeated * [1, -1, 1, 1])
    assert_close(pca.explained_variance_, expected.eigenvalues)
    scores = pca.transform(dataframe)
    assert_close(abs(np.repeat(scores, weights, axis=0)), abs(expected.scores))
    assert_close(pca.inverse_transform(scores), x)
    assert_close(pca.get_covariance(), np.cov(repeated.T))
    normal = scipy.stats.multivariate_normal(repeated.mean(axis=0), np.cov(repeated.T))
    assert_close(pca.score_samples(dataframe), normal.logpdf(x), 1e-8)


def test_large_mean_and_tiny_eigenvalues_are_accurate(rng):
    x = (make_correlated_data(rng, 5000, 4) + 1e4).astype("float32")
    expected = make_reference().fit(x.astype(float))
    assert_close(PCA().fit_transform(x), expected.transform(x.astype(float)), 1e-4, like=x)
    values = np.array([1, 1e-3, 1e-9, 1e-18])
    x = make_data_with_spectrum(rng, 500, 4, values)
    assert PCA().fit(x).explained_variance_ == pytest.approx(values, rel=1e-4, abs=0)


def test_transform_uses_modified_attributes(rng):
    x = make_correlated_data(rng, 30, 4)
    pca = PCA(3).fit(x)
    expected = pca.transform(x)[:, :2] * [-1, 1]
    pca.components_ = pca.components_[:2] * [[-1], [1]]
    assert_close(pca.transform(x), expected)
    assigned, lazy = PCA(), PCA(3).partial_fit(x)
    assigned.components_, assigned.mean_ = pca.components_, pca.mean_
    assert_close(assigned.transform(x), expected)
    lazy.set_params(n_components=1).mean_ = np.zeros(4)
    assert_close(lazy.transform(x), x @ make_reference(3).fit(x).components_.T)
    assert pca.transform(x.astype("float32")).dtype == "float64"


@pytest.mark.parametrize("dtype", ["float16", "float32", "int16"])
def test_transform_of_a_narrower_dtype_keeps_the_fitted_mean(rng, dtype):
    x = rng.integers(-8, 8, (40, 3)) + 1000.0  # exact in every dtype, unlike its mean
    estimator = PCA(2).fit(x)
    expected = (x - x.mean(axis=0)) @ estimator.components_.T
    np.testing.assert_allclose(estimator.transform(x.astype(dtype)), expected, atol=5e-6)


def test_transform_with_assigned_attributes_rejects_another_width():
    estimator = PCA(2)
    estimator.components_, estimator.mean_ = np.eye(2, 3), np.zeros(3)
    with pytest.raises(ValueError, match="has 1 columns, but the model takes 3"):
        estimator.transform(np.ones((4, 1)))


def test_failed_refit_leaves_the_estimator_unchanged(rng):
    x = make_correlated_data(rng, 30, 4)
    pca = PCA(2).fit(x)
    with pytest.raises(ValueError, match="NaN"):
        pca.fit(x[:, :3] * np.nan)
    assert_close(pca.transform(x), make_reference(2).fit_transform(x), 1e-8)


def test_routed_weights_are_used_only_on_request(rng):
    x, weights = make_correlated_data(rng, 30, 4), rng.integers(1, 4, 30)
    with sklearn.config_context(enable_metadata_routing=True):
        for pca, n in (PCA(2), 30), (PCA(2).set_fit_request(sample_weight=True), weights.sum()):
            pipeline = make_pipeline(pca, Ridge().set_fit_request(sample_weight=True))
            assert pipeline.fit(x, x[:, 0], sample_weight=weights)[0].n_samples_ == n


def test_incremental_component_counts_match_scikit_learn(rng):
    x = make_correlated_data(rng, 40, 6)
    for estimator_class in IncrementalPCA, decomposition.IncrementalPCA:
        assert estimator_class(batch_size=4).fit(x).n_components_ == 4
        assert estimator_class().partial_fit(x[:3]).partial_fit(x[3:]).n_components_ == 3
    wide = rng.standard_normal((10, 20_000))
    assert_attributes_close(IncrementalPCA(2).fit(wide), make_reference(2).fit(wide))


@pytest.mark.parametrize("estimator_class", [PCA, IncrementalPCA])
@pytest.mark.parametrize("batch_count", [3, 17, 120])
def test_partial_fit_is_exact_for_any_split(rng, estimator_class, batch_count):
    x, pca = make_correlated_data(rng, 120, 6) + 1e6, estimator_class(3)
    for batch in np.array_split(x, batch_count):
        pca = pickle.loads(pickle.dumps(pca.partial_fit(batch)))
    assert_attributes_close(pca, make_reference(3).fit(x))
    assert_close(pca.var_, x.var(axis=0), 1e-9)
    assert_attributes_close(
        estimator_class(3).fit(x[:50]).partial_fit(x[50:]), make_reference(3).fit(x)
    )


def test_partial_fit_accepts_one_row_and_recovers_from_invalid_rows(rng):
    x = make_correlated_data(rng, 9, 4)
    pca = PCA(3).partial_fit(x[:1])
    with pytest.raises(NotFittedError, match="needs more rows"):
        pca.transform(x)
    with pytest.raises(ValueError, match="NaN"):
        pca.partial_fit(x * np.nan)
    with pytest.raises(ValueError, match="between 0 and"):
        PCA(5).partial_fit(x)
    assert_attributes_close(pca.partial_fit(x[1:]), make_reference(3).fit(x))


@pytest.mark.slow
def test_partial_fit_beyond_two_to_the_31_values(rng):
    x, pca = make_correlated_data(rng, 2**19, 8).astype("float32"), PCA(2)
    for _ in range(2**9 + 1):
        pca.partial_fit(x)
    assert pca.n_samples_seen_ * 8 > 2**31
    assert_close(
        pca.explained_variance_, make_reference(2).fit(x.astype(float)).explained_variance_, 1e-5
    )


def test_partial_fit_after_a_wide_fit_needs_a_batch_size(rng):
    x = make_correlated_data(rng, 12, 1100)
    with pytest.raises(ValueError, match="Start with partial_fit"):
        PCA(2).fit(x).partial_fit(x)
    assert_attributes_close(
        PCA(2, batch_size=5).fit(x[:6]).partial_fit(x[6:]), make_reference(2).fit(x)
    )


def test_sparse_input_matches_dense(rng):
    x = scipy.sparse.random_array((200, 30), density=0.2, rng=rng, format="coo")
    actual, expected = PCA(4).fit(x), make_reference(4).fit(x.toarray())
    assert_attributes_close(actual, expected)
    assert_close(actual.transform(x), expected.transform(x.toarray()), 1e-8)
    assert actual.score(x) == pytest.approx(expected.score(x.toarray()))
    assert PCA().fit(x).n_components_ == decomposition.PCA().fit(x).n_components_


@pytest.mark.parametrize("has_known_shape", [True, False])
def test_sparse_dask_blocks_match_dense(rng, has_known_shape):
    dense = make_correlated_data(rng, 90, 8) * (rng.random((90, 8)) < 0.4)
    x = make_dask_array(dense, (40, 8))
    if not has_known_shape:
        x = x[x[:, 0] < np.inf]
    x, expected = x.map_blocks(scipy.sparse.csr_array), make_reference(3).fit(dense)
    for actual in PCA(3).fit(x), IncrementalPCA(3).fit(x), PCA(3).partial_fit(x):
        assert_attributes_close(actual, expected)
    assert_close(PCA(3).fit_transform(x), expected.transform(dense), 1e-8, like=dense)
    assert_close(actual.score_samples(x), expected.score_samples(dense), 1e-8)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [({"whiten": "zca"}, "whiten"), ({"batch_size": 0}, "batch_size"), ({"scale": "z"}, "scale")],
)
def test_invalid_parameters_are_rejected(parameters, message):
    for fit in PCA(**parameters).fit, IncrementalPCA(**parameters).partial_fit:
        with pytest.raises(ValueError, match=message):
            fit(np.eye(3))


@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("n", [30, pytest.param(800_000, marks=pytest.mark.slow)])
def test_dataframe_input_and_output(rng, library, n):
    dataframe_class, x = pytest.importorskip(library).DataFrame, make_correlated_data(rng, n, 3)
    x[:, 2] = x[:, 2].round()
    dataframe = dataframe_class({"a": x[:, 0], "b": x[:, 1], "c": x[:, 2].astype(int)})
    pca = PCA(2).set_output(transform=library)
    scores = pca.fit_transform(dataframe)
    assert (type(scores), list(scores.columns)) == (dataframe_class, ["pca0", "pca1"])
    assert_close(scores.to_numpy(), make_reference(2).fit_transform(x), 1e-8)
    assert_close(pca.inverse_transform(scores), pca.inverse_transform(scores.to_numpy()))
    with pytest.raises(ValueError, match="feature names"):
        pca.transform(dataframe[["b", "a", "c"]])


@pytest.mark.slow
def test_grid_search_on_two_processes_matches_scikit_learn(rng):
    x = make_correlated_data(rng, 90, 6)
    y = x @ rng.standard_normal(6)

    def run_search(pca):
        grid = {"pca__n_components": [1, 3, 0.99], "pca__whiten": [False, True]}
        with warnings.catch_warnings(action="error"):
            search = GridSearchCV(make_pipeline(pca, Ridge()), grid, n_jobs=2, cv=3).fit(x, y)
        return pickle.loads(pickle.dumps(search))

    actual, expected = run_search(PCA()), run_search(make_reference())
    assert_close(
        actual.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"], 1e-8
    )
    assert_close(actual.predict(x), expected.predict(x), 1e-8)


@pytest.mark.slow
def test_array_api_dispatch_on_every_available_device():
    script = """if True:
        import numpy as np, pytest, sklearn
        from tests.libraries import Library, assert_close, is_gpu_available
        from tests.references import make_correlated_data
        from xpca.sklearn import PCA
        data = make_correlated_data(np.random.default_rng(0), 50, 5)
        expected = sklearn.decomposition.PCA(2, svd_solver="full").fit(data)
        gpu_libraries = ["cupy", "torch-cuda"] if is_gpu_available() else []
        for name in "array_api_strict", "torch", *gpu_libraries:
            try:
                x = Library(name, None).asarray(data)
            except pytest.skip.Exception:
                continue
            with sklearn.config_context(array_api_dispatch=True):
                for pca in PCA(2).fit(x), PCA(2).partial_fit(x[:9, :]).partial_fit(x[9:, :]):
                    assert_close(pca.components_, expected.components_, 1e-8, like=x)
                    assert_close(pca.transform(x), expected.transform(data), 1e-8, like=x)
                    assert_close(pca.score_samples(x), expected.score_samples(data), 1e-8, like=x)
                with pytest.raises(ValueError, match="same namespace"):
                    pca.transform(data)
            print(name)
    """
    result = run_python("-c", script, env=os.environ | {"SCIPY_ARRAY_API": "1"})
    assert "array_api_strict" in result.stdout


@pytest.mark.slow
def test_missing_scikit_learn_error_names_the_extra():
    script = """if True:
        import sys, xpca
        assert "sklearn" not in sys.modules
        sys.modules["sklearn"] = None
        try:
            import xpca.sklearn
        except ModuleNotFoundError as error:
            print(error)
    """
    assert 'pip install ".[sklearn]"' in run_python("-c", script).stdout
