"""Argument checks that the public functions share."""

from collections.abc import Collection


def validate_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    """Raise `ValueError` unless the argument `name` has one of the values in `choices`."""
    if (value is None or isinstance(value, str)) and value in choices:
        return
    raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
