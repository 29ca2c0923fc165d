"""The host synchronizes with the device at most twice in a fit, and never in a transform."""

import array_api_strict
import numpy as np
import pytest

import xpca
from tests.cuda.variants import limit_buffer
from tests.references import make_correlated_data

OPTIONS = [{}, {"n_components": 2}, {"n_components": "kaiser", "scale": "center", "flip": [0]}]


@pytest.fixture(autouse=True)
def use_many_blocks(monkeypatch):
    monkeypatch.setattr("xpca._lib.chunking.DEVICE_BLOCK_SIZE", 1000)
    limit_buffer(monkeypatch, 100_000)


def count_synchronizations(counters, x, **options):
    """Return the counts for a fit and for scoring."""
    for _ in range(2):  # the first use of a kernel also synchronizes for its probe
        counters.synchronizations = 0
        model = xpca.fit(x, **options)
        fit_count, counters.synchronizations = counters.synchronizations, 0
        model.inverse_transform(model.transform(x, whiten=True))
        model.composite(x), model.loadings, model.cumulative_rate
    return fit_count, counters.synchronizations


@pytest.mark.parametrize("options", [*OPTIONS, {"columns": [2, 0]}], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "int32"])
@pytest.mark.parametrize(
    ("shape", "budget"),
    [((3000, 5), 1), ((900, 40), 1), ((30, 401), 2), ((9, 30, 5), 2), ((2, 90, 70), 2)],
)
def test_cuda_kernels(simulator, rng, shape, budget, dtype, options):
    x = simulator.asarray((100 * make_correlated_data(rng, *shape)).astype(dtype))
    fit_count, scoring_count = count_synchronizations(simulator.counters, x, **options)
    assert 1 <= fit_count <= budget
    assert scoring_count == 0


class StrictCounters:
    """Counts every way in which a value leaves a device of array-api-strict."""

    def __init__(self, monkeypatch):
        self.synchronizations, array_type = 0, type(array_api_strict.zeros(1))
        for name in "__bool__", "__int__", "__float__", "__index__", "to_device":
            monkeypatch.setattr(array_type, name, self.count_calls(getattr(array_type, name)))
        monkeypatch.setattr(array_api_strict, "nonzero", self.count_calls(array_api_strict.nonzero))

    def count_calls(self, function):
        def call(*arguments, **options):
            self.synchronizations += 1
            return function(*arguments, **options)

        return call


@pytest.mark.parametrize("options", [*OPTIONS, {"solver": "jacobi"}], ids=str)
@pytest.mark.parametrize("shape", [(3000, 5), (9, 300, 5)])
def test_portable_kernels(rng, monkeypatch, shape, options):
    device = array_api_strict.Device("device1")
    x = array_api_strict.asarray(make_correlated_data(rng, *shape), device=device)
    fit_count = 3 if "solver" in options else 2  # the portable Jacobi also tests convergence
    assert count_synchronizations(StrictCounters(monkeypatch), x, **options) == (fit_count, 0)


def test_row_with_nonfinite_value_has_nan_scores(gpu, rng):
    data = make_correlated_data(rng, 200, 40)
    model = xpca.fit(gpu.asarray(data), "all")
    data[7, 3], data[9, 0] = np.inf, np.nan
    for k in 1, 5, 40:
        scores = model.select(k).transform(gpu.asarray(data)).get()
        assert np.isnan(scores[[7, 9]]).all()
        assert np.isfinite(np.delete(scores, [7, 9], axis=0)).all()
