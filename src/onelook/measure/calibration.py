"""`calibrate`: from labelled answers to a calibration file, with its figures before and after."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import onelook
from onelook.batches.files import check_folder, replacing
from onelook.batches.items import Failure
from onelook.batches.run import PathName
from onelook.measure import metrics
from onelook.measure.cross_validation import FEWEST_SCREENSHOTS, Candidate, TypeFit, group_by_type
from onelook.measure.dataset import Examples
from onelook.measure.examples import load_examples
from onelook.measure.extras import import_extra
from onelook.measure.recalibration import fitted_model
from onelook.measure.scaling import AnswerScores
from onelook.protocol.calibration import Calibration, FittedModel, QuestionBiases, question_key
from onelook.protocol.errors import SetupError
from onelook.protocol.questions import Question, parse_question


@dataclass(frozen=True)
class Scores:
    log_loss: float
    brier_score: float
    calibration_error: float
    accuracy: float


@dataclass(frozen=True)
class CalibrationFit:
    """`after` is cross-validated: each answer is scored by parameters that were fitted without its screenshot."""

    calibration: Calibration
    labels: int
    screenshots: int
    before: Scores
    after: Scores
    temperatures: list[Candidate]
    biases: list[Candidate]
    failures: list[Failure]
    notes: list[str]

    def save(self, path: PathName) -> None:
        check_output(Path(path))
        fields = self.calibration.model_dump(mode="json", exclude_none=True)
        with replacing(Path(path)) as file:
            file.write(json.dumps(fields, indent=2, ensure_ascii=False).encode() + b"\n")


def calibrate(
    labels: PathName,
    answers: PathName | None = None,
    *,
    engine: onelook.Engine | onelook.Client | None = None,
    allowed: Sequence[PathName] = (),
) -> CalibrationFit:
    """What `onelook calibrate` does, short of saving. The arguments are those of `evaluate`."""
    check_optimiser()
    return fit_calibration(load_examples(labels, answers, engine, allowed))


def check_optimiser() -> None:
    import_extra("scipy.optimize", "eval", "calibrating")


def check_output(path: Path) -> None:
    """Only an earlier calibration is replaced, so a slip such as `--out questions.json` destroys nothing."""
    check_folder(path)
    if not (path.exists() and path.stat().st_size):
        return
    try:
        is_calibration = "temperatures" in dict(json.loads(path.read_bytes()))
    except ValueError, TypeError:
        is_calibration = False
    if not is_calibration:
        raise SetupError(f"{path} is not a calibration, so it is left as it is: name another file")


def fit_calibration(found: Examples) -> CalibrationFit:
    found.check_labelled()
    name, fingerprint, earlier = fitted_model(found)
    subjects = sorted({example.subject for example in found.labelled()})
    if len(subjects) < FEWEST_SCREENSHOTS:
        raise SetupError(
            f"calibrating needs labels on at least {FEWEST_SCREENSHOTS} different screenshots or texts, and a "
            f"hundred or more serve better: {found.path} has {len(subjects)}"
        )
    # A subject is a hash, so dealing the sorted subjects out to the folds is random, and the same for any row order.
    numbers = {subject: number for number, subject in enumerate(subjects)}
    fits = {kind: TypeFit(asked, numbers) for kind, asked in group_by_type(found).items()}
    return CalibrationFit(
        calibration=_compose(earlier, fits, FittedModel(name=name, fingerprint=fingerprint)),
        labels=sum(len(fit.subjects) for fit in fits.values()),
        screenshots=len(subjects),
        before=_scores([fit.before for fit in fits.values()]),
        after=_scores([fit.after for fit in fits.values()]),
        temperatures=[Candidate(kind, len(fit.subjects), fit.has_temperature) for kind, fit in fits.items()],
        biases=[candidate for fit in fits.values() for candidate in fit.bias_candidates()],
        failures=found.failures,
        notes=found.notes,
    )


def _compose(earlier: Calibration, fits: dict[str, TypeFit], model: FittedModel) -> Calibration:
    """The answers had been through `earlier`, which the new file will replace. So it must do the work of both."""
    factors = {kind: fit.parameters.temperature for kind, fit in fits.items() if fit.has_temperature}
    temperatures = dict.fromkeys(factors, 1.0) | earlier.temperatures
    totals: dict[str, tuple[Question, dict[str, float]]] = {}
    for each in earlier.biases:
        question = parse_question(each.question)
        scaled = {option: bias / factors.get(question.type, 1) for option, bias in each.biases.items()}
        totals[question_key(question)] = question, scaled
    for question, biases in (pair for fit in fits.values() for pair in fit.biases()):
        _, before = totals.get(question_key(question), (question, {}))
        totals[question_key(question)] = question, {key: bias + before.get(key, 0) for key, bias in biases.items()}
    return Calibration(
        model=model,
        temperatures={
            key: _five_digits(value * factors.get(key.partition(":")[0], 1)) for key, value in temperatures.items()
        },
        biases=[
            QuestionBiases(
                question=question.model_dump(exclude_none=True), biases={k: _five_digits(v) for k, v in own.items()}
            )
            for question, own in totals.values()
        ],
    )


def _five_digits(value: float) -> float:
    return float(f"{value:.5g}")


def _scores(parts: list[AnswerScores]) -> Scores:
    losses, top, right = map(np.concatenate, zip(*parts, strict=True))
    return Scores(
        log_loss=float(losses.mean()),
        brier_score=metrics.brier_score(top, right > 0),
        calibration_error=metrics.calibration_error(top, right > 0),
        accuracy=float(right.mean()),
    )
