import dataclasses
import pickle

import numpy as np
import pytest

import xpca
from tests.libraries import assert_close, to_numpy
from tests.references import compute_reference, make_correlated_data
from xpca._model.model import build_model, get_state
from xpca._model.state_operations import negate_components


def test_correlations_match_those_of_variables_with_scores(lib, rng):
    data = make_correlated_data(rng, 60, 4)
    flipped = data * [1, 1, -1, 1]
    scores = compute_reference(flipped, divisor=1).scores[:, :2]
    actual = xpca.fit(lib.asarray(data), 2, scale="center", flip=[2]).correlations
    assert_close(actual, np.corrcoef(flipped.T, scores.T)[:4, 4:])


def test_select_increases_and_decreases_the_component_count(lib, rng):
    data = make_correlated_data(rng, 60, 4)
    model, expected = xpca.fit(lib.asarray(data), 2), compute_reference(data).components
    for n_components, count in (1, 1), (3, 3), ("all", 4):
        assert_close(model.select(n_components).components, expected[:count])
    assert model.n_components == 2


def test_to_converts_between_namespaces(lib, rng):
    data = make_correlated_data(rng, 60, 4)
    x, expected = lib.asarray(data), compute_reference(data).scores[:, :2]
    converted = xpca.fit(data, 2).to(lib.xp, lib.device)
    assert_close(converted.transform(x), expected, like=x)
    assert_close(converted.mean, data.mean(axis=0), like=x)
    assert_close(xpca.fit(x, 2).to(np).transform(data), expected, like=data)


def test_to_a_namespace_without_float64_does_not_round_the_mean(jax, rng):
    x = make_correlated_data(rng, 30, 3) + 1e9
    with jax.enable_x64(False):
        model = xpca.fit(x, 2, backend="portable").to(jax.numpy)
        assert_close(model.transform(x), compute_reference(x - 1e9).scores[:, :2])


def test_scores_have_the_namespace_of_the_input_rows(lib, rng):
    data = make_correlated_data(rng, 60, 4)
    x, expected = lib.asarray(data), compute_reference(data).scores[:, :2]
    assert_close(xpca.fit(data, 2).transform(x), expected, like=x)
    assert_close(xpca.fit(x, 2).transform(data.tolist()), expected, like=data)


def test_indexing_selects_batch_elements(lib, rng):
    data = make_correlated_data(rng, 2, 3, 20, 4)
    model, expected = xpca.fit(lib.asarray(data), 2), compute_reference(data[1, 2]).eigenvalues
    for element in model[1][2], model[-1, 2], model[..., 2][1], model[:, 1:][1, 1]:
        assert_close(element.eigenvalues, expected)
    assert len(list(model)) == 2
    with pytest.raises(IndexError):
        model[0, 0, 0]
    with pytest.raises(TypeError, match="Only a batched model"):
        model[0, 0][0]


def test_empty_batch_slice_and_array_valued_component_count(lib, rng):
    model = xpca.fit(lib.asarray(make_correlated_data(rng, 3, 20, 4)))
    assert tuple(model[0:0].eigenvalues.shape) == (0, 4)
    assert model.select(model.n_components[0]).n_components == model[0].n_components


def test_model_is_immutable_and_shares_no_memory(rng):
    x = make_correlated_data(rng, 40, 3)
    model, original = xpca.fit(x, 2), x.copy()
    expected = compute_reference(original).composite(2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.n_components = 3
    x[:] = model.components[:] = model.eigenvalues[:] = model.mean[:] = 0
    assert_close(model.composite(original), expected)
    assert_close(pickle.loads(pickle.dumps(model)).composite(original), expected)


def test_negated_components_change_scores_and_composite(rng):
    x = make_correlated_data(rng, 40, 4)
    model = build_model(negate_components(get_state(xpca.fit(x, 3)), [1]))
    reference = compute_reference(x)
    expected = reference.scores[:, :3] * [1, -1, 1]
    assert_close(model.transform(x), expected)
    assert_close(model.composite(x), expected @ reference.rates[:3])


def test_select_warns_about_components_below_the_noise_floor(lib, rng):
    noise = rng.standard_normal((60, 4))
    data = (noise[:, :1] + noise * [0, 3e-4, 2e-4, 1e-4]).astype("float32")
    with pytest.warns(xpca.PrecisionWarning, match="method='svd'"):
        xpca.fit(lib.asarray(data), 1).select("all")
    actual = xpca.fit(lib.asarray(data), 1, method="svd").select("all").eigenvalues
    np.testing.assert_allclose(to_numpy(actual), compute_reference(data).eigenvalues, rtol=0.02)


def test_select_does_not_warn_about_a_constant_column(rng):
    x = make_correlated_data(rng, 30, 3)
    x[:, 1] = 7
    with pytest.warns(xpca.ConstantColumnWarning):
        model = xpca.fit(x, 1)
    assert model.select("all").n_components == 3


@pytest.mark.parametrize("whiten", [False, True, "zca"])
def test_affine_map_matches_transform(lib, rng, whiten):
    data = make_correlated_data(rng, 60, 4)
    x = lib.asarray(data)
    model = xpca.fit(x, 2, flip=[1], columns=[2, 0, 3, 1])
    weight, bias = model.to_affine(whiten)
    assert_close(x @ weight.mT + bias, to_numpy(model.transform(x, whiten)), like=x)


@pytest.mark.parametrize(("dtype", "unit"), [("float32", 1), ("float32", 1e25), ("float64", 1e200)])
def test_affine_map_of_a_batch_with_selected_columns(rng, dtype, unit):
    data = make_correlated_data(rng, 2, 50, 4)
    x = (data * [1, 1, 1, unit]).astype(dtype)
    weight, bias = xpca.fit(x, 2, columns=[3, 0, 1]).to_affine()
    expected = [compute_reference(matrix[:, [3, 0, 1]]).scores[:, :2] for matrix in data]
    assert weight.flags.c_contiguous
    assert_close(x[..., [3, 0, 1]] @ weight.mT + bias[:, None], expected, 1e-4, like=x)
