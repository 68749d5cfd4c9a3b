import pytest

from support.bodies import data_url, picture

PREDICATE = {"type": "predicate", "instructions": "Done?"}
IMAGE = {"type": "input_image", "image_url": data_url(picture())}


def text(words):
    return {"type": "input_text", "text": words}


def post(server, given="s", question=PREDICATE):
    return server.post("/v1/decisions", json={"model": "m", "input": given, "questions": [question], "user": "u"})


def test_a_conversation_keeps_every_role_tool_call_and_image(server, submitted):
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    given = [
        {"role": "system", "content": "Be careful"},
        {"role": "assistant", "content": [{"type": "output_text", "text": "Looking"}]},
        call,
        {"type": "function_call_output", "call_id": "1", "output": [text("Here"), IMAGE]},
    ]
    instructions = [text("Is it"), {"type": "input_json", "data": {"k": "é"}}]
    assert post(server, given, PREDICATE | {"instructions": instructions}).status_code == 200
    (request,) = submitted
    assert request.state == [
        given[0],
        {"role": "assistant", "content": "Looking"},
        call,
        {"type": "function_call_output", "call_id": "1", "output": f"Here\n{request.images[0].reference}"},
    ]
    assert request.questions["0"].instructions == 'Is it\n{"k": "é"}'


@pytest.mark.parametrize("values", [[True, False], [True, "true", "other"]])
def test_booleans_come_back_as_booleans(server, values):
    question = {"type": "choice", "instructions": "?", "choices": [{"value": value} for value in values]}
    (answer,) = post(server, question=question).json()["answers"]
    assert repr([row["value"] for row in answer["probabilities"]]) == repr(values)
    assert repr(answer["choice"]) == repr(max(answer["probabilities"], key=lambda row: row["probability"])["value"])


@pytest.mark.parametrize(
    ("given", "question", "param"),
    [
        ([], PREDICATE, "input"),
        ([{"content": "no role"}], PREDICATE, "input.0"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], PREDICATE, "input.0.content.0"),
        (
            [{"role": "user", "content": [IMAGE | {"image_url": "not base64!"}]}],
            PREDICATE,
            "input.0.content.0.image_url",
        ),
        ([{"role": "user", "content": [IMAGE] * 9}], PREDICATE, "input.0.content.8.image_url"),
        ("s", {"type": "predicate"}, "questions.0.instructions"),
        ("s", PREDICATE | {"levels": [{"label": "a"}]}, "questions.0.levels"),
        ("s", PREDICATE | {"type": "choice", "choices": [{"value": "a"}] * 2}, "questions.0.choices"),
    ],
)
def test_errors_have_openais_shape(server, given, question, param):
    reply = post(server, given, question)
    error = reply.json()["error"]
    assert (reply.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
