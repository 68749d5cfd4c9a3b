import json
import string

import pytest
from pytest import approx

from onelook.protocol.wire import parse_request
from support.bodies import CHECK, PICK, b64, body, data_url, picture, probabilities, screenshot_body
from support.servers import serving


def ask(server, fields):
    reply = server.post("/v1/systemone", json=fields)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_a_response_equals_the_engines_own_to_the_last_digit(server, engine, shared_data):
    document = (shared_data / "requests/headline/eight-questions.json").read_bytes()
    ask(server, screenshot_body())  # so that both find the system prompt computed
    engine.clear_cache()
    own = engine.submit(parse_request(document)).result().model_dump(mode="json")
    engine.clear_cache()
    over_http = server.post("/v1/systemone", content=document).json()
    assert over_http.pop("x_seconds").keys() == own.pop("x_seconds").keys()
    assert over_http == own
    assert len(own["answers"]) == 8


@pytest.mark.parametrize("fields", [body(), screenshot_body()], ids=["text", "screenshot"])
def test_a_choice_has_the_references_probabilities(server, oracle, fields):
    assert ask(server, fields)["answers"]["pick"]["probabilities"] == approx(
        oracle.probabilities(fields)["pick"], abs=1e-4
    )


def test_nouls_and_scores_are_put_to_the_model_as_choices(server, oracle):
    questions = {
        "noul": {"type": "noul", "instructions": "Open?", "criteria": {"true": "A dialog shows"}},
        "score": {"type": "score", "instructions": "Risk?", "criteria": ["Low", {"a": 1}, "High"]},
    }
    as_choices = {
        "noul": {"instructions": "Open?", "criteria": {"a": "Yes: A dialog shows", "b": "No"}},
        "score": {"instructions": "Risk?", "criteria": {"0": "Low", "1": {"a": 1}, "2": "High"}},
    }
    answers, expected = (
        ask(server, body(questions=questions))["answers"],
        oracle.probabilities(body(questions=as_choices)),
    )
    assert answers["noul"] == {"type": "noul", "noul": approx(expected["noul"]["a"], abs=1e-4)}
    assert answers["score"]["probabilities"] == approx(expected["score"], abs=1e-4)
    assert answers["score"]["legend"] == as_choices["score"]["criteria"]


def test_255_options_get_one_distribution(server):
    names = [f"{a}{b}" for a in string.ascii_lowercase for b in string.digits][:255]
    answer = ask(server, body(questions={"q": {"type": "choice", "criteria": dict.fromkeys(names)}}))["answers"]["q"]
    assert list(answer["probabilities"]) == names
    assert sum(answer["probabilities"].values()) == approx(1)
    assert answer["choice"] == max(names, key=answer["probabilities"].get)


def test_the_name_of_an_image_never_changes_an_answer_but_every_part_of_the_state_does(server):
    def answer(alias="A", text="Inbox", second=2):
        assets = {alias: {"data_base64": b64(picture(1))}, "@2": {"data_base64": b64(picture(second))}}
        return probabilities(ask(server, body({"tab": text, "shots": [alias, "@2"]}, assets=assets))["answers"])

    assert answer(alias="<image:mine>") == approx(answer(), abs=1e-6)
    assert answer(text="Drafts") != approx(answer(), abs=1e-5)
    assert answer(second=3) != approx(answer(), abs=1e-5)


def test_cuas_own_form(server, oracle):
    options = {
        "save": {"role": "button", "action": "click", "label": "Save"},
        "Cancel": {"action": "fill", "entity_id": "e"},
    }
    fields = body("TREE", x_cua={"app": "Mail", "task_family": "forms", "options": {"pick": options}})
    turn = (
        "Goal: Keep the changes\n\nApp: Mail\nTask family: forms\n\nAccessibility tree:\nTREE\n\nOptions:\n"
        'A. button "Save" -> click\nB. Decision "Cancel" -> fill (with entity \'e\')\n\nAnswer with a single letter.'
    )
    assert probabilities(ask(server, fields)["answers"]) == approx(oracle.ask(turn, [], 2), abs=1e-4)


@pytest.mark.parametrize(
    ("document", "loc", "message"),
    [
        ("{", [], "invalid JSON"),
        (json.dumps(body(questions={"a": PICK, "b": {"type": "score"}})), ["questions", "b", "criteria"], "required"),
        (json.dumps(body(questions={"\ud800": CHECK})), ["questions"], "lone surrogate"),
        (json.dumps(body(images=[b64(b"plain text")])), ["images", 0], "not a PNG"),
        (json.dumps(body({"image": data_url(picture()[:90])})), ["state", "image"], "damaged"),
        (json.dumps(body("word " * 200_000)), ["questions", "pick"], "32,768"),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_an_invalid_request_gets_422_and_costs_the_model_nothing(server, engine, document, loc, message):
    before = engine.stats()
    reply = server.post("/v1/systemone", content=document)
    (fault,) = reply.json()["detail"]
    assert (reply.status_code, fault["loc"]) == (422, ["body", *loc])
    assert message in fault["msg"]
    assert engine.stats() == before


def test_no_url_or_path_in_a_request_is_opened(server, engine, tmp_path):
    (tmp_path / "a.png").write_bytes(picture())
    with serving(engine) as other:
        address, path = f"{other.base_url}static/screen-1.png", str(tmp_path / "a.png")
        for image in (address, {"url": address}, path, {"path": path}, f"file://{path}"):
            for fields in (body({"image": image}), body(images=[image]), body(media=[{"data": image}])):
                assert server.post("/v1/systemone", json=fields).status_code == 422
        assert "onelook_requests_total{" not in other.get("/metrics").text
