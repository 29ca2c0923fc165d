"""Look for performance discontinuities and superlinear growth.

The first table gives the time per element just above each dispatch threshold, divided by that just
below it. The second gives the time and memory at ten times the input size, divided by those at one.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

import xpca
from benchmarks.datasets import make_correlated, make_decaying
from benchmarks.harness import (
    format_milliseconds,
    format_row,
    format_shape,
    measure_best_times,
    measure_traced_peak,
    print_header,
)
from xpca._backends import dispatch

RNG = np.random.default_rng(3)


def bind_scoring(method_name, x):
    model = xpca.fit(x[..., : 4 * x.shape[-1], :], 2)
    return partial(getattr(model, method_name), x)


# Each value takes the input, does the untimed preparation, and returns the call to time.
OPERATIONS: dict[str, Callable] = {
    "fit": lambda x: partial(xpca.fit, x, 2),
    "fit, column-major": lambda x: partial(xpca.fit, np.asfortranarray(x), 2),
    "fit, chunks": lambda x: partial(xpca.fit, np.split(x, len(x) // 100)),
    "fit, pairwise": lambda x: partial(xpca.fit, np.where(x > 4, np.nan, x), missing="pairwise"),
    "eigh": lambda x: partial(xpca.eigh, x.mT @ x),
    "standardize": lambda x: partial(xpca.standardize, x),
    "transform": partial(bind_scoring, "transform"),
    "ranking": partial(bind_scoring, "ranking"),
    "rolling": lambda x: partial(xpca.rolling, x, 100),
    "fit_groups": lambda x: partial(xpca.fit_groups, x, RNG.integers(0, len(x) // 50, len(x))),
    "bootstrap": lambda x: partial(xpca.bootstrap, x, n_resamples=100),
    "pcr": lambda x: partial(xpca.pcr, x, x[:, 0], "cv"),
    "outliers": lambda x: partial(xpca.outliers, xpca.fit(x, 3), x),
    "quality": lambda x: partial(xpca.quality, xpca.fit(x, 3), x),
    "cluster": lambda x: partial(xpca.cluster, xpca.fit(x, 3), x, 4),
    "analyze": lambda x: partial(xpca.analyze, x),
}


class Threshold(NamedTuple):
    operation: str
    dtype: str
    shape_below: tuple[int, ...]
    shape_above: tuple[int, ...]


def make_size_threshold(operation, element_count, *trailing_shape):
    length = element_count // math.prod(trailing_shape)
    below, above = (length - 1, *trailing_shape), (length + 1, *trailing_shape)
    return Threshold(operation, "float64", below, above)


THRESHOLDS = [
    *[
        make_size_threshold(operation, element_count, column_count)
        for element_count in (dispatch.THREADED_MIN_SIZE, dispatch.NUMBA_MIN_SIZE)
        for operation, column_count in [
            ("fit", 3),
            ("fit", 19),
            ("standardize", 19),
            ("transform", 19),
        ]
    ],
    make_size_threshold("transform", dispatch.THREADED_MIN_SIZE, 19),
    Threshold("fit", "float64", (10**6, 3), (10**6, 4)),
    Threshold("fit", "float32", (10**6, 6), (10**6, 7)),
    Threshold("fit", "float64", (50_000, 32), (50_000, 33)),
    Threshold("fit", "float32", (20_000, 255), (20_000, 256)),
    Threshold("fit", "float64", (10_000, 319), (10_000, 320)),
    Threshold("fit", "float32", (10_000, 383), (10_000, 384)),
    Threshold("fit, column-major", "float64", (10_000, 383), (10_000, 384)),
    Threshold("fit, column-major", "float64", (1023, 200), (1024, 200)),
    Threshold("fit", "float64", (200, 1024, 9), (200, 1025, 9)),
    Threshold("fit", "float64", (300, 299), (300, 302)),
    Threshold("standardize", "float64", (200_000, 24), (200_000, 25)),
    make_size_threshold("eigh", dispatch.DISPATCH_MIN_SIZE, 9, 9),
    make_size_threshold("eigh", dispatch.NUMBA_MIN_BATCH_SIZE, 9, 9),
    Threshold("eigh", "float64", (10**5, 3, 3), (10**5, 4, 4)),
    Threshold("eigh", "float64", (100, 128, 128), (100, 129, 129)),
    Threshold("eigh", "float32", (100, 256, 256), (100, 257, 257)),
    Threshold("eigh", "float64", (25, 80, 80), (26, 80, 80)),
    Threshold("eigh", "float32", (255, 255), (256, 256)),
]
GROWTH_CASES = [
    ("fit", (10**6, 9)),
    ("fit", (50, 10**5)),
    ("fit", (10**4, 20, 9)),
    ("fit, chunks", (10**5, 9)),
    ("fit, pairwise", (3 * 10**5, 9)),
    ("eigh", (10**4, 9, 9)),
    ("standardize", (10**6, 9)),
    ("transform", (10**6, 9)),
    ("ranking", (10**6, 9)),
    ("rolling", (20_000, 9)),
    ("fit_groups", (3 * 10**5, 9)),
    ("bootstrap", (10**4, 9)),
    ("pcr", (2 * 10**5, 9)),
    ("outliers", (3 * 10**5, 9)),
    ("quality", (3 * 10**5, 9)),
    ("cluster", (10**5, 9)),
    ("analyze", (2 * 10**5, 9)),
]


def prepare_calls(operation, inputs):
    calls = [OPERATIONS[operation](x) for x in inputs]
    for call in calls:
        call()  # loads the kernels
    return calls


def measure_threshold(threshold):
    below = make_correlated(RNG, threshold.shape_below, threshold.dtype)
    above = make_correlated(RNG, threshold.shape_above, threshold.dtype)
    calls = prepare_calls(threshold.operation, [below, above])
    seconds_below, seconds_above = measure_best_times(calls, round_count=2)
    return format_row(
        f"{threshold.operation} {format_shape(*below.shape)}, {threshold.dtype}",
        format_shape(*above.shape),
        format_milliseconds(seconds_below),
        format_milliseconds(seconds_above),
        f"{(seconds_above / above.size) / (seconds_below / below.size):.2f}",
    )


def measure_growth(operation, shape):
    large_shape = list(shape)
    large_shape[np.argmax(shape)] *= 10
    small, large = make_decaying(RNG, shape), make_decaying(RNG, large_shape)
    calls = prepare_calls(operation, [small, large])
    small_bytes, large_bytes = map(measure_traced_peak, calls)
    small_seconds, large_seconds = measure_best_times(calls, round_count=2)
    return format_row(
        f"{operation} {format_shape(*small.shape)}",
        format_milliseconds(small_seconds),
        f"{large_seconds / small_seconds:.1f}",
        f"{large_bytes / small_bytes:.1f}",
    )


def main():
    print_header(["Case", "Shape above"], ["Below, ms", "Above, ms", "Ratio per element"])
    for threshold in THRESHOLDS:
        print(measure_threshold(threshold), flush=True)
    print()
    print_header(["Case"], ["ms", "Time ratio", "Memory ratio"])
    for operation, shape in GROWTH_CASES:
        print(measure_growth(operation, shape), flush=True)


if __name__ == "__main__":
    main()
