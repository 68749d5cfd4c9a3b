"""How often answers are right, and how well their probabilities say so."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import onelook
from onelook.batches.items import Failure
from onelook.batches.labels import outcome_names
from onelook.batches.run import PathName
from onelook.measure import metrics
from onelook.measure.dataset import Examples
from onelook.measure.examples import load_examples
from onelook.measure.metrics import Accuracy, Bin, Flags, Floats, accuracy_of
from onelook.measure.recalibration import recalibrated
from onelook.measure.threshold import Threshold, check_target, find_threshold
from onelook.protocol.answers import NoulAnswer
from onelook.protocol.calibration import Calibration
from onelook.protocol.outcomes import Outcome, likeliest, outcomes

THRESHOLDS = (0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999)
MISTAKES = 10


@dataclass(slots=True)
class ScoredAnswer:
    """One labelled question. `probability` is that of `answer`, the likeliest outcome."""

    line: int
    id: Any
    question: str
    answer: Outcome
    expected: tuple[Outcome, ...]
    probability: float
    confidence: float

    @property
    def right(self) -> bool:
        return self.answer in self.expected


@dataclass(frozen=True)
class OperatingPoint:
    """What acting only on answers at or above the threshold would give. `accuracy` is None if there are none."""

    threshold: float
    coverage: float
    accuracy: Accuracy | None


@dataclass(frozen=True)
class Evaluation:
    lines: int
    failed_lines: int
    accuracy: Accuracy
    calibration_error: float
    brier_score: float
    reliability: list[Bin]
    by_confidence: list[OperatingPoint]
    by_probability: list[OperatingPoint]
    by_question: dict[str, Accuracy]
    confusion: dict[str, dict[str, dict[str, int]]]
    """Counts by question id, then by the label, then by the answer."""
    thresholds: dict[str, Threshold]
    """Each question id's threshold, if there is a target."""
    mistakes: list[ScoredAnswer]
    failures: list[Failure]
    notes: list[str]


def evaluate(
    labels: PathName,
    answers: PathName | None = None,
    *,
    engine: onelook.Engine | onelook.Client | None = None,
    target: float | None = None,
    calibration: PathName | Calibration | None = None,
    mistakes: int = MISTAKES,
    allowed: Sequence[PathName] = (),
) -> Evaluation:
    """What `onelook eval` does. `labels` is a sheet, or a file of requests with their `answers` or an `engine`."""
    if target is not None:
        check_target(target)
    found = load_examples(labels, answers, engine, allowed)
    return score(found if calibration is None else recalibrated(found, calibration), target, mistakes)


def score(found: Examples, target: float | None = None, mistakes: int = MISTAKES) -> Evaluation:
    found.check_labelled()
    scored, keys, confusion = [], [], defaultdict[str, Counter[tuple[str, str]]](Counter)
    orders: dict[str, dict[str, None]] = defaultdict(dict)
    for key, each, names, cell in _scored_answers(found):
        scored.append(each)
        keys.append(key)
        confusion[each.question][cell] += 1
        orders[each.question] |= dict.fromkeys(names)
    right = np.array([each.right for each in scored])
    probabilities = np.array([each.probability for each in scored])
    groups = defaultdict(list)
    for index, each in enumerate(scored):
        groups[each.question].append(index)
    thresholds = {}
    if target is not None:
        for name, own in groups.items():
            distinct = list({keys[index]: index for index in own}.values())  # a repeated request is no new evidence
            thresholds[name] = find_threshold(probabilities[distinct], right[distinct], target)
    return Evaluation(
        lines=found.count,
        failed_lines=len(found.failures),
        accuracy=accuracy_of(right),
        calibration_error=metrics.calibration_error(probabilities, right),
        brier_score=metrics.brier_score(probabilities, right),
        reliability=metrics.reliability(probabilities, right),
        by_confidence=_operating_points(np.array([each.confidence for each in scored]), right),
        by_probability=_operating_points(probabilities, right),
        by_question={name: accuracy_of(right[own]) for name, own in groups.items()},
        confusion={name: _nested(counts, list(orders[name])) for name, counts in confusion.items()},
        thresholds=thresholds,
        mistakes=heapq.nlargest(mistakes, (each for each in scored if not each.right), lambda each: each.confidence),
        failures=found.failures,
        notes=found.notes,
    )


def _scored_answers(found: Examples) -> Iterator[tuple[str, ScoredAnswer, list[str], tuple[str, str]]]:
    """Yields each labelled answer with its request's key, its outcomes' names and its cell in the confusion table."""
    for example in found.examples:
        for name, label in example.labels.items():
            answer, question = example.answers[name], example.questions[name]
            (outcome, probability), possible, names = likeliest(answer), outcomes(question), outcome_names(question)
            # A noul has no confidence of its own, so it gets that of a choice between two options.
            confidence = 2 * probability - 1 if isinstance(answer, NoulAnswer) else answer.confidence
            expected, given = tuple(possible[position] for position in label), possible.index(outcome)
            each = ScoredAnswer(example.line, example.id, name, outcome, expected, probability, confidence)
            yield example.key, each, names, (names[given if given in label else label[0]], names[given])


def _operating_points(values: Floats, right: Flags) -> list[OperatingPoint]:
    kept = [right[values >= threshold] for threshold in THRESHOLDS]
    return [
        OperatingPoint(threshold, len(own) / len(right), accuracy_of(own) if len(own) else None)
        for threshold, own in zip(THRESHOLDS, kept, strict=True)
    ]


def _nested(counts: Counter[tuple[str, str]], order: list[str]) -> dict[str, dict[str, int]]:
    """Each outcome that occurs has a row, in the order of the question's options. Counts of zero are left out."""
    rank, occurring = {name: index for index, name in enumerate(order)}, {name for cell in counts for name in cell}
    table: dict[str, dict[str, int]] = {name: {} for name in order if name in occurring}
    for label, answer in sorted(counts, key=lambda cell: rank[cell[1]]):
        table[label][answer] = counts[label, answer]
    return table
