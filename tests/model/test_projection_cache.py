import gc
import pickle
import weakref

import pytest
import scipy.sparse

import xpca
from tests.libraries import assert_close
from tests.references import compute_reference, make_correlated_data
from xpca._core import projection


def test_weights_are_built_once_for_each_kind_of_input(rng, monkeypatch):
    x = make_correlated_data(rng, 30, 4)
    model, reference = xpca.fit(x, 2), compute_reference(x)
    calls, compute_shift_scale = [], projection.compute_shift_scale

    def record_call(*args, **kwargs):
        calls.append(args)
        return compute_shift_scale(*args, **kwargs)

    monkeypatch.setattr(projection, "compute_shift_scale", record_call)
    expected = reference.scores[:, :2]
    for _ in range(2):
        assert_close(model.transform(x.astype("float32")), expected, 1e-5, like=x.astype("float32"))
        assert_close(model.transform(x), expected, like=x)
        assert_close(model.transform(scipy.sparse.csr_array(x)), expected)
        assert_close(model.transform(x, whiten=True), expected / reference.eigenvalues[:2] ** 0.5)
    assert len(calls) == 4


def test_composite_weights_are_cached_for_each_convention(rng):
    x = make_correlated_data(rng, 30, 4)
    model = xpca.fit(x, 2)
    scores, rates = model.transform(x), model.contribution_rate[:2]
    for _ in range(2):
        assert_close(model.composite(x), scores @ rates)
        assert_close(model.composite(x, "rescaled"), scores @ rates / rates.sum())
    with pytest.raises(ValueError, match="convention must be one of"):
        model.ranking(x, ["textbook"])


def test_cache_is_not_pickled_and_does_not_keep_the_model_alive(rng):
    x = make_correlated_data(rng, 30, 4)
    model = xpca.fit(x, 2)
    expected = pickle.dumps(model)
    model.transform(x)
    assert pickle.dumps(model) == expected
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
