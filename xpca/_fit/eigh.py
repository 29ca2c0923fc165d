"""The public eigensolver for batches of symmetric matrices."""

import math
from typing import Any, NamedTuple

import array_api_compat as compat
import numpy as np

from xpca._backends.devices import device_context
from xpca._backends.dispatch import BACKENDS, Backend
from xpca._backends.frameworks.entry import entry_point
from xpca._backends.transfer import as_kernel_array, convert_array
from xpca._core import eigen
from xpca._core.checks import Checks
from xpca._data.arrays import as_real_array
from xpca._lib.array import Array, cast, get_namespace, get_working_dtype
from xpca._lib.validation import validate_choice


class EighResult(NamedTuple):
    """The result of `eigh`.

    Attributes
    ----------
    eigenvalues : array of shape (..., m)
        The eigenvalues, in ascending order.
    eigenvectors : array of shape (..., m, m)
        The unit eigenvectors, in columns.
    """

    eigenvalues: Array
    eigenvectors: Array


def eigh(A: Array, *, solver: eigen.Solver = "auto", backend: Backend = "auto") -> EighResult:
    """Compute the eigendecomposition of real symmetric matrices, like `numpy.linalg.eigh`.

    Parameters
    ----------
    A : array of shape (..., m, m)
        The matrices. Only the lower triangle is read.
    solver, backend
        As in `fit`.

    Returns
    -------
    EighResult
        The ascending `eigenvalues` (..., m) and the `eigenvectors` (..., m, m), in columns.

    Raises
    ------
    numpy.linalg.LinAlgError
        If `A` is not square or not finite, or if the solver does not converge. In a batch, a matrix
        that fails gets NaN results instead, with one warning.

    Examples
    --------
    >>> xpca.eigh([[2, 1], [1, 2]]).eigenvalues.round(6).tolist()
    [1.0, 3.0]
    """
    eigenvalues, eigenvectors = _compute_eigh(A, solver, backend)
    return EighResult(eigenvalues, eigenvectors)


@entry_point
def _compute_eigh(A: Any, solver: eigen.Solver, backend: Backend) -> tuple[Array, Array]:
    eigen.validate_solver(solver)
    validate_choice("backend", backend, BACKENDS)
    matrices = A if compat.is_array_api_obj(A) else np.asarray(A)
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2]:
        raise np.linalg.LinAlgError(
            f"eigh takes square matrices; got shape {tuple(matrices.shape)}."
        )
    template = as_real_array(matrices)
    with device_context(template):
        matrices = as_kernel_array(template, backend)
        matrices = cast(matrices, get_working_dtype(matrices))
        if math.prod(matrices.shape):
            checks = Checks(matrices, matrices.shape[:-2])
            choice = eigen.select_solver(
                matrices, solver, backend, may_be_badly_scaled=True, synchronize=True
            )
            values, vectors = eigen.solve_eigenproblem(matrices, choice.kernel, checks)
            checks.report()
            values, vectors = checks.fill_invalid(values), checks.fill_invalid(vectors)
        else:
            xp = get_namespace(matrices)
            values, vectors = xp.sum(matrices, axis=-1), xp.zeros_like(matrices)
        return convert_array(values, template), convert_array(vectors, template)
