"""`onelook eval`."""

import json
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onelook.cli.many import IN_FLIGHT, Faults, InFlightFlag, KeyFlag, UrlFlag, open_target, showing_progress
from onelook.cli.options import ModelOptions, with_model_options
from onelook.protocol.errors import OnelookError, RequestError, SetupError

if TYPE_CHECKING:
    from onelook.batch.lines import Line, RequestFile
    from onelook.batch.window import Result
    from onelook.measure.labels import Verdict


@with_model_options
def evaluate(
    options: ModelOptions,
    source: Annotated[Path, typer.Argument(metavar="LABELLED.jsonl", help="Batch lines with `expected` answers.")],
    answers: Annotated[
        Path | None, typer.Option(metavar="OUT.jsonl", help="Score what `onelook batch` wrote; load no model.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE.png", help="Save the plots as a picture.")] = None,
    mistakes: Annotated[int, typer.Option(min=0, help="How many of the most confident mistakes to list.")] = 10,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as one JSON object.")] = False,
    url: UrlFlag = None,
    api_key: KeyFlag = None,
    in_flight: InFlightFlag = IN_FLIGHT,
) -> None:
    """Measure accuracy and calibration on labelled requests, to find the confidence that is safe to act on."""
    from onelook.batch.lines import RequestFile
    from onelook.batch.window import answer_lines
    from onelook.cli.evaluation_report import show_evaluation
    from onelook.measure import evaluation
    from onelook.measure.plot import save_plot

    if plot:
        _check_plot(plot)
    if answers and (url or options != ModelOptions()):
        raise SetupError("with --answers no model is asked, so --url and the model options cannot apply")
    requests, faults = RequestFile(source), Faults()
    if all(line.expected is None for line in requests):
        raise SetupError(f'no line of {source} has labels, such as "expected": {{"QUESTION_ID": "OPTION"}}')
    if answers:
        verdicts = _judge(_recorded(answers, requests), requests.count, faults)
    else:
        with (
            open_target(options, url, api_key) as target,
            closing(answer_lines(map(_checked, requests), target.submit, in_flight)) as results,
        ):
            verdicts = _judge(results, requests.count, faults)
    if not verdicts:
        raise OnelookError(f"no labelled question of {source} was answered")
    found = evaluation.evaluate(verdicts, mistakes)
    if as_json:
        print(json.dumps({"lines": requests.count, "failed_lines": faults.count} | asdict(found), indent=2))
    else:
        show_evaluation(found)
    if plot:
        save_plot(found, plot)
    if faults.count:
        raise OnelookError(f"{faults.count:,} of {requests.count:,} lines failed, and are in none of the figures")


def _check_plot(path: Path) -> None:
    """Before the work, which may take hours."""
    if path.suffix.lower() != ".png":
        raise SetupError("--plot writes a PNG, so its name must end in .png")
    if not path.parent.is_dir():
        raise SetupError(f"the folder {path.parent} does not exist")


def _recorded(path: Path, requests: "RequestFile") -> Iterator[tuple["Line", "Result"]]:
    from onelook.batch.output import AnswerFile

    if not path.exists():
        raise SetupError(f"{path} does not exist: `onelook batch {requests.path} {path}` writes it")
    answers = AnswerFile(path, requests)
    yield from answers.recorded()
    if missing := next(answers.rest, None):
        raise SetupError(f"{path} stops before line {missing.number}: run `onelook batch` again to finish it")


def _checked(line: "Line") -> "Line":
    """A line whose labels are wrong fails before the model spends time on it."""
    from onelook.measure.labels import read_labels

    try:
        if not isinstance(line.request, RequestError):
            read_labels(line.expected, line.request.questions)
    except RequestError as error:
        return replace(line, request=error)
    return line


def _judge(results: Iterable[tuple["Line", "Result"]], total: int, faults: Faults) -> list["Verdict"]:
    from onelook.measure.labels import judge, read_labels

    verdicts = []
    with showing_progress("Evaluating", 0, total) as advance:
        for line, result in results:
            request = _checked(line).request
            if isinstance(request, RequestError):
                faults.add(line, request)
            elif isinstance(result, Exception):
                faults.add(line, result)
            else:
                verdicts += judge(line.number, line.id, read_labels(line.expected, request.questions), result)
            advance()
    return verdicts
