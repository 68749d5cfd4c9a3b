"""`onelook batch`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onelook.batches import IN_FLIGHT
from onelook.cli.batch_options import InFlightFlag, ModelAccess
from onelook.cli.batch_progress import showing_progress
from onelook.cli.options import AllowFolderFlag, KeyFlag, ModelOptions, OrdersFlag, UrlFlag, with_model_options
from onelook.cli.request_files import questions_from_flags
from onelook.cli.terminal import printable, say
from onelook.protocol.errors import OnelookError, SetupError

if TYPE_CHECKING:
    from onelook.batches.screenshots import Questions


def _flag(text: str, metavar: str = "TEXT") -> Any:
    return typer.Option(help=text, metavar=metavar, rich_help_panel="Questions about screenshots", show_default=False)


@with_model_options
def batch(
    options: ModelOptions,
    sources: Annotated[
        list[Path],
        typer.Argument(metavar="FOLDER|IMAGE...|IN.jsonl", help="Screenshots, or one /v1/systemone body a line."),
    ],
    output: Annotated[Path, typer.Argument(metavar="OUT.csv|OUT.jsonl", help="A sheet, or one answer a line.")],
    questions: Annotated[Path | None, _flag("The `questions` object of a request.", "FILE.json")] = None,
    ask: Annotated[list[str] | None, _flag("A goal or question. Repeat it for more. Alone: yes or no.")] = None,
    option: Annotated[list[str] | None, _flag("An option to choose among. Repeat it.")] = None,
    level: Annotated[list[str] | None, _flag("A level of a score, lowest first. Repeat it.")] = None,
    orders: OrdersFlag = None,
    allow_folder: AllowFolderFlag = None,
    url: UrlFlag = None,
    api_key: KeyFlag = None,
    in_flight: InFlightFlag = IN_FLIGHT,
) -> None:
    """Answer a folder of screenshots or a file of requests. A rerun asks only what is new, changed or unfinished."""
    from onelook.batches.run import BatchRun

    asked = _questions(questions, ask or [], option or [], level or [])
    with (
        showing_progress() as callbacks,
        BatchRun(sources, output, asked, allow_folder or [], callbacks) as prepared,
        ModelAccess(options, url, api_key, orders, in_flight).open() as engine,
    ):
        result = prepared.run(engine, orders, in_flight)
    noun = ("line" if asked is None else "screenshot") + "s" * (result.count > 1)
    if failed := len(result.failures):
        raise OnelookError(
            f"{failed:,} of {result.count:,} {noun} failed: see their `error` in {prepared.answers_path}"
        )
    say(printable(f"{result.count:,} {noun} {'are' if result.count > 1 else 'is'} answered in {output}."))


def _questions(file: Path | None, asks: list[str], options: list[str], levels: list[str]) -> Questions | None:
    from onelook.batches.screenshots import read_questions

    if not (asks or options or levels):
        return read_questions(file) if file else None
    if file:
        raise SetupError("give --questions or --ask, but not both")
    # An id comes from the words, not from the place, so that a column's labels never pass to another question.
    named: dict[str, Any] = {}
    for question in questions_from_flags(asks, options, levels).values():
        name = "_".join(re.findall(r"\w+", question["instructions"].casefold())) or "answer"
        if named.setdefault(name, question) is not question:
            raise SetupError(f"two questions would share the id {name}: name them yourself, with --questions")
    return named
