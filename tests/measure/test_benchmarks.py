import json
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import jinja2
import pytest

from benchmarks import gpu
from benchmarks.cua_prompt import USER_TURN_TEMPLATE, is_screenshot, user_turn
from benchmarks.models import Model, made_once
from benchmarks.peers import report
from benchmarks.peers.__main__ import play_rounds
from benchmarks.peers.chart import chart
from benchmarks.peers.contenders import Contender, Turn
from benchmarks.profiler import OUTSIDE_THE_OPS, PROJECTIONS, Profiler
from benchmarks.servers import launch
from benchmarks.twin import files, sizes
from benchmarks.workloads import answer
from onelook.checkpoint.config import read_config
from onelook.measure.workloads import headline_workloads, make_workload
from onelook.ops.selection import cpu_ops
from support.checkpoints import TEXT
from support.requests import image_body


def contender(name, *seconds, tokens=10):
    return Contender(name, None, [Turn({"w": each}, {"w": tokens}, peak_bytes=2 * 10**9) for each in seconds])


def test_a_table_has_medians_ranges_and_ratios_from_within_each_round():
    contest = report.Contest("twin", ["w"], [contender("peer", 10, 6, 40)], [contender("onelook", 1, 3, 8)])
    assert report.contest_table(contest).splitlines()[2:] == [
        "| peer | 10.0 (6.00–40.0) | 2.00 |",
        "| onelook | 3.00 (1.00–8.00) | 2.00 |",
        "| **onelook against peer** | **5.00×** (2.00–10.0) |  |",
    ]
    _background, peer, ours = ElementTree.fromstring(chart([contest])).findall("{*}rect")
    assert int(peer.get("width")) / int(ours.get("width")) == pytest.approx(10 / 3, rel=0.02)


def test_a_peer_that_read_another_prompt_is_noticed():
    peers = [contender("same", 1), contender("other", 1, tokens=9)]
    faults = report.unequal_prompts(report.Contest("twin", ["w"], peers, [contender("onelook", 1)]))
    assert list(faults) == ["w has 10 tokens in onelook and 9 in other"]


@pytest.mark.parametrize(("together", "expected"), [(False, "Aa.Bb.Cc.Cc.Bb.Aa."), (True, "ABCabccba...")])
def test_each_engine_has_one_turn_a_round_and_the_order_reverses(together, expected):
    events = []  # A capital is an engine's start, a small letter its turn, and a dot its end.

    @contextmanager
    def start(name):
        events.append(name.upper())
        yield lambda: events.append(name) or Turn()
        events.append(".")

    ours, first, second = (Contender(name, partial(start, name)) for name in "abc")
    contests = [report.Contest("", [], [first], [ours]), report.Contest("", [], [second], [ours])]
    assert list(play_rounds(contests, 2, together=together)) == [1, 2]
    assert "".join(events) == expected


def test_llama_cpps_template_spells_the_oracles_prompt():
    environment = jinja2.Environment()
    environment.filters["tojson"] = json.dumps
    template = environment.from_string(USER_TURN_TEMPLATE)
    for body in (json.loads(workload.body) for workload in headline_workloads()):
        state = body["state"]
        for question in body["questions"].values():
            options = [{"key": key, "description": text} for key, text in question["criteria"].items()]
            turn = template.render(question, state=state, images=[""] * is_screenshot(state), options=options)
            assert turn == user_turn(state, question)


@pytest.mark.parametrize(("size", "published"), [("4b", "4B"), ("0.8b", "0.8B")])
def test_a_twin_has_the_published_config(size, published, shared_data, tmp_path):
    marks = ["endoftext", "vision_start", "vision_end", "image_pad", "video_pad"]
    ids = dict(zip((f"<|{mark}|>" for mark in marks), [248044, 248053, 248054, 248056, 248057], strict=True))
    files.write_configs(tmp_path, *sizes.SIZES[size], ids, least_pixels=256**2)
    assert read_config(tmp_path) == read_config(shared_data / "qwen3.5" / published)


def test_an_interrupted_step_is_made_again(tmp_path):
    def fail(path):
        path.mkdir()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        made_once(tmp_path / "twin", fail)
    assert made_once(tmp_path / "twin", lambda path: path.write_text("whole")).read_text() == "whole"
    assert made_once(tmp_path / "twin", fail).read_text() == "whole"


def test_a_server_that_does_not_start_shows_its_output():
    with pytest.raises(SystemExit, match="no such model"), launch([sys.executable, "-c", "exit('no such' + ' model')"]):
        pass


def test_encoding_a_screenshot_once_changes_no_answer_of_the_oracle(oracle):
    body = image_body(size=(100, 70))
    for name, options in oracle.probabilities(body, reuse=True).items():
        assert options == pytest.approx(oracle.probabilities(body)[name], abs=1e-6)


@pytest.mark.parametrize(
    ("fault", "met"),
    [({}, True), ({"fallbacks": ("attend",)}, False), ({"kernels": "plain"}, False), ({"graphs": ()}, False)],
)
def test_the_gpu_benchmark_fails_on_any_fallback(engine, fault, met):
    healthy = replace(engine.info, kernels="Triton", graphs=("decoder",), fallbacks=())
    assert gpu.fallbacks(replace(healthy, **fault)).met is met


def test_the_profile_counts_each_projection_once(checkpoint, monkeypatch):
    # The profiler changes the classes that it watches, so the test has monkeypatch put them back.
    watch, backend = Profiler._watch, type(cpu_ops("float32", reference=False))

    def watch_for_now(self, owner, method, *rest):
        monkeypatch.setattr(owner, method, getattr(owner, method))
        watch(self, owner, method, *rest)

    monkeypatch.setattr(backend, "linear", backend.linear)
    monkeypatch.setattr(Profiler, "_watch", watch_for_now)
    profiler, model = Profiler("float32"), Model("test", checkpoint / "base", checkpoint / "adapter")
    responses, workload = [], make_workload("", "word " * 300, {"Save": ["Yes", "No"]})
    with model.load(device="cpu", dtype="float32") as engine:
        profile = profiler.profile(lambda: responses.append(answer(engine, workload)))
    # The last layer computes keys and values for every token, and the rest for the last token alone.
    last = f"layers.{TEXT['num_hidden_layers'] - 1}."
    matrices = {name: shape for name, shape in files.tensor_shapes(model.base).items() if "_proj" in name}
    counted = [shape for name, shape in matrices.items() if last not in name or "k_proj" in name or "v_proj" in name]
    expected = 2 * responses[0].usage.x_computed_tokens * sum(shape.numel() for shape in counted)
    assert profile.flops[PROJECTIONS] == pytest.approx(expected, rel=0.01)
    assert profile.seconds[OUTSIDE_THE_OPS] > 0
