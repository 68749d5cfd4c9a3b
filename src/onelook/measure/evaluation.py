"""Accuracy and calibration of a set of verdicts."""

import heapq
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

from onelook.measure.labels import Verdict

BINS = 10
THRESHOLDS = (0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999)
_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Accuracy:
    """`low` and `high` bound Wilson's 95% interval, which stays honest near 100% and on few answers."""

    count: int
    right: int
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Bin:
    """The answers whose probability is above `above` and at most `up_to`. `probability` is their mean."""

    above: float
    up_to: float
    probability: float
    accuracy: Accuracy


@dataclass(frozen=True)
class Cut:
    """What acting only on answers at or above the threshold would give. No accuracy where there are none."""

    threshold: float
    coverage: float
    accuracy: Accuracy | None


@dataclass(frozen=True)
class Evaluation:
    accuracy: Accuracy
    calibration_error: float
    """The gap between probability and accuracy in each bin, weighted by the bin's share of the answers."""
    brier_score: float
    reliability: list[Bin]
    by_confidence: list[Cut]
    by_probability: list[Cut]
    by_question: dict[str, Accuracy]
    mistakes: list[Verdict]


def evaluate(verdicts: Sequence[Verdict], mistakes: int) -> Evaluation:
    """There must be at least one verdict."""
    bins, total = _bins(verdicts), len(verdicts)
    by_question = defaultdict(list)
    for verdict in verdicts:
        by_question[verdict.question].append(verdict)
    return Evaluation(
        accuracy=accuracy(verdicts),
        calibration_error=sum(abs(b.probability - b.accuracy.value) * b.accuracy.count for b in bins) / total,
        brier_score=fmean((verdict.probability - verdict.right) ** 2 for verdict in verdicts),
        reliability=bins,
        by_confidence=[_cut(t, (v for v in verdicts if v.confidence >= t), total) for t in THRESHOLDS],
        by_probability=[_cut(t, (v for v in verdicts if v.probability >= t), total) for t in THRESHOLDS],
        by_question={name: accuracy(own) for name, own in by_question.items()},
        mistakes=heapq.nlargest(mistakes, (v for v in verdicts if not v.right), key=lambda v: v.confidence),
    )


def accuracy(verdicts: Sequence[Verdict]) -> Accuracy:
    count, right = len(verdicts), sum(verdict.right for verdict in verdicts)
    middle = (right + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    value = right / count
    return Accuracy(count, right, value, min(value, max(0, middle - half)), max(value, min(1, middle + half)))


def _bins(verdicts: Sequence[Verdict]) -> list[Bin]:
    edges, groups = [index / BINS for index in range(1, BINS)], defaultdict(list)
    for verdict in verdicts:
        groups[bisect_left(edges, verdict.probability)].append(verdict)
    return [
        Bin(index / BINS, (index + 1) / BINS, fmean(verdict.probability for verdict in own), accuracy(own))
        for index, own in sorted(groups.items())
    ]


def _cut(threshold: float, verdicts: Iterable[Verdict], total: int) -> Cut:
    kept = list(verdicts)
    return Cut(threshold, len(kept) / total, accuracy(kept) if kept else None)
