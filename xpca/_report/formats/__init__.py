"""The output formats. Each file format can recognize its own files, which alone it may replace."""

from pathlib import Path

GENERATOR = "xpca"  # the value that marks an output in its format's metadata
HEAD_SIZE = 2048  # bytes, within which that metadata is written


def has_marker(path: Path, marker: bytes) -> bool:
    """Return whether `marker` occurs near the start of the file."""
    with path.open("rb") as file:
        return marker in file.read(HEAD_SIZE)
