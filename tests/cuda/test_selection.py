"""Methods, devices and grids follow from the attributes of the card."""

import numpy as np
import pytest

import xpca
from tests.cuda.cards import make_card
from xpca._backends import devices
from xpca._core.methods.cost import ProblemShape, rank_methods

METHODS = ["covariance", "gram", "iterative"]


def test_rates_of_an_h100_are_near_its_published_figures():
    card = make_card("H100")
    actual = card.bandwidth, card.float32_rate, card.float64_rate, card.tensor_rate
    np.testing.assert_allclose(actual, [3.0e12, 50e12, 50e12, 700e12], rtol=0.05)


@pytest.mark.parametrize(
    ("card", "shape", "k", "expected"),
    [
        (None, ProblemShape(10**6, 4096, 32), 10, "iterative"),
        ("H100", ProblemShape(10**6, 2048, 32), 10, "covariance"),
        ("H100", ProblemShape(10**6, 4096, 32), 50, "covariance"),
        ("H100", ProblemShape(10**6, 2000, 32, density=0.08), 50, "covariance"),
        ("H100", ProblemShape(10**6, 16000, 32, density=0.001), 10, "iterative"),
        ("H100", ProblemShape(10**5, 16000, 32), 10, "iterative"),
        ("H100", ProblemShape(1000, 10**6, 32), 10, "gram"),
        ("RTX 3060", ProblemShape(10**5, 4096, 64), 10, "iterative"),
        ("H100", ProblemShape(10**6, 8192, 32, is_offloaded=True), 10, "covariance"),
    ],
)
def test_method_depends_on_the_card(card, shape, k, expected):
    shape = shape._replace(card=card and make_card(card))
    assert rank_methods(shape, k, METHODS)[0] == expected


def test_fit_uses_the_costs_of_the_gpu(simulator, rng):
    x = rng.standard_normal((1500, 3)) @ rng.standard_normal((3, 1200)) + rng.random((1500, 1200))
    assert xpca.fit(x, 1).moments is None  # the CPU iterates over the data
    assert xpca.fit(simulator.asarray(x), 1).moments is not None


@pytest.mark.parametrize(
    ("card", "dtype", "m", "expected"),
    [
        ("H100", "float32", 2048, True),
        ("H100", "float64", 2048, True),
        ("H100", "float32", 100, False),
        ("RTX 3060", "float32", 2048, True),
        ("RTX 3060", "float64", 2048, False),
    ],
)
def test_auto_device_offloads_only_where_faster(simulator, monkeypatch, card, dtype, m, expected):
    simulator.use_card(card)
    monkeypatch.setattr(devices, "get_thread_count", lambda: 8)
    x = np.broadcast_to(np.zeros((), dtype), (10**8, m))
    assert devices.should_offload_to_gpu(x, "auto") is expected


def test_grid_and_buffer_sizes_follow_the_card(simulator):
    from xpca._backends.cuda.layout import as_strided, split_rows
    from xpca._backends.cuda.runs import choose_run_length

    x = simulator.cupy.broadcast_to(simulator.asarray(np.zeros((), "f4")), (10**8, 32))
    for name, multiprocessor_count, buffer_mebibytes in ("H100", 132, 1024), ("RTX 3060", 28, 192):
        simulator.use_card(name)
        assert round(10**8 / choose_run_length(as_strided(x, "f"))) == 12 * multiprocessor_count
        assert split_rows(x, x.dtype)[0].stop * 32 * 4 == buffer_mebibytes * 2**20
