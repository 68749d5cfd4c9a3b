"""`eval` and `calibrate` on simulated answers: their time on a large sheet, the fit, and how often a threshold misses.

python -m benchmarks.judging [--rows 2000 20000]
"""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

import onelook
from benchmarks.arguments import parser_for, positive
from benchmarks.servers import ONELOOK
from benchmarks.tables import print_table
from benchmarks.timing import figure, timed
from onelook.demo.questions import TOPICS
from onelook.measure.threshold import find_threshold
from onelook.protocol.answers import Response, Usage, answer
from onelook.protocol.request import Request

TEMPERATURE = 2.5
ASKED = [topic for topic in TOPICS if topic.name not in ("sync", "terms")]
DATA_SETS = 1000


class Overconfident:
    """Stands in for an engine. The labels are drawn from `softmax(logits)`, and it answers with sharper ones."""

    info = SimpleNamespace(
        model="simulated", recipe="cua", fingerprint="0", known_fingerprints={}, model_fingerprint="0", calibration=None
    )

    def __init__(self, rows: int) -> None:
        random = np.random.default_rng(0)
        self.logits = {topic.name: random.normal(0, 3, (rows, len(topic.labels))) for topic in ASKED}
        self.truth = {name: (own + random.gumbel(size=own.shape)).argmax(1) for name, own in self.logits.items()}

    def line(self, row: int) -> str:
        questions = {topic.name: topic.question() for topic in ASKED}
        expected = {topic.name: topic.labels[self.truth[topic.name][row]] for topic in ASKED}
        return json.dumps({"id": row, "state": str(row), "questions": questions, "expected": expected}) + "\n"

    def submit(self, request: Request) -> Future[Response]:
        weights = {name: np.exp(own[int(str(request.state))] * TEMPERATURE) for name, own in self.logits.items()}
        answers = {name: answer(request.questions[name], (own / own.sum()).tolist()) for name, own in weights.items()}
        future: Future[Response] = Future()
        future.set_result(Response(model="simulated", answers=answers, usage=Usage(input_tokens=0)))
        return future


def command_seconds(*arguments: object) -> str:
    return figure(timed(subprocess.run, [*ONELOOK, *map(str, arguments)], check=True, capture_output=True)[0])


def time_sheet(rows: int) -> list[object]:
    engine: Any = Overconfident(rows)
    with tempfile.TemporaryDirectory() as name:
        source, sheet, out = (Path(name, file) for file in ("in.jsonl", "answers.csv", "calibration.json"))
        source.write_text("".join(map(engine.line, range(rows))))
        onelook.batch(engine, source, sheet)
        rerun = figure(timed(onelook.batch, engine, source, sheet)[0])
        times = command_seconds("eval", sheet, "--target", 0.98), command_seconds("calibrate", sheet, "--out", out)
        fitted = json.loads(out.read_bytes())["temperatures"]
    return [f"{rows:,}", *times, rerun, ", ".join(f"{value:.2f}" for value in fitted.values())]


def threshold_misses() -> Iterator[list[object]]:
    """Probabilities are uniform, and the chance of being right rises in a line from `lowest` to `highest`."""
    for labels, target, lowest, highest in ((500, 0.9, 0.899, 0.899), (500, 0.9, 0.6, 1), (5000, 0.98, 0.92, 1)):
        random, found = np.random.default_rng(0), []
        for _ in range(DATA_SETS):
            probabilities = random.random(labels)
            right = random.random(labels) < lowest + (highest - lowest) * probabilities
            if (threshold := find_threshold(probabilities, right, target).threshold) is not None:
                found.append(lowest + (highest - lowest) * (1 + threshold) / 2)  # the true accuracy above it
        shares = (f"{count / DATA_SETS:.1%}" for count in (len(found), sum(accuracy < target for accuracy in found)))
        yield [f"{labels:,}", f"{lowest:.1%} to {highest:.1%}", f"{target:.0%}", *shares]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rows", type=positive, nargs="+", default=[2_000, 20_000])
    rows = parser.parse_args().rows
    head = ["Rows", "`eval --target`, s", "`calibrate`, s", "A rerun that asks nothing, s", "Fitted temperatures"]
    print_table(head, map(time_sheet, rows))
    print_table(["Labels", "Chance of being right", "Target", "Finds a threshold", "It misses"], threshold_misses())


if __name__ == "__main__":
    main()
