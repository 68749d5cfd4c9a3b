"""What every route must do alike: see an image wherever it stands, and keep each tenant's cache to itself."""

import json

import pytest
from pytest import approx

from onelook.server.routes.cua import JevChoiceRequest
from support.bodies import CHECK, b64, body, data_url, picture, screenshot_body
from support.servers import serving

SHOT = picture(3, kind="BMP")  # large enough to be found in the middle of a text
URL = f"data:image/bmp;base64,{b64(SHOT)}"
PREDICATE = {"type": "predicate", "instructions": CHECK["instructions"]}
BLOCKS = {
    "openai chat": {"type": "image_url", "image_url": {"url": URL, "detail": "low"}},
    "openai responses": {"type": "input_image", "image_url": URL},
    "mcp": {"type": "image", "data": b64(SHOT), "mimeType": "image/bmp"},
    "anthropic": {"type": "image", "source": {"type": "base64", "media_type": "image/bmp", "data": b64(SHOT)}},
    "gemini": {"inline_data": {"mime_type": "image/bmp", "data": b64(SHOT)}},
}


def user(content):
    return [{"role": "user", "content": content}]


def decision(server, given, question=PREDICATE, **more):
    return server.post("/v1/decisions", json={"input": given, "questions": [question], **more})


def chat(server, content, **more):
    fields = {"messages": user(content), "max_tokens": 3, "temperature": 0, **more}
    return server.post("/v1/chat/completions", json=fields)


def said(reply):
    return reply.json()["choices"][0]["message"]["content"], reply.json()["usage"]["prompt_tokens"]


@pytest.mark.parametrize("content", [URL, *([block] for block in BLOCKS.values())], ids=["text", *BLOCKS])
def test_a_screenshot_in_any_form_gets_the_same_answer(server, engine, content):
    expected = server.post("/v1/systemone", json=body({"image": URL}, {"q": CHECK})).json()["answers"]["q"]["noul"]
    assert decision(server, user(content)).json()["answers"][0]["probability"] == approx(expected, abs=1e-5)
    assert said(chat(server, content)) == said(chat(server, [BLOCKS["openai chat"]]))


def test_an_image_pasted_into_a_message_is_seen_in_its_place(server):
    parts = [{"type": "text", "text": "See ![]("}, BLOCKS["mcp"], {"type": "text", "text": ") now"}]
    assert said(chat(server, f"See ![]({URL}) now")) == said(chat(server, parts))


@pytest.mark.parametrize(
    ("given", "question"),
    [
        (user([{"type": "input_json", "data": {"page": {"screenshot": data_url(picture())}}}]), PREDICATE),
        (user([{"type": "input_text", "text": text} for text in ("See", data_url(picture()))]), PREDICATE),
        ([{"type": "function_call_output", "output": json.dumps({"screenshot": URL})}], PREDICATE),
        ([{"type": "computer_call_output", "output": {"type": "computer_screenshot", "image_url": URL}}], PREDICATE),
        ("s", {"type": "choice", "instructions": "?", "choices": [{"value": "a", "description": URL}, {"value": "b"}]}),
        ("s", {"type": "score", "instructions": "?", "levels": [{"label": "a", "description": data_url(picture())}]}),
    ],
    ids=["json", "text part", "tool output", "computer call", "choice", "level"],
)
def test_an_image_deep_in_openais_request_is_seen_and_its_base64_is_not_read(server, submitted, given, question):
    assert decision(server, given, question).status_code == 200
    (request,) = submitted
    assert len(request.images) == 1
    assert len(repr((request.state, request.questions))) < 400


def test_an_image_that_would_be_dropped_is_refused_by_name(server):
    replies = [
        decision(server, "s", image=URL),
        decision(server, [{"role": "user", "content": "s", "images": [b64(SHOT)]}]),
        chat(server, "s", metadata={"shot": URL}),
    ]
    assert [reply.json()["error"]["param"] for reply in replies] == ["image", "input.0.images", "metadata"]


def test_a_requests_pixel_limit_and_orders_reach_the_model(server):
    fields = screenshot_body(4, {"q": CHECK}, size=(640, 640))
    url, settings = fields["state"]["image"], {"x_max_pixels": 256 * 256, "x_orders": 2}
    plain, quick = (server.post("/v1/systemone", json=fields | more).json() for more in ({}, settings))
    assert (plain["x_images"], quick["x_images"]) == ([{"width": 640, "height": 640}], [{"width": 256, "height": 256}])
    once = server.post("/v1/systemone", json=fields | settings | {"x_orders": 1}).json()
    assert quick["usage"]["input_tokens"] == 2 * once["usage"]["input_tokens"]
    same = decision(server, url, **settings).json()
    assert same["answers"][0]["probability"] == approx(quick["answers"]["q"]["noul"], abs=1e-5)


SECRET = "My PIN is 7310, and this sentence goes on for long enough to be worth caching. " * 3
ROUTES = {
    "/v1/systemone": screenshot_body(5),
    "/v1/decisions": {"input": user([BLOCKS["mcp"]]), "questions": [PREDICATE]},
    "/v1/chat/completions": {"messages": user(SECRET), "max_tokens": 1},
}


@pytest.mark.parametrize("keys", [(), ("ann", "bob")], ids=["no keys", "two keys"])
def test_a_cache_serves_only_the_bearer_token_that_filled_it(engine, keys):
    def computed(path, token):
        before = engine.stats().tokens_computed
        headers = {"authorization": f"Bearer {token}"} if token else {}
        assert server.post(path, json=ROUTES[path], headers=headers).status_code == 200
        return engine.stats().tokens_computed - before

    with serving(engine, api_keys=keys) as server:
        for path in ROUTES:
            computed(path, "ann")  # so that the recipe's fixed prefix, which all share, is there
            engine.clear_cache()
            first, again, others = computed(path, "ann"), computed(path, "ann"), ["bob"] if keys else ["bob", None]
            assert again < first, path
            assert [computed(path, other) for other in others] == [first] * len(others), path


def test_the_engine_is_told_the_tenant_but_never_its_token(server, engine, monkeypatch):
    tenants, submit = [], engine.submit
    monkeypatch.setattr(engine, "submit", lambda request, tenant: tenants.append(tenant) or submit(request))
    for header in ("Bearer token-1", "bearer  token-1", "Bearer token-2"):
        example = JevChoiceRequest.model_json_schema()["examples"][0]
        assert server.post("/decide", json=example, headers={"authorization": header}).status_code == 200
    assert tenants[0] == tenants[1] != tenants[2]
    assert not any("token" in tenant for tenant in tenants)
