import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import xpca
from tests.libraries import assert_close
from tests.references import compute_reference, make_correlated_data, make_data_with_spectrum


def compute_reference_zca(x, k):
    """Return the ZCA scores of the centered rows, from their left and right singular vectors."""
    left, _, right = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)
    return left[:, :k] @ right[:k] * np.sqrt(len(x) - 1)


def compute_zca(x, k, **options):
    return xpca.fit(x, k, scale="center", **options).transform(x, whiten="zca")


def differentiate_reference(x, k, direction):
    step = 1e-6
    forward, backward = (compute_reference_zca(x + h * direction, k) for h in (step, -step))
    return (forward - backward) / (2 * step)


@pytest.mark.parametrize("whiten", ["none", "False", "ZCA", None, 2, np.ones(3)])
def test_invalid_whiten_is_rejected_by_every_method(rng, tmp_path, whiten):
    x = make_correlated_data(rng, 20, 3)
    np.save(tmp_path / "x.npy", x)
    model = xpca.fit(x, 3)
    for call in (
        lambda: model.transform(x, whiten),
        lambda: model.inverse_transform(x, whiten),
        lambda: model.to_affine(whiten),
        lambda: model.transform_file(tmp_path / "x.npy", tmp_path / "y.npy", whiten=whiten),
        lambda: xpca.rotate(model).transform(x, whiten),
        lambda: xpca.cluster(model, x, 2, whiten=whiten),
    ):
        with pytest.raises(ValueError, match="whiten must be"):
            call()


@pytest.mark.parametrize("k", [2, 4])
def test_zca_matches_the_reference_and_is_inverted(lib, rng, k):
    data = make_correlated_data(rng, 60, 4)
    x = lib.asarray(data)
    model = xpca.fit(x, k, scale="center")
    actual = model.transform(x, whiten="zca")
    assert_close(actual, compute_reference_zca(data, k), like=x)
    reference = compute_reference(data, divisor=1)
    expected_rows = reference.scores[:, :k] @ reference.components[:k] + data.mean(axis=0)
    assert_close(model.inverse_transform(actual, whiten="zca"), expected_rows, like=x)


def test_zca_of_a_batch_uses_the_component_count_of_each_element(rng):
    x = rng.standard_normal((2, 50, 4))
    x[0] += 5 * x[0, :, :1]
    expected = [compute_reference_zca(x[0], 1), compute_reference_zca(x[1], 3)]
    assert_close(compute_zca(x, 0.7), expected)


def test_zca_ignores_components_below_the_noise_floor(rng):
    x = make_data_with_spectrum(rng, 40, 4, [3, 1])
    assert_close(compute_zca(x, "all"), compute_reference_zca(x, 2))


def test_zca_of_dataframes_sparse_matrices_and_chunks(rng):
    x = make_correlated_data(rng, 30, 3)
    dataframe, expected = pd.DataFrame(x, columns=list("abc")), compute_reference_zca(x, 3)
    model = xpca.fit(dataframe, 3, scale="center")
    actual = model.transform(dataframe[list("cab")], whiten="zca")
    assert list(actual) == list("abc")
    assert_close(actual.values, expected)
    assert_close(model.inverse_transform(actual[list("bca")], whiten="zca").values, x)
    assert_close(model.transform(scipy.sparse.csr_array(x), whiten="zca"), expected)
    assert_close(np.vstack(list(model.transform([x[:9], x[9:]], whiten="zca"))), expected)


GRADIENT_CASES = [
    pytest.param(12, 3, [1, 1, 1], 3, id="all-equal"),
    pytest.param(12, 3, [1 + 1e-13, 1, 1 - 1e-14], 3, id="nearly-equal"),
    pytest.param(12, 4, [4, 4, 1, 1], 2, id="truncated"),
    pytest.param(4, 5, [2, 2, 1], 3, id="wide"),
]


@pytest.mark.parametrize(("n", "m", "eigenvalues", "k"), GRADIENT_CASES)
def test_zca_gradient_at_equal_eigenvalues_in_torch(torch, rng, n, m, eigenvalues, k):
    x = torch.tensor(make_data_with_spectrum(rng, n, m, eigenvalues), requires_grad=True)
    scores = torch.tensor(rng.standard_normal((2, m)))

    def whiten(x):
        return compute_zca(x, k, method="covariance")

    def unwhiten(x):
        model = xpca.fit(x, k, scale="center", method="covariance")
        return model.inverse_transform(scores, whiten="zca")

    assert_close(whiten(x), compute_reference_zca(x.detach().numpy(), k))
    for function in whiten, unwhiten:
        assert torch.autograd.gradcheck(function, x, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


def test_zca_derivative_at_equal_eigenvalues_in_jax(jax, rng):
    x, direction = make_data_with_spectrum(rng, 12, 4, [4, 4, 1, 1]), rng.standard_normal((12, 4))
    cotangent = rng.standard_normal((12, 4))
    gradient = jax.jit(jax.grad(lambda x: (compute_zca(x, 2) * cotangent).sum()))(x)
    expected = np.vdot(differentiate_reference(x, 2, direction), cotangent)
    assert np.vdot(gradient, direction) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("method", ["gram", "svd"])
def test_zca_gradient_without_a_covariance_matrix_is_right_or_rejected(torch, rng, method):
    distinct, tied = (
        torch.tensor(make_data_with_spectrum(rng, 4, 6, eigenvalues), requires_grad=True)
        for eigenvalues in ([3, 2, 1], [2, 2, 1])
    )

    def whiten(x):
        return compute_zca(x, 2, method=method)

    assert torch.autograd.gradcheck(whiten, distinct, fast_mode=True)
    with pytest.raises(ValueError, match="method='covariance'"):
        whiten(tied)
    batch = torch.stack([distinct, tied]).detach()
    gradients = torch.vmap(torch.func.grad(lambda x: whiten(x)[0, 0]))(batch)
    assert [bool(gradient.isfinite().all()) for gradient in gradients] == [True, False]
