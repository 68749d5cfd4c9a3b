import json
import sys

import pytest

from onelook.measure.bench import Sample, Timing, compare_paths, time_workload, warm_up
from onelook.measure.machine import peak_memory
from onelook.measure.workloads import headline_workloads, make_workload, screenshot
from onelook.protocol.answers import NoulAnswer, Response, Usage

SMALL = make_workload("small", screenshot(96, 64), {f"Open {name}": ["Yes", "No"] for name in "abc"})


def timing(*runs):
    usage = Usage(input_tokens=1)
    return Timing(
        [
            Sample(seconds, Response(model="m", answers={"q": NoulAnswer(noul=yes)}, usage=usage, x_seconds={"a": 0.5}))
            for seconds, yes in runs
        ]
    )


@pytest.mark.parametrize(("cached", "encodings"), [(False, 3), (True, 1)])
def test_a_run_finds_its_screenshot_cached_only_when_asked(engine, cached, encodings):
    warm_up(engine, with_image=True)
    engine.clear_cache()
    if not cached:
        engine.submit(SMALL.request()).result()
    before = engine.stats().images_encoded
    samples = time_workload({"onelook": engine}, SMALL, 3, cached=cached)["onelook"].samples
    assert engine.stats().images_encoded - before == encodings
    assert [("vision" in sample.stages) for sample in samples] == [not cached] * 3
    assert len({sample.response.usage for sample in samples}) == 1
    assert samples[0].response.usage.x_computed_tokens > 0


def test_percentiles_and_stages():
    summary = timing(*((seconds, 0.5) for seconds in (5, 1, 3, 2, 4))).summary()
    assert (summary["p50"], summary["p95"]) == (3, pytest.approx(4.8))
    assert summary["stages"] == {"a": 0.5, "other": 2.5}


@pytest.mark.parametrize(
    ("ours", "theirs", "tolerance", "holds"),
    [(0.7, 0.71, 0.02, True), (0.7, 0.71, 0.001, False), (0.49, 0.51, 0.05, True), (0.49, 0.53, 0.05, False)],
)
def test_paths_agree_within_the_tolerance_and_on_clear_choices(ours, theirs, tolerance, holds):
    timings = {"ours": timing((1, theirs), (1, ours)), "plain": timing((3, theirs), (3, theirs))}
    summary = compare_paths("small", timings, tolerance).summary()
    assert summary["largest_difference"] == pytest.approx(abs(ours - theirs))
    assert (summary["agrees"], summary["speed_up"]) == (holds, 3)


def test_the_headline_workloads_repeat_no_question_and_no_state():
    bodies = [json.loads(workload.body) for workload in headline_workloads()]
    assert [len({asked["instructions"] for asked in body["questions"].values()}) for body in bodies] == [1, 8, 1, 5]
    assert len({str(body["state"]) for body in bodies}) == 4


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has it nowhere else")
def test_peak_memory_needs_no_resource_module(monkeypatch):
    import psutil

    monkeypatch.setitem(sys.modules, "resource", None)
    now = psutil.Process().memory_info().rss
    assert 0.95 * now <= peak_memory("cpu")["resident"] < psutil.virtual_memory().total
