"""Ray starts once, where it can reach nothing: see `support.isolation`. `support.fleet_story` says what happens."""

import json
import os
import re
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

from support.isolation import can_isolate, run_isolated

LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.fixture(scope="module")
def facts():
    if not (find_spec("ray") and can_isolate() and len(os.sched_getaffinity(0)) >= 2):
        pytest.skip("needs Ray, two CPUs, strace, ip, and the right to make namespaces")
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as name:
        folder = Path(name)
        story = run_isolated(find_spec("support.fleet_story").origin, folder=folder, capture_output=True, timeout=900)
        assert story.returncode == 0, story.stderr + (folder / "log").read_text()
        files = {name: (folder / name).read_text() for name in ("log", "trace")}
        return json.loads((folder / "facts.json").read_text()) | files


def test_no_process_binds_or_connects_to_anything_but_loopback(facts):
    addresses = re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]*)"', facts["trace"])
    assert len(addresses) > len(facts["listening"]) > 5
    assert {*addresses, *facts["listening"]} <= LOOPBACK


def test_it_switches_off_reports_and_cloud_detection_itself(facts):
    assert facts["head"] == {"own_home": True, "reports": ["0", "none"]}


def test_it_is_the_same_app_behind_the_same_key(facts):
    assert facts["pages"] == [200, 200, 401]
    assert "demo on cpu, 1 thread, in float32" in facts["log"]
    assert len(set(re.findall(r"pid=(\d+)\).* POST /v1/systemone 200", facts["log"]))) >= 2


@pytest.mark.parametrize("sessions", ["named", "unnamed"])
def test_every_follow_up_through_the_sdk_finds_its_screenshot(facts, sessions):
    assert len(facts["follow_ups"][sessions]) == 12
    assert min(facts["follow_ups"][sessions]) > 0


def test_each_key_has_its_own_cache_in_a_replica(facts):
    assert facts["tenants"] == [True, False, True]


def test_a_requests_settings_and_the_calibration_reach_the_replicas(facts):
    assert (facts["settings"]["smaller"], facts["settings"]["prompts"]) == (True, 2)
    assert facts["settings"]["likeliest"] < 0.9, "the demo model is all but certain unless the temperature applies"


def test_a_batch_sends_lines_with_one_screenshot_to_one_replica(facts):
    assert facts["batch"] == {"status": 0, "encoded": [True] * 6 + [False] * 6}


def test_a_full_queue_says_when_to_come_back(facts):
    assert facts["overload"] == [[200, ""], [429, "1"]]


def test_killing_a_replica_under_load_loses_no_request(facts):
    assert facts["kill"] == {"outcomes": ["right"], "replaced": 1}


def test_the_import_path_deploys_with_its_arguments_and_the_key(facts):
    assert (facts["outside"]["encoded"], facts["outside"]["without_key"]) == ([True, True], 401)


def test_joining_a_cluster_never_replaces_its_application(facts):
    assert "error: the cluster already runs an application named onelook" in facts["outside"]["taken"]


def test_sigterm_ends_every_process(facts):
    assert facts["status"] == 0
