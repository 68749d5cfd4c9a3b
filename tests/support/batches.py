"""Files of requests and sheets, a scripted stand-in for a model, and the command line in this process."""

import csv
import json
from concurrent.futures import Future
from random import Random
from types import SimpleNamespace

import PIL.Image
from typer.testing import CliRunner

from onelook.cli.app import app
from onelook.demo.questions import TOPICS
from onelook.demo.screens import Screen
from onelook.protocol.answers import Response, Usage, answer
from onelook.protocol.errors import OnelookError
from onelook.protocol.outcomes import outcomes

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


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows, **dialect):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(name for row in rows for name in row)), **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_shot(path, shade):
    """A tiny image, which `ScriptedEngine` tells from others by its bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.new("L", (2, 2), shade).save(path)
    return path


class ScriptedEngine:
    """Answers at once and keeps the requests in `asked`. By default, probabilities follow from a hash of the state.

    `script(request)` may return the probabilities by question id instead, or raise.
    """

    def __init__(self, script=lambda request: None, model="m", dtype="float32", calibration=None):
        self.script, self.asked = script, []
        known = {f"{model}-{each}-{calibration}": each for each in ("float32", "int8")}
        self.info = SimpleNamespace(
            model=model,
            recipe="cua",
            fingerprint=f"{model}-{dtype}-{calibration}",
            known_fingerprints=known,
            model_fingerprint=model,
            calibration=calibration,
        )

    def submit(self, request):
        self.asked.append(request)
        future = Future()
        try:
            shares = self.script(request) or self.hashed(request)
            answers = {name: answer(question, shares[name]) for name, question in request.questions.items()}
            future.set_result(Response(model="m", answers=answers, usage=Usage(input_tokens=1)))
        except OnelookError as error:
            future.set_exception(error)
        return future

    @staticmethod
    def hashed(request):
        random = Random(request.images[0].image.source if request.images else request.state)
        weights = {name: [random.random() for _ in outcomes(question)] for name, question in request.questions.items()}
        return {name: [weight / sum(own) for weight in own] for name, own in weights.items()}
