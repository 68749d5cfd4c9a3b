"""`onelook batch`."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onelook.cli.many import IN_FLIGHT, Faults, InFlightFlag, KeyFlag, UrlFlag, open_target, showing_progress
from onelook.cli.options import ModelOptions, with_model_options
from onelook.cli.terminal import say
from onelook.protocol.errors import OnelookError

if TYPE_CHECKING:
    from onelook.batch.output import AnswerFile


@with_model_options
def batch(
    options: ModelOptions,
    source: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="One /v1/systemone body a line.")],
    destination: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="One answer a line, in the same order.")],
    url: UrlFlag = None,
    api_key: KeyFlag = None,
    in_flight: InFlightFlag = IN_FLIGHT,
) -> None:
    """Answer a file of requests. After an interruption, the same command goes on where it stopped."""
    from onelook.batch.lines import RequestFile
    from onelook.batch.output import AnswerFile
    from onelook.batch.window import answer_lines

    requests, faults = RequestFile(source), Faults()
    answers = AnswerFile(destination, requests)
    with answers.locked():
        done = _check_earlier_work(answers, requests.count, faults)
        with (
            open_target(options, url, api_key) as target,
            answers.appending(target.model) as writer,
            closing(answer_lines(answers.rest, target.submit, in_flight)) as results,
            showing_progress("Answering", done, requests.count) as advance,
        ):
            if done:
                say(f"{destination} already has {done:,} of {requests.count:,} lines.")
            for line, result in results:
                writer.write(line, result)
                if isinstance(result, Exception):
                    faults.add(line, result)
                advance()
    if faults.count:
        raise OnelookError(f"{faults.count:,} of {requests.count:,} lines failed: see their `error` in {destination}")
    say(f"{requests.count:,} line{'s are' if requests.count > 1 else ' is'} answered in {destination}.")


def _check_earlier_work(answers: "AnswerFile", total: int, faults: Faults) -> int:
    """How many lines are done. Their failures count again, so that the status is that of the whole file."""
    done = 0
    with showing_progress("Checking", 0, total) as advance:
        for line, result in answers.recorded():
            done += 1
            if isinstance(result, Exception):
                faults.add(line, result)
            advance()
    return done
