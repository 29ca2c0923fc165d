"""A simulator of CuPy and a GPU, on which xpca's real launch code and kernels run.

Kernels are transpiled by CuPy and compiled for the host. Arrays are in host memory, and only the
names that the installed CuPy has are provided. The simulator counts the work that a GPU would do.
"""

import functools
import importlib
import pkgutil
import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field
from types import SimpleNamespace

import array_api_compat
import array_api_compat.cupy
import array_api_compat.numpy
import cupy
import cupyx
import numpy as np
from cupyx.jit._interface import _JitRawKernel

import xpca._backends.cuda
from tests.cuda.cards import SPECIFICATIONS
from tests.cuda.simulator import arrays, compiler
from tests.cuda.simulator.arrays import Array, CsrMatrix, Device, Namespace, Pointer
from tests.cuda.simulator.cublas import Cublas
from tests.cuda.simulator.runtime import LinalgSettings, Runtime
from tests.cuda.simulator.streams import Stream
from xpca._backends.cuda import context

query_card = context._query_card.__wrapped__  # uncached, because tests change the card


@dataclass
class Counters:
    """The work since `Simulator.reset_counters`."""

    launches: int = 0
    synchronizations: int = 0
    traffic_bytes: int = 0  # read and written, in total
    gemm_operations: Counter = field(default_factory=Counter)  # by the dtype of the operands
    bytes_by_allocation: Counter = field(default_factory=Counter)  # traffic, except by cuBLAS
    allocated_bytes: int = 0
    peak_bytes: int = 0


@functools.cache
def import_cuda_modules():
    package = xpca._backends.cuda
    names = [info.name for info in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")]
    return list(map(importlib.import_module, names))


class Simulator:
    def __init__(self, monkeypatch):
        arrays.simulator = self
        self.counters, self.runtime, self.settings = Counters(), Runtime(), LinalgSettings()
        self.pinned_buffers, self.streams, self.last_accesses = [], [], {}
        self.current_stream = Stream()
        self.launched = {}  # the largest block size of each translation unit that has run
        self.sanitizer = None
        self.removed_barriers = {}  # by kernel name
        self._allocation_devices = {}

        creation = {"asarray": self.asarray, "empty": self.empty}
        self.xp = Namespace(array_api_compat.cupy, array_api_compat.numpy, **creation)
        cuda = Namespace(
            cupy.cuda,
            None,
            Device=Device,
            Stream=Stream,
            cublas=Cublas(self),
            driver=self.runtime,
            runtime=self.runtime,
            memory=cupy.cuda.memory,
            get_current_stream=lambda: self.current_stream,
        )
        self.cupy = Namespace(
            cupy,
            np,
            cuda=cuda,
            ndarray=lambda shape, dtype, pointer: pointer._replace(dtype=np.dtype(dtype)),
            **creation,
        )
        for module in import_cuda_modules():
            if hasattr(module, "cupy"):
                monkeypatch.setattr(module, "cupy", self.cupy)
        pinning = Namespace(cupyx, None, empty_pinned=self.empty_pinned)
        sparse = SimpleNamespace(issparse=lambda x: isinstance(x, CsrMatrix))
        monkeypatch.setattr("xpca._backends.cuda.stream.cupyx", pinning)
        monkeypatch.setitem(sys.modules, "cupyx.scipy.sparse", sparse)
        monkeypatch.setattr(context, "linalg_settings", self.settings)
        monkeypatch.setattr(context, "_query_card", query_card)
        monkeypatch.setattr(_JitRawKernel, "__call__", lambda *arguments: self.launch(*arguments))
        monkeypatch.setattr(array_api_compat, "is_cupy_array", lambda x: isinstance(x, Array))
        monkeypatch.setattr("xpca._backends.availability.get_cuda_error", lambda index=None: None)

    def use_card(self, name):
        self.runtime.specification = SPECIFICATIONS[name]

    def reset_counters(self):
        self.counters = Counters()
        return self.counters

    def asarray(self, values, dtype=None, device=None):
        if isinstance(values, Array):
            return values if dtype in (None, values.dtype) else values.astype(dtype)
        return Array(np.array(values, dtype))

    def make_csr(self, matrix):
        return CsrMatrix(matrix.copy())

    def empty(self, shape, dtype=float, device=None):
        """Fill new memory with NaN or -1, so that reading it before writing it is detected."""
        values = np.empty(shape, dtype)
        values.reshape(-1).view(np.uint8).fill(1 if values.dtype == bool else 0xFF)
        return Array(values)

    def empty_pinned(self, shape, dtype):
        self.pinned_buffers.append(np.empty(shape, dtype))
        return self.pinned_buffers[-1]

    def register_allocation(self, owner):
        """Count the memory of a NumPy array until it is freed, and return its device."""
        if (key := id(owner)) not in self._allocation_devices:
            self.runtime.setDevice(device := self.runtime.getDevice())
            self._allocation_devices[key] = device
            counters, size = self.counters, owner.nbytes
            counters.allocated_bytes += size
            counters.peak_bytes = max(counters.peak_bytes, counters.allocated_bytes)
            weakref.finalize(owner, self._free, key, counters, size)
        return self._allocation_devices[key]

    def _free(self, key, counters, size):
        del self._allocation_devices[key]
        counters.allocated_bytes -= size

    def access(self, array):
        if array.device != Device():
            raise ValueError(f"The array is on device {array.device.id}, which is not current.")
        self._order_access(array.data.allocation)

    def _order_access(self, allocation):
        if allocation in self.last_accesses:
            self.current_stream.access(allocation)

    def count_launch(self, operands):
        """Count one of CuPy's own kernels, which reads or writes each operand once."""
        self.counters.launches += 1
        for values in operands:
            owner = arrays.get_owner(values)
            self._count_traffic(arrays.byte_bounds(owner), min(values.nbytes, owner.nbytes))

    def _count_traffic(self, allocation, byte_count):
        self.counters.traffic_bytes += byte_count
        self.counters.bytes_by_allocation[allocation] += byte_count

    def launch(self, kernel, grid, block, arguments):
        (grid_size,), (block_size,) = grid, block
        assert 0 < grid_size < 2**31
        assert 0 < block_size <= 1024
        assert all(isinstance(item, Pointer | np.int64) for item in arguments)
        dtypes = tuple(item.dtype if isinstance(item, Pointer) else None for item in arguments)
        for item in arguments:
            self._order_access(getattr(item, "allocation", None))
        unit, types = compiler.transpile(kernel, dtypes)
        self.launched[unit] = max(block_size, self.launched.get(unit, 0))
        self.counters.launches += 1
        removed_barrier = self.removed_barriers.get(unit.func_name)
        source = compiler.make_host_source(unit, tuple(map(str, types)), removed_barrier)
        if self.sanitizer:
            compiler.run_sanitized(source, grid_size, block_size, arguments, self.sanitizer)
            return
        accessed_bytes = compiler.run_in_process(source, grid_size, block_size, arguments)
        for item, byte_count in zip(arguments, accessed_bytes, strict=True):
            if isinstance(item, Pointer):
                self._count_traffic(item.allocation, byte_count)
