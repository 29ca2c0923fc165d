"""Time every decomposition method and method="auto", or fit the cost model that selects them.

The model is fitted on one grid of shapes and tested on another.
"""

import argparse
import warnings
from itertools import product
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import scipy.optimize
import scipy.sparse

import xpca
from benchmarks.datasets import make_decaying, make_sparse
from benchmarks.harness import (
    format_milliseconds,
    format_row,
    format_shape,
    measure_best_times,
    print_header,
)
from xpca._core.methods import cost
from xpca._fit import fit
from xpca._fit.method_selection import MethodCandidates


class Grid(NamedTuple):
    dense_shapes: list[tuple[int, int]]
    densities_by_sparse_shape: dict[tuple[int, int], float]
    component_counts: list[int]


TRAINING_GRID = Grid(
    dense_shapes=[
        *[(40, 60), (300, 100), (100, 300), (20_000, 64), (60, 20_000), (500, 400), (400, 500)],
        *[(30_000, 300), (300, 30_000), (3000, 700), (700, 3000), (1500, 1500), (12_000, 1200)],
        *[(1200, 12_000), (4000, 2200)],
    ],
    densities_by_sparse_shape={
        (40_000, 200): 0.05,
        (30_000, 1000): 0.01,
        (900, 30_000): 0.01,
        (20_000, 2200): 0.005,
        (25_000, 700): 0.15,
        (12_000, 1300): 0.1,
        (9000, 2400): 0.06,
        (1100, 14_000): 0.07,
    },
    component_counts=[2, 20, 100],
)
TEST_GRID = Grid(
    dense_shapes=[
        *[(90, 170), (800, 260), (150, 9000), (900, 600), (9000, 450), (550, 16_000)],
        *[(2500, 1100), (1050, 5000), (7000, 1800), (2000, 2400)],
    ],
    densities_by_sparse_shape={
        (15_000, 600): 0.03,
        (1300, 20_000): 0.004,
        (50_000, 1600): 0.01,
        (16_000, 1750): 0.12,
    },
    component_counts=[5, 45],
)
MAX_EXACT_ORDER = 2500  # a full eigendecomposition of a larger matrix is never competitive


class Input(NamedTuple):
    x: Any
    description: str


class Variant(NamedTuple):
    method: str
    is_partial: bool = False  # whether Lanczos runs on the covariance or Gram matrix

    def __str__(self):
        return f"{self.method}, partial" if self.is_partial else self.method


class Sample(NamedTuple):
    shape: cost.ProblemShape
    variant: Variant
    k: int
    seconds: float


def iter_cases(grid, *, include_flat):
    """Yield matrices and component counts. The eigenvalues decay as 1 / i, or are flat."""
    rng = np.random.default_rng(2)

    def iter_inputs():
        for index, (shape, dtype) in enumerate(product(grid.dense_shapes, ["float64", "float32"])):
            if include_flat and index % 3 == 2:
                yield Input(make_decaying(rng, shape, dtype, decay=0), f"{dtype}, flat")
            else:
                yield Input(make_decaying(rng, shape, dtype), dtype)
        for index, (shape, density) in enumerate(grid.densities_by_sparse_shape.items()):
            dtype = ["float64", "float32"][index % 2]
            yield Input(make_sparse(rng, shape, density, dtype), f"{dtype}, {density:.1%} stored")

    for case in iter_inputs():
        yield from ((case, k) for k in grid.component_counts if 3 * k <= min(case.x.shape))


def get_problem_shape(x):
    row_count, column_count = x.shape
    density = x.nnz / row_count / column_count if scipy.sparse.issparse(x) else None
    return cost.ProblemShape(row_count, column_count, 8 * x.dtype.itemsize, density)


def list_variants(x, k):
    variants = [Variant("iterative")]
    shape = get_problem_shape(x)._replace(allows_partial=True)
    for method, order in ("covariance", shape.m), ("gram", shape.n):
        if order <= MAX_EXACT_ORDER:
            variants.append(Variant(method))
            if np.isfinite(cost.estimate_partial_solver(shape, method, k)):
                variants.append(Variant(method, is_partial=True))
    return variants


def fit_variant(x, k, variant):
    if not variant.is_partial:
        return xpca.fit(x, k, scale="center", method=variant.method)
    methods = MethodCandidates([variant.method], automatic=True, partial_methods=(variant.method,))
    with mock.patch.object(fit, "select_methods", return_value=methods):
        return xpca.fit(x, k, scale="center")


def measure_variants(x, k, variants):
    """Return the seconds of each variant, after comparing their results."""
    calls = [lambda variant=variant: fit_variant(x, k, variant) for variant in variants]
    expected, *others = (call().eigenvalues[:k] for call in calls)
    for actual in others:
        np.testing.assert_allclose(actual, expected, rtol=1e-3)
    times = measure_best_times(calls, round_count=2, round_seconds=0.01)
    return dict(zip(variants, times, strict=True))


def measure_samples():
    return [
        Sample(get_problem_shape(case.x), variant, k, seconds)
        for case, k in iter_cases(TRAINING_GRID, include_flat=False)
        for variant, seconds in measure_variants(case.x, k, list_variants(case.x, k)).items()
    ]


def predict_seconds(sample):
    shape, method = sample.shape, sample.variant.method
    nanoseconds = cost.estimate_cost(shape, method, sample.k)
    if sample.variant.is_partial:
        nanoseconds -= cost.estimate_direct_solver(shape, method, sample.k)
        shape = shape._replace(allows_partial=True)
        nanoseconds += cost.estimate_partial_solver(shape, method, sample.k)
    return nanoseconds / 1e9


def fit_cost_constants(samples):
    """Return the values of the cost model's float constants that best predict `samples`."""
    names = [name for name in vars(cost) if name.endswith(("_COST", "_OVERHEAD"))]

    def compute_log_errors(log_values):
        with mock.patch.multiple(cost, **dict(zip(names, np.exp(log_values), strict=True))):
            return [np.log(predict_seconds(sample) / sample.seconds) for sample in samples]

    initial = np.log([getattr(cost, name) for name in names])
    result = scipy.optimize.least_squares(compute_log_errors, initial, loss="soft_l1", f_scale=0.3)
    return dict(zip(names, np.exp(result.x), strict=True))


def print_comparison():
    """Compare method="auto" with the fastest variant, on the test grid."""
    print_header(["Input", "Selected", "Fastest"], ["Selected, ms", "Fastest, ms", "Ratio"])
    automatic, ratios = Variant("auto"), []
    for case, k in iter_cases(TEST_GRID, include_flat=True):
        times = measure_variants(case.x, k, [automatic, *list_variants(case.x, k)])
        auto_seconds = times.pop(automatic)
        fastest = min(times, key=times.get)
        ratios.append(auto_seconds / times[fastest])
        row = format_row(
            f"{format_shape(*case.x.shape)}, {case.description}, k = {k}",
            fit_variant(case.x, k, automatic).plan.route,
            fastest,
            format_milliseconds(auto_seconds),
            format_milliseconds(times[fastest]),
            f"{ratios[-1]:.2f}",
        )
        print(row, flush=True)
    print(f"\n{len(ratios)} cases; median ratio {np.median(ratios):.2f}, worst {max(ratios):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--fit", action="store_true", help="print constants for xpca/_core/methods/cost.py instead"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore", xpca.ConstantColumnWarning)  # sparse columns may be empty
    if not options.fit:
        print_comparison()
        return
    print_header(["Constant"], ["Current", "Fitted"])
    for name, value in fit_cost_constants(measure_samples()).items():
        print(format_row(name, f"{getattr(cost, name):.2g}", f"{value:.2g}"))


if __name__ == "__main__":
    main()
