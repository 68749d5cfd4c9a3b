import enum
from pathlib import Path
from types import MappingProxyType

import PIL.Image
import pytest
import typesafe_sdk

import onelook
from onelook import Choice, CuaForm, CuaOption, Image, Noul, RequestError, Score
from onelook.protocol.request import build_request
from support.bodies import CHECK, picture

ASKED = {"q": CHECK}


def nested(depth):
    return [nested(depth - 1)] if depth else "x"


def cyclic():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"screen": x}, lambda x: [x]])
def test_a_state_that_is_only_an_image_leaves_no_text(wrap):
    request = build_request(wrap(Image(picture())), ASKED)
    assert request.state is None
    assert [each.image.source for each in request.images] == [picture()]


def test_images_become_references_wherever_they_stand():
    before, after, icon = (Image(picture(seed)) for seed in range(3))
    questions = {"q": Choice(instructions=f"What changed in {after}?", criteria={"a": [icon], "b": before})}
    request = build_request({"before": before, "after": after, "step": 3}, questions)
    assert [(each.image, each.loc) for each in request.images] == [
        (before, ("state", "before")),
        (after, ("state", "after")),
        (icon, ("questions", "q", "criteria", "a", 0)),
    ]
    first, second, third = (each.reference for each in request.images)
    assert request.state == {"before": first, "after": second, "step": 3}
    assert request.questions["q"] == Choice(
        instructions=f"What changed in {second}?", criteria={"a": [third], "b": first}
    )


def test_an_image_is_a_path_bytes_or_a_pil_image(tmp_path):
    (tmp_path / "a.png").write_bytes(picture())
    for source in (tmp_path / "a.png", str(tmp_path / "a.png"), bytearray(picture()), memoryview(picture())):
        assert Image(source).source == picture()
    pil = PIL.Image.new("RGB", (4, 4))
    assert Image(pil).source is pil


def test_the_official_sdks_questions_are_accepted():
    def questions(sdk):
        return {
            "a": sdk.Choice(instructions="Which?", criteria={"x": None, "y": {"k": 1}}),
            "b": sdk.Score(criteria=["low", "high"]),
            "c": sdk.Noul(criteria={"true": "It is"}),
        }

    assert build_request("s", questions(typesafe_sdk)) == build_request("s", questions(onelook))


def test_any_mapping_sequence_or_string_enum_is_plain_json_afterwards():
    class Colour(str, enum.Enum):  # noqa: UP042
        RED = "red"

    request = build_request(MappingProxyType({"a": (1, 2.5, None, True), "b": Colour.RED}), ASKED)
    assert repr(request.state) == repr({"a": [1, 2.5, None, True], "b": "red"})


def test_a_list_of_names_means_options_without_descriptions():
    assert Choice(criteria=["Save", "Cancel"]).criteria == {"Save": None, "Cancel": None}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Choice(criteria=[]), "criteria: needs 1 to 255 options, not 0"),
        (lambda: Choice(criteria=[str(i) for i in range(256)]), "1 to 255 options, not 256"),
        (lambda: Choice(criteria=["a", "b", "a"]), "'a' is given twice"),
        (lambda: Choice(criteria=[1, 2]), "as strings"),
        (lambda: Choice(criteria="ab"), "criteria: must be an object"),
        (lambda: Choice(criteria={"a": 1}), "criteria.a: must be a string, an object or an array"),
        (lambda: Choice(instruction="typo", criteria=["a"]), "instruction: unknown field"),
        (lambda: Choice(), "criteria: this field is required"),
        (lambda: Score(criteria=["x"] * 11), "1 to 10 levels, not 11"),
        (lambda: Score(criteria={"low", "high"}), "levels have an order"),
        (lambda: Score(criteria={"0": "low"}), "criteria: must be an array"),
        (lambda: Score(criteria=["low", None]), "criteria.1: must be a string"),
        (lambda: Noul(criteria={"true": None}), "needs instructions or criteria"),
        (lambda: Noul(criteria={"yes": "x"}), "criteria.yes: input should be 'true' or 'false'"),
        (lambda: CuaOption(role=3), "role: must be a string"),
        (lambda: Image(3), "not int"),
        (lambda: Image(b""), "empty"),
        (lambda: Image("no-such-file.png"), "cannot read the image 'no-such-file.png'"),
        (lambda: Image("https://example.com/a.png"), "never fetched"),
    ],
)
def test_a_bad_part_is_refused_where_it_is_made(make, message):
    with pytest.raises(RequestError, match=message):
        make()


@pytest.mark.parametrize(
    ("state", "questions", "message"),
    [
        (None, ASKED, "state: a state is required"),
        (3, ASKED, "state: must be a string, an object or an array"),
        (b"\x89PNG", ASKED, "state: bytes is not a JSON value"),
        (Path("a.png"), ASKED, "goes in onelook.Image"),
        ({"a": [float("nan")]}, ASKED, "state.a.0: nan is not a JSON number"),
        ([10**5000], ASKED, "too large"),
        ({1: "a"}, ASKED, "keys must be strings"),
        ("a\ud800", ASKED, r"lone surrogate U\+D800"),
        ("s", {"\udfff": CHECK}, "lone surrogate"),
        (nested(65), ASKED, "64 levels"),
        (cyclic(), ASKED, "64 levels"),
        ([Image(b"x") for _ in range(9)], ASKED, "limit of 8 images"),
        (f"Look at {Image(b'x')}", ASKED, "mentions an image that is not in the request"),
        ("s", {}, "at least one"),
        ("s", [CHECK], "questions: must be an object"),
        ("s", {"": CHECK}, "id cannot be empty"),
        ("s", {"q": "Is it?"}, "questions.q: a question must be an object"),
        ("s", {"q": {"instructions": "x"}}, "questions.q.type: must be 'choice', 'score' or 'noul'"),
        ("s", {"q": {"type": "box"}}, "box questions are not supported"),
        ("s", {str(i): CHECK for i in range(401)}, "401 questions are over the limit of 400"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() and "<" not in value else "",
)
def test_a_bad_request_is_refused_with_its_cause(state, questions, message):
    with pytest.raises(RequestError, match=message):
        build_request(state, questions)


def test_a_request_at_the_limits_is_accepted():
    questions = {str(i): CHECK for i in range(399)} | {"wide": Choice(criteria=[str(i) for i in range(255)])}
    request = build_request([nested(63), *(Image(b"x") for _ in range(8))], questions)
    assert (len(request.questions), len(request.images)) == (400, 8)


def test_cuas_form_must_name_real_questions_and_options():
    questions = {"q": Choice(criteria=["name"]), "n": CHECK}
    form = CuaForm(app="Mail", options={"q": {"name": CuaOption(role="textbox", action="fill", entity_id="e1")}})
    assert build_request("s", questions, form).cua == form
    with pytest.raises(RequestError, match=r"x_cua\.options\.n: no choice question"):
        build_request("s", questions, {"options": {"n": {}}})
    with pytest.raises(RequestError, match=r"x_cua\.options\.q\.other: the question has no such option"):
        build_request("s", questions, {"options": {"q": {"other": {}}}})


@pytest.mark.parametrize(
    ("question", "cua", "message"),
    [
        ({"instructions": "x", **dict.fromkeys(map(str, range(300)))}, None, r"questions\.q\.0: unknown field"),
        ({"criteria": dict.fromkeys(map(str, range(300)))}, None, "only the keys"),
        ({"instructions": "x"}, {"options": {"q": {str(key): {} for key in range(300)}}}, "at most 255"),
        ({"instructions": "x"}, {"options": {"q": {"a": {"rol": "x"}}}}, r"x_cua\.options\.q\.a\.rol: unknown"),
    ],
)
def test_a_large_faulty_object_is_refused_at_its_first_fault(question, cua, message):
    with pytest.raises(RequestError, match=message):
        build_request("s", {"q": {"type": "noul", **question}}, cua)
