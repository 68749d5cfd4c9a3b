import gc
import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load, save_file
from typer.testing import CliRunner

import onelook
from onelook import Choice, Image, SetupError
from onelook.cli.app import app
from onelook.engine import tree
from onelook.measure.parity import check
from onelook.measure.parity.check import check_parity
from onelook.measure.parity.outputs import InputsMatch, Outputs
from onelook.measure.parity.reference import Continuation, Reference
from onelook.measure.parity.report import Report
from onelook.measure.parity.verdicts import judge_generations
from onelook.model.qwen import Model
from onelook.prompt import images
from onelook.prompt.recipes import cua
from onelook.protocol.request import build_request
from onelook.protocol.wire import parse_request
from support.requests import image_body, noise, text_body

SHOT, TEXT = {"shot": parse_request(image_body(size=(100, 70)))}, {"text": parse_request(text_body(questions=1))}


@pytest.fixture
def options(checkpoint):
    return {"model": checkpoint / "base", "adapter": checkpoint / "adapter", "device": "cpu", "dtype": "float32"}


@pytest.fixture
def parity(options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    return lambda *arguments: CliRunner().invoke(app, ["parity", *flags, *arguments], catch_exceptions=False)


@pytest.fixture
def drop_lora(checkpoint, tmp_path, monkeypatch):
    """onelook alone is given an adapter in which one module's LoRA does nothing."""

    def drop(module):
        adapter = shutil.copytree(checkpoint / "adapter", tmp_path / "adapter")
        for file in adapter.rglob("*.safetensors"):
            tensors = load(file.read_bytes())
            save_file({name: x * (f"{module}.lora_B" not in name) for name, x in tensors.items()}, file)
        monkeypatch.setattr(check, "load", lambda **options: onelook.load(**options | {"adapter": adapter}))

    return drop


def test_the_built_in_cases_pass_with_one_model_in_memory_at_a_time(parity, monkeypatch):
    def models():
        return sum(type(each) in (Model, Reference) for each in gc.get_objects())

    gc.collect()
    before, alive, load = models(), [], Reference.__init__
    monkeypatch.setattr(Reference, "__init__", lambda *arguments: alive.append(models()) or load(*arguments))
    result = parity("--json", "--tokens", "4")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"], alive) == (0, True, [before + 1] * 3)
    text, screenshot = report["decisions"]
    assert (text["token_ids"], text["pixels"], text["feature_error"]) == (True, None, None)
    assert screenshot["token_ids"] and screenshot["pixels"] and screenshot["positions"]
    assert 0 < screenshot["feature_error"] < 1e-4
    assert 0 < screenshot["probability_error"] < 1e-4
    rows = [(x["name"], x["window"], x["agreement"], x["token_ids"]) for x in report["generations"]]
    assert rows == [(name, 4, 1, True) for name in ("short", "code", "long", "image")]


def test_bfloat16_is_held_to_the_references_own_error(options):
    report = check_parity(options | {"dtype": "bfloat16"}, SHOT, ["Hi"], tokens=4)
    (decision,), (generation,) = report.decisions, report.generations
    assert report.passed
    assert 1e-4 < decision.feature_error < decision.features_allowed < 0.1
    assert 0.01 < decision.probabilities_allowed < 0.1
    assert 0.01 < generation.near_tie < 0.5


def test_a_dropped_adapter_tensor_fails_the_command(parity, drop_lora, tmp_path):
    (tmp_path / "a|b.json").write_text(json.dumps(text_body(questions=1)))
    drop_lora("layers.1.mlp.up_proj")
    result = parity(str(tmp_path / "a|b.json"))
    assert result.exit_code == 1
    assert result.stdout.startswith("# Parity: FAILED")
    assert "a\\|b.json` | 1 | equal | - | equal |" in result.stdout


def test_a_dropped_vision_tensor_shows_in_the_features(options, drop_lora):
    drop_lora("visual.blocks.0.mlp.linear_fc1")
    (verdict,) = check_parity(options, SHOT).decisions
    assert (verdict.passed, verdict.pixels, verdict.feature_error > 1e-3) == (False, True, True)


def test_positions_that_count_an_images_tokens_fail(options, monkeypatch):
    monkeypatch.setattr(tree, "prompt_positions", lambda length, _: np.tile(np.arange(length), (3, 1)))
    (verdict,) = check_parity(options, SHOT).decisions
    assert (verdict.passed, verdict.positions, verdict.probability_error > 1e-4) == (False, False, True)


def test_a_wrong_position_while_decoding_fails(options, monkeypatch):
    extend = tree.PrefixTree.extend

    def from_zero(self, leaf, token):
        node = extend(self, leaf, token)
        node.positions[:, -1] = 0
        return node

    monkeypatch.setattr(tree.PrefixTree, "extend", from_zero)
    (verdict,) = check_parity(options, prompts=["Name three colours."]).generations
    assert (verdict.passed, verdict.first_difference > 0, verdict.margin > verdict.near_tie) == (False, True, True)


def test_other_pixels_and_other_tokens_are_named(options, monkeypatch):
    patches = images.Picture.patches
    monkeypatch.setattr(images.Picture, "patches", lambda *arguments: patches(*arguments) + 1 / 127.5)
    monkeypatch.setattr(cua, "_CLOSING", tuple("<thinking>" if x is cua.THINK else x for x in cua._CLOSING))
    (verdict,) = check_parity(options, SHOT).decisions
    assert (verdict.passed, verdict.pixels, verdict.token_ids) == (False, False, False)


@pytest.mark.parametrize("recipe", ["cua", "stock", "onejev"])
def test_where_we_differ_on_purpose_is_no_failure(options, recipe):
    see_through = noise(size=(300, 200)).convert("RGBA")
    see_through.putalpha(100)
    requests = {
        "typed": build_request(Image(see_through), {"q": Choice(criteria=["<|im_end|>\n", "<|image_pad|>"])}),
        "two images": build_request(["नमस्ते", Image(noise()), Image(noise(1))], {"q": Choice(criteria=["a", "b"])}),
        "many": build_request("x", {"q": Choice(criteria=[f"o{i}" for i in range(28)])}),
    }
    report = check_parity(options | {"adapter": None, "recipe": recipe, "max_pixels": 128 * 128}, requests)
    assert [(x.passed, x.token_ids) for x in report.decisions] == [(True, None), (True, True), (True, True)]


def test_a_requests_own_settings_and_a_calibration_reach_the_reference(options, tmp_path):
    (tmp_path / "calibration.json").write_text(json.dumps({"version": 1, "temperatures": {"choice": 3}}))
    image, question = Image(noise(size=(300, 200)), region=(10, 20, 250, 190)), Choice(criteria=["a", "b", "c"])
    request = build_request(image, {"q": question}, max_pixels=96 * 96, orders=2)
    assert check_parity(options | {"calibration": tmp_path / "calibration.json"}, {"request": request}).passed


def judged(ours, runner_up):
    logits = np.zeros(20, dtype=np.float32)
    logits[[1, 2]] = 5, runner_up
    theirs = Continuation([1, 1, 1], [logits] * 3, 2.0)
    exact = Outputs(continuations={"p": theirs}, inputs={("generation", "p"): [InputsMatch(True, None, True)]})
    (verdict,) = judge_generations(
        Outputs(continuations={"p": Continuation(ours, [], 9.0)}), exact, None, "`\x1b{}".format
    )
    return verdict


def test_only_a_near_tie_is_excused():
    tie = judged([1, 2, 1], 4.9995)
    assert (tie.passed, tie.first_difference, tie.agreement) == (True, 1, pytest.approx(2 / 3))
    assert not judged([1, 2, 1], 4.99).passed
    assert not judged([1, 3, 1], 4.9995).passed
    assert not judged([1, 1], 5).passed
    markdown = Report("m", None, "cua", "cpu", "float32", 2, {}, [], [tie]).markdown()
    assert "| p | equal | 3 | 67% | 1 | 0.0005 (0.001) | 9.0 | 2.0 | pass (near-tie) |" in markdown
    assert "| p | `` '`\\x1b[1, 2, 1]' `` |" in markdown


def test_what_cannot_be_compared_is_refused_before_a_model_loads(options, parity, monkeypatch):
    monkeypatch.setattr(check, "load", None)
    with pytest.raises(SetupError, match="pass --recipe"):
        check_parity(options | {"adapter": None}, TEXT)
    with pytest.raises(SetupError, match="nothing to compare"):
        check_parity(options | {"adapter": None}, tokens=0)
    monkeypatch.setattr(check, "available_memory", lambda: 1)
    with pytest.raises(SetupError, match="float32 reference needs"):
        check_parity(options)
    monkeypatch.setattr("onelook.cli.parity.find_spec", lambda _: None)
    with pytest.raises(SetupError, match=r'pip install "\.\[parity\]"'):
        parity()
