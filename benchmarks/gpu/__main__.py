"""Time xpca on a GPU beside other libraries, and append each row to a Markdown file at once.

A time is the median of whole calls, each ending when the GPU is idle. An error is the largest
difference from a float64 reference, relative to the largest reference value. The speedup is over
the fastest baseline whose error is below 1e-3.
"""

import argparse
import os
import statistics
import sys
import time
import warnings
from pathlib import Path

import numpy as np

import xpca
from benchmarks.gpu.cases import HEADLINE_ROWS, OTHER_ROWS
from benchmarks.gpu.environment import Environment
from benchmarks.harness import format_milliseconds, format_row

MAX_XPCA_ERROR, MAX_BASELINE_ERROR = 1e-4, 1e-3
COLUMNS = (
    "Case",
    "Plan",
    "xpca, ms (error)",
    "Input, GB/s",
    "Speedup",
    "Target",
    "Baselines, ms (error)",
)


def measure(env, call, expected, min_seconds):
    """Return the median time and the error of `call`, and free its memory."""
    actual = env.to_numpy(call())[: len(expected)]
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    times = []
    while (
        not times or (len(times) < 3 and sum(times) < 10 * min_seconds) or sum(times) < min_seconds
    ):
        start = time.perf_counter()
        call()
        env.synchronize()
        times.append(time.perf_counter() - start)
    env.free_memory()
    return statistics.median(times), error


def run_row(env, row, min_seconds=0.1):
    """Return the table row. A baseline that fails is reported in it; a failure of xpca raises."""
    case = row.build(env, *row.arguments)
    with warnings.catch_warnings(action="error", category=xpca.BackendWarning):
        _, plan = case.run_xpca()
        seconds, error = measure(env, lambda: case.run_xpca()[0], case.expected, min_seconds)
    if not error < MAX_XPCA_ERROR:
        raise ArithmeticError(f"xpca has an error of {error:.1e}")
    baseline_texts, accurate_times = [], []
    for name, baseline in case.baselines.items():
        try:
            baseline_seconds, baseline_error = measure(env, baseline, case.expected, min_seconds)
        except Exception as failure:  # most baselines copy the input, and may run out of memory
            baseline_texts.append(f"{name} failed ({type(failure).__name__})")
            continue
        baseline_texts.append(
            f"{name} {format_milliseconds(baseline_seconds)} ({baseline_error:.0e})"
        )
        if baseline_error < MAX_BASELINE_ERROR:
            accurate_times.append(baseline_seconds)
    return format_row(
        case.name,
        plan,
        f"{format_milliseconds(seconds)} ({error:.0e})",
        f"{case.input_bytes / seconds / 1e9:,.0f}",
        f"{min(accurate_times) / seconds:.1f}" if accurate_times else "",
        row.target or "",
        "; ".join(baseline_texts),
    )


def run_rows(env, rows, path, *, on_failure=lambda index: None, **timing_options):
    """Append the result of each row to `path`. A row that fails does not stop the others."""

    def append(line):
        print(line, flush=True)
        with path.open("a", encoding="utf-8") as file:
            print(line, file=file)

    if not path.exists():
        append(f"{env.describe()}\n\n{format_row(*COLUMNS)}")
        append(format_row("---", "---", *["--:"] * 4, "---"))
    for index, row in enumerate(rows):
        try:
            append(run_row(env, row, **timing_options))
        except Exception as failure:
            reason = " ".join(f"{type(failure).__name__}: {failure}".split())[:300]
            append(
                format_row(f"{row.build.__name__}{row.arguments}", f"FAILED: {reason}", *[""] * 5)
            )
            on_failure(index)


def main(arguments=None, make_environment=Environment):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the Markdown file to append to")
    parser.add_argument("--rows", choices=["headline", "other", "all"], default="all")
    parser.add_argument("--start", type=int, default=0, help="the index of the first row to run")
    options = parser.parse_args(arguments)
    groups = {"headline": HEADLINE_ROWS, "other": OTHER_ROWS, "all": HEADLINE_ROWS + OTHER_ROWS}
    env = make_environment()

    def restart_if_context_is_lost(index):
        try:
            env.synchronize()
            env.free_memory()
        except Exception:  # after an illegal access, every CUDA call of the process fails
            start = f"--start={options.start + index + 1}"
            command = "-m", "benchmarks.gpu", str(options.output), f"--rows={options.rows}", start
            os.execv(sys.executable, [sys.executable, *command])

    rows = groups[options.rows][options.start :]
    run_rows(env, rows, options.output, on_failure=restart_if_context_is_lost)
    return int("FAILED" in options.output.read_text(encoding="utf-8"))


if __name__ == "__main__":
    sys.exit(main())
