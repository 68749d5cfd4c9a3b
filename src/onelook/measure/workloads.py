"""Requests to time when the user brings none, drawn from the demo's screens."""

import base64
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onelook.demo.questions import TOPICS
from onelook.demo.screens import Screen
from onelook.protocol.request import Request
from onelook.protocol.wire import parse_request

_TREE = """window "Backup"
  banner "Storage is almost full."
  switch "Sync" off
  checkbox "I accept the terms" checked
  progressbar "Upload" 35%"""


@dataclass(frozen=True)
class Workload:
    """A body of `/v1/systemone`, kept as bytes so that a timed run pays for parsing it."""

    name: str
    body: bytes
    folder: Path | None = None

    def request(self) -> Request:
        return parse_request(self.body, folder=self.folder)


def drawn_workloads() -> list[Workload]:
    """Every question in a workload differs from the others, since a repeated one would be answered only once."""
    return [
        _workload("text", None, 1),
        _workload("eight-questions", (640, 480), 8),
        _workload("one-question", (1280, 800), 1),
        _workload("agent-step", (1280, 800), 5),
    ]


def smallest(with_image: bool) -> Workload:
    """Runs every stage once at little cost, and leaves the system prompt's state behind."""
    return _workload("warm-up", (64, 64) if with_image else None, 1)


def _workload(name: str, size: tuple[int, int] | None, count: int) -> Workload:
    asked = [topic.question() | {"instructions": topic.wordings[turn]} for turn in range(2) for topic in TOPICS]
    questions = {f"q{number}": question for number, question in enumerate(asked[:count], 1)}
    state: Any = {"image": _screenshot(size)} if size else _TREE
    return Workload(name, json.dumps({"state": state, "questions": questions}).encode())


def _screenshot(size: tuple[int, int]) -> str:
    file = io.BytesIO()
    Screen.random(0).draw().resize(size).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
