"""Grids of shapes, dtypes and layouts on which `benchmarks.cpu` looks for slow cases."""

import math
from functools import partial
from itertools import cycle, product

from benchmarks import arrays, pipelines

# Odd sizes exercise the remainder loops of the kernels.
ROW_COUNTS = [10, *(10**power + 1 for power in range(2, 8))]
COLUMN_COUNTS = [2, 7, 33, 130, 1001, 5000]
BATCH_SIZES = [1, 100, 10**4, 10**6]
DTYPES_AND_LAYOUTS = [
    ("float32", "C"),
    ("int32", "C"),
    ("uint8", "C"),
    ("float64", "F"),
    ("float64", "strided"),
]
ESTIMATOR_SHAPES_AND_COUNTS = [
    *[((61, 5), 2), ((333, 17), None), ((2501, 37), 4), ((71, 301), 6), ((9001, 23), 5)],
    *[((40_001, 57), None), ((4001, 171), 12), ((1201, 901), 20), ((20_001, 451), 30)],
    *[((251, 12_001), 25), ((900_001, 13), 4), ((6001, 2101), 15)],
]
# These limits bound the run time of the baselines.
MAX_ELEMENT_COUNT = 75 * 10**6
MAX_MULTIPLICATION_COUNT = 15 * 10**9


def list_float64_inputs(shapes):
    return [
        {"shape": shape, "dtype": "float64"}
        for shape in shapes
        if math.prod(shape) <= MAX_ELEMENT_COUNT
        and math.prod(shape) * min(shape[-2:]) <= MAX_MULTIPLICATION_COUNT
    ]


def list_matrix_inputs(row_counts, column_counts):
    return list_float64_inputs(product(row_counts, column_counts))


def list_batch_inputs(*matrix_shapes):
    return list_float64_inputs((size, *shape) for shape in matrix_shapes for size in BATCH_SIZES)


def list_layout_inputs(*shapes):
    return [
        {"shape": shape, "dtype": dtype, "layout": layout}
        for shape in shapes
        for dtype, layout in DTYPES_AND_LAYOUTS
    ]


def list_eigh_inputs(*orders):
    return [
        {"matrix_count": count, "order": order, "dtype": dtype}
        for count, order, dtype in product(BATCH_SIZES, orders, ["float32", "float64"])
        if count * order**3 <= MAX_MULTIPLICATION_COUNT / 20
        and count * order**2 <= MAX_ELEMENT_COUNT / 3
    ]


def bind_cases(make_case, inputs):
    return [partial(make_case, **arguments) for arguments in inputs]


COARSE_INPUTS = list_matrix_inputs(ROW_COUNTS[1::2], COLUMN_COUNTS[1:-1])
LAYOUT_INPUTS = list_layout_inputs((700_001, 19))
SWEEPS = {
    "fit": bind_cases(arrays.make_fit_case, list_matrix_inputs(ROW_COUNTS, COLUMN_COUNTS)),
    "layouts": bind_cases(
        arrays.make_fit_case,
        LAYOUT_INPUTS + list_layout_inputs((3001, 11), (2_000_003, 3), (60_001, 201)),
    ),
    "batches": bind_cases(
        arrays.make_fit_case, list_batch_inputs((12, 3), (45, 9), (70, 41), (11, 70))
    ),
    "eigh": bind_cases(arrays.make_eigh_case, list_eigh_inputs(2, 5, 11, 23, 47, 95, 400)),
    "correlation": bind_cases(arrays.make_correlation_case, COARSE_INPUTS),
    "standardize": bind_cases(arrays.make_standardize_case, COARSE_INPUTS + LAYOUT_INPUTS),
    "transform": bind_cases(
        arrays.make_transform_case,
        COARSE_INPUTS
        + list_matrix_inputs([10**7], [2])
        + LAYOUT_INPUTS
        + list_batch_inputs((45, 9)),
    ),
    "inverse_transform": bind_cases(arrays.make_inverse_transform_case, COARSE_INPUTS),
    "ranking": bind_cases(arrays.make_ranking_case, COARSE_INPUTS),
    **{
        f"estimator-{method_name}": [
            partial(pipelines.make_estimator_case, shape, dtype, k, method_name)
            for (shape, k), dtype in zip(ESTIMATOR_SHAPES_AND_COUNTS, cycle(["float64", "float32"]))
        ]
        for method_name in ("fit", "transform", "fit_transform")
    },
    "no-numba": [
        partial(arrays.make_case_without_numba, case)
        for make_case in (arrays.make_fit_case, arrays.make_transform_case)
        for case in bind_cases(
            make_case, list_matrix_inputs([10**6 + 1], [2, 7, 33]) + LAYOUT_INPUTS
        )
    ],
}
