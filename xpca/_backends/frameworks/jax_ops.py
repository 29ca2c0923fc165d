"""Accumulation for JAX tracers and sharded arrays."""

import math

import jax

from xpca._backends import devices, transfer
from xpca._backends.contract import PartialSums, ShiftScale
from xpca._backends.frameworks.jax_rules import as_sums_of
from xpca._backends.portable import accumulate as portable
from xpca._lib.array import Array
from xpca._lib.chunking import DEVICE_BLOCK_SIZE
from xpca._lib.tracing import detach, is_tracer

CPU_BLOCK_SIZE = 2**17  # stays in L2


def accumulate(x: Array, shift_scale: ShiftScale | None) -> PartialSums:
    values = detach(x)
    if is_tracer(values):
        shift_scale = shift_scale or portable.estimate_shift(values)
        return as_sums_of(x, _accumulate_in_loop(values, shift_scale))
    # Under eager differentiation the values are concrete, so the optimized kernels can read them.
    with devices.device_context(values):
        data = transfer.as_kernel_array(values, "auto")
        sums = devices.select_accumulator(data, "auto", False).read(data, shift_scale)
        sums = transfer.convert_record(sums, values)
    return as_sums_of(x, sums)


def accumulate_sharded(x: Array, shift_scale: ShiftScale | None) -> PartialSums:
    """Accumulate each device's rows locally, so that only the sums are communicated."""
    values = detach(x)
    return as_sums_of(x, _accumulate_shards(values, shift_scale or portable.estimate_shift(values)))


@jax.jit
def _accumulate_shards(x: Array, shift_scale: ShiftScale) -> PartialSums:
    # With the shards as a leading batch axis, slicing the rows of each is a local operation.
    n, m = x.shape[-2:]
    shard_count = math.gcd(n, jax.typeof(x).sharding.mesh.size)
    shards = jax.numpy.moveaxis(x.reshape(*x.shape[:-2], shard_count, n // shard_count, m), -3, 0)
    return _reduce_leading_axis(_accumulate_in_loop(shards, shift_scale), shift_scale)


def _reduce_leading_axis(parts: PartialSums, shift_scale: ShiftScale) -> PartialSums:
    return PartialSums(
        shift_scale=shift_scale,
        sum=parts.sum.sum(axis=0),
        cross_products=parts.cross_products.sum(axis=0),
        minimum=parts.minimum.min(axis=0),
        maximum=parts.maximum.max(axis=0),
    )


def _accumulate_in_loop(x: Array, shift_scale: ShiftScale) -> PartialSums:
    """Loop over row blocks inside XLA, which would otherwise materialize copies of all of `x`."""
    n, m = x.shape[-2:]
    block_size = CPU_BLOCK_SIZE if jax.default_backend() == "cpu" else DEVICE_BLOCK_SIZE
    run_length = max(portable.FLOAT32_RUN_LENGTH, m)
    height = max(block_size * n // math.prod(x.shape), 4 * m, run_length) // run_length * run_length
    if n < 2 * height:
        return portable.accumulate(x, shift_scale)

    def accumulate_block(start: Array) -> PartialSums:
        return portable.accumulate(jax.lax.dynamic_slice_in_dim(x, start, height, -2), shift_scale)

    blocks = jax.lax.map(accumulate_block, jax.numpy.arange(n // height) * height)
    sums = _reduce_leading_axis(blocks, shift_scale)
    if n % height:
        sums = sums.merge(portable.accumulate(x[..., n - n % height :, :], shift_scale))
    return sums
