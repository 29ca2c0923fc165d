"""The example in docs/gpu.md, on a GPU or on the simulator."""

import re
import sys

import numpy as np
import pytest

from tests.libraries import assert_close, to_numpy
from tests.references import ROOT, compute_reference


@pytest.mark.filterwarnings("ignore::xpca.ConstantColumnWarning")
def test_digits_are_fitted_scored_and_ranked_on_tensor_cores(gpu, monkeypatch):
    digits = pytest.importorskip("sklearn.datasets").load_digits().data
    if gpu.name == "simulated":
        monkeypatch.setitem(sys.modules, "cupy", gpu.xp)
    from xpca._backends.cuda.context import get_card

    page = (ROOT / "docs" / "gpu.md").read_text(encoding="utf-8")
    variables = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], variables)

    model, expected = variables["model"], compute_reference(digits, divisor=1)
    k, kernel = model.n_components, "cuda-tensor-core" if get_card().tensor_rate else "cuda"
    assert (model.plan.accumulate, model.plan.device) == (kernel, "cuda:0")
    assert_close(model.eigenvalues, expected.eigenvalues, 1e-6, like=variables["X"])
    assert_close(variables["scores"], expected.scores[:, :k], 1e-4, like=variables["X"])
    composite = expected.scores[:, :k] @ expected.rates[:k]
    expected_ranks = 1 + np.argsort(np.argsort(-composite))
    assert np.abs(to_numpy(variables["ranks"]) - expected_ranks).max() <= 1  # float32 near-ties
