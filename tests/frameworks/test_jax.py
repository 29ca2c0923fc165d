import pickle

import numpy as np
import pytest

import xpca
from tests.frameworks.cases import (
    CASES,
    MIXED_CASES,
    SHAPE,
    UNTRACKED_DATA,
    compute_directional_derivative,
    make_data_with_repeated_eigenvalues,
)
from tests.libraries import assert_close, to_numpy
from tests.references import compute_reference, make_correlated_data, run_python
from xpca._core.moments.accumulation import MIN_CONDITIONAL_ROWS

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(autouse=True)
def _enable_float64():
    jax.config.update("jax_enable_x64", True)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_numpy_under_jit_and_vmap(rng, name):
    function, x, direction = (
        CASES[name],
        make_correlated_data(rng, 2, *SHAPE),
        rng.standard_normal(SHAPE),
    )
    weights = rng.standard_normal(function(x[0]).shape)

    def compute_values_and_gradient(x):
        values, vjp = jax.vjp(function, x)
        return values, vjp(jnp.asarray(weights))[0]

    values, gradients = jax.jit(jax.vmap(compute_values_and_gradient))(x)
    assert_close(values[1], function(x[1]), 1e-9)
    expected = (compute_directional_derivative(function, x[1], direction) * weights).sum()
    assert (to_numpy(gradients[1]) * direction).sum() == pytest.approx(expected, rel=1e-5)


def test_eager_gradient_supports_a_rate_and_raises_errors(rng):
    x, direction = make_correlated_data(rng, *SHAPE), rng.standard_normal(SHAPE)

    def compute_loss(x):
        return (xpca.fit(x).composite(x) ** 3).sum()

    expected = compute_directional_derivative(compute_loss, x, direction)
    assert (to_numpy(jax.grad(compute_loss)(x)) * direction).sum() == pytest.approx(
        expected, rel=1e-5
    )
    assert jax.jvp(compute_loss, (x,), (direction,))[1] == pytest.approx(expected, rel=1e-5)
    x[3, 1] = np.nan
    with pytest.raises(ValueError, match=r"Column 1 contains NaN .* row 3"):
        jax.grad(compute_loss)(x)


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
@pytest.mark.parametrize("name", MIXED_CASES)
def test_untracked_operand_preserves_the_gradient(rng, name, wrap):
    x, direction, untracked = (
        make_correlated_data(rng, *SHAPE),
        rng.standard_normal(SHAPE),
        jnp.asarray(UNTRACKED_DATA),
    )
    gradient = wrap(jax.grad(lambda x: (MIXED_CASES[name](x, untracked) ** 3).sum()))(
        jnp.asarray(x)
    )
    expected = compute_directional_derivative(
        lambda x: (MIXED_CASES[name](x, UNTRACKED_DATA) ** 3).sum(), x, direction
    )
    assert (to_numpy(gradient) * direction).sum() == pytest.approx(expected, rel=1e-5)


def test_large_integers_are_exact_or_invalid_without_float64():
    script = """if True:
        import jax, numpy as np, xpca
        small = np.random.default_rng(0).integers(0, 100, (20, 4))
        x = jax.numpy.asarray(small + 1_700_000_000)
        fit, expected = jax.jit(lambda x: xpca.fit(x, 2)), xpca.fit(small, 2).transform(small)
        assert np.allclose(jax.jit(xpca.fit(x, 2).transform)(x), expected, atol=1e-4)
        print(fit(x).valid, fit(small).valid, fit(small * 10**7).valid)
    """
    assert run_python("-c", script).stdout.split() == ["False", "True", "True"]


def test_second_derivatives_match_finite_differences(rng):
    x, direction = make_correlated_data(rng, *SHAPE), rng.standard_normal(SHAPE)
    gradient = jax.jit(jax.grad(lambda x: (xpca.fit(x, 2).transform(x) ** 3).sum()))
    actual = jax.jvp(gradient, (x,), (direction,))[1]
    assert_close(actual, compute_directional_derivative(gradient, x, direction), 1e-5)


@pytest.mark.filterwarnings("ignore::xpca.ConstantColumnWarning")
@pytest.mark.parametrize("method", ["covariance", "gram", "svd"])
def test_gradients_are_correct_when_discarded_eigenvalues_repeat(rng, method):
    x, direction = make_data_with_repeated_eigenvalues(rng), rng.standard_normal((16, 6))
    weights = rng.standard_normal((16, 2))

    def compute_loss(x):
        return (xpca.fit(x, 2, scale="center", method=method).transform(x) * weights).sum()

    actual = (to_numpy(jax.jit(jax.grad(compute_loss))(x)) * direction).sum()
    assert actual == pytest.approx(
        compute_directional_derivative(compute_loss, x, direction), rel=1e-5
    )
    native_gradient = jax.grad(lambda x: jnp.linalg.eigh(x.T @ x)[1][:, -2:].sum())(x)
    assert np.isnan(native_gradient).any()


def test_invalid_data_clears_valid_under_jit(rng):
    x, weights = make_correlated_data(rng, 5, *SHAPE), np.ones((5, SHAPE[0]))
    x[1, 2, 3], x[2], x[3, 0, 0], weights[4, 7] = np.nan, 1, np.inf, -1
    model = jax.jit(jax.vmap(lambda x, w: xpca.fit(x, 2, sample_weight=w)))(x, weights)
    assert to_numpy(model.valid).tolist() == [True, False, False, False, False]
    assert_close(model.eigenvalues[0], compute_reference(x[0]).eigenvalues)
    assert np.isnan(model.eigenvalues[1:]).all()
    ranks = jax.jit(lambda x: xpca.fit(x, 2).ranking(x))(x)
    assert to_numpy(ranks[0]).tolist() == xpca.fit(x[0], 2).ranking(x[0]).tolist()
    assert not to_numpy(ranks[1:4]).any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: xpca.fit(x), "n_components=0.85 depends on array values.*integer"),
        (lambda x: xpca.fit(x, 2).select("kaiser"), "'kaiser' depends on array values"),
        (lambda x: xpca.fit(x, x.argmax()), "static_argnames"),
        (lambda x: xpca.fit(x, 2, missing="pairwise"), "'pairwise' depends on array values"),
        (lambda x: xpca.fit(x, 2, method="iterative"), "no derivative"),
        (lambda x: xpca.fit([UNTRACKED_DATA, x], 2, method="svd"), "no derivative"),
        (lambda x: xpca.Moments.from_matrix(x.T @ x, 9), "no derivative"),
    ],
)
def test_untraceable_options_raise(rng, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.jit(call)(make_correlated_data(rng, *SHAPE))


@pytest.mark.parametrize("asarray", [np.asarray, jnp.asarray], ids=["numpy", "jnp"])
def test_fitted_model_works_as_argument_and_as_constant(rng, asarray):
    data = make_correlated_data(rng, 3, *SHAPE)
    x, expected = (
        asarray(data),
        np.stack([compute_reference(element).scores[:, :2] for element in data]),
    )
    model = pickle.loads(pickle.dumps(xpca.fit(x, 2)))
    assert_close(jax.jit(jax.vmap(xpca.Model.transform))(model, x), expected)
    assert_close(jax.jit(model.transform)(x), expected)
    assert_close(jax.jit(lambda model: model.transform(data))(model), expected)
    element = jax.tree.map(lambda leaf: leaf[1], model)
    assert_close(element.eigenvalues, compute_reference(data[1]).eigenvalues, like=x)
    shapes = jax.eval_shape(lambda model: model, model)
    assert "without values" in repr(shapes)
    assert jax.tree.structure(shapes) == jax.tree.structure(model)


def test_model_returned_by_jit_can_be_saved_and_reselected(rng, tmp_path):
    x = make_correlated_data(rng, *SHAPE)
    model = jax.jit(lambda x: xpca.fit(x, 3))(x)
    model.save(tmp_path / "model.npz")
    assert_close(xpca.load(tmp_path / "model.npz").transform(x), compute_reference(x).scores[:, :3])
    assert str(model.select(0.85)) == str(xpca.fit(x))
    assert pickle.loads(pickle.dumps(model)).n_samples == len(x)


def test_traced_weights_apply_to_untraced_data(rng):
    x, weights = make_correlated_data(rng, *SHAPE), rng.integers(1, 4, SHAPE[0])
    expected = compute_reference(np.repeat(x, weights, axis=0)).eigenvalues
    for data in x, jnp.asarray(x):
        fitted = jax.jit(lambda w, data=data: xpca.fit(data, 2, sample_weight=w).eigenvalues)
        assert_close(fitted(weights), expected)


def test_graph_size_is_independent_of_row_count():
    def count_equations(n):
        x = jax.ShapeDtypeStruct((n, 16), "float32")
        return len(jax.make_jaxpr(lambda x: xpca.fit(x, 2).transform(x))(x).eqns)

    assert count_equations(2**30 + 1) == count_equations(2**26 + 1)


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_gradients_are_correct_across_row_blocks(rng, wrap):
    x = make_correlated_data(rng, 70_001, 4) + 1e6
    direction = rng.standard_normal(x.shape)

    def compute_loss(x):
        return xpca.fit(x, 2).loadings.sum()

    value, gradient = wrap(jax.value_and_grad(compute_loss))(x)
    assert value == pytest.approx(compute_loss(x), rel=1e-9)
    expected = compute_directional_derivative(compute_loss, x, direction, 1e-3)
    assert (to_numpy(gradient) * direction).sum() == pytest.approx(expected, rel=1e-3)


def test_float32_only_mode_is_accurate_at_extreme_scales():
    script = """if True:
        import jax, numpy as np, xpca
        rng = np.random.default_rng(0)
        base = rng.standard_normal((300_000, 3)) @ rng.standard_normal((3, 3))
        fit = jax.jit(lambda x: xpca.fit(x, 2))
        for x in base + 1e5, base * 1e25, base * 1e-25, base.astype(jax.numpy.bfloat16):
            x = jax.numpy.asarray(x)
            expected = np.linalg.eigvalsh(np.corrcoef(np.asarray(x).astype(float).T))[::-1]
            for model in fit(x), xpca.fit(x), xpca.fit(np.asarray(x)):
                assert model.eigenvalues.dtype == "float32"
                scores = jax.jit(xpca.Model.transform)(model, x)
                variances = np.var(np.asarray(scores, float), axis=0)
                error = abs(model.eigenvalues - expected).max()
                print(max(error, abs(variances - expected[:2]).max()))
    """
    errors = list(map(float, run_python("-W", "error::UserWarning", "-c", script).stdout.split()))
    assert len(errors) == 12
    assert max(errors) < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_sharded_rows_are_fitted_and_scored_without_gathering(axis_type):
    assert run_python("-m", "tests.frameworks.sharded_checks", axis_type).stdout == "passed\n"


@pytest.mark.parametrize("factor", [1.0, 1e170], ids=["one pass", "two passes"])
def test_conditional_second_pass_keeps_values_and_gradients(rng, factor):
    x = make_correlated_data(rng, MIN_CONDITIONAL_ROWS, 3)
    direction = rng.standard_normal(x.shape)

    def compute_eigenvalue(rows):
        return xpca.fit(rows * factor, 1).eigenvalues[0]

    def compute_expected(rows):
        return np.linalg.eigvalsh(np.corrcoef(rows.T))[-1]

    value, gradient = jax.jit(jax.value_and_grad(compute_eigenvalue))(jnp.asarray(x))
    step = 1e-5 * direction
    expected_derivative = (compute_expected(x + step) - compute_expected(x - step)) / 2e-5
    np.testing.assert_allclose(value, compute_expected(x), rtol=1e-12)
    np.testing.assert_allclose(np.vdot(gradient, direction), expected_derivative, rtol=1e-5)
