"""Moments about the origin, for ``scale="none"``."""

from xpca._core.moments.finalization import FinalizedMoments
from xpca._lib.array import get_namespace, outer_product


def validate_uncentered_missing(missing: str) -> None:
    if missing not in ("raise", "drop", "em"):
        raise ValueError(
            f"`scale='none'` cannot be combined with `missing={missing!r}`, which estimates "
            "deviations from the column means. Use `missing='drop'` or `missing='em'`."
        )


def uncenter_moments(moments: FinalizedMoments) -> FinalizedMoments:
    """Return moments whose mean is zero, and whose squares and products are those of the raw data.

    Every method and kernel then subtracts a mean of zero, so none needs an uncentered variant.
    Both terms of each sum of squares are non-negative, so nothing cancels.
    """
    statistics, scatter = moments.statistics, moments.scatter
    xp, is_empty = get_namespace(statistics.shift), statistics.is_empty
    mean = statistics.to_units(statistics.shift) + statistics.offset
    scaled_mean = xp.where(is_empty, 0.0, mean) * statistics.n**0.5
    # Including zero in the range makes every nonzero column count, even a constant one.
    zeros = xp.zeros_like(statistics.minimum)
    statistics = statistics._replace(
        row_count=statistics.row_count + 1,  # The rank bound is n, where centering gives n - 1.
        shift=xp.zeros_like(mean),
        offset=xp.zeros_like(mean),
        squares=statistics.squares + scaled_mean * scaled_mean,
        minimum=xp.where(is_empty, statistics.minimum, xp.minimum(statistics.minimum, zeros)),
        maximum=xp.where(is_empty, statistics.maximum, xp.maximum(statistics.maximum, zeros)),
    )
    if scatter is not None:
        scatter = scatter + outer_product(scaled_mean)
    return moments._replace(statistics=statistics, scatter=scatter)
