"""Move untracked data to the library of a tracked option, which cannot leave its own."""

from dataclasses import replace
from typing import Any

from xpca._backends.dispatch import Backend
from xpca._backends.frameworks.pytrees import PyTree
from xpca._backends.transfer import convert_array, convert_record
from xpca._lib.array import is_numpy
from xpca._lib.tracing import is_tracked, is_transform_wrapped


def promote_to_tracked(data: Any, backend: Backend, *options: Any) -> tuple[Any, Backend]:
    """Return `data` and `backend`, changed as needed for gradients to reach a tracked option."""
    for option in options:
        if option is None or not is_tracked(option):
            continue
        if isinstance(data, PyTree):
            if is_transform_wrapped(option) or not is_numpy(data._output_array):
                data = convert_record(replace(data, _output_template=None), option)  # type: ignore[type-var]
        elif is_numpy(data) and is_transform_wrapped(option):
            data = convert_array(data, option)
        return data, "portable"
    return data, backend
