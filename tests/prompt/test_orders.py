"""Averaging over orders of the options, and calibration, in every recipe."""

import json
import shutil
import zlib
from types import SimpleNamespace

import numpy as np
import pytest

import onelook
from onelook import Choice, Noul, RequestError, Score, SetupError
from onelook.checkpoint import open_checkpoint
from onelook.prompt.prompts import Prompter
from onelook.prompt.recipes import NAMES, make_recipe
from onelook.protocol.calibration import Calibration
from onelook.protocol.request import build_request

OPTIONS = ["Save", "Cancel", "Help", "Quit", "Back"]
BLOCKED = Noul(instructions="Is it blocked?")


@pytest.fixture(scope="module")
def prompter(checkpoint):
    opened = open_checkpoint(checkpoint / "base")
    return Prompter(opened.tokenizer(), opened.config, 32768)


def run(prompter, name, question, orders=1, calibration=None):
    """Answers by a stand-in for the model, whose logits are arbitrary and depend on the whole prompt."""
    recipe = make_recipe(name, prompter, None, calibration or Calibration())
    plan, asked, replies = recipe.plan(build_request("A dialog", {"q": question}, orders=orders), []), [], None
    try:
        while True:
            prompts = list(plan.send(replies))
            asked += [prompter.tokenizer.decode(prompt.ids.tolist()) for prompt in prompts]
            replies = [np.random.default_rng(zlib.crc32(each.ids)).normal(size=len(each.labels)) for each in prompts]
    except StopIteration as finished:
        return SimpleNamespace(probabilities=finished.value["q"], prompts=asked)


def rotated(options, shift):
    return Choice(instructions="Go on", criteria=options[shift:] + options[:shift])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("count", "orders", "shifts"), [(5, 2, [0, 2]), (8, 4, [0, 2, 4, 6]), (30, 3, [0, 10, 20])])
def test_orders_average_evenly_spaced_rotations(prompter, name, count, orders, shifts):
    options = [f"Tab {number}" for number in range(count)]
    alone = [np.roll(run(prompter, name, rotated(options, shift)).probabilities, shift) for shift in shifts]
    assert run(prompter, name, rotated(options, 0), orders).probabilities == pytest.approx(np.mean(alone, axis=0))


@pytest.mark.parametrize(
    ("name", "reversed_lines"),
    [("cua", 'A. Decision "No"'), ("stock", "Answer with no or yes only."), ("onejev", "A. no: ")],
)
def test_a_noul_is_asked_both_ways_and_a_score_once(prompter, name, reversed_lines):
    first, second = run(prompter, name, BLOCKED, orders=9).prompts
    assert [first] == run(prompter, name, BLOCKED).prompts
    assert reversed_lines in second
    assert len(run(prompter, name, Score(criteria=OPTIONS), orders=9).prompts) == 1


def test_with_all_rotations_the_order_changes_no_probability(engine):
    def probabilities(shift, orders):
        request = build_request("A dialog", {"q": rotated(OPTIONS, shift)}, orders=orders)
        return engine.submit(request).result().choices["q"].probabilities

    assert probabilities(2, orders=5) == pytest.approx(probabilities(0, orders=5), abs=1e-5)
    assert probabilities(2, orders=1) != pytest.approx(probabilities(0, orders=1), abs=1e-3)


def test_a_noul_in_both_orders_is_the_choice_of_yes_and_no(prompter):
    as_choice = Choice(instructions=BLOCKED.instructions, criteria=["Yes", "No"])
    assert run(prompter, "cua", BLOCKED, 2).probabilities == pytest.approx(
        run(prompter, "cua", as_choice, 2).probabilities
    )


@pytest.mark.parametrize(("name", "questions"), [("cua", 4), ("stock", 40)])
def test_too_many_prompts_are_refused_before_any_is_built(prompter, name, questions):
    wide = Choice(criteria=[str(number) for number in range(255)])
    request = build_request("s", {f"q{number}": wide for number in range(questions)}, orders=255)
    with pytest.raises(RequestError, match="10,200 prompts"):
        next(make_recipe(name, prompter, None, Calibration()).plan(request, []))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("orders", [1, 3])
def test_every_recipe_calibrates_last_and_finds_biases_by_the_questions_words(prompter, name, orders):
    biases = [
        {"question": rotated(OPTIONS, 3).model_dump(), "biases": {"Cancel": 1.5}},
        {"question": BLOCKED.model_dump(), "biases": {"false": -1.0}},
    ]
    calibration = Calibration(temperatures={"choice:5": 2.0, "choice": 7.0, "noul": 0.5}, biases=biases)
    for question, temperature, bias in [
        (rotated(OPTIONS, 0), 2, [0, 1.5, 0, 0, 0]),
        (Choice(instructions="Something else", criteria=OPTIONS), 2, 0),
        (rotated([f"Tab {number}" for number in range(30)], 0), 7, 0),
        (BLOCKED, 0.5, [0, -1]),
        (Score(criteria=OPTIONS), 1, 0),
    ]:
        weights = run(prompter, name, question, orders).probabilities ** (1 / temperature) * np.exp(bias)
        assert run(prompter, name, question, orders, calibration).probabilities == pytest.approx(
            weights / weights.sum()
        )


def test_an_adapters_own_calibration_is_applied(checkpoint, engine, tmp_path):
    adapter = shutil.copytree(checkpoint / "adapter", tmp_path / "adapter")
    (adapter / "calibration.json").write_text(json.dumps({"temperatures": {"noul": 4}}))
    plain = engine.decide("A dialog", {"q": BLOCKED}).nouls["q"].noul
    with onelook.load(checkpoint / "base", adapter=adapter, device="cpu", dtype="float32", warm_up=False) as calibrated:
        got = calibrated.decide("A dialog", {"q": BLOCKED}).nouls["q"].noul
    assert got == pytest.approx(1 / (1 + ((1 - plain) / plain) ** 0.25), abs=1e-5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        ("[]", "must be a JSON object"),
        ('{"version": 2}', "version: is 2, and this onelook reads version 1"),
        ('{"temperatures": {"noul": -1}}', "temperatures.noul: "),
        ('{"temperatures": {"Noul": 2}}', "temperatures.Noul: "),
        ('{"temperatures": {"noul": 1, "noul": 2}}', "appears twice"),
        ('{"state": "a request", "questions": {}}', "no temperatures and no biases"),
        ('{"biases": [{"question": {"type": "noul", "instructions": "x"}, "biases": {"yes": 1}}]}', "no such option"),
    ],
)
def test_a_bad_calibration_is_refused_with_its_cause(tmp_path, content, message):
    (tmp_path / "calibration.json").write_text(content)
    with pytest.raises(SetupError, match=f"calibration.json: .*{message}"):
        Calibration.read(tmp_path / "calibration.json")


def test_a_calibration_names_its_model_and_another_refuses_it():
    calibration = Calibration(model={"name": "demo", "fingerprint": "1"})
    calibration.check_model("renamed", "1")
    with pytest.raises(SetupError, match=r"fitted to demo \(1\), and this model is other \(2\)"):
        calibration.check_model("other", "2")
