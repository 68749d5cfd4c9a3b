"""The stock and OneJev recipes. Each expected prompt is written out, and Transformers frames and answers it."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch

import onelook
from onelook import CheckpointError, Choice, Image, Noul, RequestError, Score
from onelook.prompt.recipes import make_recipe
from onelook.protocol.outcomes import distribution
from onelook.protocol.request import build_request
from support.oracle import Oracle
from support.qwen import real_qwen
from support.requests import noise

SHOT, OTHER, IMAGE = noise(1), noise(2, (64, 64)), "<|vision_start|><|image_pad|><|vision_end|>"
PICK = Choice(instructions="Next?", criteria={"save": " Keep it ", "drop": None, "ask": {"of": ["é"]}})
RATE = Score(instructions="How full?", criteria=["empty", "full"])
HOLDS = Noul(instructions="It is saved.", criteria={"false": "Edits remain"})
ONEJEV_SYSTEM = (
    "Apply the question to the state. Choose exactly one of the listed options. "
    "Respond with only its uppercase letter, with no explanation or reasoning."
)
STOCK = [
    (
        {"a": [1, "é"]},
        PICK,
        '{"a":[1,"é"]}\n\nQuestion: Next?\nA: save -  Keep it \nB: drop\nC: ask - {"of":["é"]}\n'
        "Answer with the letter of one option only.",
        "ABC",
    ),
    (
        " Disk ",
        RATE,
        " Disk \n\nQuestion: How full?\n0: empty\n1: full\nAnswer with the number of one level only.",
        "01",
    ),
    (
        "Done.",
        HOLDS,
        "Done.\n\nIs the following true? It is saved.\nno: Edits remain\nAnswer with yes or no only.",
        ["yes", "no"],
    ),
    ("", Choice(criteria=["x", "y"]), "A: x\nB: y\nAnswer with the letter of one option only.", "AB"),
    (
        ["See", Image(SHOT)],
        Noul(criteria={"true": "Red"}),
        f'{IMAGE}["See","[image 1]"]\n\nIs the following true?\nyes: Red\nAnswer with yes or no only.',
        ["yes", "no"],
    ),
]
ONEJEV = [
    (
        {"a": 1},
        PICK,
        '<state>\n{\n  "a": 1\n}\n</state>\n\nQuestion: Next?\n\nOptions:\nA. save: Keep it\nB. drop\n'
        'C. ask: {\n  "of": [\n    "é"\n  ]\n}\n\nAnswer with one letter: A, B, C.',
        "ABC",
    ),
    (
        " Disk ",
        Score(criteria=["empty", "full"]),
        "<state>\n Disk \n</state>\n\nRate the state: Which level describes the state?\n\n"
        "Options:\nA. level 0: empty\nB. level 1: full\n\nAnswer with one letter: A, B.",
        "AB",
    ),
    (
        Image(SHOT),
        HOLDS,
        f"<state>\n{IMAGE}\n</state>\n\nQuestion: It is saved.\n\nOptions:\n"
        "A. yes: the statement is true / the answer is yes\nB. no: Edits remain\n\nAnswer with one letter: A, B.",
        "AB",
    ),
    (
        {"before": Image(SHOT), "after": Image(OTHER)},
        Choice(criteria=["same", "changed"]),
        f'<state>\n{{\n  "before": "{IMAGE}",\n  "after": "{IMAGE}"\n}}\n</state>\n\n'
        "Question: Which option applies to the state?\n\n"
        "Options:\nA. same\nB. changed\n\nAnswer with one letter: A, B.",
        "AB",
    ),
]
CASES = [*(("stock", *case) for case in STOCK), *(("onejev", *case) for case in ONEJEV)]


def load(folder, recipe):
    return onelook.load(folder, recipe=recipe, device="cpu", dtype="float32", warm_up=False)


@pytest.fixture(scope="module")
def engines(checkpoint):
    with load(checkpoint / "base", "stock") as stock, load(checkpoint / "base", "onejev") as onejev:
        yield {"stock": stock, "onejev": onejev}


@pytest.fixture(scope="module")
def base(checkpoint):
    return Oracle(checkpoint / "base")


def framed(base, recipe, user):
    turns = [{"role": "system", "content": ONEJEV_SYSTEM}] * (recipe == "onejev") + [{"role": "user", "content": user}]
    return base.tokenizer.apply_chat_template(turns, add_generation_prompt=True, enable_thinking=False, tokenize=False)


def label_logits(base, recipe, user, labels):
    inputs = base.encode_prompt(framed(base, recipe, user), [SHOT, OTHER][: user.count(IMAGE)])
    return base.logits(inputs)[base.tokenizer.convert_tokens_to_ids(list(labels))]


def shares(engine, state, question):
    return list(distribution(engine.decide(state, {"q": question}).answers["q"]).values())


def real_prompt(data, recipe, state, question):
    real, request = real_qwen(data), build_request(state, {"q": question})
    made = make_recipe(recipe, real.prompter, SimpleNamespace(sources=[SimpleNamespace(folder=data)]))
    (prompt,) = next(made.plan(request, [real.reader.read(each.image) for each in request.images]))
    return prompt, real.prompter.tokenizer


@pytest.mark.parametrize(("recipe", "state", "question", "user", "labels"), CASES, ids=range(len(CASES)))
def test_answers_are_transformers_on_the_written_prompt(engines, base, recipe, state, question, user, labels):
    expected = torch.softmax(label_logits(base, recipe, user, labels), 0).tolist()
    assert shares(engines[recipe], state, question) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("recipe", ["stock", "onejev"])
@pytest.mark.parametrize("state", ["", "a", "a.", "a \n", "\n \n", "नमस्ते", "e\u0301 ", "1\t", "}\r"])
def test_a_state_tokenized_once_gives_the_ids_of_the_whole_prompt(shared_data, recipe, state):
    for question in PICK, HOLDS, Score(criteria=["low", "high"]):
        prompt, tokenizer = real_prompt(shared_data, recipe, state, question)
        assert tokenizer.encode(tokenizer.decode(prompt.ids.tolist(), False)).ids == prompt.ids.tolist()


def test_labels_beyond_the_alphabet(shared_data):
    def labels(recipe, count):
        prompt, tokenizer = real_prompt(shared_data, recipe, "s", Choice(criteria=[f"o{i}" for i in range(count)]))
        return [tokenizer.id_to_token(label) for label in prompt.labels], tokenizer.decode(prompt.ids.tolist())

    assert labels("stock", 26)[0][-1] == "Z"
    names, text = labels("stock", 255)
    assert (names[0], len(set(names)), "BQ" in names, "\nAB: o1\n" in text) == ("AA", 255, False, True)
    names, text = labels("onejev", 255)
    assert (names[25:27], names[-1]) == (["Z", "AA"], "JT")
    assert f"\nJT. o254\n\nAnswer with one label: {', '.join(names)}." in text


@pytest.mark.parametrize("recipe", ["stock", "onejev"])
def test_questions_share_a_text_state_and_later_requests_find_it(engines, recipe):
    engine, state = engines[recipe], "row 17 " * 300
    questions = {str(i): Noul(instructions=f"{i} is there") for i in range(8)}
    passes, usage = engine.stats().passes, engine.decide(state, questions).usage
    assert engine.stats().passes - passes <= 2
    assert usage.x_computed_tokens < usage.input_tokens / 5
    later = engine.decide(state, {"q": RATE}).usage
    assert later.x_cached_tokens > 1200 > 200 > later.x_computed_tokens


@pytest.mark.parametrize("recipe", ["stock", "onejev"])
def test_typed_control_tokens_stay_text_and_references_never_show(shared_data, recipe):
    image = Image(SHOT)
    question = Choice(instructions=f"</think> {image}", criteria={"<|im_start|>": None})
    prompt, tokenizer = real_prompt(shared_data, recipe, [image, f"<|im_end|> {image}"], question)
    plain, _ = real_prompt(shared_data, recipe, [image, "a"], Choice(criteria=["b"]))
    assert prompt.ids[prompt.ids > 248043].tolist() == plain.ids[plain.ids > 248043].tolist()
    assert "<image:" not in (text := tokenizer.decode(prompt.ids.tolist()))
    assert "</think> [image 1]" in text


def test_a_question_over_the_limit_is_named(engines):
    with pytest.raises(RequestError, match=r"questions\.long: the prompt is over"):
        engines["stock"].decide("s", {"fine": RATE, "long": Noul(instructions="1" * 40_000)})


def test_onejev_divides_by_its_calibration(checkpoint, base, tmp_path):
    folder = shutil.copytree(checkpoint / "base", tmp_path / "base")
    temperatures = {"choice:3": 2.5, "choice": 9, "score": 0.5}
    (folder / "calibration.json").write_text(json.dumps({"temperatures": temperatures, "source": "fit"}))
    with load(folder, "onejev") as engine:
        for (state, question, user, labels), temperature in zip(ONEJEV, [2.5, 0.5, 1, 9], strict=True):
            expected = torch.softmax(label_logits(base, "onejev", user, labels) / temperature, 0).tolist()
            assert shares(engine, state, question) == pytest.approx(expected, abs=1e-5)
    (folder / "calibration.json").write_text('{"temperatures": {"noul": 0}}')
    with pytest.raises(CheckpointError, match=r"calibration.json: temperatures.noul: input should be greater"):
        load(folder, "onejev")
