"""First-use probes: run each kernel variant on a small input, and compare it with NumPy."""

import threading
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import cupy
import numpy as np

from xpca._backends.card import NARROW_MAX_COLUMNS, get_max_run_length
from xpca._backends.contract import PartialSums, ShiftScale, Standardizer, Weights
from xpca._backends.cuda import accumulate, jacobi, narrow, project, sparse, standardized, weighted
from xpca._backends.cuda.context import get_current_device
from xpca._backends.cuda.layout import ANY_PRECISION
from xpca._lib.array import Array, DType, get_working_dtype, map_arrays, to_host
from xpca._lib.errors import BackendWarning, warn

# A correct kernel stays under 10 eps on these inputs. Truncated tensor-core sums over one run of
# the split products are off by several hundred eps.
TOLERANCE_IN_EPS = 100
WIDE_COLUMN_COUNT = 37


class _Comparison(NamedTuple):
    actual: Array
    expected: np.ndarray


type _Probe = Callable[[DType], list[_Comparison]]

_results: dict[Hashable, bool] = {}
_lock = threading.RLock()


def check_accumulate(x: Array) -> bool:
    n, m = x.shape[-2:]
    if m > NARROW_MAX_COLUMNS:
        return _check("moments", "wide", _get_input_dtype(x), partial(_probe_moments, 1100, 261))
    n = 37 if n <= narrow.SHORT_MAX_ROWS else 2**15 // min(m, 16) + 37
    probe = partial(_probe_moments, n, m)
    return _check("moments", narrow.get_variant(x), get_working_dtype(x), probe)


def check_accumulate_split(x: Array) -> bool:
    n = get_max_run_length(WIDE_COLUMN_COUNT, is_split=True)  # long enough to show truncation
    probe = partial(_probe_moments, n, WIDE_COLUMN_COUNT, is_split=True)
    return _check("tensor-core moments", None, _get_input_dtype(x), probe)


def check_weighted(x: Array) -> bool:
    return _check("weighted moments", None, _get_input_dtype(x), _probe_weighted)


def check_weighted_split(x: Array) -> bool:
    probe = partial(_probe_weighted, is_split=True)
    return _check("weighted tensor-core moments", None, _get_input_dtype(x), probe)


def check_project(x: Array, k: int) -> bool:
    m = x.shape[-1]
    probe = partial(_probe_project, min(m, WIDE_COLUMN_COUNT), min(k, WIDE_COLUMN_COUNT))
    return _check("projection", project.get_variant(m, k), get_working_dtype(x), probe)


def check_jacobi(a: Array) -> bool:
    return _check("Jacobi", jacobi.get_variant(a), a.dtype, partial(_probe_jacobi, a.shape[-1]))


def check_sparse(x: Any) -> bool:
    return _check("sparse", x.indices.dtype, x.dtype, partial(_probe_sparse, x.indices.dtype))


def _get_input_dtype(x: Array) -> DType:
    return x.dtype if x.dtype.char in ANY_PRECISION else get_working_dtype(x)


def _check(name: str, variant: Hashable, dtype: DType, probe: _Probe) -> bool:
    """Return whether a variant works on the current device, and warn once if it does not."""
    key = name, variant, dtype, get_current_device()
    with _lock:
        if key not in _results:
            failure = _run_probe(probe, dtype)
            if failure:  # warn before caching the result, because warnings may be errors
                warn(
                    f"The CUDA {name} kernel for {dtype} {failure}. A slower kernel is used.",
                    BackendWarning,
                )
            _results[key] = not failure
        return _results[key]


def _run_probe(probe: _Probe, dtype: DType) -> str | None:
    """Return a description of the failure, or None."""
    try:
        comparisons = [item._replace(actual=to_host(item.actual)) for item in probe(dtype)]
    except MemoryError:
        raise  # not a property of the kernel
    except Exception as error:
        return f"does not run: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    tolerance = TOLERANCE_IN_EPS * np.finfo(np.float64 if dtype.itemsize == 8 else np.float32).eps
    for item in comparisons:
        error_bound = tolerance * max(np.abs(item.expected).max(), 1)
        if not np.abs(item.actual - item.expected).max() <= error_bound:
            return "gives wrong results"
    return None


def _draw(dtype: DType, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def _upload(record: Any) -> Any:
    return map_arrays(record, cupy.asarray)


def _compare_sums(sums: PartialSums, x: np.ndarray, weights: np.ndarray) -> list[_Comparison]:
    """Compare with float64 sums over the values of `x` that are not NaN and have a weight."""
    x = np.where(weights[:, None] > 0, x.astype(np.float64), np.nan)
    z = np.nan_to_num(x - to_host(sums.shift_scale.shift)[..., None, :])
    weighted_z = z * weights[:, None]
    return [
        _Comparison(sums.sum / len(weights), weighted_z.mean(axis=-2)),
        _Comparison(sums.cross_products, weighted_z.mT @ z),
        _Comparison(sums.minimum, np.nanmin(x, axis=-2)),
        _Comparison(sums.maximum, np.nanmax(x, axis=-2)),
    ]


def _probe_moments(n: int, m: int, dtype: DType, *, is_split: bool = False) -> list[_Comparison]:
    x = _draw(np.float64, 2, n, m) + 9
    x[0, -1, 0] += 50  # invalidates the estimated quantum of the split products
    x = x.astype(dtype)
    return _compare_sums(accumulate.accumulate(_upload(x), None, is_split=is_split), x, np.ones(n))


def _probe_weighted(dtype: DType, *, is_split: bool = False) -> list[_Comparison]:
    n = get_max_run_length(WIDE_COLUMN_COUNT, is_split=is_split)
    x, row_weights = _draw(np.float64, 2, n, WIDE_COLUMN_COUNT), _draw(np.float64, n).clip(0) / 4
    x = np.where(x > 2, np.nan, x).astype(dtype)
    shift, offset, gain = _draw(
        np.float64 if dtype.itemsize == 8 else np.float32, 3, 2, x.shape[-1]
    )
    shift_scale, weights = ShiftScale(shift), Weights(row_weights, nan_policy="omit")
    result = weighted.accumulate_weighted(
        _upload(x), _upload(shift_scale), _upload(weights), is_split=is_split
    )
    comparisons = _compare_sums(result.sums, x, row_weights)
    comparisons.append(_Comparison(result.column_weight, row_weights @ ~np.isnan(x)))
    if not is_split:
        standardizer = Standardizer(shift_scale, offset, gain)
        z = standardized.standardize(_upload(x), _upload(standardizer), _upload(row_weights))
        expected = standardizer.apply(x.astype(shift.dtype)) * row_weights[:, None]
        comparisons.append(_Comparison(z, expected))
    return comparisons


def _probe_project(m: int, k: int, dtype: DType) -> list[_Comparison]:
    x, weights, bias = _draw(dtype, project.TILE_HEIGHT + 9, m), _draw(dtype, m, k), _draw(dtype, k)
    result = project.project(_upload(x), _upload(ShiftScale(x[0])), _upload(weights), _upload(bias))
    return [_Comparison(result.values, (x.astype(np.float64) - x[0]) @ weights + bias)]


def _probe_jacobi(m: int, dtype: DType) -> list[_Comparison]:
    half = _draw(dtype, 3, m, m)
    a = half + half.mT
    result = map_arrays(jacobi.eigh(_upload(a)), to_host)
    reconstruction = (result.vectors * result.values[:, None]) @ result.vectors.mT
    return [  # The error of an eigensolver grows with the order.
        _Comparison(result.values / m, np.linalg.eigvalsh(a) / m),
        _Comparison(reconstruction / m, a / m),
        _Comparison(result.converged, np.ones(3)),
    ]


def _probe_sparse(index_dtype: DType, dtype: DType) -> list[_Comparison]:
    import scipy.sparse

    dense, vectors = _draw(dtype, 150, WIDE_COLUMN_COUNT), _draw(dtype, 3, WIDE_COLUMN_COUNT)
    dense[dense < 0.5] = 0
    x = scipy.sparse.csr_array(dense)
    x.indices, x.indptr = x.indices.astype(index_dtype), x.indptr.astype(index_dtype)
    shift_scale = ShiftScale(dense[0])
    z = dense.astype(np.float64) - dense[0]
    standardizer = Standardizer(shift_scale, np.zeros(z.shape[1]), np.ones(z.shape[1]))
    norms = np.linalg.norm(z, axis=0)
    return [
        _Comparison(sparse.densify(x, slice(None), slice(None)), dense),
        _Comparison(sparse.find_nan_rows(x), np.zeros(len(z))),
        _Comparison(
            sparse.compute_column_sums(x, shift_scale, Weights()).sums.sum,
            np.sum(z, axis=0, where=dense != 0),
        ),
        _Comparison(
            sparse.apply_covariance(x, standardizer, None, vectors, norms, None), vectors @ z.T @ z
        ),
    ]
