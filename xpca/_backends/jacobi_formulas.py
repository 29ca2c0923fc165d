"""The Jacobi rotation and its convergence test, shared by the portable, CPU and CUDA kernels.

The formulas square their inputs, so each kernel first scales its matrices to bring the largest
entry near `Limits.ceiling`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

MAX_SWEEPS = 60  # 10 is typical; singular matrices with a wide spectrum take up to 30


class Limits(NamedTuple):
    eps: float
    tiny: float  # the smallest normal number
    ceiling: float  # the largest power of two that keeps every squared eigenvalue finite


def compute_limits(finfo: Any, m: int) -> Limits:
    """Return the limits for m x m matrices of the dtype that `finfo` describes."""
    exponent = math.floor(math.log2(math.sqrt(float(finfo.max)) / (16 * m)))
    return Limits(eps=float(finfo.eps), tiny=float(finfo.smallest_normal), ceiling=2.0**exponent)


def build_formulas(
    absolute: Callable[..., Any], sqrt: Callable[..., Any], copysign: Callable[..., Any]
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return `needs_rotation` and `compute_rotation`, built on the given elementary functions."""

    def needs_rotation(app: Any, aqq: Any, apq: Any, eps: Any, tiny: Any) -> Any:
        """Return whether the off-diagonal entry a_pq is significant. NaN is not.

        The test is relative to a_pp and a_qq, not to the norm of the matrix. That gives the small
        eigenvalues of a badly scaled matrix high relative accuracy.
        """
        return apq * apq > eps * eps * absolute(app * aqq) + tiny

    def compute_rotation(app: Any, aqq: Any, apq: Any, tiny: Any) -> tuple[Any, Any, Any]:
        """Return the cosine c and sine s that zero a_pq, and the resulting increase in a_qq.

        Rows p and q become ``c * p - s * q`` and ``s * p + c * q``. If a_pq is zero, the rotation
        is the identity.
        """
        gap, twice_apq = aqq - app, apq + apq
        tangent = twice_apq / (gap + copysign(sqrt(gap * gap + twice_apq * twice_apq + tiny), gap))
        cosine = 1 / sqrt(1 + tangent * tangent)
        return cosine, tangent * cosine, tangent * apq

    return needs_rotation, compute_rotation
