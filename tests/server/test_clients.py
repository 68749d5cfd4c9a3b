"""Other people's clients and conformance suites, unmodified, against a live server."""

import asyncio
import json

import hypothesis
import jevcompat.runner
import openai
import pytest
import schemathesis
import typesafe_sdk as sdk
from pytest import approx
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

import onelook
from support.bodies import CHECK, PICK, RATE, data_url, picture, probabilities
from support.servers import serving, url

QUESTIONS = {"pick": PICK, "rate": RATE, "check": CHECK}


def numbers(response):
    return probabilities(response.model_dump()["answers"])


def test_the_sdk_needs_only_another_base_url(server, engine, monkeypatch):
    monkeypatch.setenv("TYPESAFE_BASE_URL", url(server))
    monkeypatch.setenv("TYPESAFE_API_KEY", "the-hosted-key")
    with sdk.TypeSafeClient() as client:
        response = client.system_one(state={"dialog": "Save changes?"}, questions=QUESTIONS)
        models = client.models.list()
    own = engine.decide({"dialog": "Save changes?"}, QUESTIONS)
    assert numbers(response) == approx(numbers(own), abs=1e-5)
    assert response.scores["rate"].legend == dict(enumerate(RATE["criteria"]))
    assert (response.model, response.usage.input_tokens) == (own.model, own.usage.input_tokens)
    assert response.request_id.startswith("req_")
    assert response.model in [model.name for model in models.models]


@pytest.mark.parametrize("compression", ["zstd", False])
def test_the_sdk_sends_a_screenshot(server, engine, compression):
    file = picture(size=(320, 200), kind="JPEG")
    with sdk.TypeSafeClient(base_url=url(server), api_key="k", compression=compression) as client:
        response = client.system_one(state=sdk.Image(file), questions=QUESTIONS)
    sent = response.raw_http_response.request.headers
    assert sent["content-type"].startswith("multipart/")
    assert sent.get("content-encoding", False) == compression
    assert numbers(response) == approx(numbers(engine.decide(onelook.Image(file), QUESTIONS)), abs=1e-5)


def test_the_async_sdk_sends_several_images_and_text(server, engine):
    def request(module):
        before, after = module.Image(picture(1)), module.Image(picture(2))
        question = module.Noul(instructions=f"Does {after} show a dialog?")
        return {"state": {"step": 3, "before": before, "after": after}, "questions": {"q": question}}

    async def ask():
        async with sdk.AsyncTypeSafeClient(base_url=url(server), api_key="k") as client:
            return await client.system_one(**request(sdk))

    assert numbers(asyncio.run(ask())) == approx(numbers(engine.decide(**request(onelook))), abs=1e-5)


def test_the_sdk_reads_our_errors(server, engine):
    with sdk.TypeSafeClient(base_url=url(server), api_key="k") as client, pytest.raises(sdk.TypeSafeAPIError) as caught:
        client.system_one(state=sdk.Image(picture()), questions={"dog": sdk.Box(instructions="The dog")})
    assert caught.value.status == 422
    assert "questions.dog.type: box questions are not supported" in str(caught.value)
    with (
        serving(engine, api_key="right") as locked,
        sdk.TypeSafeClient(base_url=url(locked), api_key="wrong") as client,
        pytest.raises(sdk.TypeSafeAuthenticationError, match="the API key is wrong"),
    ):
        client.models.list()


def test_openais_client(server, engine):
    image = {"type": "input_image", "image_url": data_url(picture())}
    choices = [{"value": "save", "description": "Click Save"}, {"value": "Cancel"}]
    levels = [{"label": "Safe"}, {"label": "Bad", "description": "Loses work"}]
    with openai.OpenAI(base_url=f"{url(server)}/v1", api_key="k", _strict_response_validation=True) as client:
        decision = client.decisions.create(
            model="any",
            input=[{"role": "user", "content": [image]}],
            questions=[
                {"type": "choice", "name": "pick", "instructions": PICK["instructions"], "choices": choices},
                {"type": "score", "instructions": "Risk?", "levels": levels},
                {"type": "predicate", "name": "pick", "instructions": CHECK["instructions"]},
            ],
        )
        assert decision.model in [model.id for model in client.models.list()]
        with pytest.raises(openai.BadRequestError) as caught:
            client.decisions.create(model="any", input="s", questions=[{"type": "choice", "instructions": "?"}])
    rate = onelook.Score(instructions="Risk?", criteria=["Safe", "Bad: Loses work"])
    own = engine.decide(onelook.Image(picture()), QUESTIONS | {"rate": rate})
    choice, score, predicate = decision.answers
    assert [answer.name for answer in decision.answers] == ["pick", None, "pick"]
    assert {row.value: row.probability for row in choice.probabilities} == approx(
        own.answers["pick"].probabilities, abs=1e-5
    )
    assert choice.choice == own.answers["pick"].choice
    assert [(row.value, row.label) for row in score.probabilities] == [(0, "Safe"), (1, "Bad")]
    assert (score.score, predicate.probability) == approx(
        (own.answers["rate"].score, own.answers["check"].noul), abs=1e-5
    )
    assert decision.usage.total_tokens == own.usage.input_tokens
    assert caught.value.param == "questions.0.choices"


@pytest.mark.parametrize(("file", "case"), [("request", "fixture_positive"), ("negative", "fixture_negative")])
def test_cuas_fixtures_get_the_references_answers(server, oracle, shared_data, file, case):
    document = (shared_data / f"cua-s1/jev-choice-{file}-v1.json").read_bytes()
    as_system_one = json.loads((shared_data / "requests/text_inputs.json").read_bytes())[case]
    decision = server.post("/decide", content=document).json()
    expected = oracle.probabilities(as_system_one)["pick"]
    assert decision["probabilities"] == approx(expected, abs=1e-4)
    assert decision["selected_id"] == max(expected, key=expected.get)


def test_jevcompat_passes_every_rule(server, engine):
    with serving(engine, api_key="secret") as locked:
        with_key = jevcompat.runner.run(url(locked), key="secret", only={"auth"})
    without = jevcompat.runner.run(url(server))
    results = [*without.results, *with_key.results]
    assert [(result.id, result.findings) for result in results if result.status == "fail"] == []
    assert without.conformant
    assert without.count("MUST", "pass") == 32
    assert {"auth.bearer", "auth.missing", "auth.invalid"} <= {r.id for r in results if r.status == "pass"}


@pytest.mark.parametrize("path", ["/v1/systemone", "/decide", "/v1/decisions"])
def test_schemathesis_finds_no_server_error(server, path):
    operation = schemathesis.openapi.from_url(f"{url(server)}/openapi.json")[path]["POST"]
    statuses = set()

    for mode in schemathesis.GenerationMode:

        @hypothesis.given(operation.as_strategy(generation_mode=mode))
        @hypothesis.settings(
            max_examples=8, phases=[hypothesis.Phase.generate], suppress_health_check=list(hypothesis.HealthCheck)
        )
        def fuzz(case):
            checks = [not_a_server_error, status_code_conformance, response_schema_conformance]
            statuses.add(case.call_and_validate(checks=checks).status_code)

        fuzz()
    assert statuses & {400, 422}
    assert statuses <= {200, 400, 422}
