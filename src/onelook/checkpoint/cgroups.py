"""The limits that Linux's control groups set for this process, as a container or a systemd service has them."""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def memory_limits() -> list[int]:
    """In bytes."""
    limits = _settings("memory", version_2=["memory.max"], version_1=["memory.limit_in_bytes"])
    return [int(limit) for (limit,) in limits if limit.isdigit()]


def cpu_limits() -> list[float]:
    """In cores."""
    limits = _settings("cpu", version_2=["cpu.max"], version_1=["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return [int(quota) / int(period) for quota, period in limits if quota.isdigit()]


def _settings(controller: str, version_2: list[str], version_1: list[str]) -> Iterator[list[str]]:
    """The words in these files, for the process's own group and for each one above it, since all of them apply.

    A container may see its own group as the root of the mount, and then the folders below it do not exist.
    """
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, names = MOUNT, version_2
        elif controller in controllers.split(","):
            root, names = MOUNT / controller, version_1
        else:
            continue
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            if (root / group / names[0]).exists():
                yield [word for name in names for word in (root / group / name).read_text().split()]
