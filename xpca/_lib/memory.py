"""The amount of memory that this process may use."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


@functools.cache
def get_memory_limit() -> float:
    """Return the minimum of physical memory and the limits of all enclosing cgroups, in bytes."""
    import psutil  # slow to import

    limits: list[int] = [psutil.virtual_memory().total]
    for path in _iter_cgroup_limit_files():  # psutil does not read cgroups
        with suppress(OSError, ValueError):  # An unlimited group has no file, or the text "max".
            limits.append(int(path.read_text()))
    return min(limits)


def _iter_cgroup_limit_files() -> Iterator[Path]:
    """Yield the memory limit file of this process's cgroup and of each ancestor. See cgroups(7)."""
    try:
        memberships = CGROUP_MEMBERSHIP_FILE.read_text().splitlines()
    except OSError:  # not Linux
        return
    for membership in memberships:
        _, controllers, group_path = membership.split(":", 2)
        if not controllers:  # version 2
            mount_point, file_name = CGROUP_ROOT, "memory.max"
        elif "memory" in controllers.split(","):  # version 1
            mount_point, file_name = CGROUP_ROOT / controllers, "memory.limit_in_bytes"
        else:
            continue
        group = PurePosixPath(group_path.lstrip("/"))
        for directory in group, *group.parents:
            yield mount_point / directory / file_name
