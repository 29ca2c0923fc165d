"""Matrices on which a naive PCA implementation returns wrong results without an error."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

F32 = np.float32


def make_matrix(rng, n=3000, m=5):
    """Return an (n, m) matrix whose columns share one factor."""
    return rng.standard_normal((n, m)) + rng.standard_normal((n, 1)) * np.linspace(-1, 1.3, m)


def set_values(x, index, value):
    x[index] = value
    return x


def make_full_range_integers(rng, dtype):
    limits = np.iinfo(dtype)
    fraction = np.clip(make_matrix(rng) / 6 + 0.5, 0, 1 - 1e-9)
    return (float(limits.min) + fraction * (float(limits.max) - float(limits.min))).astype(dtype)


def copy_misaligned(x):
    return np.frombuffer(b"x" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def copy_to_record_field(x):
    records = np.zeros(len(x), [("tag", "u1"), ("values", x.dtype, x.shape[1:])])
    records["values"] = x
    return records["values"]


def set_narrow_range(x, value):
    """Make column 1 take two values, 64 ulps apart: just enough not to be constant."""
    value = x.dtype.type(value)
    return set_values(x, np.s_[:, 1], np.where(x[:, 0] > 0, value, value + 64 * np.spacing(value)))


def make_unrepresentative_sample(rng):
    """Offset exactly the rows from which the shift is estimated."""
    row_count, sample_count = 400_000, 128
    stride = row_count // sample_count | 1
    x = make_matrix(rng, row_count, 2)
    x[::stride] = 3e4 + make_matrix(rng, sample_count, 2)
    return x.astype(F32)


def make_badly_scaled(rng, decades, m=7):
    """Return columns with scales from ``10**-decades`` to ``10**decades``, in random order."""
    return make_matrix(rng, 500, m) * rng.permutation(np.logspace(-decades, decades, m))


class Case(NamedTuple):
    make: Callable[[np.random.Generator], np.ndarray]
    scales: tuple[str, ...] = ("zscore", "center")
    relative: bool = False  # whether every eigenvalue must have a small relative error


ZSCORE = ("zscore",)
CENTER = ("center",)

LAYOUTS = {
    "fortran": Case(lambda rng: np.asfortranarray(make_matrix(rng, 1003, 21))),
    "fortran_slice": Case(lambda rng: np.asfortranarray(make_matrix(rng).astype(F32))[5:1002, 1:]),
    "strided": Case(lambda rng: make_matrix(rng, m=11)[::2, ::3]),
    "reversed": Case(lambda rng: make_matrix(rng)[::-1, ::-1]),
    "windows": Case(
        lambda rng: np.lib.stride_tricks.sliding_window_view(make_matrix(rng)[:, 0], 4)
    ),
    "big_endian": Case(lambda rng: make_matrix(rng).astype(">f8")),
    "big_endian_f32": Case(lambda rng: make_matrix(rng).astype(">f4")),
    "misaligned": Case(lambda rng: copy_misaligned(make_matrix(rng))),
    "in_records": Case(lambda rng: copy_to_record_field(make_matrix(rng))),
    "matrix": Case(lambda rng: make_matrix(rng).view(np.matrix)),
    "nothing_masked": Case(lambda rng: np.ma.masked_invalid(make_matrix(rng))),
    "longdouble": Case(lambda rng: make_matrix(rng).astype(np.longdouble)),
    "objects": Case(lambda rng: make_matrix(rng, 100).astype(object)),
    "uint64": Case(lambda rng: make_full_range_integers(rng, np.uint64)),
    "float16": Case(lambda rng: (900 + 80 * make_matrix(rng)).astype(np.float16)),
}

VALUES = {
    "bool": Case(lambda rng: make_matrix(rng) > 0.3),
    "int8": Case(lambda rng: make_full_range_integers(rng, np.int8)),
    "uint8": Case(lambda rng: make_full_range_integers(rng, np.uint8)),
    "int64": Case(lambda rng: make_full_range_integers(rng, np.int64)),
    "int32_offset": Case(lambda rng: (2**31 - 200 + 9 * make_matrix(rng)).astype(np.int32)),
    "offset": Case(lambda rng: make_matrix(rng) + np.array([1e13, -1e9, 0, 1e5, 3e11])),
    "offset_f32": Case(lambda rng: (make_matrix(rng) - 5e4).astype(F32)),
    "drift": Case(
        lambda rng: make_matrix(rng, 90_000, 3) + 1e12 + np.linspace(0, 50, 90_000)[:, None]
    ),
    "sorted_f32": Case(lambda rng: np.sort(rng.gamma(2, 9, (700_001, 1)), axis=0).astype(F32)),
    "huge_first_row_f32": Case(
        lambda rng: set_values(make_matrix(rng, 90_000, 3), np.s_[0, :2], 3e4).astype(F32)
    ),
    "huge_last_row": Case(lambda rng: set_values(make_matrix(rng, 2**15 + 1), np.s_[-1, :2], 1e11)),
    "unrepresentative_sample_f32": Case(make_unrepresentative_sample),
    "graded": Case(lambda rng: make_badly_scaled(rng, 9), CENTER, relative=True),
    "graded_30": Case(lambda rng: make_badly_scaled(rng, 5, 30), CENTER, relative=True),
    "graded_offset": Case(lambda rng: make_badly_scaled(rng, 3) + 1e7, CENTER, relative=True),
    "graded_f32": Case(lambda rng: make_badly_scaled(rng, 4).astype(F32), CENTER, relative=True),
    "all_sizes": Case(lambda rng: make_badly_scaled(rng, 300), ZSCORE),
    "all_sizes_f32": Case(lambda rng: make_badly_scaled(rng, 34).astype(F32), ZSCORE),
    "full_range": Case(lambda rng: np.tanh(make_matrix(rng)) * 1.7e308, ZSCORE),
    "full_range_f32": Case(lambda rng: (np.tanh(make_matrix(rng)) * 3.4e38).astype(F32), ZSCORE),
    "huge_offset": Case(lambda rng: 1e305 + 1e296 * make_matrix(rng), ZSCORE),
    "squares_sum_overflow": Case(lambda rng: make_matrix(rng) * 1e153),
    "squares_sum_overflow_f32": Case(lambda rng: (make_matrix(rng) * 2e18).astype(F32)),
    "squares_subnormal": Case(lambda rng: make_matrix(rng) * 1e-159, ZSCORE),
    "squares_subnormal_f32": Case(lambda rng: (make_matrix(rng) * 1e-21).astype(F32), ZSCORE),
    "narrow_range": Case(lambda rng: set_narrow_range(make_matrix(rng), 7e8 + 0.3), ZSCORE),
    "narrow_range_f32": Case(
        lambda rng: set_narrow_range(make_matrix(rng).astype(F32), 0.7), ZSCORE
    ),
    "constant": Case(lambda rng: set_values(make_matrix(rng) * 1e-7, np.s_[:, 3], 1e10 + 0.1)),
    "constant_f32": Case(lambda rng: set_values(make_matrix(rng), np.s_[:, 0], 0.3).astype(F32)),
    "constant_huge": Case(lambda rng: set_values(make_matrix(rng), np.s_[:, 3], 1.7e308)),
    "constant_except_one": Case(
        lambda rng: set_values(set_values(make_matrix(rng), np.s_[:, 1], 0.3), (-1, 1), 0.4)
    ),
    "repeated_columns": Case(lambda rng: np.repeat(make_matrix(rng, m=3), 3, axis=1)),
    "one_hot": Case(lambda rng: np.eye(6, dtype=F32)[rng.integers(0, 6, 50_000)]),
    "two_rows_f32": Case(lambda rng: (2e4 + make_matrix(rng, 2)).astype(F32)),
    "wide": Case(lambda rng: make_matrix(rng, 20, 300)),
    "low_rank_f32": Case(
        lambda rng: (make_matrix(rng, 600, 4) @ make_matrix(rng, 4, 260)).astype(F32)
    ),
}
