"""Send host arrays through the GPU in chunks, so that they may exceed its memory.

There are two pinned host buffers and two device buffers. While threads fill one host buffer, the
other is copied on a separate stream, and the previous chunk is processed on the caller's stream.
"""

import math
from collections.abc import Generator
from contextlib import closing
from functools import reduce
from itertools import groupby
from typing import NamedTuple

import cupy
import cupyx
import numpy as np

from xpca._backends import dispatch
from xpca._backends.contract import PartialSums, ProjectionResult, ShiftScale
from xpca._backends.cpu.partition import BatchView, count_tasks
from xpca._backends.portable.accumulate import estimate_shift
from xpca._lib import threads
from xpca._lib.array import Array, get_working_dtype, map_arrays, to_host
from xpca._lib.chunking import split_range

CHUNK_BYTES = 2**25


class _Chunk(NamedTuple):
    elements: slice  # of the flattened batch
    rows: slice
    values: Array  # (elements, rows, m) on the GPU; valid until the next chunk is requested


def accumulate(
    x: np.ndarray, shift_scale: ShiftScale | None, backend: dispatch.Backend
) -> PartialSums:
    """Implement the `accumulate` contract. The sums of a single matrix stay on the GPU."""
    batch = BatchView(x)
    if shift_scale is None and batch.n * batch.m * x.itemsize > CHUNK_BYTES:
        shift_scale = estimate_shift(x)  # all chunks of a matrix need the same shift

    def accumulate_chunk(chunk: _Chunk) -> PartialSums:
        kernel = dispatch.select_kernel(dispatch.ACCUMULATE, chunk.values, backend)
        chunk_shift_scale = shift_scale and _upload_shift_scale(batch, shift_scale, chunk.elements)
        return kernel.run(chunk.values, chunk_shift_scale)  # type: ignore[no-any-return]

    parts: list[PartialSums] = []
    with closing(_iter_chunks(x, batch, batch.m)) as chunks:
        for _, same_elements in groupby(chunks, key=lambda chunk: chunk.elements):
            sums = reduce(PartialSums.merge, map(accumulate_chunk, same_elements))
            if x.ndim == 2:
                return map_arrays(sums, lambda values: values[0])  # type: ignore[no-any-return]
            parts.append(map_arrays(sums, to_host))  # the sums of a batch may not fit either

    def concatenate(arrays: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(arrays).reshape(x.shape[:-2] + arrays[0].shape[1:])

    return PartialSums(
        shift_scale=shift_scale or ShiftScale(concatenate([p.shift_scale.shift for p in parts])),
        sum=concatenate([part.sum for part in parts]),
        cross_products=concatenate([part.cross_products for part in parts]),
        minimum=concatenate([part.minimum for part in parts]),
        maximum=concatenate([part.maximum for part in parts]),
    )


def project(
    x: np.ndarray, shift_scale: ShiftScale, weights: np.ndarray, bias: np.ndarray
) -> ProjectionResult:
    """Implement the `project` contract, with all arguments and results on the host."""
    batch, k = BatchView(x, weights.shape[:-2]), weights.shape[-1]
    batch_shape = np.broadcast_shapes(x.shape[:-2], weights.shape[:-2])
    scores = np.empty((math.prod(batch_shape), batch.n, k), weights.dtype)
    is_finite = True
    with closing(_iter_chunks(x, batch, max(batch.m, k))) as chunks:
        for elements, same_elements in groupby(chunks, key=lambda chunk: chunk.elements):
            if weights.ndim > 2:
                model = [
                    _upload_shift_scale(batch, shift_scale, elements),
                    cupy.asarray(batch.broadcast(weights, 2)[elements]),
                    cupy.asarray(batch.broadcast(bias, 1)[elements]),
                ]
            else:
                model = [map_arrays(part, cupy.asarray) for part in (shift_scale, weights, bias)]
            for chunk in same_elements:
                kernel = dispatch.select_kernel(dispatch.PROJECT, chunk.values, "auto", k)
                values = kernel.run(chunk.values, *model).values
                values.get(out=scores[elements, chunk.rows])
                is_finite = is_finite and bool(cupy.isfinite(values).all())
    return ProjectionResult(scores.reshape(*batch_shape, batch.n, k), finite=np.bool_(is_finite))


def _upload_shift_scale(batch: BatchView, shift_scale: ShiftScale, elements: slice) -> ShiftScale:
    return map_arrays(  # type: ignore[no-any-return]
        shift_scale, lambda values: cupy.asarray(batch.broadcast(values, 1)[elements])
    )


def _iter_chunks(x: np.ndarray, batch: BatchView, row_size: int) -> Generator[_Chunk, None, None]:
    """Upload `batch` in chunks, whose rows count as `row_size` values each toward the limit."""
    if not x.size or not batch.size:
        return
    # Values are transferred in their own dtype, unless CuPy lacks it.
    dtype = x.dtype.newbyteorder("=") if x.itemsize <= 8 else get_working_dtype(x)
    max_rows = max(1, CHUNK_BYTES // (row_size * dtype.itemsize))
    height = min(batch.n, max_rows)
    depth = min(batch.size, max_rows // height)
    locations = [
        (elements, rows)
        for elements in split_range(batch.size, size=depth)
        for rows in split_range(batch.n, size=height)
    ]
    compute_stream, copy_stream = (
        cupy.cuda.get_current_stream(),
        cupy.cuda.Stream(non_blocking=True),
    )
    slots, buffer_size = range(min(2, len(locations))), depth * height * batch.m
    host_buffers = [cupyx.empty_pinned(buffer_size, dtype) for _ in slots]
    device_buffers = [cupy.empty(buffer_size, dtype) for _ in slots]
    # Earlier work on the caller's stream may still use the memory of the device buffers.
    consumed = [compute_stream.record() for _ in slots]
    copied = [copy_stream.record() for _ in slots]

    def start_upload(index: int) -> _Chunk:
        slot, (elements, rows) = index % 2, locations[index]
        source = batch.get_values(elements, rows)
        host, device = host_buffers[slot][: source.size], device_buffers[slot][: source.size]
        copied[slot].synchronize()
        _copy_with_threads(host.reshape(source.shape), source)
        copy_stream.wait_event(consumed[slot])
        device.set(host, stream=copy_stream)
        copied[slot] = copy_stream.record()
        return _Chunk(elements, rows, device.reshape(source.shape))

    try:
        next_chunk = start_upload(0)
        for index in range(len(locations)):
            chunk = next_chunk
            if index + 1 < len(locations):  # before yielding, as the consumer may synchronize
                next_chunk = start_upload(index + 1)
            compute_stream.wait_event(copied[index % 2])
            yield chunk
            consumed[index % 2] = compute_stream.record()
    finally:
        copy_stream.synchronize()  # before the pinned buffers return to their pool


def _copy_with_threads(target: np.ndarray, source: np.ndarray) -> None:
    """Copy in parallel, because one thread is several times slower than the bus."""
    if len(source) == 1:
        target, source = target[0], source[0]
    threads.run_tasks(
        lambda part: np.copyto(target[part], source[part]),
        split_range(len(source), count_tasks(source.size)),
    )
