"""The container of a saved model: named arrays and JSON metadata in an uncompressed .npz file."""

import json
import math
import zipfile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from xpca._data.files.npy import read_header
from xpca._lib.chunking import split_range

FORMAT_NAME = "xpca-model"
LATEST_VERSION = 3
METADATA_NAME = "metadata"
MAX_ARRAY_COUNT = 64
READ_BLOCK_BYTES = 2**22
ZIP_SIGNATURE = b"PK\3\4"

_NOT_A_MODEL = "The file is not an xpca model. Create one with Model.save or the fit command."
_TOO_LARGE = "The file is corrupt or was recompressed: its arrays are larger than the file."

type Arrays = dict[str, np.ndarray]


class Archive(NamedTuple):
    """The contents of a model file."""

    version: int
    metadata: dict[str, Any]
    arrays: Arrays


def write_archive(file: BinaryIO, archive: Archive) -> None:
    metadata = {"format": FORMAT_NAME, "version": archive.version, **archive.metadata}
    encoded = np.frombuffer(json.dumps(metadata, allow_nan=False).encode(), np.uint8)
    with zipfile.ZipFile(file, "w") as zip_file:
        for name, array in {METADATA_NAME: encoded, **archive.arrays}.items():
            # ZipInfo has a fixed default timestamp, so equal models give identical files.
            with zip_file.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


def read_archive(path: Path) -> Archive:
    """Read a model file, allocating no more memory than the size of the file."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        if file.read(len(ZIP_SIGNATURE)) != ZIP_SIGNATURE:
            raise ValueError(_NOT_A_MODEL)
        try:
            with zipfile.ZipFile(file) as zip_file:
                return _read_entries(zip_file, file_size)
        except (zipfile.BadZipFile, EOFError, RuntimeError, UnicodeError, OSError) as error:
            raise ValueError(f"The file is corrupt or truncated ({error}).") from None


def is_model_file(path: Path) -> bool:
    """Return whether the metadata of the file names the model format, in any version."""
    try:
        with zipfile.ZipFile(path) as zip_file:
            _read_metadata(zip_file, path.stat().st_size)
    except (zipfile.BadZipFile, EOFError, RuntimeError, ValueError):
        return False
    return True


def _read_entries(zip_file: zipfile.ZipFile, file_size: int) -> Archive:
    metadata = _read_metadata(zip_file, file_size)
    version = metadata.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"The file is corrupt: its format version is {version!r}.")
    if version > LATEST_VERSION:
        raise ValueError(
            f"The file has format version {version}, and this xpca reads versions up to "
            f"{LATEST_VERSION}. Upgrade xpca."
        )
    entries = {info.filename.removesuffix(".npy"): info for info in zip_file.infolist()}
    del entries[METADATA_NAME]
    declared_size = sum(info.file_size for info in entries.values())
    if len(entries) > MAX_ARRAY_COUNT or declared_size > file_size:
        raise ValueError(_TOO_LARGE)
    arrays = {name: _read_array(zip_file, info, file_size) for name, info in entries.items()}
    return Archive(version=version, metadata=metadata, arrays=arrays)


def _read_metadata(zip_file: zipfile.ZipFile, file_size: int) -> dict[str, Any]:
    entry_name = f"{METADATA_NAME}.npy"
    if entry_name not in zip_file.namelist():
        raise ValueError(_NOT_A_MODEL)
    encoded = _read_array(zip_file, zip_file.getinfo(entry_name), file_size)
    try:
        metadata = json.loads(encoded.tobytes())
    except ValueError:
        raise ValueError(_NOT_A_MODEL) from None
    if not isinstance(metadata, dict) or metadata.get("format") != FORMAT_NAME:
        raise ValueError(_NOT_A_MODEL)
    return metadata


def _read_array(zip_file: zipfile.ZipFile, info: zipfile.ZipInfo, file_size: int) -> np.ndarray:
    if info.compress_type != zipfile.ZIP_STORED or info.file_size > file_size:
        raise ValueError(_TOO_LARGE)
    with zip_file.open(info) as entry:
        header = read_header(entry, info.file_size)
        if header.dtype.kind not in "biuf":
            raise ValueError(f"The file is corrupt: {info.filename} has dtype {header.dtype}.")
        buffer = np.empty(math.prod(header.shape) * header.dtype.itemsize, np.uint8)
        # zipfile verifies the checksum when the last block has been read.
        for block_slice in split_range(len(buffer), size=READ_BLOCK_BYTES):
            block = buffer[block_slice]
            if entry.readinto(block.data) != len(block):  # type: ignore[attr-defined]
                raise EOFError(info.filename)
    order = "F" if header.fortran_order else "C"
    array = buffer.view(header.dtype).reshape(header.shape, order=order)  # type: ignore[call-overload]
    return array.astype(header.dtype.newbyteorder("="), copy=False)  # type: ignore[no-any-return]
