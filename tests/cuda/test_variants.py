"""Every kernel variant: compared with NumPy, compiled for two GPUs, and run under sanitizers."""

from collections import Counter

import numpy as np
import pytest

from tests.cuda.variants import CASES


@pytest.mark.parametrize("name", CASES)
def test_matches_numpy(gpu, rng, name):
    CASES[name](gpu.asarray, rng)


def test_cases_cover_every_variant(simulator, rng):
    from xpca._backends.cuda import jacobi, narrow, project

    for case in CASES.values():
        case(simulator.asarray, rng)
    sizes = range(1, 65)
    matrices = [np.empty((0, m, m), dtype) for m in sizes for dtype in ("float32", "float64")]
    jacobi_count = len({(a.dtype, jacobi.get_variant(a)) for a in matrices})
    narrow_count = len({narrow.get_variant(np.empty((n, m))) for m in sizes for n in (1, 999)})
    project_count = len({project.get_variant(m, k) for m in sizes for k in range(1, 33)})
    actual = Counter(unit.func_name for unit in simulator.launched)
    assert actual.pop("jacobi_in_registers") + actual.pop("jacobi_in_shared_memory") == jacobi_count
    sparse_names = "expand_rows flag_nan_rows sum_columns project_sparse_rows multiply_transposed"
    assert actual == {
        "narrow_moments": 2 * narrow_count,
        "project_rows": 2 * project_count,
        "standardize_runs": (4 + 3) * 2,  # 4 input dtypes, of which 3 split; masked or not
        "reduce_runs": 4,  # column sums; products of float32, of float64, and split
        **dict.fromkeys(sparse_names.split(), 2 * 2),  # value and index dtypes
    }


@pytest.mark.parametrize("name", CASES)
def test_compiles_without_register_spills(simulator, rng, name):
    from tests.cuda.simulator.compiler import get_gpu_resources

    CASES[name](simulator.asarray, rng)
    for unit, block_size in simulator.launched.items():
        for architecture in "sm_80", "sm_90":
            resources = get_gpu_resources(unit, architecture)
            assert resources["bytes spill stores"] == resources["bytes stack frame"] == 0
            assert resources["registers"] * block_size <= 2**16


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
@pytest.mark.parametrize("name", CASES)
def test_passes_sanitizer(simulator, rng, name, sanitizer):
    simulator.sanitizer = sanitizer
    CASES[name](simulator.asarray, rng)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("tall-15-float32", "narrow_moments"),
        ("split-float32", "standardize_runs"),
        ("wide-float32", "reduce_runs"),
        ("project-70-3-float32", "project_rows"),
        ("jacobi-warp-float32", "jacobi_in_shared_memory"),
        ("jacobi-block-float32", "jacobi_in_shared_memory"),
        ("sparse-int32-float32", "sum_columns"),
    ],
)
def test_removing_any_barrier_causes_a_data_race(simulator, rng, name, kernel):
    from tests.cuda.simulator.compiler import BARRIER, SanitizerError

    CASES[name](simulator.asarray, rng)
    unit = next(unit for unit in simulator.launched if unit.func_name == kernel)
    barrier_count = len(BARRIER.findall(unit.code))
    assert barrier_count
    simulator.sanitizer = "thread"
    for index in range(barrier_count):
        simulator.removed_barriers = {kernel: index}
        with pytest.raises(SanitizerError, match="data race"):
            CASES[name](simulator.asarray, rng)


def test_out_of_bounds_read_is_detected(simulator):
    from tests.cuda.simulator.compiler import SanitizerError
    from xpca._backends.cuda import narrow
    from xpca._backends.cuda.layout import StridedBatch

    simulator.sanitizer = "address,undefined"
    x = simulator.asarray(np.ones((9, 3)))
    with pytest.raises(SanitizerError, match="heap-buffer-overflow"):
        narrow.accumulate(StridedBatch(x, batch_stride=0, row_stride=4, column_stride=1), None)
