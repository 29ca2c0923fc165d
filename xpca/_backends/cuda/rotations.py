"""Device functions that the two Jacobi kernels share."""

from typing import Any

from cupy import absolute, copysign, floor, fmax, fmin, ldexp, log2, sqrt

from xpca._backends import jacobi_formulas
from xpca._backends.cuda.jit import device_function, int32

needs_rotation, compute_rotation = map(
    device_function, jacobi_formulas.build_formulas(absolute, sqrt, copysign)
)


@device_function
def compute_unit(largest: Any, tiny: Any) -> Any:
    """Return a power of two near `largest` whose inverse is also a normal number."""
    return ldexp(tiny / tiny, int32(floor(log2(fmin(fmax(largest, tiny), 1 / tiny)))))


@device_function
def rotate(x: Any, y: Any, cosine: Any, sine: Any) -> tuple[Any, Any]:
    return cosine * x - sine * y, sine * x + cosine * y
