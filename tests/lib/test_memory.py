import psutil
import pytest

from xpca._lib import memory


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "1000"}, 1000),
        ("0::/job/step", {"job/memory.max": "2000", "job/step/memory.max": "max"}, 2000),
        ("0::/job/step", {"job/memory.max": "2000", "job/step/memory.max": "500"}, 500),
        ("0::/job", {"job/memory.max": "3000", "other/memory.max": "1"}, 3000),
        ("3:cpu:/a\n2:memory:/job/step", {"memory/job/memory.limit_in_bytes": "4000"}, 4000),
        ("2:memory:/docker/host-path", {"memory/memory.limit_in_bytes": "5000"}, 5000),
        ("2:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
        (None, {}, None),
    ],
)
def test_limit_is_the_minimum_over_enclosing_cgroups(
    tmp_path, monkeypatch, membership, files, expected
):
    if membership is not None:
        (tmp_path / "cgroup").write_text(membership + "\n")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    assert memory.get_memory_limit.__wrapped__() == (expected or psutil.virtual_memory().total)
