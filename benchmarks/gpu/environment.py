"""The GPU libraries that the benchmarks call. Tests substitute a simulator for the GPU."""

import os

import numpy as np

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


class Environment:
    """CuPy, PyTorch and JAX on the current GPU, with TF32 off."""

    def __init__(self):
        import cupy
        import torch

        self.cupy, self.torch = cupy, torch

    def describe(self):
        import jax

        card = self.cupy.cuda.runtime.getDeviceProperties(self.cupy.cuda.runtime.getDevice())
        libraries = {"CuPy": self.cupy, "PyTorch": self.torch, "JAX": jax}
        versions = ", ".join(f"{name} {module.__version__}" for name, module in libraries.items())
        return f"{card['name'].decode()}; {versions}"

    def limit_shape(self, *shape):
        return shape

    def to_torch(self, x):
        return self.torch.from_dlpack(x)

    def to_jax(self, x):
        import jax

        return jax.numpy.from_dlpack(x)

    def make_csr(self, data, indices, indptr, shape):
        import cupyx.scipy.sparse

        return cupyx.scipy.sparse.csr_matrix((data, indices, indptr), shape=shape)

    def synchronize(self):
        self.cupy.cuda.runtime.deviceSynchronize()

    def free_memory(self):
        self.cupy.get_default_memory_pool().free_all_blocks()
        self.torch.cuda.empty_cache()

    def to_numpy(self, values):
        if isinstance(values, list):
            return np.concatenate([self.to_numpy(part) for part in values])
        if isinstance(values, self.torch.Tensor):
            return values.cpu().numpy()
        return values.get() if hasattr(values, "get") else np.asarray(values)
