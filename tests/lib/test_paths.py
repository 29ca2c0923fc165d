import errno
import os

import pytest

from tests.references import run_python
from xpca._lib.paths import atomic_write, check_output_path


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "output.txt"
    path.write_text("old")
    return path


def test_missing_empty_and_recognized_files_are_the_only_valid_outputs(path):
    check_output_path(path, [], lambda path: True)
    check_output_path(path.with_name("new.txt"), [], lambda path: False)
    for is_own_output in lambda path: False, lambda path: b"\xff".decode():
        with pytest.raises(ValueError, match="not an earlier xpca output"):
            check_output_path(path, [], is_own_output)
    path.write_text("")
    check_output_path(path, [], lambda path: False)


def test_input_is_rejected_as_output_under_another_name(path):
    link = path.with_name("link.txt")
    link.hardlink_to(path)
    with pytest.raises(ValueError, match="also an input"):
        check_output_path(link, [path], lambda path: True)


def test_full_disk_preserves_the_existing_file(path, monkeypatch):
    def raise_no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_no_space)
    with (
        pytest.raises(OSError, match=r"Cannot write .*output\.txt: No space") as caught,
        atomic_write(path) as file,
    ):
        file.write(b"new")
    assert caught.value.errno == errno.ENOSPC
    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
def test_process_killed_while_saving_preserves_the_existing_file(path):
    script = (
        "import os, sys, numpy as np, xpca\n"
        "np.lib.format.write_array = lambda *_, **__: os._exit(9)\n"
        "xpca.fit(np.eye(3)).save(sys.argv[1])"
    )
    assert run_python("-c", script, path, check=False).returncode == 9
    assert path.read_text() == "old"


@pytest.mark.skipif(os.name == "nt", reason="requires symbolic links and POSIX permissions")
def test_symbolic_link_and_permissions_are_preserved(path):
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    with atomic_write(link) as file:
        file.write(b"new")
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert path.read_text() == "new"


def test_directory_is_rejected_as_output(tmp_path):
    with pytest.raises(ValueError, match="directory or a device"), atomic_write(tmp_path):
        pass
