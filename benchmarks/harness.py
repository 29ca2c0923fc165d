"""Time xpca and its baselines after checking that their results agree, and format the results."""

import ctypes
import gc
import os
import re
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

IS_QUICK = bool(os.environ.get("XPCA_BENCHMARK_QUICK"))
# Loose, because some baselines lose most of float32's precision on tall matrices.
AGREEMENT_TOLERANCE = 1e-2
THREAD_SPIN_SECONDS = 0.15  # how long a library's idle threads may keep using a core


class Case(NamedTuple):
    """A benchmark case. Each callable blocks until its work is done, and returns its result."""

    name: str
    run_xpca: Callable
    baselines: dict[str, Callable]
    tolerance: float = AGREEMENT_TOLERANCE


class Result(NamedTuple):
    name: str
    seconds: float
    baseline_seconds: dict[str, float]

    @property
    def fastest_baseline(self):
        return min(self.baseline_seconds, key=self.baseline_seconds.get)

    @property
    def fastest_baseline_seconds(self):
        return self.baseline_seconds[self.fastest_baseline]

    @property
    def speedup(self):
        return self.fastest_baseline_seconds / self.seconds


def measure_best_times(calls, round_count=3, round_seconds=0.1):
    """Return each call's minimum time. The calls alternate, so that noise affects all of them."""
    pause_seconds = THREAD_SPIN_SECONDS
    if IS_QUICK:
        round_count, round_seconds, pause_seconds = 1, 0, 0
    best_times = [np.inf] * len(calls)
    for _ in range(round_count):
        for index, call in enumerate(calls):
            time.sleep(pause_seconds)
            elapsed = 0.0
            while elapsed <= round_seconds:
                start = time.perf_counter()
                call()
                seconds = time.perf_counter() - start
                best_times[index] = min(best_times[index], seconds)
                elapsed += seconds
    return best_times


def measure_traced_peak(call):
    """Return the peak number of bytes that `call` allocates, according to tracemalloc."""
    tracemalloc.start()
    call()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak_bytes


def read_process_memory(field):
    """Return a memory field of /proc/self/status, in bytes. Linux only."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"^{field}:\s*(\d+) kB", status, re.MULTILINE)[1])


def measure_resident_peak(call):
    """Return the peak increase in resident bytes during `call`. Linux with glibc only.

    Unlike `measure_traced_peak`, this includes the allocations of C and C++ libraries.
    """
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # otherwise `call` could reuse freed pages unobserved
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM to the current resident size
    initial_bytes = read_process_memory("VmRSS")
    call()
    return max(0, read_process_memory("VmHWM") - initial_bytes)


def check_agreement(case):
    """Run every implementation once, which also warms it up, and compare the results."""
    actual = np.asarray(case.run_xpca())
    for name, baseline in case.baselines.items():
        expected = np.asarray(baseline())
        error = np.abs(actual - expected).max() / np.abs(expected).max()
        if not error < case.tolerance:
            raise SystemExit(f"{case.name}: xpca and {name} differ by {error:.1e}")


def run_case(case, **timing_options):
    check_agreement(case)
    calls = [case.run_xpca, *case.baselines.values()]
    seconds, *baseline_seconds = measure_best_times(calls, **timing_options)
    return Result(case.name, seconds, dict(zip(case.baselines, baseline_seconds, strict=True)))


def limit_shape(shape):
    """Return `shape`, or in quick mode a small shape with the same longest axis."""
    if not IS_QUICK:
        return tuple(shape)
    longest_axis = np.argmax(shape)
    return tuple(min(size, 600 if axis == longest_axis else 48) for axis, size in enumerate(shape))


def make_jitted_call(function, x):
    """Return a blocking call of ``jax.jit(function)(x)`` that returns its first output."""
    import jax

    compiled = jax.jit(function)
    return lambda: jax.block_until_ready(compiled(x))[0]


def format_milliseconds(seconds):
    return np.format_float_positional(seconds * 1e3, 3, fractional=False, trim="-")


def format_row(*values):
    return "| " + " | ".join(map(str, values)) + " |"


def format_shape(*shape):
    return " \N{MULTIPLICATION SIGN} ".join(f"{size:,}" for size in shape)


def print_header(text_columns, number_columns):
    """Print a Markdown table header with left-aligned, then right-aligned columns."""
    print(format_row(*text_columns, *number_columns))
    print(format_row(*["---"] * len(text_columns), *["--:"] * len(number_columns)))
