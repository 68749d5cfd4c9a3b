"""The engine's answers against Transformers + PEFT."""

import pytest

from onelook import Choice, CuaForm, CuaOption, Image, Noul, Score
from onelook.measure.gate import check_gate
from support.oracle import Oracle
from support.requests import ask, choice, image_body, largest_error, noise, probabilities, text_body

BODIES = [
    text_body(),
    image_body(questions=3),
    text_body({"window": "設定", "tabs": ["नमस्ते", 'a "b"\n']}, questions=1),
    image_body(1, size=(50, 170)) | {"questions": {"all": choice(None, *map(str, range(26))), "one": choice("", "OK")}},
    image_body(2, questions=1, size=(1, 1)),
]
FORM = "App: Cua Driver\nTask family: closed-candidate decision\n\n"
SCREEN = "The current screenshot is attached.\n\n"


def options(*labels):
    lines = "".join(f'{chr(65 + i)}. Decision "{label}" -> select\n' for i, label in enumerate(labels))
    return f"Options:\n{lines}\nAnswer with a single letter."


@pytest.fixture(scope="module")
def expected(oracle):
    return [oracle.probabilities(body) for body in BODIES]


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize("settings", [{}, {"slice_tokens": 37, "warm_up": False, "cache_size": 0}])
def test_float32_is_the_oracle_with_adapters_in_any_order(load, expected, reference, settings):
    engine = load(reference=reference, **settings)
    for body, answers in zip(BODIES, expected, strict=True):
        response = ask(engine, body)
        assert largest_error(response, answers) < 1e-4
        assert response.model.endswith(":multimodal" if response.x_images else ":text")


@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "int16"])
def test_lower_precisions_pass_the_gate(load, checkpoint, expected, dtype):
    def flat(answers):
        return {(i, name): list(p.values()) for i, own in enumerate(answers) for name, p in own.items()}

    engine, rough = load(dtype=dtype), Oracle(checkpoint / "base", checkpoint / "adapter", "bfloat16")
    ours = [probabilities(ask(engine, body)) for body in BODIES]
    assert check_gate(flat(ours), flat(expected), flat(map(rough.probabilities, BODIES))).passed


def test_int8_is_near_but_not_equal(load, expected):
    engine = load(dtype="int8")
    assert 1e-4 < max(largest_error(ask(engine, body), own) for body, own in zip(BODIES, expected, strict=True)) < 0.1


def test_usage_counts_whole_prompts(engine, oracle):
    body = image_body(questions=3)
    lengths = [oracle.inputs(body, name)["input_ids"].shape[1] for name in body["questions"]]
    assert ask(engine, body).usage.input_tokens == sum(lengths)


def test_nouls_and_scores_are_choices(engine, oracle):
    questions = {"n": Noul(instructions="Open?", criteria={"true": "a dialog"}), "s": Score(criteria=["low", "high"])}
    answers, tree = engine.decide("Menu", questions).answers, f"{FORM}Accessibility tree:\nMenu\n\n"
    yes, _ = oracle.ask(f"Goal: Open?\n\n{tree}{options('Yes: a dialog', 'No')}", [], 2)
    assert answers["n"].noul == pytest.approx(yes, abs=1e-4)
    assert answers["s"].score == pytest.approx(oracle.ask(tree + options("low", "high"), [], 2)[1], abs=1e-4)


def test_several_images_and_text_beside_them(engine, oracle):
    before, after = noise(1), noise(2, (64, 128))
    state = {"before": Image(before), "note": "clicked", "after": Image(after)}
    answer = engine.decide(state, {"q": Choice(criteria=["Same", "Changed"])}).answers["q"]
    tree = 'Accessibility tree:\n{"before": "[image 1]", "note": "clicked", "after": "[image 2]"}\n\n'
    expected = oracle.ask(FORM + SCREEN + tree + options("Same", "Changed"), [before, after], 2)
    assert list(answer.probabilities.values()) == pytest.approx(expected, abs=1e-4)


def test_cuas_own_form(engine, oracle):
    native = {
        "a": CuaOption(role="Edit", label='Your "name"', action="fill", entity_id="e1"),
        "b": CuaOption(role="Button", action="click"),
    }
    form = CuaForm(app="Mail", task_family="form_filling", options={"q": native})
    question = Choice(instructions="Sign up", criteria={"a": None, "b": "Send"})
    answer = engine.decide(Image(noise()), {"q": question}, cua=form).answers["q"]
    lines = 'A. Edit "Your "name"" -> fill (with entity \'e1\')\nB. Button "Send" -> click\n'
    head = "Goal: Sign up\n\nApp: Mail\nTask family: form_filling\n\n"
    turn = f"{head}{SCREEN}Options:\n{lines}\nAnswer with a single letter."
    assert list(answer.probabilities.values()) == pytest.approx(oracle.ask(turn, [noise()], 2), abs=1e-4)


@pytest.mark.parametrize("reference", [False, True])
def test_over_26_options_take_heats_and_a_final(load, oracle, reference):
    def oracle_on(names):
        return dict(
            zip(names, oracle.ask(f"Goal: Pick\n\n{FORM}{SCREEN}{options(*names)}", [noise()], len(names)), strict=True)
        )

    names = [str(i) for i in range(53)]
    heats = [oracle_on(group) for group in (names[:18], names[18:36], names[36:])]
    final = oracle_on([max(heat, key=heat.get) for heat in heats])
    weights = {n: final[won] * p / heat[won] for heat, won in zip(heats, final, strict=True) for n, p in heat.items()}
    engine = load(reference=reference, cache_size=0)
    response = engine.decide(Image(noise()), {"q": Choice(instructions="Pick", criteria=names)})
    assert largest_error(response, {"q": {n: w / sum(weights.values()) for n, w in weights.items()}}) < 1e-4
    assert engine.stats().images_encoded == (4 if reference else 1)
