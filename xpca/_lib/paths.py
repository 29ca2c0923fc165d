"""Output files: the rule for what may be overwritten, and atomic writing."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from xpca._lib.errors import make_file_error

type PathLike = str | os.PathLike[str]


def expand_path(path: PathLike) -> Path:
    """Return `path` with a leading ``~`` expanded."""
    return Path(os.path.expanduser(path))


def check_output_path(
    path: PathLike, inputs: Iterable[PathLike], is_own_output: Callable[[Path], bool]
) -> None:
    """Raise `ValueError` if writing to `path` would destroy anything but an earlier xpca output.

    A shell expands ``--output *.csv`` to the name of a data file, so an existing file is replaced
    only if it is empty or is recognized as an output, and never if it is one of the `inputs`.

    Parameters
    ----------
    path : path
        The file that is about to be written.
    inputs : iterable of paths
        The files that the same operation reads.
    is_own_output : callable
        Given an existing, non-empty file, returns whether xpca wrote it in the format that is
        about to be written. It may raise `ValueError` for a file that it cannot parse.
    """
    check_not_input(path, inputs)
    target = expand_path(path)
    _check_writable(target, path)
    if not target.exists() or target.stat().st_size == 0:
        return
    with suppress(ValueError):
        if is_own_output(target):
            return
    raise ValueError(
        f"{path} already exists and is not an earlier xpca output of the same kind, so it was not "
        "overwritten. Choose another output path, or delete the file first."
    )


def check_not_input(path: PathLike, inputs: Iterable[PathLike]) -> None:
    """Raise `ValueError` if `path` is one of `inputs`, under any name."""
    target = expand_path(path)
    if target.exists() and any(
        source.exists() and target.samefile(source) for source in map(expand_path, inputs)
    ):
        raise ValueError(f"{path} is also an input and would be lost. Choose another output path.")


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a temporary file beside `path`, which replaces `path` once it is flushed to disk."""
    target = Path(os.path.realpath(expand_path(path)))  # a symbolic link stays a link
    _check_writable(target, path)
    temporary = target.with_name(f".{target.name[:50]}.{os.urandom(4).hex()}.part")
    try:
        with temporary.open("xb") as file:
            with suppress(OSError):  # no existing file, or a file system without permissions
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        # An error that names another file comes from reading an input.
        if error.strerror and error.filename in (None, str(temporary)):
            raise make_file_error("write", path, error) from None
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()


def _check_writable(target: Path, path: PathLike) -> None:
    if not target.exists():
        return
    if not target.is_file():
        raise ValueError(f"The output path must be a file; {path} is a directory or a device.")
    if not os.access(target, os.W_OK):
        raise PermissionError(f"Cannot write {path}: it is read-only.")
