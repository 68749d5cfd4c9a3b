import json

import openai
import pytest

from onelook import Image
from onelook.checkpoint import open_checkpoint
from onelook.model.qwen import Model
from support.generations import dictate
from support.requests import image_body, noise
from support.servers import connect, url, wait_until

PATH = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def create(server):
    client = openai.OpenAI(base_url=f"{url(server)}/v1", api_key="unused", max_retries=0, http_client=server)
    return lambda **fields: client.chat.completions.create(**{"model": "any", "messages": HELLO} | fields)


@pytest.fixture
def say(checkpoint, monkeypatch):
    return lambda text: dictate(monkeypatch, open_checkpoint(checkpoint / "base").tokenizer().encode(text).ids)


def test_the_openai_client_streams_what_the_engine_generates(create, engine):
    expected = engine.generate("Hello", max_tokens=20, temperature=0.9, top_p=0.8, seed=4).result()
    settings = {"max_completion_tokens": 20, "temperature": 0.9, "top_p": 0.8, "seed": 4}
    *chunks, last = create(stream=True, stream_options={"include_usage": True}, **settings)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert len(chunks) > 10
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert {(chunk.id, chunk.model, chunk.usage) for chunk in chunks} == {(last.id, "base", None)}
    tokens = expected.usage.input_tokens
    assert (last.choices, last.usage.prompt_tokens, last.usage.total_tokens) == ([], tokens, tokens + 20)
    whole = create(**settings)
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    assert (whole.choices[0].message.content, whole.usage.completion_tokens) == (expected.text, 20)
    assert whole.usage.prompt_tokens_details.cached_tokens == tokens


def test_a_screenshot_a_developer_turn_and_thinking(create, engine):
    parts = [
        {"type": "image_url", "image_url": {"url": image_body(5)["state"]["image"]}},
        {"type": "text", "text": "?"},
    ]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    reply = create(messages=messages, max_tokens=8, temperature=1, seed=1, extra_body=thinking)
    settings = {"system": "Be brief", "think": True, "max_tokens": 8, "temperature": 1, "seed": 1}
    expected = engine.generate("?", images=[Image(noise(5))], **settings).result()
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (expected.text, expected.usage.input_tokens)


def test_characters_stream_whole_up_to_a_stop_string(server, say):
    say("é\u2028🙂\n\ndata: x END")
    response = server.post(PATH, json={"messages": HELLO, "stream": True, "stop": ["END", "other"]})
    *events, done, rest = response.text.split("\n\n")
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert [choice["delta"].get("content") for choice in choices[:4]] == ["", "é", "\u2028", "🙂"]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == "é\u2028🙂\n\ndata: x "
    assert (choices[-1]["finish_reason"], done, rest) == ("stop", "data: [DONE]", "")
    assert response.headers["content-type"].startswith("text/event-stream")


def test_an_empty_reply_still_ends_properly(create, say):
    say("<|im_end|>")
    assert [chunk.choices[0].finish_reason for chunk in create(stream=True)] == [None, "stop"]


def test_a_reply_can_be_sent_back_and_defaults_can_be_spelt_out(create):
    messages = [*HELLO, create(max_tokens=3).choices[0].message.model_dump(), *HELLO]
    neutral = {"n": 1, "presence_penalty": 0.0, "logprobs": False, "tools": [], "stop": None, "user": "u1"}
    assert create(messages=messages, max_tokens=1, **neutral).usage.completion_tokens == 1


@pytest.mark.parametrize(
    "setting",
    [{"top_k": 2}, {"min_p": 0.9}, {"presence_penalty": -2}, {"frequency_penalty": -2}, {"repetition_penalty": 0.1}],
    ids=str,
)
def test_each_sampler_setting_has_the_effect_that_it_has_in_python(create, engine, setting):
    fixed = {"max_tokens": 12, "temperature": 0.2, "seed": 3}
    plain, expected = (engine.generate("Hello", **fixed, **more).result().text for more in ({}, setting))
    assert create(**fixed, extra_body=setting).choices[0].message.content == expected != plain


def test_what_clients_send_by_default_is_accepted_and_changes_nothing(create, engine):
    messages = [
        {"role": "system", "content": "A", "name": "rules"},
        {"role": "user", "content": "Hello", "name": "ann"},
        {"role": "developer", "content": [{"type": "text", "text": "B", "cache_control": {"type": "ephemeral"}}]},
    ]
    hints = {"enable_thinking": True, "vl_high_resolution_images": True, "top_k": -1, "min_p": 0, "best_of": 1}
    reply = create(messages=messages, max_tokens=8, seed=1, service_tier="flex", extra_body=hints)
    expected = engine.generate("Hello", system="A\n\nB", think=True, max_tokens=8, temperature=1, seed=1).result()
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (expected.text, expected.usage.input_tokens)


def content(part):
    return {"messages": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"top_k": 0.5}, "top_k"),
        ({"guided_json": {}}, "guided_json"),
        ({"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": False}}, "enable_thinking"),
        ({"stream_options": {"other": True}}, "stream_options.other"),
        ({"temperature": 3}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"stop": [1]}, "stop.0"),
        ({"messages": "Hello"}, "messages"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "1"}]}, "messages.0.role"),
        ({"messages": [{"role": "user"}]}, "messages.0.content"),
        ({"messages": [{"role": "user", "content": "", "tool_calls": [{}]}]}, "messages.0.tool_calls"),
        (content({"type": "input_audio"}), "messages.0.content.0"),
        (content({"type": "image_url", "image_url": {"url": "https://a.invalid/"}}), "messages.0.content.0.image_url"),
        (content({"type": "image_url", "image_url": {"url": "AAAA"}}), "messages.0.content.0.image_url"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(server, fields, param):
    response = server.post(PATH, json={"messages": HELLO, "stream": True} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(("stream", "text"), [(True, "more"), (False, "more"), (True, "<|im_start|>")])
def test_a_client_that_leaves_ends_its_generation(server, engine, say, stream, text):
    say(text)
    before = engine.stats().passes
    body = json.dumps({"messages": HELLO, "stream": stream, "max_tokens": 30_000}).encode()
    with connect(server) as connection:
        connection.sendall(f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode())
        connection.sendall(body)
        wait_until(lambda: engine.stats().passes > before + 20)
    wait_until(lambda: not engine.stats().waiting)
    assert engine.stats().passes - before < 10_000


@pytest.mark.parametrize(("good_steps", "error"), [(0, openai.InternalServerError), (3, openai.APIError)])
def test_a_failure_is_a_status_before_the_first_piece_and_an_event_after(create, say, monkeypatch, good_steps, error):
    say("A")
    logits, steps = Model.logits, iter(range(good_steps, -1, -1))
    monkeypatch.setattr(Model, "logits", lambda *arguments: logits(*arguments) if next(steps) else 1 / 0)
    chunks = []
    with pytest.raises(error, match="the model failed"):
        chunks.extend(create(stream=True))
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "A" * good_steps
