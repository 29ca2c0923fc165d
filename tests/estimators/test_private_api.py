"""Fail if a private scikit-learn API that `xpca.sklearn._private_api` uses moves or changes."""

import inspect

import pytest

sklearn = pytest.importorskip("sklearn", minversion="1.10")

from sklearn import decomposition  # noqa: E402
from sklearn.utils.metadata_routing import AutoRequestMixin  # noqa: E402

from xpca.sklearn import PCA, IncrementalPCA, _private_api  # noqa: E402


def test_auto_request_attribute_exists_and_is_disabled():
    assert AutoRequestMixin._auto_request_sample_weight is True
    assert PCA._auto_request_sample_weight is IncrementalPCA._auto_request_sample_weight is False


def test_inherited_parameters_are_validated():
    with pytest.raises(ValueError, match="svd_solver"):
        _private_api.validate_inherited_parameters(decomposition.PCA(svd_solver="unknown"))


@pytest.mark.parametrize(
    ("valid", "invalid"),
    [({"whiten": True}, {"whiten": 1}), ({"n_components": 2}, {"n_components": 2.0})],
)
def test_validation_distinguishes_equal_values_of_different_types(valid, invalid):
    _private_api.validate_inherited_parameters(decomposition.PCA(**valid))
    for _ in range(2):
        with pytest.raises(ValueError, match=next(iter(invalid))):
            _private_api.validate_inherited_parameters(decomposition.PCA(**invalid))


def test_parameters_of_other_types_are_validated():
    with pytest.raises(ValueError, match="random_state"):
        _private_api.validate_inherited_parameters(decomposition.PCA(random_state=[0]))


def test_namespace_check_has_the_expected_parameters():
    parameters = inspect.signature(_private_api.check_same_namespace).parameters
    assert list(parameters) == ["X", "estimator", "attribute", "method"]
