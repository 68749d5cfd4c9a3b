"""The four requests that `onelook bench` and the published tables time. Their screenshots come from the demo."""

import base64
import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onelook.demo.screens import Screen
from onelook.protocol.request import Request
from onelook.protocol.wire import parse_request

Questions = Mapping[str, Sequence[str]]
"""The options of each choice question, under its instructions."""

_TREE = """window "Backup"
  banner "Storage is almost full."
  switch "Sync" off
  checkbox "I accept the terms" checked
  progressbar "Upload" 35% at (300,240,100,40)"""
_ABOUT_THE_TREE = {
    "Finish the upload.": [
        "Turn on sync, so that the upload can go on.",
        "Wait and look at the window again.",
        "Stop, since no action is safe.",
    ]
}
_ABOUT_A_SCREEN = {
    "Is a dialog open?": ["Yes", "No"],
    "Which theme is in use?": ["Light", "Dark"],
    "Is sync turned on?": ["Yes", "No"],
    "Open the newest file.": [f"Open the file {number}" for number in range(26)],
    "What does the banner report?": ["An error", "A warning", "A success"],
    "Are the terms accepted?": ["Yes", "No"],
    "How far along is the upload?": ["Not started", "Under half", "Over half", "Done"],
    "Leave this window.": ["Stay", "Leave"],
}
_TARGET = {
    "Click the control that lets the stalled upload go on again.": [
        "The sync switch",
        "The terms checkbox",
        "The progress bar",
        "The banner",
        "The sidebar",
        "Close button",
    ]
}
_AGENT_STEP = {
    "Back up the folder that is open in this window, and then wait until the upload has finished without an error.": [
        "Click an element",
        "Type text",
        "Scroll the page",
        "Wait for the screen to change",
    ],
    **_TARGET,
    "Does a dialog or a popup cover the window?": ["Yes, something covers the window", "No, the window is free"],
    "Is the checkbox for the terms ticked?": ["Yes, it is ticked", "No, it is empty"],
    "Has the upload of the open folder finished, with no error left on the screen?": [
        "Yes, the task is complete",
        "No, more steps are needed",
    ],
}


@dataclass(frozen=True)
class Workload:
    """A body of `/v1/systemone`, kept as bytes so that a timed run pays for parsing it."""

    name: str
    body: bytes
    folder: Path | None = None
    allowed: Sequence[Path] = ()
    """The body may name image files in `folder` and in these."""

    def request(self) -> Request:
        return parse_request(self.body, folder=self.folder, allowed=self.allowed)


def headline_workloads() -> list[Workload]:
    """The four workloads. No two share a state, and none repeats a question, so nothing can be skipped as known."""
    return [
        make_workload("text", _TREE, _ABOUT_THE_TREE),
        make_workload("eight-questions", screenshot(640, 480, seed=0), _ABOUT_A_SCREEN),
        make_workload("one-question", screenshot(1280, 800, seed=1), _TARGET),
        make_workload("agent-step", screenshot(1280, 800, seed=2), _AGENT_STEP),
    ]


def warm_up_workload(with_image: bool) -> Workload:
    """A small request that runs every stage once, and leaves the system prompt's state in the cache."""
    state = screenshot(64, 64, seed=3) if with_image else "window"
    return make_workload("warm-up", state, {"Wait.": ["Yes", "No"]})


def make_workload(name: str, state: Any, questions: Questions) -> Workload:
    choices = {
        f"q{number}": {"type": "choice", "instructions": instructions, "criteria": dict.fromkeys(options)}
        for number, (instructions, options) in enumerate(questions.items(), 1)
    }
    return Workload(name, json.dumps({"state": state, "questions": choices}).encode())


def screenshot(width: int, height: int, seed: int = 0) -> dict[str, str]:
    """One of the demo's screens at the given size, as a request's state."""
    file = io.BytesIO()
    Screen.random(seed).draw().resize((width, height)).save(file, "PNG")
    return {"image": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
