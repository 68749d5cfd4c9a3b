"""`onelook calibrate`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from onelook.batches import IN_FLIGHT
from onelook.cli.batch_options import AnswersFlag, InFlightFlag, LabelsArgument, ModelAccess
from onelook.cli.batch_progress import show_remarks
from onelook.cli.options import AllowFolderFlag, KeyFlag, ModelOptions, OrdersFlag, UrlFlag, with_model_options
from onelook.cli.terminal import printable, say


@with_model_options
def calibrate(
    options: ModelOptions,
    labels: LabelsArgument,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write it.")] = Path("calibration.json"),
    answers: AnswersFlag = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as one JSON object.")] = False,
    orders: OrdersFlag = None,
    allow_folder: AllowFolderFlag = None,
    url: UrlFlag = None,
    api_key: KeyFlag = None,
    in_flight: InFlightFlag = IN_FLIGHT,
) -> None:
    """Fit temperatures and option biases to your labels, so that a probability says how often an answer is right."""
    from onelook.cli.evaluation_report import show_calibration
    from onelook.measure.calibration import check_optimiser, check_output, fit_calibration

    check_optimiser()
    check_output(out)
    access = ModelAccess(options, url, api_key, orders, in_flight)
    found = access.examples(labels, answers, allow_folder or [], unlabelled_too=False)
    fit = fit_calibration(found)
    fit.save(out)
    show_remarks(found.notes, found.failures)
    if as_json:
        calibration = fit.calibration.model_dump(mode="json", exclude_none=True)
        print(json.dumps(asdict(fit) | {"calibration": calibration}, indent=2))
    else:
        show_calibration(fit)
    if any(each.kept for each in (*fit.temperatures, *fit.biases)):
        say(printable(f"Wrote {out}. Use it with --calibration {out}"))
    else:
        say(printable(f"No parameter helped, so {out} leaves these answers as they are."))
    found.check_complete()
