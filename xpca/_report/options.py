"""The arguments of `analyze` that are not those of `fit`, and the checks that need no data."""

import re
from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

from xpca._analysis import ROTATIONS, RotationMethod
from xpca._analysis.common.options import Seed, make_generator, validate_integer
from xpca._core.columns import ColumnKeys
from xpca._core.composite import CONVENTIONS, Convention
from xpca._lib.validation import validate_choice

DEFAULT_SCREENING_THRESHOLD = 0.7
COMPONENT_PATTERN = re.compile(r"(?P<prefix>PC|F|RC|)(?P<number>[1-9][0-9]{0,8})", re.I)


class Reversals(NamedTuple):
    """The 0-based indices of the components to negate."""

    unrotated: tuple[int, ...] = ()
    rotated: tuple[int, ...] = ()


class AnalysisOptions(NamedTuple):
    label: str | Iterable[str] | None
    exclude: ColumnKeys | None
    group: Any
    rank_by: Any
    screening_threshold: float | None
    reversals: Reversals
    rotation: RotationMethod | None
    intervals: bool
    clusters: int | None
    target: str | None
    convention: Convention | None
    seed: Seed
    plot_indices: tuple[int, int]
    plot_labels: bool


def validate_options(options: AnalysisOptions) -> None:
    validate_choice("rotation", options.rotation, (None, *ROTATIONS))
    validate_choice("convention", options.convention, (None, *CONVENTIONS))
    make_generator(options.seed)
    if options.clusters is not None:
        validate_integer("clusters", options.clusters, minimum=1)
    if not (options.target is None or isinstance(options.target, str)):
        raise TypeError(
            f"`target` must be a column name; got {type(options.target).__name__}. For other "
            "targets, call xpca.pcr."
        )
    if options.reversals.rotated and options.rotation is None:
        raise ValueError("`reverse_components` names a rotated component, which needs `rotation`.")


def parse_screening_threshold(screen: bool | float) -> float | None:
    if isinstance(screen, bool):
        return DEFAULT_SCREENING_THRESHOLD if screen else None
    if not (isinstance(screen, int | float) and 0 < screen <= 1):
        raise ValueError(f"`screen` takes a threshold above 0 and at most 1; got {screen!r}.")
    return float(screen)


def parse_reversals(components: int | str | Iterable[int | str]) -> Reversals:
    """Parse component numbers, counted from 1, or names such as "PC2" and "RC2"."""
    is_collection = isinstance(components, Iterable) and not isinstance(components, str)
    unrotated, rotated = set[int](), set[int]()
    for component in components if is_collection else [components]:  # type: ignore[union-attr]
        match = COMPONENT_PATTERN.fullmatch(str(component))
        if match is None:
            raise ValueError(
                "`reverse_components` takes component numbers, counted from 1, or names such as "
                f"RC2; got {component!r}."
            )
        indices = rotated if match["prefix"].upper() == "RC" else unrotated
        indices.add(int(match["number"]) - 1)
    return Reversals(unrotated=tuple(sorted(unrotated)), rotated=tuple(sorted(rotated)))


def parse_plot_components(components: Iterable[int]) -> tuple[int, int]:
    """Convert two component numbers, counted from 1, to indices."""
    numbers = list(components) if isinstance(components, Iterable) else []
    are_valid = all(isinstance(number, Integral) and number >= 1 for number in numbers)
    if len(numbers) != 2 or not are_valid or numbers[0] == numbers[1]:
        raise ValueError(
            "`plot_components` takes two different component numbers, counted from 1; "
            f"got {components!r}."
        )
    return int(numbers[0]) - 1, int(numbers[1]) - 1
