"""Every key of a saved model, as docs/format.md specifies it.

The strings in these tables are the file format. They never change when a field is renamed, and a
new key requires a new format version.
"""

from typing import Any, NamedTuple

import numpy as np

from xpca._model.state import ModelState


class ArrayKey(NamedTuple):
    """One array of the file.

    Attributes
    ----------
    field : str
        The dotted attribute path of the array in a `ModelState`.
    axes : str
        One letter for each axis after the batch axes: m variables, r eigenvalues,
        v eigenvectors and k kept components.
    dtypes : tuple of types
        The allowed dtypes. An array of another dtype is converted to the first when it is saved.
    is_optional : bool
        Whether the array can be absent.
    """

    field: str
    axes: str
    dtypes: tuple[type, ...] = (np.float64,)
    is_optional: bool = False


DATA_DTYPES = (np.float64, np.float32)

ARRAY_KEYS = {
    "origin": ArrayKey("statistics.shift", "m"),
    "offset": ArrayKey("statistics.offset", "m"),
    "unit": ArrayKey("statistics.unit", "m", is_optional=True),
    "squares": ArrayKey("statistics.squares", "m"),
    "eigenvalues": ArrayKey("spectrum.values", "r"),
    "eigenvectors": ArrayKey("spectrum.vectors", "vm"),
    "variances": ArrayKey("spectrum.variances", "m"),
    "total_variance": ArrayKey("spectrum.total", ""),
    "rounding": ArrayKey("spectrum.rounding", "m"),
    "solver_error": ArrayKey("spectrum.solver_error", ""),
    "divisor": ArrayKey("solution.scaling.divisor", "m"),
    "gain": ArrayKey("solution.scaling.gain", "m"),
    "components": ArrayKey("selected.components", "km"),
    "weight": ArrayKey("statistics.n", "m", is_optional=True),
    "scatter": ArrayKey("solution.moments._scatter", "mm", is_optional=True),
    "present": ArrayKey("solution.moments._statistics.column_weight", "m", is_optional=True),
    "pair_weight": ArrayKey("solution.moments._pairs.weight", "mm", is_optional=True),
    "pair_offset": ArrayKey("solution.moments._pairs.offset", "mm", is_optional=True),
    "pair_squares": ArrayKey("solution.moments._pairs.squares", "mm", is_optional=True),
    "pair_products": ArrayKey("solution.moments._pairs.products", "mm", is_optional=True),
    "min": ArrayKey("statistics.minimum", "m", DATA_DTYPES),
    "max": ArrayKey("statistics.maximum", "m", DATA_DTYPES),
    "valid": ArrayKey("solution.valid", "", (np.bool_,)),
    "counts": ArrayKey("selected.counts", "", (np.int64,)),
}

# A compact file has no moments, and its components, in the data's dtype, are its eigenvectors.
COMPACT_ARRAY_KEYS = {
    name: key
    for name, key in ARRAY_KEYS.items()
    if name != "eigenvectors" and not key.field.startswith("solution.moments")
} | {"components": ARRAY_KEYS["components"]._replace(dtypes=DATA_DTYPES)}

# The keys "format" and "version" belong to the container, and "groups" to `saved_groups`.
METADATA_KEYS = {
    "rows": "statistics.row_count",
    "rank": "statistics.rank",
    "n_components": "selected.n_components",
    "width": "solution.columns.width",
    "header": "solution.columns.header",
    "picked": "solution.columns.selected",
    "sign": "solution.sign",
    "missing": "solution.missing",
    "backend": "solution.backend",
}

# The keys of the object "plan", with the field of `Plan` that each one stores.
PLAN_KEYS = {
    "route": "route",
    "accumulate": "accumulate",
    "solver": "solver",
    "eigh": "eigh",
    "device": "device",
}


def get_field(state: ModelState, field: str) -> Any:
    """Return the value at a dotted attribute path, or None if a record on the path is None."""
    value: Any = state
    for name in field.split("."):
        if value is None:
            return None
        value = getattr(value, name)
    return value
