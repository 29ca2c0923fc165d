"""The advice for an unsupported input applies to that input."""

import numpy as np
import pytest

import xpca


@pytest.mark.parametrize(
    ("name", "advice"),
    [("x.zarr", "zarr.open_array"), ("x.h5ad", "read_h5ad"), ("x.nc", "xarray"), ("x.H5", "h5py")],
)
def test_container_path_names_its_reader(tmp_path, name, advice):
    path = tmp_path / name
    if path.suffix == ".zarr":
        path.mkdir()
        (path / "zarr.json").write_text("{}")
    else:
        path.write_bytes(b"\x89HDF\r\n\x1a\n")
    with pytest.raises(ValueError, match=advice):
        xpca.fit(path)


def test_dataset_of_several_arrays_asks_for_one():
    xarray = pytest.importorskip("xarray")
    with pytest.raises(TypeError, match=r"got Dataset.*data\[name\]"):
        xpca.fit(xarray.Dataset({"t": (("x", "y"), np.eye(3))}))


def test_lazy_frame_asks_to_be_collected():
    with pytest.raises(TypeError, match=r"got LazyFrame.*Collect"):
        xpca.fit(pytest.importorskip("polars").LazyFrame({"a": [1, 2]}))


def test_zarr_group_asks_for_one_array():
    with pytest.raises(TypeError, match=r"got Group.*data\[name\]"):
        xpca.fit(pytest.importorskip("zarr").group())
