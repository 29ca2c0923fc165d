"""Measure start-up times, and the working memory of a fit."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import xpca
from benchmarks.harness import (
    IS_QUICK,
    format_milliseconds,
    format_row,
    format_shape,
    limit_shape,
    measure_best_times,
    measure_traced_peak,
    print_header,
)

STATES = Path(__file__).parent.parent / "examples" / "states.csv"
PROCESS_COUNT = 1 if IS_QUICK else 5
FIT_SETUP = "import numpy, xpca; x = numpy.random.default_rng(0).random((100_000, 8))"
MEMORY_CASES = [
    ((4_000_000, 32), "float64"),
    ((4_000_000, 32), "uint8"),
    ((30_000, 1024), "float32"),
]


def time_in_subprocess(setup, statement, process_count=PROCESS_COUNT, **environment):
    """Return the minimum time of the first execution of `statement` in a new process."""
    script = f"import timeit; print(timeit.timeit({statement!r}, {setup!r}, number=1))"
    command = [sys.executable, "-c", script]
    return min(
        float(subprocess.check_output(command, env=os.environ | environment))
        for _ in range(process_count)
    )


def measure_startup_times():
    with tempfile.TemporaryDirectory() as cache:
        time_fit = partial(time_in_subprocess, FIT_SETUP, "xpca.fit(x)", NUMBA_CACHE_DIR=cache)
        cold_seconds = time_fit(process_count=1)
        warm_seconds = time_fit()
    command = [sys.executable, "-m", "xpca", "analyze", STATES]
    (command_seconds,) = measure_best_times(
        [partial(subprocess.check_output, command)], round_count=PROCESS_COUNT, round_seconds=0
    )
    return {
        "`import xpca`, after NumPy": time_in_subprocess("import numpy", "import xpca"),
        "First large fit in a process, kernel cached": warm_seconds,
        "First large fit ever, compiling its kernel": cold_seconds,
        "`xpca analyze examples/states.csv`, start to exit": command_seconds,
    }


def main():
    print_header(["Cost"], ["Measured"])
    for name, seconds in measure_startup_times().items():
        print(format_row(name, f"{format_milliseconds(seconds)} ms"))
    rng = np.random.default_rng(0)
    for shape, dtype in MEMORY_CASES:
        x = rng.integers(0, 200, limit_shape(shape), "uint8").astype(dtype)
        xpca.fit(x)  # loads the kernels
        peak_bytes = measure_traced_peak(partial(xpca.fit, x))
        name = f"Memory that a fit adds to {format_shape(*x.shape)}, {dtype}"
        print(format_row(name, f"{peak_bytes / 1e6:.1f} MB"))


if __name__ == "__main__":
    main()
