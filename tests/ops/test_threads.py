"""Thread counts follow the machine's limits, and stay ours."""

import pytest

from onelook.ops.threads import usable_cores


@pytest.mark.parametrize(
    ("quotas", "variable", "cores"),
    [([], "", 8), ([], "5", 5), ([], "0", 8), ([2.5], "", 3), ([2.5], "5", 3), ([4, 0.5], "", 1)],
)
def test_threads_follow_affinity_and_quota(monkeypatch, quotas, variable, cores):
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr("onelook.checkpoint.cgroups.cpu_limits", lambda: quotas)
    assert usable_cores() == cores
