"""Files of requests about the demo's screens, and the command line in this process."""

import json

from typer.testing import CliRunner

from onelook.cli.app import app
from onelook.demo.questions import TOPICS
from onelook.demo.screens import Screen

QUESTIONS = {topic.name: topic.question() for topic in TOPICS if topic.name in ("theme", "dialog", "upload")}


def text_lines(count):
    return [{"id": f"r{n}", "state": f"window {n}", "questions": {"q": QUESTIONS["theme"]}} for n in range(count)]


def screen_line(folder, seed, size=None):
    """Saves the screen, and labels the line with the truth about it."""
    screen, name = Screen.random(seed), f"{seed}.png"
    image = screen.draw()
    (image.resize(size) if size else image).save(folder / name, compress_level=1)
    expected = {topic.name: topic.truth(screen) for topic in TOPICS if topic.name in QUESTIONS}
    return {"id": seed, "state": {"image": {"path": name}}, "questions": QUESTIONS, "expected": expected}


def write_lines(path, lines):
    path.write_bytes(b"".join((x if isinstance(x, bytes) else json.dumps(x).encode()) + b"\n" for x in lines))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))
