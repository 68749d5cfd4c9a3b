"""`onelook demo`."""

import dataclasses
import os
import random
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onelook.cli.options import ModelOptions, with_model_options
from onelook.cli.terminal import printable, say

if TYPE_CHECKING:
    from onelook.demo.screens import Screen
    from onelook.protocol.answers import Response


@with_model_options
def demo(
    options: ModelOptions,
    seed: Annotated[int | None, typer.Option(min=0, help="Draw this screen again.", show_default=False)] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the PNG here, not in a temporary folder.")
    ] = None,
) -> None:
    """Draw a screen and ask the embedded toy model about it, unless --model names another."""
    from onelook.cli.progress import decide_with_progress
    from onelook.demo.questions import TOPICS
    from onelook.demo.screens import Screen
    from onelook.protocol.image import Image
    from onelook.protocol.questions import parse_question
    from onelook.protocol.request import build_request

    screen = Screen.random(random.randrange(10**6) if seed is None else seed)
    path = save or Path(tempfile.mkdtemp(prefix="onelook-")) / f"screen-{screen.seed}.png"
    screen.draw().save(path, "PNG")
    request = build_request(Image(path), {topic.name: parse_question(topic.question()) for topic in TOPICS})
    with dataclasses.replace(options, model=options.model or "demo").load(warm_up=False) as engine, _explaining_delay():
        response = decide_with_progress(engine, request)
    print(f"\nDrew screen {screen.seed} and saved it as {printable(str(path))}\n", flush=True)
    _show(response, screen)
    print(f"\nTry it in the playground:\n  {_command('serve', '--model', 'demo')}")
    overriding = ["--model", "cua-s1"] if os.environ.get("ONELOOK_MODEL") else []
    real = _command("decide", str(path), "--ask", "Is a dialog open?", *overriding)
    print(f"Ask the real model, Cua-S1, about this screen or your own (a 9.5 GB download):\n  {real}")


@contextmanager
def _explaining_delay() -> Iterator[None]:
    """A newcomer's very first answer is by far the slowest, and must not look like a hang."""
    timer = threading.Timer(3, say, ["Still working. A first run also compiles kernels, which can take a minute."])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _show(response: Response, screen: Screen) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from onelook.cli.bars import bar, cost
    from onelook.demo.questions import TOPICS

    console, right = Console(highlight=False), 0
    table = Table("Question", "Answer", "", "Truth", box=None, pad_edge=False)
    for topic in TOPICS:
        (label, probability), truth = topic.likeliest(response.answers[topic.name]), topic.truth(screen)
        right += label == truth
        colour = "green" if label == truth else "red"
        likelihood = Text.assemble((bar(6 * probability, console).ljust(6), colour), f"{probability:5.0%}")
        table.add_row(topic.wordings[0], Text(label, "bold"), likelihood, Text(truth, colour))
    console.print(table)
    console.print(f"\n{right} of {len(TOPICS)} right: {cost(response)}")


def _command(*arguments: str) -> str:
    """A line to paste. After `make demo` the program is not on the PATH, so it is named as it was started."""
    started = [sys.executable, "-m", "onelook"] if sys.argv[0].endswith("__main__.py") else sys.argv[:1]
    program = ["onelook"] if shutil.which("onelook") else started
    return printable((subprocess.list2cmdline if os.name == "nt" else shlex.join)([*program, *arguments]))
