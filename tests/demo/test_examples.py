"""The examples and the Python snippets in the docs run as written, with the demo model standing in for Cua-S1."""

import re
import runpy
import sys
from pathlib import Path

import pytest

import onelook
from onelook.demo.screens import Screen

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "docs/demo.md"]


def run_example(name, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return capsys.readouterr().out.splitlines()


def test_the_agent_loop_finishes_its_task(demo_url, monkeypatch, capsys):
    steps = [line[:18].strip() for line in run_example("agent_loop.py", monkeypatch, capsys, demo_url)]
    assert steps == ["Close the dialog", "Accept the terms", "Turn on sync", "Wait", "Wait", "Finish"]


def test_the_example_without_a_server(monkeypatch, capsys):
    lines = run_example("in_process.py", monkeypatch, capsys)
    assert lines[1:4] == ["banner: Error", "blocked: 100%", "upload: 2.0 of 3"]


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_snippets_run_in_order(page, demo_url, tmp_path, monkeypatch):
    snippets = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.DOTALL | re.MULTILINE)
    if not snippets:
        pytest.skip(f"{page} has no Python")
    load = onelook.load
    monkeypatch.setattr(onelook, "load", lambda *_, **options: load("demo", **options))
    monkeypatch.setenv("TYPESAFE_BASE_URL", demo_url)
    monkeypatch.setenv("TYPESAFE_API_KEY", "unused")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for snippet in snippets:
        for name in re.findall(r'"([\w-]+\.png)"', snippet):
            Screen.random(0).draw().save(name)
        exec(re.sub(r"http://(127\.0\.0\.1|localhost):8000", demo_url, snippet), namespace)
    assert any(getattr(value, "answers", None) for value in namespace.values()), "no snippet got a response"
