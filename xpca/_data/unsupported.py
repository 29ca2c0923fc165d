"""Errors for unsupported inputs, each with advice that applies to that input."""

import os
from collections.abc import Mapping
from pathlib import PurePath

_HDF5_ADVICE = "Pass one dataset, such as h5py.File(path)[name]."
_NETCDF_ADVICE = "Pass one two-dimensional variable, such as xarray.open_dataset(path)[name]."
_ADVICE_BY_SUFFIX = {
    ".zarr": "Pass zarr.open_array(path), dask.array.from_zarr(path) or anndata.read_zarr(path).",
    ".h5ad": "Pass anndata.read_h5ad(path, backed='r').",
    ".h5": _HDF5_ADVICE,
    ".hdf5": _HDF5_ADVICE,
    ".nc": _NETCDF_ADVICE,
    ".nc4": _NETCDF_ADVICE,
    ".safetensors": "Pass one tensor, such as safetensors.numpy.load_file(path)[name].",
}


def check_supported_path(path: str | os.PathLike[str]) -> None:
    """Raise `ValueError` if `path` is a container format that another library must open."""
    suffix = PurePath(path).suffix.lower()
    if suffix in _ADVICE_BY_SUFFIX:
        raise ValueError(
            f"{os.fspath(path)}: {suffix} paths are not read directly. Open the data in Python. "
            f"{_ADVICE_BY_SUFFIX[suffix]}"
        )


def make_unsupported_error(data: object) -> TypeError:
    """Return the error for `data` that cannot be converted to one matrix in memory."""
    advice = "Pass an array, a sparse matrix, a dataframe or a list of rows."
    if isinstance(data, str | os.PathLike):
        advice = "Pass paths as a list, such as sorted(paths), to a function that reads files."
    elif hasattr(data, "data_vars"):  # xarray.Dataset
        advice = "Pass one two-dimensional variable, such as data[name]."
    elif hasattr(data, "dask"):
        advice = (
            "Call compute() first, or join Dask collections with dask.dataframe.concat or "
            "dask.array.concatenate."
        )
    elif hasattr(data, "to_memory"):
        advice = "Load it with to_memory()."
    elif hasattr(data, "collect"):
        advice = "Collect it, or pass an iterator of its batches."
    elif isinstance(data, Mapping) or hasattr(data, "keys"):
        advice = "Pass one of its arrays, such as data[name], or convert it to a dataframe."
    return TypeError(f"Expected a matrix in memory; got {type(data).__name__}. {advice}")
