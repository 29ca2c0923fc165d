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
from tests.libraries import Library, assert_close, to_numpy
from tests.references import compute_reference, make_correlated_data

torch = pytest.importorskip("torch")


@pytest.fixture(params=["torch", "torch-cuda"])
def asarray(request, monkeypatch):
    torch.compiler.reset()
    return Library(request.param, monkeypatch).asarray


def compile_fullgraph(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, backend=backend)


TRANSFORMS = {
    "eager": lambda function: function,
    "compile": compile_fullgraph,
    "vmap": lambda function: lambda x: torch.vmap(function)(torch.stack([x.flip(1), x]))[1],
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_numpy(asarray, rng, name, transform):
    function, data, direction = (
        CASES[name],
        make_correlated_data(rng, *SHAPE),
        rng.standard_normal(SHAPE),
    )
    x, expected = asarray(data).requires_grad_(), function(data)
    values, weights = TRANSFORMS[transform](function)(x), rng.standard_normal(expected.shape)
    assert_close(values, expected, 1e-9, like=x)
    values.backward(asarray(weights))
    expected = (compute_directional_derivative(function, data, direction) * weights).sum()
    assert (to_numpy(x.grad) * direction).sum() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["scores", "select", "weights", "gram", "svd"])
def test_forward_mode_and_second_derivatives_pass_gradcheck(asarray, rng, name):
    x = asarray(make_correlated_data(rng, *SHAPE)).requires_grad_()
    assert torch.autograd.gradcheck(CASES[name], x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(CASES[name], x, fast_mode=True)


@pytest.mark.parametrize("name", MIXED_CASES)
def test_untracked_operand_preserves_the_gradient(asarray, rng, name):
    data, direction = make_correlated_data(rng, *SHAPE), rng.standard_normal(SHAPE)
    x = asarray(data).requires_grad_()
    (MIXED_CASES[name](x, asarray(UNTRACKED_DATA)) ** 3).sum().backward()
    expected = compute_directional_derivative(
        lambda x: (MIXED_CASES[name](x, UNTRACKED_DATA) ** 3).sum(), data, direction
    )
    assert (to_numpy(x.grad) * direction).sum() == pytest.approx(expected, rel=1e-5)


def test_nested_forward_mode_raises(asarray, rng):
    x = asarray(make_correlated_data(rng, 6, 2))
    with pytest.raises(NotImplementedError, match="hessian"):
        torch.func.jacfwd(torch.func.jacfwd(lambda x: xpca.fit(x, 1).eigenvalues))(x)


def test_compiled_fit_accepts_dynamic_shapes(asarray, rng):
    run = torch.compile(CASES["columns"], fullgraph=True, dynamic=True, backend="aot_eager")
    for n in 9, 12:
        data = make_correlated_data(rng, n, 4)
        assert_close(run(asarray(data)), CASES["columns"](data), 1e-9)


def test_exported_and_traced_graphs_depend_on_their_input(asarray, rng):
    from torch.fx.experimental.proxy_tensor import make_fx

    data, other = make_correlated_data(rng, 2, *SHAPE)

    class Scores(torch.nn.Module):
        def forward(self, x):
            return self.pca.transform(x)

    module, expected = Scores(), xpca.fit(data, 2).transform(other)
    module.pca = xpca.fit(asarray(data), 2)
    for run in (
        make_fx(module)(asarray(data)),
        torch.export.export(module, (asarray(data),)).module(),
        module,
    ):
        assert_close(run(asarray(other)), expected)


def test_torch_func_transforms_match_numpy(asarray, rng):
    data, direction = make_correlated_data(rng, 3, *SHAPE), rng.standard_normal(SHAPE)
    x = asarray(data)

    def compute_loss(x, k=2):
        return (xpca.fit(x, k).transform(x) ** 3).sum()

    for gradient, k in (
        (torch.func.grad(compute_loss)(x[1], 0.85), 0.85),
        (torch.vmap(torch.func.grad(compute_loss))(x)[1], 2),
        (torch.func.jacfwd(compute_loss)(x[1]), 2),
    ):
        expected = compute_directional_derivative(
            lambda x, k=k: compute_loss(x, k), data[1], direction
        )
        assert (to_numpy(gradient) * direction).sum() == pytest.approx(expected, rel=1e-5)
    model = torch.vmap(lambda x: xpca.fit(x, 2))(x)
    assert_close(model[2].transform(x[2]), compute_reference(data[2]).scores[:, :2], like=x)
    scores = torch.vmap(xpca.Model.transform)(xpca.fit(x, 2), x)
    assert_close(scores[2], compute_reference(data[2]).scores[:, :2], like=x)


@pytest.mark.filterwarnings("ignore::xpca.ConstantColumnWarning")
@pytest.mark.parametrize("method", ["covariance", "gram", "svd"])
def test_gradients_are_correct_when_discarded_eigenvalues_repeat(asarray, rng, method):
    data, direction = make_data_with_repeated_eigenvalues(rng), rng.standard_normal((16, 6))
    x, weights = asarray(data).requires_grad_(), rng.standard_normal((16, 2))

    def compute_scores(x, scale="center"):
        return xpca.fit(x, 2, scale=scale, method=method).transform(x)

    compute_scores(x).backward(asarray(weights))
    expected = (compute_directional_derivative(compute_scores, data, direction) * weights).sum()
    assert (to_numpy(x.grad) * direction).sum() == pytest.approx(expected, rel=1e-5)
    compute_scores(x, "zscore").backward(asarray(weights))
    assert x.grad.isfinite().all()


def test_column_that_is_constant_in_one_chunk_keeps_its_gradient(asarray, rng):
    data, direction = make_correlated_data(rng, *SHAPE), rng.standard_normal(SHAPE)
    data[:6, 2] = 5
    x = asarray(data).requires_grad_()
    xpca.fit([x[:6], x[6:]], 2).loadings.sum().backward()
    expected = compute_directional_derivative(
        lambda x: xpca.fit(x, 2).loadings.sum(), data, direction
    )
    assert (to_numpy(x.grad) * direction).sum() == pytest.approx(expected, rel=1e-5)


def test_large_tracked_tensor_uses_optimized_kernels(asarray, rng):
    data = make_correlated_data(rng, 2, 70_000, 5) + 1e6
    x, direction = asarray(data).requires_grad_(), rng.standard_normal(data.shape)
    model = xpca.fit(x, 2)
    assert model.plan.accumulate == "torch-op"
    model.loadings.sum().backward()
    expected = compute_directional_derivative(
        lambda x: xpca.fit(x, 2).loadings.sum(), data, direction, 1e-3
    )
    assert (to_numpy(x.grad) * direction).sum() == pytest.approx(expected, rel=1e-3)


def test_auto_selects_a_differentiable_method(asarray, rng):
    data = rng.standard_normal((1500, 1400)) / np.arange(1, 1401) ** 0.5
    assert xpca.fit(data, 1).plan.route == "iterative"
    assert xpca.fit(asarray(data).requires_grad_(), 1).plan.route != "iterative"


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_models_pass_in_and_out_of_compiled_code(asarray, rng, backend):
    data = make_correlated_data(rng, 40, 4) + 1e9
    x, expected = asarray(data), compute_reference(data).scores[:, :2]
    model = compile_fullgraph(lambda x: xpca.fit(x, 2), backend)(x)
    assert_close(model.eigenvalues, compute_reference(data).eigenvalues, 1e-6, like=x)
    score = compile_fullgraph(lambda model, x: (model.transform(x), model.ranking(x)), backend)
    for candidate in model, xpca.fit(x, 2), xpca.fit(data, 2):
        scores, ranks = score(candidate, x)
        assert_close(scores, expected, 1e-6, like=x)
        assert to_numpy(ranks).tolist() == xpca.fit(data, 2).ranking(data).tolist()


def test_compiled_module_scores_batches_of_any_size(asarray, rng):
    data = make_correlated_data(rng, 60, 4)

    class Whiten(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pca = xpca.fit(asarray(data), 2)

        def forward(self, x):
            return self.pca.transform(x, whiten=True) * self.pca.eigenvalues[:2].sqrt()

    module = Whiten()
    run = compile_fullgraph(module)
    for n in range(2, 20):  # exceeds the recompilation limit
        assert_close(run(asarray(data[:n])), compute_reference(data).scores[:n, :2])
    module.pca = xpca.fit(asarray(data[:30]), 2)
    assert_close(run(asarray(data[:30])), compute_reference(data[:30]).scores[:, :2])


def test_rate_causes_a_graph_break_with_a_reason(asarray, rng):
    data = make_correlated_data(rng, *SHAPE)

    def compute_scores(x):
        return xpca.fit(x * 2).transform(x * 2) + 0

    assert_close(
        torch.compile(compute_scores, backend="aot_eager")(asarray(data)), compute_scores(data)
    )
    torch.compiler.reset()
    with pytest.raises(Exception, match="an integer"):
        compile_fullgraph(compute_scores)(asarray(data))


def test_invalid_data_clears_valid_when_compiled(asarray, rng):
    data = make_correlated_data(rng, *SHAPE)
    fit = compile_fullgraph(lambda x: xpca.fit(x, 2))
    assert fit(asarray(data)).valid
    data[2, 1] = np.nan
    model = fit(asarray(data))
    assert not model.valid
    assert model.components.isnan().all()


def test_autocast_does_not_lower_the_precision(asarray, rng):
    data = make_correlated_data(rng, 500, 4).astype("float32")
    x = asarray(data).requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16):
        scores = xpca.fit(x, 2, backend="portable").transform(x)
    assert_close(scores, compute_reference(data).scores[:, :2], 1e-4, like=x)


def test_bfloat16_matches_float32(asarray, rng):
    x = asarray(make_correlated_data(rng, 700_000, 4)).to(torch.bfloat16)
    data, single = to_numpy(x.double()), x.float()
    model = xpca.fit(x, 2)
    assert model.plan.accumulate != "portable"
    assert_close(model.transform(x), compute_reference(data).scores[:, :2], 1e-4, like=single)
    weights = asarray(np.full(len(data), 2)).to(torch.bfloat16)
    assert xpca.fit(data, sample_weight=weights).n_samples == 2 * len(data)
    x.requires_grad_(), single.requires_grad_()
    for tensor in x, single:
        (xpca.fit(tensor, 2).transform(tensor) ** 3).sum().backward()
    assert_close(x.grad.float(), to_numpy(single.grad), 2e-2)
