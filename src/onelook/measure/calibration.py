"""Fitting a calibration to labelled answers, and keeping only the parameters that help on held-out screenshots."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from onelook.batches.files import check_folder, replacing
from onelook.batches.items import Failure
from onelook.batches.labels import Label
from onelook.batches.run import PathName
from onelook.measure import metrics
from onelook.measure.dataset import Examples
from onelook.measure.examples import load_examples
from onelook.measure.extras import import_extra
from onelook.measure.metrics import Flags, Floats
from onelook.measure.recalibration import fitted_model, probabilities
from onelook.measure.scaling import LabelledLogits, Parameters
from onelook.protocol.calibration import Calibration, FittedModel, QuestionBiases, option_keys, question_key
from onelook.protocol.errors import SetupError
from onelook.protocol.questions import Question, parse_question

if TYPE_CHECKING:
    from onelook.client import Client
    from onelook.engine.engine import Engine

FOLDS = 5
FEWEST_SCREENSHOTS = 2 * FOLDS
LABELS_PER_OPTION = 15
"""A question gets biases only with this many labels for each of its options."""
_SMALLEST_GAIN = 0.001
"""A parameter must lower the held-out log loss by this much, and by more than the gain's standard error."""


@dataclass(frozen=True)
class Scores:
    log_loss: float
    brier_score: float
    calibration_error: float
    accuracy: float


@dataclass(frozen=True)
class Candidate:
    """A type's temperature or a question's biases, and whether the labels supported it."""

    name: str
    labels: int
    kept: bool
    labels_needed: int = 0
    """If there are fewer labels than this, it was not tried."""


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
    engine: "Engine | Client | None" = None,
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
    except (ValueError, TypeError):
        is_calibration = False
    if not is_calibration:
        raise SetupError(f"{path} is not a calibration, so it is left as it is: name another file")


@dataclass
class _Asked:
    """The labelled answers to one question, with its options in the order in which they first came."""

    id: str
    question: Question
    probabilities: list[list[float]] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    subjects: list[str] = field(default_factory=list)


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
    fits = {kind: _TypeFit(asked, numbers) for kind, asked in _by_type(found).items()}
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


def _by_type(found: Examples) -> dict[str, list[_Asked]]:
    """Questions are told apart by their words, as the calibration will tell them apart."""
    groups: dict[str, _Asked] = {}
    known: dict[int, tuple[_Asked, list[int]]] = {}  # by question object, which the rows of a sheet share
    for example in found.examples:
        for name, label in example.labels.items():
            question = example.questions[name]
            if id(question) not in known:
                asked = groups.setdefault(question_key(question), _Asked(name, question))
                known[id(question)] = asked, [*map(option_keys(question).index, option_keys(asked.question))]
            (asked, order), given = known[id(question)], probabilities(example.answers[name])
            asked.probabilities.append([given[position] for position in order])
            asked.labels.append(tuple(map(order.index, label)))
            asked.subjects.append(example.subject)
    by_type: dict[str, list[_Asked]] = defaultdict(list)
    for asked in groups.values():
        by_type[asked.question.type].append(asked)
    return by_type


class _TypeFit:
    """The temperature of one type of question, and the biases of the questions of that type."""

    def __init__(self, questions: list[_Asked], subject_numbers: dict[str, int]) -> None:
        self.questions = questions
        self.subjects = np.array([subject_numbers[subject] for asked in questions for subject in asked.subjects])
        self._option_counts = np.array([len(option_keys(asked.question)) for asked in questions])
        label_counts = np.array([len(asked.labels) for asked in questions])
        self._bias_starts = np.cumsum(self._option_counts) - self._option_counts
        ranges = zip(self._bias_starts, self._option_counts, label_counts, strict=True)
        self._data = LabelledLogits(
            [row for asked in questions for row in asked.probabilities],
            [label for asked in questions for label in asked.labels],
            np.concatenate([np.tile(np.arange(start, start + options), labels) for start, options, labels in ranges]),
        )
        self._trials: dict[tuple[bool, bytes], tuple[Parameters, Floats]] = {}
        self._choose(label_counts >= LABELS_PER_OPTION * self._option_counts, label_counts)

    def _choose(self, eligible: Flags, label_counts: np.ndarray) -> None:
        """Each question's biases must beat a temperature alone. The temperature must then beat the biases alone."""
        none, ends = np.zeros_like(eligible), np.cumsum(label_counts)
        self.before, self.has_biases = self._try(False, none)[1], none.copy()
        scaled, biased = self._try(True, none)[1], self._try(True, eligible)[1]
        for index in np.flatnonzero(eligible):
            rows = slice(ends[index] - label_counts[index], ends[index])
            self.has_biases[index] = self._helps(scaled, biased, rows) and self._helps(self.before, biased, rows)
        self.has_temperature = self._helps(self._try(False, self.has_biases)[1], self._try(True, self.has_biases)[1])
        self.parameters, self.after = self._try(self.has_temperature, self.has_biases)

    def _try(self, temperature: bool, biased: Flags) -> tuple[Parameters, Floats]:
        """The parameters that fit all the labels, and each answer's outcomes under those of the other folds."""
        if (trial := (temperature, biased.tobytes())) not in self._trials:
            free, folds = np.repeat(biased, self._option_counts), self.subjects % FOLDS
            whole = self._data.fit(np.ones(len(folds), bool), temperature, free)
            held_out = np.empty((3, len(folds)))
            for fold in range(FOLDS):
                parameters = self._data.fit(folds != fold, temperature, free, start=whole)
                held_out[:, folds == fold] = self._data.outcomes(parameters)[:, folds == fold]
            self._trials[trial] = whole, held_out
        return self._trials[trial]

    def _helps(self, without: Floats, with_it: Floats, rows: slice = slice(None)) -> bool:
        """Answers about one screenshot are not independent, so the standard error is over screenshots."""
        gains, subjects = (without - with_it)[0, rows], self.subjects[rows]
        residuals = np.bincount(subjects, gains - gains.mean())
        error = np.sqrt((residuals**2).sum()) / len(gains)
        return bool(len(np.unique(subjects)) >= FEWEST_SCREENSHOTS and gains.mean() > max(_SMALLEST_GAIN, error))

    def bias_candidates(self) -> list[Candidate]:
        return [
            Candidate(asked.id, len(asked.labels), bool(kept), int(LABELS_PER_OPTION * options))
            for asked, kept, options in zip(self.questions, self.has_biases, self._option_counts, strict=True)
        ]

    def biases(self) -> list[tuple[Question, dict[str, float]]]:
        return [
            (asked.question, dict(zip(option_keys(asked.question), self.parameters.biases[start:], strict=False)))
            for asked, start, kept in zip(self.questions, self._bias_starts, self.has_biases, strict=True)
            if kept
        ]


def _compose(earlier: Calibration, fits: dict[str, _TypeFit], model: FittedModel) -> Calibration:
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
            key: _short(value * factors.get(key.partition(":")[0], 1)) for key, value in temperatures.items()
        },
        biases=[
            QuestionBiases(
                question=question.model_dump(exclude_none=True), biases={k: _short(v) for k, v in own.items()}
            )
            for question, own in totals.values()
        ],
    )


def _short(value: float) -> float:
    return float(f"{value:.5g}")


def _scores(parts: list[Floats]) -> Scores:
    losses, top, right = np.concatenate(parts, axis=1)
    return Scores(
        log_loss=float(losses.mean()),
        brier_score=metrics.brier_score(top, right > 0),
        calibration_error=metrics.calibration_error(top, right > 0),
        accuracy=float(right.mean()),
    )
