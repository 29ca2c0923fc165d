"""The source for moments that were computed earlier."""

from dataclasses import replace
from typing import NoReturn

from xpca._backends import devices
from xpca._core.checks import BatchIndex, Checks, find_first_false
from xpca._core.moments.moments import Moments
from xpca._core.weights import Missing
from xpca._data.read_options import ReadOptions
from xpca._data.source import ExecutionOptions, MomentsResult, Source
from xpca._lib.array import get_device, get_namespace


class MomentsSource(Source):
    """A `Source` for a `Moments` object, which has no rows."""

    has_rows = False

    def __init__(self, moments: Moments, options: ReadOptions) -> None:
        if options.weights is not None:
            raise ValueError(
                "`sample_weight` cannot be applied to Moments, which hold no rows. Pass it to "
                "xpca.moments."
            )
        self._moments = _change_missing(moments, options.missing)
        self.columns = moments._columns.select(options.columns)
        self.template = moments._output_array
        total_weight = moments._statistics.n
        self.row_count = total_weight if isinstance(total_weight, int) else None

    def should_offload(self, device: devices.Device) -> bool:
        devices.should_offload_to_gpu(self.template, device)  # raises if the device is unavailable
        return False

    def compute_moments(self, execution: ExecutionOptions, products: bool = True) -> MomentsResult:
        moments = self._moments
        if self.columns != moments._columns:
            moments = moments._select_columns(self.columns)
        squares = moments._statistics.squares
        is_finite = get_namespace(squares).isfinite(squares)

        def explain(element: BatchIndex) -> ValueError:
            label = self.columns.labels[find_first_false(is_finite, element)]
            return ValueError(f"Column {label!r} had values that were not finite.")

        checks = Checks(is_finite, is_finite.shape[:-1])
        checks.require(is_finite, explain)
        moments = replace(moments, _output_template=None)
        return MomentsResult(moments, checks, kernel=None, device=str(get_device(is_finite)))

    def build_operator(self, *arguments: object, **options: object) -> NoReturn:
        self.materialize()

    def materialize(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError("This operation requires the rows, and Moments do not hold them.")


def _change_missing(moments: Moments, requested: Missing) -> Moments:
    """Return `moments` under `requested`. The default, "raise", keeps their own setting."""
    current = moments._missing
    if requested in ("raise", current):
        return moments
    if current != "raise" and "drop" in (current, requested):
        raise ValueError(
            f"These moments were computed with missing={current!r}, which cannot be converted to "
            f"{requested!r}. Compute them again."
        )
    return replace(moments, _missing=requested)
