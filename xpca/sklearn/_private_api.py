"""Every use of a private scikit-learn API. None of these has a public equivalent."""

from functools import lru_cache
from types import NoneType
from typing import Any

from sklearn.utils._array_api import check_same_namespace
from sklearn.utils._param_validation import validate_parameter_constraints

IMMUTABLE_TYPES = frozenset({NoneType, bool, int, float, str})


class NoAutoRequestMixin:
    """Stop a subclass of a scikit-learn estimator from requesting `sample_weight` by default."""

    _auto_request_sample_weight = False


def validate_inherited_parameters(estimator: Any) -> None:
    """Check the parameters of `estimator` by the constraints of its scikit-learn base class."""
    estimator_class: Any = type(estimator)
    values = [getattr(estimator, name, ...) for name in estimator_class._parameter_constraints]
    if IMMUTABLE_TYPES.issuperset(map(type, values)):
        _validate_immutable_values(estimator_class, *values)
    else:
        estimator._validate_params()


@lru_cache(maxsize=256, typed=True)  # the validation takes as long as a fit of a small matrix
def _validate_immutable_values(estimator_class: Any, *values: object) -> None:
    constraints = estimator_class._parameter_constraints
    parameters = dict(zip(constraints, values, strict=True))
    validate_parameter_constraints(constraints, parameters, estimator_class.__name__)


def check_fitted_namespace(X: Any, estimator: Any, method_name: str) -> None:
    """Under array API dispatch, raise unless `X` has the namespace and device of the fit."""
    check_same_namespace(X, estimator, attribute="components_", method=method_name)
