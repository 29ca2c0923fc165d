"""LAPACK's eigensolver and BLAS's product, with the threading and precision that suit the shape."""

import numpy as np

from xpca._backends.contract import EigenResult
from xpca._backends.cpu.partition import count_tasks
from xpca._backends.portable import library
from xpca._lib import threads
from xpca._lib.chunking import split_range


def eigh_threaded(a: np.ndarray) -> EigenResult:
    """Parallelize over the batch.

    At these sizes BLAS threads give no speedup, and afterward they busy-wait on the same cores.
    """
    if a.ndim == 2:
        with threads.serial_blas():
            return library.eigh(a)
    batch_shape, m = a.shape[:-2], a.shape[-1]
    matrices = a.reshape(-1, m, m)
    values = np.empty((len(matrices), m), a.dtype)
    vectors = np.empty(matrices.shape, a.dtype)
    converged = np.empty(len(matrices), bool)

    def run_task(elements: slice) -> None:
        result = library.eigh(matrices[elements])
        values[elements] = result.values
        vectors[elements] = result.vectors
        converged[elements] = result.converged

    with threads.serial_blas():
        threads.run_tasks(run_task, split_range(len(matrices), count_tasks(matrices.size * 256)))
    return EigenResult(
        values=values.reshape(*batch_shape, m),
        vectors=vectors.reshape(a.shape),
        converged=converged.reshape(batch_shape),
    )


def eigh_single_precision(a: np.ndarray) -> EigenResult:
    """Solve one float32 matrix in float32. NumPy converts to float64, which takes twice as long."""
    from scipy.linalg import eigh  # slow to import

    return library.eigh(a, lambda a: eigh(a, driver="evd", check_finite=False))


def multiply_matrices(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return ``a @ b``, in parallel over the batch. NumPy would call BLAS for one at a time."""
    out = np.empty((*a.shape[:-1], b.shape[-1]), np.result_type(a, b))
    task_count = count_tasks(a.size * (1 + b.shape[-1] // 8))
    with threads.serial_blas():
        threads.run_tasks(
            lambda elements: np.matmul(a[elements], b[elements], out=out[elements]),
            split_range(len(a), task_count),
        )
    return out
