"""Thread counts follow the machine's limits, and stay ours."""

import pytest

from onelook.ops.threads import usable_cores


@pytest.mark.parametrize(
    ("files", "variable", "cores"),
    [
        ({}, "", 8),
        ({}, "5", 5),
        ({}, "0", 8),
        ({"cpu.max": "max 100000\n"}, "", 8),
        ({"cpu.max": "250000 100000\n"}, "", 3),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, "", 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, "", 8),
    ],
)
def test_threads_follow_affinity_and_quota(tmp_path, monkeypatch, files, variable, cores):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores
