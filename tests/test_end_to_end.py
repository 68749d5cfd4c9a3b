"""The main uses from start to finish, on the demo model and with only what a plain install has.

`make test-versions`, `make test-windows` and `make test-arm` run this file, so it must not need Transformers.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
from huggingface_hub import constants
from typer.testing import CliRunner

import onelook
from onelook.cli.app import app
from onelook.demo.questions import TOPICS
from onelook.demo.screens import Screen
from onelook.protocol.questions import parse_question
from support.hub import Hub

SCREEN = Screen.random(1)
QUESTIONS = {topic.name: topic.question() for topic in TOPICS}
ONELOOK = [sys.executable, "-m", "onelook"]


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def assert_right(answers):
    assert [topic.likeliest(answers[topic.name])[0] for topic in TOPICS] == [topic.truth(SCREEN) for topic in TOPICS]


@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "int8"])
def test_the_demo_is_right(tmp_path, dtype):
    assert "7 of 7 right" in run("demo", "--seed", 1, "--save", tmp_path / "shot.png", "--dtype", dtype)


def test_a_batch_is_answered_and_resumed(tmp_path):
    SCREEN.draw().save(tmp_path / "schön.png")
    lines = [{"id": number, "state": {"image": {"path": "schön.png"}}, "questions": QUESTIONS} for number in range(3)]
    requests, answers = tmp_path / "requests.jsonl", tmp_path / "answers.jsonl"
    requests.write_text("".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines), encoding="utf-8")
    run("batch", requests, answers, "--model", "demo")
    first = answers.read_bytes().splitlines(keepends=True)[0]
    answers.write_bytes(first)
    run("batch", requests, answers, "--model", "demo")
    written = answers.read_bytes().splitlines(keepends=True)
    assert (written[0], len(written)) == (first, 3)
    for line in written:
        assert_right(onelook.Response.model_validate_json(line).answers)


def test_a_model_is_pulled_and_stored_once(tmp_path, monkeypatch):
    model = shutil.copytree(Path(onelook.__file__).parent / "demo/model", tmp_path / "model")
    with Hub() as hub:
        hub.serve(monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        hub.publish("me/model", model)
        assert (Path(run("pull", "--model", "me/model").strip()) / "model.safetensors").exists()
    large = [path for path in (tmp_path / "cache").rglob("*") if not path.is_symlink() and path.stat().st_size > 10**6]
    assert len(large) == 1


def test_the_server_answers_and_says_when_its_port_is_taken():
    command, said = [*ONELOOK, "serve", "--model", "demo", "--port"], ""
    with subprocess.Popen([*command, "0"], stderr=subprocess.PIPE, encoding="utf-8", errors="replace") as server:
        try:
            while "Ready on" not in said and (line := server.stderr.readline()):
                said += line
            ready = re.search(r"Ready on (http://127\.0\.0\.1:(\d+))", said)
            assert ready, said
            questions = {name: parse_question(question) for name, question in QUESTIONS.items()}
            with onelook.connect(ready[1]) as client:
                assert_right(client.decide(onelook.Image(SCREEN.draw()), questions).answers)
            chat = {"model": "demo", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
            assert httpx2.post(f"{ready[1]}/v1/chat/completions", json=chat, timeout=600).json()["choices"]
            for path in "/", "/openapi.json", "/docs", "/metrics":
                assert httpx2.get(ready[1] + path, timeout=600).status_code == 200
            second = subprocess.run([*command, ready[2]], capture_output=True, text=True, timeout=600)
            assert (second.returncode, "another program is using" in second.stderr) == (1, True), second.stderr
        finally:
            server.kill()
