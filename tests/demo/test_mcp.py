"""`onelook mcp`, through the SDK's own client."""

import asyncio
import base64
import os
import sys
from concurrent.futures import Future

import pytest
from mcp import Client, StdioServerParameters

from onelook import Choice, Image, SetupError
from onelook.demo.screens import Screen
from onelook.mcp import create_server
from support.servers import Brake, wait_until

SCREEN = Screen(21, dark=True, banner=None, dialog=True, switch=True, checkbox=True, progress=3)
DIALOG = [{"ask": "Is a dialog open?"}]


@pytest.fixture
def shots(tmp_path):
    (tmp_path / "shots").mkdir()
    for path in ("shots/shot.png", "private.png"):
        SCREEN.draw().save(tmp_path / path)
    return tmp_path / "shots"


def loaded(engine):
    future = Future()
    future.set_result(engine)
    return future


def call(server, progress=None, **arguments):
    async def run():
        async with Client(server) as client:
            return await client.call_tool("decide", {"questions": DIALOG} | arguments, progress_callback=progress)

    return asyncio.run(run())


@pytest.mark.parametrize("remote", [False, True])
def test_the_command_answers_over_stdio(shots, demo_url, remote):
    model = ["--url", demo_url] if remote else ["--model", "demo", "--threads", "1"]
    arguments = ["-m", "onelook", "mcp", "--allow-folder", str(shots), *model]
    questions = [
        {"ask": "Which theme is in use?", "options": ["Light", "Dark"]},
        *DIALOG,
        {"ask": "How far along is the upload?", "levels": ["Not started", "Under half", "Over half", "Done"]},
    ]

    async def run():
        async with Client(
            StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
        ) as client:
            (tool,) = (await client.list_tools()).tools
            assert str(shots) in tool.description
            assert set(tool.output_schema["properties"]) == {"model", "answers"}
            return await client.call_tool("decide", {"screenshot_path": "shot.png", "questions": questions})

    result = asyncio.run(run()).structured_content
    theme, dialog, upload = result["answers"]
    assert (result["model"], theme["choice"], round(dialog["noul"]), round(upload["score"])) == ("demo", "Dark", 1, 3)


def test_text_base64_and_a_region_reach_the_model_as_given(engine, shots):
    data, region = (shots / "shot.png").read_bytes(), [0, 0, 96, 64]
    screenshot = {"screenshot_base64": base64.b64encode(data).decode(), "region": region}
    for arguments, state in [(screenshot, Image(data, region)), ({"text": '{"a":  null}'}, '{"a":  null}')]:
        result = call(create_server(loaded(engine)), questions=[{"ask": "Go", "options": ["a", "b"]}], **arguments)
        expected = engine.decide(state, {"q": Choice(instructions="Go", criteria=["a", "b"])}).choices["q"]
        assert result.structured_content["answers"][0]["probabilities"] == pytest.approx(
            expected.probabilities, abs=1e-5
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"screenshot_path": "../private.png"}, "outside"),
        ({"screenshot_path": "link.png"}, "outside"),
        ({"screenshot_path": "none.png"}, "cannot read the image"),
        ({"screenshot_path": "shot.png", "region": [0, 0, 9000, 9]}, "reaches outside"),
        ({"screenshot_path": "shot.png", "screenshot_base64": "AAAA"}, "not both"),
        ({"screenshot_base64": "not base64!"}, "not valid base64"),
        ({}, "give something to decide about"),
        ({"text": "s", "questions": [{"ask": " "}]}, "needs instructions"),
        ({"text": "s", "questions": [{"ask": "?", "options": ["a", "a"]}]}, "'a' is given twice"),
        ({"text": "s", "questions": [{"ask": "?", "choices": ["a", "b"]}]}, "choices"),
    ],
)
def test_a_mistake_is_an_error_that_the_caller_can_read(demo_engine, shots, arguments, message):
    if arguments.get("screenshot_path") == "link.png":
        if os.name == "nt":
            pytest.skip("symbolic links need a privilege on Windows")
        (shots / "link.png").symlink_to(shots.parent / "private.png")
    result = call(create_server(loaded(demo_engine), [shots]), **arguments)
    assert result.is_error
    assert message in result.content[0].text


def test_without_a_named_folder_no_file_is_opened(demo_engine, shots, monkeypatch):
    monkeypatch.chdir(shots)
    assert "opens no files" in call(create_server(loaded(demo_engine)), screenshot_path="shot.png").content[0].text


def test_a_call_reports_progress_while_the_model_loads_and_works(demo_engine, monkeypatch):
    monkeypatch.setattr("onelook.mcp._REPORT_SECONDS", 0.01)
    loading, brake, reports = Future(), Brake(monkeypatch), []

    async def progress(done, total, message):
        reports.append((done, message))
        if len(reports) == 2:
            loading.set_result(demo_engine)
        if message == "Deciding":
            brake.allow()

    assert not call(create_server(loading), progress, text="slow").is_error
    amounts, messages = zip(*reports, strict=True)
    assert list(amounts) == sorted(set(amounts))
    assert list(dict.fromkeys(messages)) == ["Loading the model", "Deciding"]


def test_a_model_that_did_not_load_says_why():
    loading = Future()
    loading.set_exception(SetupError("no room"))
    assert "no room" in call(create_server(loading), text="s").content[0].text


def test_a_cancelled_call_stops_the_model(demo_engine, monkeypatch):
    brake, submit, submitted = Brake(monkeypatch), demo_engine.submit, []
    monkeypatch.setattr(demo_engine, "submit", lambda *a: submitted.append(submit(*a)) or submitted[-1])

    async def run():
        async with Client(create_server(loaded(demo_engine))) as client:
            asking = asyncio.create_task(client.call_tool("decide", {"questions": DIALOG, "text": "cancelled"}))
            await asyncio.to_thread(brake.wait_for_pass)
            asking.cancel()
            await asyncio.to_thread(wait_until, submitted[0].cancelled)

    try:
        asyncio.run(run())
    finally:
        brake.allow()
