"""Options are validated before any data is read."""

import inspect

import pytest

import xpca
from tests.libraries import assert_close
from tests.references import compute_reference, make_correlated_data
from xpca._fit.options import FitConfig, FitOptions, MomentsOptions

INVALID_OPTIONS = [
    ("n_components", 0),
    ("n_components", 1.5),
    ("n_components", "most"),
    ("n_components", None),
    ("columns", [0.5]),
    ("scale", "unit"),
    ("flip", {0: True}),
    ("sign", "mx"),
    ("missing", "skip"),
    ("method", "qr"),
    ("method", "svd"),  # valid, but not for an iterator
    ("solver", "qr"),
    ("backend", "fast"),
    ("device", "gpu"),
    ("progress", "yes"),
]


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        (function, name, value)
        for function in (xpca.fit, xpca.moments, xpca.covariance, xpca.correlation)
        for name, value in INVALID_OPTIONS
        if name in inspect.signature(function).parameters
    ],
)
def test_invalid_option_consumes_no_chunk(rng, function, name, value):
    x = make_correlated_data(rng, 30, 3)
    chunks = iter([x[:15], x[15:]])
    with pytest.raises((ValueError, TypeError), match=name):
        function(chunks, **{name: value})
    assert len(list(chunks)) == 2


def test_flip_may_be_none_or_an_iterator(rng):
    x = make_correlated_data(rng, 30, 3)
    assert_close(xpca.fit(x, "all", flip=None).transform(x), compute_reference(x).scores)
    assert_close(xpca.standardize(x, flip=None), xpca.standardize(x))
    assert_close(xpca.correlation(x, flip=None), xpca.correlation(x))
    assert_close(xpca.covariance(x, flip=iter([1])), xpca.covariance(x * [1, -1, 1]))


def test_option_types_match_the_public_signatures():
    def get_defaults(function):
        parameters = inspect.signature(function).parameters
        return {name: item.default for name, item in parameters.items() if name != "data"}

    assert FitConfig()._asdict() == get_defaults(xpca.fit) | {"selected_only": False}
    assert FitOptions.__annotations__.keys() == get_defaults(xpca.fit).keys() - {"n_components"}
    assert MomentsOptions.__annotations__.keys() == get_defaults(xpca.moments).keys()
