"""Each test fails if a private PyTorch or JAX API moves or changes its behavior."""

import re
import sys
from pathlib import Path

import xpca
from xpca._lib import jax_internals, torch_internals


def test_private_torch_apis_are_confined_to_one_module():
    private_api = re.compile(r'torch("\])?(\.\w+)*\.(_[a-zA-Z]|experimental|debug_unwrap)')
    paths = Path(xpca.__file__).parent.rglob("*.py")
    users = [path.name for path in paths if private_api.search(path.read_text("utf-8"))]
    assert users == ["torch_internals.py"]


def test_functorch_wrappers_are_detected_and_unwrapped(torch):
    x, observed = torch.ones(2, 3), []

    def record_wrapper(row):
        unwrapped = torch_internals.unwrap_functorch(row)
        observed.append((torch_internals.is_functorch_wrapper(row), unwrapped.shape))
        return row.sum()

    torch.vmap(torch.func.grad(record_wrapper))(x)
    record_wrapper(x)
    assert observed == [(True, (2, 3)), (False, (2, 3))]


def test_make_fx_is_detected_and_its_fake_mode_can_be_disabled(torch):
    from torch.fx.experimental.proxy_tensor import make_fx

    observed = []

    def record_mode(x):
        with torch_internals.disable_dispatch_modes():
            observed.append(type(torch.zeros(1)))
        observed.append(torch_internals.is_make_fx_tracing())
        return x + 1

    make_fx(record_mode, tracing_mode="fake")(torch.ones(2))
    assert observed == [torch.Tensor, True]
    assert not torch_internals.is_make_fx_tracing()


def test_forward_mode_depth_counts_jvp_calls(torch):
    depths = [torch_internals.get_forward_mode_depth()]

    def record_depth(x):
        depths.append(torch_internals.get_forward_mode_depth())
        return x * x

    torch.func.jacfwd(torch.func.jacfwd(record_depth))(torch.ones(1))
    assert depths == [0, 2]


def test_pytree_module_maps_and_registers(torch):
    actual = torch_internals.map_tree(str, {"a": [1, (2,)]}, lambda node: node == (2,))
    assert actual == {"a": ["1", "(2,)"]}
    assert callable(sys.modules[torch_internals.PYTREE_MODULE].register_pytree_node)


def test_tracer_has_a_concrete_value_only_under_eager_differentiation(jax):
    observed = []

    def record_value(x):
        observed.append(jax_internals.get_concrete_value(x))
        return x

    jax.grad(record_value)(2.0)
    jax.jit(record_value)(2.0)
    assert observed == [2.0, None]
