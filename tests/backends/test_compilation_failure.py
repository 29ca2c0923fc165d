import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import xpca
from tests.libraries import assert_close
from tests.references import compute_reference, make_correlated_data
from xpca._backends import availability

pytest.importorskip("numba")


@pytest.fixture(autouse=True)
def _break_compiler(monkeypatch):
    from xpca._backends.cpu import jit

    def fail(function, dtype):
        raise RuntimeError("LLVM ERROR: cannot select")

    compile_kernel = jit.Kernel.compile
    monkeypatch.setattr(jit, "_compile_function", fail)
    monkeypatch.setattr(  # a new instance has no compiled code from earlier tests
        jit.Kernel, "compile", lambda self, dtype: compile_kernel(jit.Kernel(self._function), dtype)
    )
    monkeypatch.setattr(availability, "NUMBA_FAILURES", [])


@pytest.mark.parametrize(
    ("convert", "options"),
    [
        (np.asarray, {}),
        (np.asfortranarray, {}),
        (lambda x: pd.DataFrame({j: x[:, j].copy() for j in range(8)}, copy=False), {}),
        (scipy.sparse.csr_array, {}),
        (np.asarray, {"missing": "drop"}),
        (np.asarray, {"method": "svd"}),
    ],
)
def test_fit_falls_back_with_one_warning(rng, convert, options):
    x = make_correlated_data(rng, 20_000, 8)
    with pytest.warns(xpca.BackendWarning, match="cannot compile.*cannot select") as caught:
        models = [xpca.fit(convert(x), 2, **options) for _ in range(2)]
    assert len(caught) == 1
    for model in models:
        assert_close(model.eigenvalues, compute_reference(x).eigenvalues)
    assert "numba" not in models[1].plan.accumulate


@pytest.mark.parametrize("shape", [(2000, 3, 3), (500, 6, 6)])
def test_eigh_falls_back_with_one_warning(rng, shape):
    a = rng.standard_normal(shape)
    with pytest.warns(xpca.BackendWarning) as caught:
        actual = xpca.eigh(a).eigenvalues
    assert len(caught) == 1
    assert_close(actual, np.linalg.eigvalsh(a))
