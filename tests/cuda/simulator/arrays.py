"""Simulated CuPy arrays: NumPy memory that refuses what CuPy refuses, and counts its use."""

import inspect
from typing import NamedTuple

import cupy
import numpy as np
import scipy.sparse
from numpy.lib.array_utils import byte_bounds

# These synchronize inside CuPy or array-api-compat.
SYNCHRONIZING_FUNCTIONS = {"nonzero", "flatnonzero", "clip", "sign", "argsort"}

simulator = None  # that of the running test


class Pointer(NamedTuple):
    ptr: int
    allocation: tuple
    dtype: np.dtype


class Device:
    cublas_handle = 1

    def __init__(self, device=None):
        self.id = simulator.runtime.getDevice() if device is None else int(device)

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def __hash__(self):
        return self.id


def get_owner(values):
    while isinstance(values.base, np.ndarray):
        values = values.base
    return values


def unwrap(value):
    """Replace simulated arrays with their NumPy values."""
    if isinstance(value, list | tuple):
        return type(value)(map(unwrap, value))
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(value, Array):
        simulator.access(value)
        return value.values
    return value


def wrap(value):
    if isinstance(value, tuple):
        return tuple(map(wrap, value))
    return Array(value) if isinstance(value, np.ndarray | np.generic) else value


def list_arrays(value):
    if isinstance(value, list | tuple):
        return [array for item in value for array in list_arrays(item)]
    return [np.asarray(value)] if isinstance(value, np.ndarray | np.generic) else []


def round_to_tf32(values):
    return ((values.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


def multiply_matrices(left, right, **options):
    if left.dtype == right.dtype == np.float32 and simulator.settings.is_tf32_enabled:
        left, right = round_to_tf32(np.array(left)), round_to_tf32(np.array(right))
    product = np.matmul(left, right, **options)
    simulator.counters.gemm_operations[product.dtype.name] += 2 * product.size * left.shape[-1]
    return product


def simulate(function, synchronizes=False):
    """Turn a NumPy function into one on simulated arrays."""

    def call(*arguments, device=None, **options):
        simulator.counters.synchronizations += synchronizes
        arguments, options = unwrap(arguments), {k: unwrap(v) for k, v in options.items()}
        result = function(*arguments, **options)
        receiver = getattr(function, "__self__", None)
        inputs, outputs = list_arrays([receiver, *arguments]), list_arrays(result)
        is_view = any(get_owner(a) is get_owner(b) for a in inputs for b in outputs)
        if outputs and ("out" in options or not is_view):
            simulator.count_launch(inputs + outputs)
        return wrap(result)

    return call


class Array(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, values):
        self.values = np.asarray(values)
        self.device = Device(simulator.register_allocation(get_owner(self.values)))

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_namespace__(self, api_version=None):
        return simulator.xp

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        function = multiply_matrices if ufunc is np.matmul else getattr(ufunc, method)
        return simulate(function)(*inputs, **options)

    def __getattr__(self, name):
        getattr(cupy.ndarray, name.replace("__", "missing"))
        value = getattr(self.values, name)
        return simulate(value) if callable(value) else wrap(value)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        index = unwrap(index if isinstance(index, tuple) else (index,))
        if any(getattr(item, "dtype", None) == np.bool_ for item in index):
            simulator.counters.synchronizations += 1
        return Array(self.values[index if any(item is ... for item in index) else (*index, ...)])

    def __setitem__(self, index, value):
        index, value = unwrap(index), unwrap(value)
        unwrap(self)[index] = value
        simulator.count_launch(list_arrays([self.values[index], value]))

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def get(self, out=None):
        if self.device != Device():  # CuPy switches to the array's device, and then back
            simulator.runtime.initialized_devices.add(Device().id)
        simulator.current_stream.synchronize()
        if out is None:
            return self.values.copy()
        assert (out.shape, out.dtype, out.flags.c_contiguous) == (self.shape, self.dtype, True)
        out[...] = self.values
        return out

    def set(self, source, stream):
        assert (source.shape, source.dtype) == (self.shape, self.dtype)
        assert self.flags.c_contiguous
        stream.copy(source, self)

    @property
    def data(self):
        allocation = byte_bounds(get_owner(self.values))
        return Pointer(self.values.ctypes.data, allocation, self.values.dtype)


class CsrMatrix:
    """The part of `cupyx.scipy.sparse.csr_matrix` that does not compute, backed by SciPy."""

    ndim = 2

    def __init__(self, matrix):
        self._matrix = matrix
        self.shape, self.dtype, self.nnz = matrix.shape, matrix.dtype, matrix.nnz
        self.has_canonical_format = matrix.has_canonical_format
        self.data, self.indices, self.indptr = map(
            Array, (matrix.data, matrix.indices, matrix.indptr)
        )

    def __getitem__(self, index):
        return CsrMatrix(self._matrix[index])

    def astype(self, dtype):
        return CsrMatrix(self._matrix.astype(dtype))

    def sort_indices(self):
        self._matrix.sort_indices()

    def toarray(self):
        return Array(self._matrix.toarray())

    def tocsr(self):
        return self

    def tocoo(self, copy):
        return NamedTuple("CooMatrix", [("row", Array)])(
            Array(scipy.sparse.coo_array(self._matrix).row)
        )


class Namespace:
    """Provides only the names that the module `real` has, as `implementation` implements them."""

    def __init__(self, real, implementation, **overrides):
        self.__name__, self._real, self._implementation = real.__name__, real, implementation
        for name, value in overrides.items():
            assert name == "cublas" or hasattr(real, name)  # accessing cublas would load it
            setattr(self, name, value)

    def __getattr__(self, name):
        real, value = getattr(self._real, name), getattr(self._implementation, name)
        if inspect.ismodule(value):
            return Namespace(real, value)
        if isinstance(value, type) or not callable(value):
            return value
        if name == "matmul":
            value = multiply_matrices
        return simulate(value, name in SYNCHRONIZING_FUNCTIONS)
