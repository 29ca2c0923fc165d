"""The stored result of a fit, and the selection of components from it."""

from typing import NamedTuple

from xpca._backends.dispatch import Backend
from xpca._core.columns import Columns
from xpca._core.components.count import NComponents, count_components
from xpca._core.components.sign import Sign, orient_components
from xpca._core.moments.moments import Moments
from xpca._core.scaling import Scaling
from xpca._core.spectrum import Plan, Spectrum
from xpca._core.weights import Missing
from xpca._lib.array import Array, cast, get_device, get_namespace, is_known_true


class SelectedComponents(NamedTuple):
    """The components that a model keeps."""

    n_components: NComponents  # the rule that selected them
    components: Array  # (..., k, m), oriented, in the widest float of the device
    counts: int | Array  # k, or an array (...) if it can differ between batch elements


class Solution(NamedTuple):
    """The part of a fit that does not depend on the number of kept components."""

    spectrum: Spectrum
    scaling: Scaling
    moments: Moments | None
    valid: Array
    columns: Columns
    plan: Plan
    sign: Sign
    backend: Backend
    missing: Missing

    def count_components(self, n_components: NComponents) -> tuple[int | Array, int]:
        """Return the count that the validated rule gives each batch element, and the maximum.

        Raises `ValueError` if the rule needs more components than the solution stores.
        """
        spectrum, statistics = self.spectrum, self.scaling.statistics
        counts, max_count = count_components(n_components, spectrum.rates, statistics)
        max_count = int(max_count)
        vector_count, value_count = spectrum.vectors.shape[-2], spectrum.values.shape[-1]
        is_sufficient = max_count <= vector_count
        if max_count == value_count < statistics.rank and not isinstance(n_components, int):
            # The rule kept every computed eigenvalue, so it may need some that were not computed.
            total_rate = get_namespace(spectrum.values).sum(spectrum.rates)
            is_sufficient &= isinstance(n_components, float) and bool(total_rate >= n_components)
        if not is_sufficient:
            raise ValueError(
                f"The model (method={self.plan.route!r}) stores only {vector_count} components, "
                f"and n_components={n_components!r} may need more. Fit again with that value."
            )
        return counts, max_count

    def select_components(
        self, n_components: NComponents, counted: tuple[int | Array, int] | None = None
    ) -> SelectedComponents:
        """Select components by a validated rule, and orient them.

        `counted` is the result of `count_components`. Passing it saves a device synchronization.
        """
        spectrum, statistics = self.spectrum, self.scaling.statistics
        xp, dtype, varies = get_namespace(spectrum.values), statistics.dtype, statistics.varies
        counts, max_count = counted or count_components(n_components, spectrum.rates, statistics)
        k = max(int(max_count), 1)
        vectors = cast(spectrum.vectors[..., :k, :], spectrum.values.dtype)
        if not is_known_true(varies):
            # Eigensolvers leave rounding errors in the entries of constant columns.
            is_negligible = xp.abs(vectors) < float(xp.finfo(dtype).eps) ** 0.5
            vectors = xp.where(is_negligible & ~varies[..., None, :], 0.0, vectors)
        vectors = orient_components(vectors, self.sign, dtype, spectrum.values)
        if isinstance(counts, int) or not counts.ndim:
            counts = int(max_count)
        else:
            is_padding = xp.arange(k, device=get_device(vectors)) >= counts[..., None]
            vectors = xp.where((is_padding & self.valid[..., None])[..., None], 0.0, vectors)
        return SelectedComponents(n_components=n_components, components=vectors, counts=counts)
