"""A kernel that fails its first-use probe is replaced, with one warning."""

import numpy as np
import pytest

import xpca
from tests.libraries import assert_close
from tests.references import compute_reference, make_correlated_data


def fail_to_compile(arguments):
    raise RuntimeError("NVRTC_ERROR_COMPILATION")


def write_wrong_values(arguments):
    for name in "products", "column_sums", "values", "scores":
        if name in arguments:
            arguments[name].fill(1)


@pytest.mark.parametrize(
    ("fault", "message"), [(fail_to_compile, "does not run.*NVRTC"), (write_wrong_values, "wrong")]
)
@pytest.mark.parametrize(
    ("kernel_name", "m", "description"),
    [
        ("narrow_moments", 4, "moments"),
        ("standardize_runs", 33, "moments"),
        ("jacobi_in_registers", 4, "Jacobi"),
        ("project_rows", 4, "projection"),
    ],
)
def test_faulty_kernel_gives_one_warning_and_correct_results(
    gpu, rng, monkeypatch, fault, message, kernel_name, m, description
):
    from xpca._backends.cuda.jit import Kernel

    launch = Kernel.launch

    def launch_with_fault(kernel, *sizes, **arguments):
        if kernel._rawkernel._func.__name__ == kernel_name:
            return fault(arguments)
        return launch(kernel, *sizes, **arguments)

    monkeypatch.setattr(Kernel, "launch", launch_with_fault)
    monkeypatch.setattr("xpca._backends.cuda.probe._results", {})
    data = make_correlated_data(rng, 2, 90, m)
    x = gpu.asarray(data)
    expected = np.stack([compute_reference(matrix).scores[:, :2] for matrix in data])
    with pytest.warns(xpca.BackendWarning, match=f"{description} kernel.*{message}") as caught:
        actual = xpca.fit(x, 2, method="covariance").transform(x)
    assert len(caught) == 1
    assert_close(actual, expected, like=x)
    actual = xpca.fit(x, 2, method="covariance").transform(x)  # a warning would now be an error
    assert_close(actual, expected, like=x)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((50, 1), "float64"),
        ((600, 2), "float64"),
        ((600, 32), "float64"),
        ((400, 300), "float64"),
        ((3, 70, 9), "float64"),
        ((3000, 40), "float32"),
        ((3000, 40), "float16"),
    ],
)
def test_probes_run_the_variants_that_the_data_uses(simulator, rng, monkeypatch, shape, dtype):
    from xpca._backends import dispatch

    monkeypatch.setattr("xpca._backends.cuda.probe._results", {})
    x = simulator.asarray(rng.standard_normal(shape).astype(dtype))
    dispatch.select_kernel(dispatch.ACCUMULATE, x, "auto")
    dispatch.select_kernel(dispatch.PROJECT, x, "auto", 1)
    dispatch.select_kernel(dispatch.JACOBI, simulator.asarray(np.ones((2, 9, 9))), "auto")
    probed = set(simulator.launched)
    xpca.fit(x, 1).transform(x)
    assert set(simulator.launched) == probed
