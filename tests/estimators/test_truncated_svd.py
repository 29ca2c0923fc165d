import numpy as np
import pytest
import scipy.sparse

from tests.libraries import assert_close, make_dask_array
from tests.references import make_correlated_data

sklearn = pytest.importorskip("sklearn", minversion="1.10")

from sklearn import decomposition  # noqa: E402
from sklearn.utils.estimator_checks import parametrize_with_checks  # noqa: E402

from xpca.sklearn import TruncatedSVD  # noqa: E402

CONVERTERS = {
    "dense": np.asarray,
    "csr": scipy.sparse.csr_array,
    "csc": scipy.sparse.csc_matrix,
    "dask": lambda x: make_dask_array(x, (9, -1)).map_blocks(scipy.sparse.csr_array),
}


@pytest.mark.filterwarnings("ignore")
@parametrize_with_checks([TruncatedSVD()])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("shape", [(60, 12), (12, 60)])
@pytest.mark.parametrize("container", CONVERTERS)
def test_results_match_arpack(rng, shape, container):
    x = make_correlated_data(rng, *shape) * (rng.random(shape) < 0.4)
    x[:, 0], x[:, 1] = 3, 0
    actual, expected = TruncatedSVD(4), decomposition.TruncatedSVD(4, algorithm="arpack")
    scores = expected.fit_transform(x)
    assert_close(actual.fit_transform(CONVERTERS[container](x)), scores, 1e-7, like=x)
    for name in [
        "components_",
        "singular_values_",
        "explained_variance_",
        "explained_variance_ratio_",
    ]:
        assert_close(getattr(actual, name), getattr(expected, name), 1e-7)
    assert_close(actual.transform(CONVERTERS[container](x)), scores, 1e-7)
    assert_close(actual.inverse_transform(scores), expected.inverse_transform(scores), 1e-7)
    assert list(actual.get_feature_names_out()) == list(expected.get_feature_names_out())


def test_wide_data_has_as_many_components_as_rows(rng):
    x = rng.standard_normal((3, 8))
    actual = TruncatedSVD(5).fit(x)
    assert_close(actual.singular_values_, np.linalg.svd(x, compute_uv=False))
    assert_close(actual.inverse_transform(actual.transform(x)), x)
    with pytest.raises(ValueError, match="at most n_features=8"):
        TruncatedSVD(9).fit(x)


def test_components_beyond_the_rank_complete_the_basis(rng):
    x = rng.standard_normal((20, 2)) @ rng.standard_normal((2, 5))
    actual = TruncatedSVD(4).fit(x)
    assert_close(actual.components_ @ actual.components_.T, np.eye(4))
    assert_close(actual.singular_values_, np.linalg.svd(x, compute_uv=False)[:4])
