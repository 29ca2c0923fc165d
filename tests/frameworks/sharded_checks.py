"""Checks on row-sharded JAX arrays. They need a new process, to set the device count."""

import re
import sys

import jax
import numpy as np

import xpca

jax.config.update("jax_num_cpu_devices", 4)

ROW_COUNT = 4 * 20_001
COLLECTIVE = re.compile(r"= (.*?) (?:all-gather|all-to-all|collective-permute|all-reduce)[a-z-]*\(")


def compute_scores(x, weights=None):
    return xpca.fit(x, 2, sample_weight=weights).transform(x)


def get_largest_collective(function, *arguments):
    """Return the size of the largest array that the compiled function communicates."""
    hlo = jax.jit(function).lower(*arguments).compile().as_text()
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(COLLECTIVE.findall(hlo)))
    return max(np.prod([int(length) for length in shape.split(",")]) for shape in shapes)


def check_mesh(axis_type):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((ROW_COUNT, 16)) / np.arange(1, 17) + rng.random((ROW_COUNT, 1)) + 50
    x[:, :4] += rng.standard_normal((ROW_COUNT, 1))
    x, weights = x.astype("float32"), rng.integers(1, 4, ROW_COUNT).astype("float32")
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(axis_type,))
    by_rows = jax.NamedSharding(mesh, jax.P("rows"))
    for arguments in (x,), (x, weights):
        sharded, expected = jax.device_put(arguments, by_rows), compute_scores(*arguments)
        for function in compute_scores, jax.jit(compute_scores):
            actual = function(*sharded)
            np.testing.assert_allclose(actual, expected, atol=2e-3)
            assert actual.sharding.is_equivalent_to(by_rows, 2)
        assert get_largest_collective(compute_scores, *sharded) <= 16 * 16
    host_model, sharded_x = xpca.fit(x, 2), jax.device_put(x, by_rows)
    np.testing.assert_allclose(host_model.composite(sharded_x), host_model.composite(x), atol=2e-3)
    model = xpca.fit(sharded_x, 2)
    np.testing.assert_allclose(model.eigenvalues, host_model.eigenvalues, atol=1e-3)
    np.testing.assert_allclose(model.transform(x[:5]), host_model.transform(x[:5]), atol=2e-3)
    assert model.plan.accumulate == "jax-sharded"


if __name__ == "__main__":
    check_mesh(jax.sharding.AxisType[sys.argv[1]])
    print("passed")
