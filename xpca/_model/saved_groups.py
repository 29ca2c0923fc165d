"""Convert group keys to and from the JSON object "groups" of a saved model."""

from datetime import datetime
from typing import Any

import numpy as np

from xpca._data.group_keys import GroupKeys


def encode_groups(groups: GroupKeys) -> dict[str, Any]:
    return {"names": groups.names, "levels": [_encode_level(level) for level in groups.levels]}


def decode_groups(encoded: Any) -> GroupKeys | None:
    """Return the group keys, or None if `encoded` is malformed."""
    try:
        levels = [_decode_level(level["dtype"], level["keys"]) for level in encoded["levels"]]
        return GroupKeys(levels, tuple(map(str, encoded["names"])))
    except (KeyError, TypeError, ValueError, OverflowError, SyntaxError):
        return None


def _encode_level(level: np.ndarray) -> dict[str, Any]:
    """Encode one key column. A key that JSON cannot represent is saved as its `str`."""
    kind, keys = level.dtype.kind, level.tolist()
    if kind in "mM":
        return {"dtype": level.dtype.name, "keys": level.astype(np.int64).tolist()}
    if kind in "biu" or (kind == "f" and np.isfinite(level).all()):
        return {"dtype": level.dtype.name, "keys": keys}
    if all(isinstance(key, datetime) for key in keys):
        return {"dtype": "zoned", "keys": [key.isoformat() for key in keys]}
    return {"dtype": "text", "keys": [str(key) for key in level]}


def _decode_level(dtype: str, keys: list[Any]) -> np.ndarray:
    if dtype == "text":
        return np.array([str(key) for key in keys], object)
    if dtype == "zoned":
        return np.array([datetime.fromisoformat(key) for key in keys], object)
    if np.dtype(dtype).kind not in "biufmM":
        raise ValueError(f"Group keys cannot have dtype {dtype!r}.")
    return np.array(keys, dtype)
