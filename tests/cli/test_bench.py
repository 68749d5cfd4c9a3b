import json

import pytest
from typer.testing import CliRunner

from onelook.cli.app import app
from onelook.engine.plain import PlainRunner
from onelook.measure.workloads import make_workload, screenshot
from onelook.protocol.errors import ModelError, RequestError


@pytest.fixture
def bench(checkpoint):
    def run(*arguments, adapter="adapter", dtype="float32"):
        model = ["--model", checkpoint / "base", "--adapter", checkpoint / adapter, "--dtype", dtype]
        return CliRunner().invoke(app, list(map(str, ["bench", *arguments, *model, "--device", "cpu"])))

    return run


@pytest.fixture
def request_file(tmp_path):
    workload = make_workload("small", screenshot(96, 64), {"Save": ["Yes", "No"], "Quit": ["Yes", "No"]})
    (tmp_path / "small.json").write_bytes(workload.body)
    return tmp_path / "small.json"


def test_json_holds_samples_agreement_and_environment(bench, request_file):
    report = json.loads(bench(request_file, "--runs", 2, "--against", "reference", "--json").stdout)
    (row,) = report["workloads"]
    ours, plain = row["paths"]["onelook"], row["paths"]["reference"]
    assert (row["name"], row["agrees"], report["screenshot_cached"]) == ("small", True, False)
    assert len(ours["samples"]) == len(plain["samples"]) == 2
    assert ours["computed_tokens"] < plain["computed_tokens"] == plain["prompt_tokens"] == ours["prompt_tokens"]
    assert {"image", "prompt", "vision", "decoder", "logits", "other"} == set(ours["stages"])
    assert report["engines"]["reference"]["reference"]
    assert report["environment"]["torch"]


def test_integer_kernels_are_compared_with_float32(bench, request_file):
    report = json.loads(bench(request_file, "--runs", 1, "--against", "reference", "--json", dtype="int16").stdout)
    assert [engine["dtype"] for engine in report["engines"].values()] == ["int16", "float32"]
    assert report["workloads"][0]["largest_difference"] < 0.005


def test_disagreement_is_an_error(bench, request_file, monkeypatch):
    right = PlainRunner._answer
    monkeypatch.setattr(PlainRunner, "_answer", lambda *arguments: -right(*arguments))
    result = bench(request_file, "--runs", 1, "--against", "reference")
    assert isinstance(result.exception, ModelError)
    assert "DISAGREE" in result.stdout


def test_the_report_says_when_the_screenshot_was_cached(bench, request_file):
    assert "The screenshot was cached" in bench(request_file, "--runs", 1, "--cached").stdout


def test_drawn_workloads_suit_the_model(bench):
    result = bench("--runs", 1, "--recipe", "cua", adapter="adapter/text")
    assert result.stdout.startswith("text\n  onelook    p50 ")
    assert "agent-step" not in result.stdout
    assert "with a screenshot are left out" in result.stderr


def test_a_bad_file_is_named_before_the_model_loads(bench, tmp_path):
    (tmp_path / "bad.json").write_text("{")
    result = bench(tmp_path / "bad.json")
    assert isinstance(result.exception, RequestError)
    assert "bad.json: invalid JSON" in str(result.exception)
    assert not result.stderr
