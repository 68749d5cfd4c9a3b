from concurrent.futures import Future

import pytest

from onelook import ModelError, Response
from onelook.protocol.answers import Usage, answer

RESERVED = [{"id": "reobserve", "description": "Look"}, {"id": "abstain", "description": "Stop"}]
REGION = {
    "id": "r\u00e9",
    "kind": "icon",
    "bounds": {"x": 1, "y": 2, "width": 3, "height": 4},
    "label": "Bob's",
    "confidence": 1,
    "interactive": False,
}
V1 = {
    "schema": "cua.jev_choice_request_v1",
    "goal": "Save",
    "capture_id": "c",
    "regions": [],
    "history": [],
    "candidates": [{"id": "save", "description": 'Click "Save"'}, *RESERVED],
}
V2 = V1 | {
    "schema": "cua.jev_choice_request_v2",
    "snapshot_id": "s",
    "elements": [{"role_class": "button", "label": "保存", "state": "enabled"}],
}
FAILURE = {"kind": "error", "selected_id": None, "confidence": None, "probabilities": {}}


@pytest.fixture
def model_says(engine, monkeypatch):
    def arrange(outcome):
        def submit(request, tenant):
            future = Future()
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                answers = {name: answer(question, outcome) for name, question in request.questions.items()}
                future.set_result(Response(model="m", answers=answers, usage=Usage(input_tokens=1)))
            return future

        monkeypatch.setattr(engine, "submit", submit)

    return arrange


@pytest.mark.parametrize(
    ("request_", "lines"),
    [
        (V1, ['Visual-region-derived observation for capture "c":']),
        (V2, ['Accessibility tree for snapshot "s" (capture "c"):', '- button "保存" (enabled)']),
        (
            V2 | {"elements": [], "progress": [{"step": "Type", "done": 0, "required": 1}]},
            ['Visual-region-derived observation for capture "c":'],
        ),
        (
            V2
            | {
                "regions": [REGION],
                "history": [{"outcome": "é", "selected_id": "save"}, {"outcome": "failed"}],
                "progress": [{"step": "Type", "done": 1, "required": 3}, {"step": "Send", "done": 1, "required": 1}],
            },
            [
                'Accessibility tree for snapshot "s" (capture "c"):',
                '- button "保存" (enabled)',
                'Visual-region-derived observation for capture "c":',
                '"r\\u00e9": icon "Bob\'s" at (1,2,3,4) confidence=1.0 interactive=false',
                "Prior bounded decisions:",
                '{"selected_id": "save", "outcome": "é"}',
                '{"outcome": "failed"}',
                "Task progress (counted from this run's own completed actions, not read from the app):",
                "- Type: done 1 of 3 times; 2 remaining",
                "- Send: done 1 of 1 times; complete",
            ],
        ),
    ],
)
def test_the_model_reads_cuas_own_lines(server, submitted, request_, lines):
    assert server.post("/decide", json=request_).json()["reason"] is None
    (request,) = submitted
    assert request.state.split("\n") == lines
    assert request.questions["pick"].criteria == {"save": 'Click "Save"', "reobserve": "Look", "abstain": "Stop"}


@pytest.mark.parametrize(
    ("outcome", "kind", "winner"),
    [
        ([0.7, 0.2, 0.1], "selected", "save"),
        ([0.2, 0.7, 0.1], "reobserve", "reobserve"),
        ([0.1, 0.2, 0.7], "abstain", "abstain"),
    ],
)
def test_a_decision_names_its_kind_and_the_winners_probability(server, model_says, outcome, kind, winner):
    model_says(outcome)
    assert server.post("/decide", json=V1).json() == {
        "schema": "cua.decision_choice_v1",
        "kind": kind,
        "capture_id": "c",
        "selected_id": winner,
        "model": "m",
        "confidence": 0.7,
        "probabilities": dict(zip(["save", "reobserve", "abstain"], outcome, strict=True)),
        "reason": None,
    }


@pytest.mark.parametrize("outcome", [[0.4, 0.2, 0.4], ModelError("out of memory")], ids=["tie", "failure"])
def test_a_tie_or_a_failure_is_an_error_with_status_200(server, model_says, outcome):
    model_says(outcome)
    reply = server.post("/decide", json=V1)
    assert reply.status_code == 200
    assert reply.json().items() >= (FAILURE | {"reason": "model_error"}).items()


def test_more_candidates_than_letters_is_the_option_limit(server):
    def decide(count):
        candidates = [{"id": f"c{index}", "description": f"Click {index}"} for index in range(count - 2)]
        return server.post("/decide", json=V1 | {"candidates": candidates + RESERVED}).json()

    assert len(decide(26)["probabilities"]) == 26
    assert decide(27).items() >= (FAILURE | {"reason": "option_limit"}).items()


@pytest.mark.parametrize(
    ("changes", "loc"),
    [
        ({"schema": "other"}, ["schema"]),
        ({"screenshot": "x"}, ["screenshot"]),
        ({"elements": []}, ["schema"]),
        ({"goal": "x" * 4001}, ["goal"]),
        ({"regions": [REGION] * 101}, ["regions"]),
        ({"regions": [REGION | {"label": None}]}, ["regions", 0]),
        ({"regions": [REGION | {"interactive": "yes"}]}, ["regions", 0, "interactive"]),
        ({"history": [{"outcome": "ok"}] * 17}, ["history"]),
        ({"candidates": V1["candidates"][:2]}, ["candidates"]),
        ({"candidates": RESERVED * 2}, ["candidates"]),
    ],
)
def test_an_invalid_request_gets_422(server, changes, loc):
    reply = server.post("/decide", json=V1 | changes)
    assert (reply.status_code, reply.json()["detail"][0]["loc"]) == (422, ["body", *loc])
