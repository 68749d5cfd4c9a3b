"""The limits of containers and systemd services, in both versions of Linux's control groups."""

import pytest

from onelook.checkpoint import cgroups

SERVICE = "system.slice/onelook.service"
CASES = {
    "not Linux": (None, {}, [], []),
    "no limit": (f"0::/{SERVICE}\n", {f"{SERVICE}/memory.max": "max", f"{SERVICE}/cpu.max": "max 100000"}, [], []),
    "container": ("0::/\n", {"memory.max": "8000", "cpu.max": "250000 100000"}, [8000], [2.5]),
    "service in a limited slice": (
        f"0::/{SERVICE}\n",
        {
            f"{SERVICE}/memory.max": "8000",
            f"{SERVICE}/cpu.max": "200000 100000",
            "system.slice/memory.max": "6000",
            "system.slice/other.service/memory.max": "1",
        },
        [8000, 6000],
        [2],
    ),
    "version 1 service": (
        f"5:memory:/{SERVICE}\n4:cpuset:/other\n3:cpu,cpuacct:/{SERVICE}\n0::/{SERVICE}\n",
        {
            f"memory/{SERVICE}/memory.limit_in_bytes": "8000",
            f"cpu/{SERVICE}/cpu.cfs_quota_us": "50000",
            f"cpu/{SERVICE}/cpu.cfs_period_us": "100000",
            "cpu/other/cpu.cfs_quota_us": "1000",
            "cpu/other/cpu.cfs_period_us": "100000",
            "cpu/cpu.cfs_quota_us": "-1",
            "cpu/cpu.cfs_period_us": "100000",
        },
        [8000],
        [0.5],
    ),
    "version 1 container": ("5:memory:/kubepods/pod:1\n", {"memory/memory.limit_in_bytes": "8000"}, [8000], []),
}


@pytest.mark.parametrize(("membership", "files", "memory", "cores"), CASES.values(), ids=CASES)
def test_limits_come_from_the_own_group_and_those_above(tmp_path, monkeypatch, membership, files, memory, cores):
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path)
    if membership:
        cgroups.MEMBERSHIP.write_text(membership)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (cgroups.memory_limits(), cgroups.cpu_limits()) == (memory, cores)
