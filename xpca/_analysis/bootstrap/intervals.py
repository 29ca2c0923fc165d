"""Percentile intervals of a stream of bootstrap replicates, from their tails alone."""

import math
from dataclasses import dataclass

from xpca._backends.transfer import convert_array
from xpca._lib.array import Array, cast, get_namespace

# The buffer is reduced to its two tails when it holds this many times the length of one tail.
BUFFER_FACTOR = 4
# Keeps an exact product such as 40 * 0.025 from being rounded to the wrong integer.
ROUNDING_MARGIN = 1e-6


@dataclass(frozen=True, eq=False)
class Interval:
    """Elementwise confidence intervals of an array-valued statistic.

    Attributes
    ----------
    estimate : array
        The statistic of the original data.
    low, high : array
        The lower and upper bounds, with the shape of `estimate`.
    """

    estimate: Array
    low: Array
    high: Array


def get_min_resample_count(level: float) -> int:
    """Return the number of replicates whose minimum and maximum form an interval at `level`."""
    return math.ceil(2 / (1 - level) - 1 - ROUNDING_MARGIN)


def get_tail_length(resample_count: int, level: float) -> int:
    """Return j such that the interval runs from the j-th smallest to the j-th largest replicate.

    The bounds are not interpolated, so those of ranks are integers.
    """
    return max(math.floor((resample_count + 1) * (1 - level) / 2 + ROUNDING_MARGIN), 1)


def estimate_buffer_bytes(element_count: int, resample_count: int, level: float) -> int:
    """Estimate the peak memory: the buffer, its concatenation and its sorted copy, in int32."""
    return 3 * BUFFER_FACTOR * get_tail_length(resample_count, level) * element_count * 4


class TailAccumulator:
    """Keeps the smallest and largest replicates of each element of one statistic."""

    def __init__(self, max_resample_count: int, level: float) -> None:
        self._level = level
        self._tail_length = get_tail_length(max_resample_count, level)
        self._resample_count = 0
        self._buffers: list[Array] = []  # each of shape (elements, replicates)

    def add(self, replicates: Array) -> None:
        """Add `replicates`, whose first axis indexes the resamples."""
        xp = get_namespace(replicates)
        count, *shape = replicates.shape
        if xp.isdtype(replicates.dtype, "integral") and shape[-1] < 2**31:
            replicates = cast(replicates, xp.int32)
        self._buffers.append(xp.reshape(replicates, (count, math.prod(shape))).mT)
        self._resample_count += count
        length = self._tail_length
        if sum(buffer.shape[1] for buffer in self._buffers) >= BUFFER_FACTOR * length:
            ordered = self._pop_sorted()
            self._buffers = [xp.concat([ordered[:, :length], ordered[:, -length:]], axis=1)]

    def compute_interval(self, estimate: Array) -> Interval:
        """Return the interval in the shape, dtype and namespace of `estimate`."""
        xp, ordered = get_namespace(estimate), self._pop_sorted()
        length = get_tail_length(self._resample_count, self._level)

        def get_bound(index: int) -> Array:
            bound = convert_array(ordered[:, index], estimate)
            return xp.reshape(xp.astype(bound, estimate.dtype), estimate.shape)

        return Interval(estimate=estimate, low=get_bound(length - 1), high=get_bound(-length))

    def _pop_sorted(self) -> Array:
        xp = get_namespace(self._buffers[0])
        replicates = xp.concat(self._buffers, axis=1)
        self._buffers = []
        return xp.sort(replicates, axis=1, stable=False)
