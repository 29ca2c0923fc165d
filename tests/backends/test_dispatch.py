import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from tests.references import run_python
from xpca._backends import availability, dispatch

FIT_SCRIPT = (
    "import numpy as np, xpca; x = np.random.default_rng(0).random((50_000, 4)); m = xpca.fit(x);"
    "assert np.allclose(m.eigenvalues[::-1], np.linalg.eigvalsh(np.corrcoef(x.T)));"
    "print(m.plan.accumulate)"
)


@pytest.mark.parametrize(
    ("table", "shape", "dtype", "name"),
    [
        ("ACCUMULATE", (100, 10), "f8", "portable"),
        ("ACCUMULATE", (5000, 10), "f8", "blas"),
        ("ACCUMULATE", (10**6, 10), "u1", "numba"),
        ("ACCUMULATE", (10**6, 3), "f8", "numba-columns"),
        ("QL", (1000, 9, 9), "f8", "numba-ql"),
        ("PROJECT", (10**4, 20, 3), "f4", "numba"),
        ("JACOBI", (10, 10), "f8", "portable"),
        ("JACOBI", (10**4, 3, 3), "f8", "numba-stack"),
        ("JACOBI", (200, 200), "f8", "numba-rows"),
        ("LIBRARY", (10, 10), "f8", "portable"),
        ("LIBRARY", (100, 80, 80), "f8", "lapack-threads"),
        ("LIBRARY", (900, 900), "f4", "lapack-float32"),
    ],
)
def test_kernel_is_selected_by_shape_and_dtype(table, shape, dtype, name):
    pytest.importorskip("numba")
    x, kernels = np.broadcast_to(np.zeros((), dtype), shape), getattr(dispatch, table)
    assert dispatch.select_kernel(kernels, x, "auto").name == name
    assert dispatch.select_kernel(kernels, x, "portable").name == "portable"


@pytest.mark.slow
def test_small_inputs_import_no_optional_library():
    scipy = "scipy" if sys.version_info >= (3, 15) else "scipy.linalg"  # no lazy imports before
    script = (
        "import sys, numpy as np, xpca; x = np.random.rand(2000, 30); xpca.fit(x).ranking(x);"
        "xpca.eigh(np.ones((50, 4, 4)), solver='jacobi');"
        f"print(*{{'numba', '{scipy}', 'narwhals', 'torch', 'jax', 'cupy'}} & set(sys.modules))"
    )
    assert run_python("-c", script).stdout.split() == []


@pytest.mark.slow
def test_blas_kernel_runs_without_numba():
    result = run_python("-c", "import sys; sys.modules['numba'] = None;" + FIT_SCRIPT)
    assert (result.stdout.strip(), result.stderr) == ("blas", "")


@pytest.mark.slow
def test_numba_import_error_gives_one_warning(tmp_path):
    (tmp_path / "numba.py").write_text("raise ImportError('needs an older NumPy')")
    result = run_python(
        "-c", f"{FIT_SCRIPT};{FIT_SCRIPT}", env=os.environ | {"PYTHONPATH": str(tmp_path)}
    )
    assert result.stdout.split() == ["blas", "blas"]
    assert result.stderr.count("BackendWarning") == 1
    assert "needs an older NumPy" in result.stderr


@pytest.mark.slow
def test_kernel_cache_is_shared_and_recovers_from_corruption(tmp_path):
    pytest.importorskip("numba")
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}

    def run_fit(_=None):
        output = run_python("-c", FIT_SCRIPT, env=environment).stdout
        assert output.split()[-1] == "numba"
        return re.findall("data (saved|loaded)", output)

    with ThreadPoolExecutor() as pool:  # two processes compile at once
        assert ["saved"] in list(pool.map(run_fit, range(2)))
    assert run_fit() == ["loaded"]
    (path,) = tmp_path.rglob("*.nbi")
    path.write_bytes(path.read_bytes()[:100])
    assert [run_fit(), run_fit()] == [["saved"], ["loaded"]]
    (path,) = tmp_path.rglob("*.nbc")
    code = path.read_bytes()
    offset = code.index(b"\x7fELF") + 200 if b"\x7fELF" in code else len(code) // 2
    path.write_bytes(code[:offset] + bytes(64) + code[offset + 64 :])  # which still unpickles
    assert [run_fit(), run_fit()] == [["saved"], ["loaded"]]


@pytest.mark.slow
def test_kernels_run_with_an_unwritable_cache():
    pytest.importorskip("numba")
    deny_writes = (
        "import numba, tempfile\n"
        "def deny(*_, **__): raise PermissionError\n"
        "tempfile.TemporaryFile = deny\n"  # numba uses it to test each directory
    )
    result = run_python("-c", deny_writes + FIT_SCRIPT, env=os.environ | {"NUMBA_DEBUG_CACHE": "1"})
    assert result.stdout.split() == ["numba"]


@pytest.mark.parametrize(
    ("version", "message"), [("13.6.0", "14 or later"), ("14.0.0", "cannot compile.*no headers")]
)
def test_unusable_cupy_is_reported(monkeypatch, version, message):
    cupy = mock.MagicMock(__version__=version, __spec__=mock.Mock())
    cupy.arange.side_effect = RuntimeError("no headers")
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    assert re.search(message, availability.get_cuda_error.__wrapped__())
