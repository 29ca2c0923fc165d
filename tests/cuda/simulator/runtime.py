"""The simulated CUDA runtime and driver: device attributes, the current device and contexts."""

from cupy._core import _routines_linalg as linalg_settings
from cupy.cuda import runtime

from tests.cuda.cards import SPECIFICATIONS


class Runtime:
    """Stands for both `cupy.cuda.runtime` and `cupy.cuda.driver`, with two identical devices."""

    def __init__(self):
        self.specification = SPECIFICATIONS["H100"]
        self.bound_device = None  # whose context is current in this thread
        self.initialized_devices = set()

    def __getattr__(self, name):
        assert name.startswith(("cudaDevAttr", "CUDA_R_")), name
        return getattr(runtime, name)

    def getDeviceCount(self):
        return 2

    def getDevice(self):
        return self.bound_device or 0

    def setDevice(self, device):
        self.bound_device = device
        self.initialized_devices.add(device)  # as since CUDA 12

    def ctxGetCurrent(self):
        return 0 if self.bound_device is None else 1 + self.bound_device

    def ctxSetCurrent(self, context):
        self.bound_device = context - 1 if context else None

    def getDeviceProperties(self, device):
        major, minor = self.specification["compute_capability"]
        return {
            "name": self.specification["name"].encode(),
            "major": major,
            "minor": minor,
            "multiProcessorCount": self.specification["multiprocessor_count"],
            "totalGlobalMem": self.specification["memory_bytes"],
        }

    def deviceGetAttribute(self, attrib, device):
        return {
            runtime.cudaDevAttrClockRate: self.specification["clock_hz"] // 1000,
            runtime.cudaDevAttrMemoryClockRate: self.specification["memory_clock_hz"] // 1000,
            runtime.cudaDevAttrGlobalMemoryBusWidth: self.specification["memory_bus_bits"],
            runtime.cudaDevAttrSingleToDoublePrecisionPerfRatio: self.specification[
                "float64_slowdown"
            ],
        }[attrib]


class LinalgSettings:
    """CuPy's process-wide compute type for float32 products, which `CUPY_TF32` initializes."""

    COMPUTE_TYPE_DEFAULT = linalg_settings.COMPUTE_TYPE_DEFAULT
    is_tf32_enabled = False

    def get_compute_type(self, dtype):
        return (
            linalg_settings.COMPUTE_TYPE_TF32 if self.is_tf32_enabled else self.COMPUTE_TYPE_DEFAULT
        )

    def set_compute_type(self, dtype, compute_type):
        self.is_tf32_enabled = compute_type == linalg_settings.COMPUTE_TYPE_TF32
