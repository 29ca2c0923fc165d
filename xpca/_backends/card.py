"""Performance model of a GPU, for choosing kernels, methods and devices. Does not import CuPy."""

from typing import NamedTuple

# Peak operations per clock cycle and multiprocessor, by compute capability. For tensor cores this
# is the rate of float16 products with float32 sums. Other capabilities include consumer cards,
# where that rate is at most 4 times the float32 rate; the split products need 4 times as many
# operations, so such cards are listed without tensor cores.
_FLOAT32_OPERATIONS = {(6, 0): 128, (7, 0): 128, (7, 5): 128, (8, 0): 128}
_DEFAULT_FLOAT32_OPERATIONS = 256
_TENSOR_OPERATIONS = {(7, 0): 1024, (8, 0): 2048, (9, 0): 4096, (10, 0): 8192, (10, 3): 8192}
_FLOAT64_TENSOR_CAPABILITIES = ((8, 0), (9, 0))  # these multiply float64 at the float32 rate

# Fractions of the peak rates that a large copy and a large product sustain.
_BANDWIDTH_EFFICIENCY = 0.88
_GEMM_EFFICIENCY = 0.75
_TENSOR_EFFICIENCY = 0.65

HOST_TO_DEVICE_BANDWIDTH = 20e9  # bytes per second: PCIe 4.0, which CUDA does not report
LAUNCH_SECONDS = 15e-6  # host time to enqueue one CuPy operation
MIN_SPLIT_SPEEDUP = 1.15  # estimated speedup from which the split products are used

NARROW_MAX_COLUMNS = 32  # up to this width, one kernel computes all moments without cuBLAS
_EIGH_STEP_SECONDS = 10e-6
_GEMM_TILE = 64  # cuBLAS computes whole tiles of at least this size
_PANEL_COUNT, _MIN_PANEL_WIDTH = 8, 256
_PLAIN_RUN_LENGTH = 1024
_MIN_SPLIT_RUN_LENGTH, _MAX_SPLIT_RUN_LENGTH = 2048, 8192


class Card(NamedTuple):
    """Size and sustained rates of one GPU. Rates are in bytes or operations per second."""

    name: str
    multiprocessor_count: int
    memory_bytes: int
    bandwidth: float
    float32_rate: float
    float64_rate: float
    tensor_rate: float  # 0 without tensor cores that are fast enough for the split products

    @classmethod
    def from_specification(
        cls,
        *,
        name: str,
        compute_capability: tuple[int, int],
        multiprocessor_count: int,
        clock_hz: float,
        memory_bytes: int,
        memory_clock_hz: float,
        memory_bus_bits: int,
        float64_slowdown: int,
    ) -> "Card":
        """Derive the sustained rates from the attributes that the CUDA runtime reports."""
        cycles = multiprocessor_count * clock_hz
        operations = _FLOAT32_OPERATIONS.get(compute_capability, _DEFAULT_FLOAT32_OPERATIONS)
        float32_rate = cycles * operations * _GEMM_EFFICIENCY
        if compute_capability in _FLOAT64_TENSOR_CAPABILITIES:
            float64_slowdown = 1
        return cls(
            name=name,
            multiprocessor_count=multiprocessor_count,
            memory_bytes=memory_bytes,
            bandwidth=2 * memory_clock_hz * memory_bus_bits / 8 * _BANDWIDTH_EFFICIENCY,
            float32_rate=float32_rate,
            float64_rate=float32_rate / float64_slowdown,
            tensor_rate=cycles * _TENSOR_OPERATIONS.get(compute_capability, 0) * _TENSOR_EFFICIENCY,
        )

    @property
    def block_count(self) -> int:
        """Grid size that makes whole waves with 2, 3, 4 or 6 blocks per multiprocessor."""
        return 12 * self.multiprocessor_count

    @property
    def buffer_bytes(self) -> int:
        """Size of the working buffer: 1/64 of the memory, from 128 MiB to 1 GiB."""
        return min(max(self.memory_bytes // 64, 2**27), 2**30)

    def get_gemm_rate(self, itemsize: int) -> float:
        """Return the rate of ordinary products of floats with `itemsize` bytes."""
        return self.float64_rate if itemsize == 8 else self.float32_rate

    def prefers_split(self, n: float, m: int, itemsize: int) -> bool:
        """Return whether split products are clearly faster for an (n, m) matrix.

        `itemsize` is that of the working dtype.
        """
        if itemsize != 4 or m <= NARROW_MAX_COLUMNS or not self.tensor_rate:
            return False
        split_seconds = self._estimate_wide_seconds(n, m, itemsize, is_split=True)
        plain_seconds = self._estimate_wide_seconds(n, m, itemsize, is_split=False)
        return plain_seconds >= MIN_SPLIT_SPEEDUP * split_seconds

    def estimate_moments_seconds(self, n: float, m: int, itemsize: int) -> float:
        """Estimate the time to accumulate the cross-products of an (n, m) matrix."""
        if m <= NARROW_MAX_COLUMNS:
            return n * m * max(itemsize / self.bandwidth, m / self.get_gemm_rate(itemsize))
        is_split = self.prefers_split(n, m, itemsize)
        return self._estimate_wide_seconds(n, m, itemsize, is_split=is_split)

    def estimate_eigh_seconds(self, order: float, batch_size: int = 1) -> float:
        """Estimate the time of cuSOLVER's float64 eigensolver for each matrix of a batch.

        Tridiagonalization takes one dependent step per column, which reads the trailing matrix.
        """
        latency_seconds = order * _EIGH_STEP_SECONDS / batch_size
        return latency_seconds + order**3 * (8 / 6 / self.bandwidth + 6 / self.float64_rate)

    def _estimate_wide_seconds(self, n: float, m: int, itemsize: int, *, is_split: bool) -> float:
        width = 2 * m if is_split else m
        rate = self.tensor_rate if is_split else self.get_gemm_rate(itemsize)
        tiled_width = round_up(width, _GEMM_TILE)
        product_count = (
            tiled_width * (tiled_width + min(choose_panel_width(width), tiled_width)) / 2
        )
        copy_seconds = n * m * itemsize / self.bandwidth
        run_count = max(n / get_max_run_length(m, is_split=is_split), 1)
        partial_seconds = run_count * min(product_count, width * width) * itemsize / self.bandwidth
        gemm_seconds = max(2 * n * product_count / rate, copy_seconds + partial_seconds)
        # Read the input and write the buffer; multiply; read the partial products back.
        return 2 * copy_seconds + gemm_seconds + partial_seconds


def get_max_run_length(m: int, *, is_split: bool) -> int:
    """Return the number of rows whose products are summed in the working precision.

    Longer runs make fewer partial results. The rounding error of a run grows with its length.
    """
    if is_split:
        return min(max(8 * m, _MIN_SPLIT_RUN_LENGTH), _MAX_SPLIT_RUN_LENGTH)
    return max(m, _PLAIN_RUN_LENGTH)


def choose_panel_width(width: int) -> int:
    """Return how many rows of a triangular product of order `width` one cuBLAS call computes."""
    return round_up(ceil_divide(width, _PANEL_COUNT), _MIN_PANEL_WIDTH)


def ceil_divide(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_divide(value, multiple) * multiple
