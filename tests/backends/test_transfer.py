import numpy as np
import pytest

import xpca
from tests.libraries import assert_close
from tests.references import compute_reference, make_correlated_data
from xpca._backends.transfer import as_kernel_array


def test_untracked_tensor_is_viewed_without_a_copy(rng, torch):
    x = torch.asarray(make_correlated_data(rng, 9000, 3)).mT.contiguous().mT
    assert as_kernel_array(x, "auto").ctypes.data == x.data_ptr()
    assert xpca.fit(x).plan.accumulate == "blas"
    assert as_kernel_array(x, "portable") is x
    half = x.to(torch.bfloat16)
    assert_close(
        xpca.fit(half).eigenvalues, compute_reference(half.double().numpy()).eigenvalues, 1e-5
    )


def test_jax_array_is_viewed_without_a_copy(rng, jax):
    x = jax.device_put(make_correlated_data(rng, 9000, 3).astype("float32"), jax.devices("cpu")[0])
    assert as_kernel_array(x, "auto").ctypes.data == x.unsafe_buffer_pointer()
    jax.make_jaxpr(
        lambda traced: (
            traced if as_kernel_array(traced, "auto") is traced else pytest.fail("exported")
        )
    )(x)


def test_zero_copy_views_preserve_gradients(rng, torch):
    untracked = torch.asarray(make_correlated_data(rng, 12, 3))
    tracked, model = untracked.clone().requires_grad_(), xpca.fit(untracked, 2)
    assert torch.autograd.gradcheck(model.transform, tracked, check_forward_ad=True)
    assert torch.autograd.gradcheck(lambda x: xpca.fit(x, 2).transform(untracked), tracked)
    expected = (model.composite_weights / model.scale).expand(12, 3).numpy()
    assert_close(torch.func.grad(lambda x: model.composite(x).sum())(untracked), expected)
    with torch.no_grad():
        assert isinstance(as_kernel_array(tracked, "auto"), np.ndarray)
