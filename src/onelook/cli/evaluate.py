"""`onelook eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from onelook.batches import IN_FLIGHT
from onelook.cli.batch_options import AnswersFlag, InFlightFlag, LabelsArgument, ModelAccess
from onelook.cli.batch_progress import show_remarks
from onelook.cli.options import AllowFolderFlag, KeyFlag, ModelOptions, OrdersFlag, UrlFlag, with_model_options
from onelook.protocol.errors import OnelookError


def _flag(text: str, metavar: str, **limits: Any) -> Any:
    return typer.Option(help=text, metavar=metavar, show_default=False, **limits)


@with_model_options
def evaluate(
    options: ModelOptions,
    labels: LabelsArgument,
    answers: AnswersFlag = None,
    target: Annotated[
        float | None, _flag("Find each question's threshold for this accuracy, such as 0.98.", "SHARE")
    ] = None,
    min_accuracy: Annotated[float | None, _flag("Fail if the accuracy is below this.", "SHARE", min=0, max=1)] = None,
    against: Annotated[
        Path | None, _flag("Compare with the output of another batch. No labels needed.", "OTHER")
    ] = None,
    plot: Annotated[Path | None, _flag("Save the plots as a picture.", "FILE.png")] = None,
    mistakes: Annotated[int, typer.Option(min=0, help="How many mistakes and changed answers to list.")] = 10,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as one JSON object.")] = False,
    orders: OrdersFlag = None,
    allow_folder: AllowFolderFlag = None,
    url: UrlFlag = None,
    api_key: KeyFlag = None,
    in_flight: InFlightFlag = IN_FLIGHT,
) -> None:
    """Measure accuracy and calibration on your labels, and find the probability that is safe to act on."""
    from onelook.cli.evaluation_report import show_comparison, show_evaluation
    from onelook.measure.comparison import compare_examples, read_other
    from onelook.measure.evaluation import score
    from onelook.measure.plot import check_plot, save_plot
    from onelook.measure.threshold import check_target

    if plot:
        check_plot(plot)
    if target is not None:
        check_target(target)
    other = against and read_other(against, labels, allow_folder or [])
    access = ModelAccess(options, url, api_key, orders, in_flight)
    found = access.examples(labels, answers, allow_folder or [], unlabelled_too=other is not None)
    needs_labels = not other or plot or target is not None or min_accuracy is not None
    evaluation = score(found, target, mistakes) if needs_labels or found.labelled() else None
    comparison = compare_examples(found, other) if other else None
    show_remarks(found.notes, found.failures)
    if as_json:
        figures = (asdict(evaluation) if evaluation else {}) | (
            {"comparison": asdict(comparison)} if comparison else {}
        )
        print(json.dumps(figures, indent=2))
    else:
        if evaluation:
            show_evaluation(evaluation, found)
        if comparison:
            show_comparison(comparison, found, str(against), mistakes)
    if evaluation and plot:
        save_plot(evaluation, plot)
    found.check_complete()
    if evaluation and min_accuracy is not None and not evaluation.accuracy.value >= min_accuracy:
        raise OnelookError(f"the accuracy, {evaluation.accuracy.value:.2%}, is below --min-accuracy {min_accuracy:g}")
