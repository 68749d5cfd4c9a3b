"""The examples that need no browser run as written. `test_browser.py` runs the others."""

import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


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
