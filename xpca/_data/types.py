"""Type aliases for the data arguments of public functions."""

import os
from collections.abc import Iterable
from typing import Any, Protocol


class SupportsShape(Protocol):
    """An array, a sparse matrix, a dataframe, a Dask collection or an AnnData object."""

    @property
    def shape(self) -> Any: ...


type RowsLike = SupportsShape | Iterable[Any] | str | os.PathLike[str]
type GroupKeysLike = SupportsShape | Iterable[Any] | str | int
