"""Accuracy and calibration, from each answer's probability and whether it was right."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

BINS = 10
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


def accuracy(right: int, count: int) -> Accuracy:
    middle = (right + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    value = right / count
    return Accuracy(count, right, value, min(value, max(0, middle - half)), max(value, min(1, middle + half)))


def accuracy_of(right: Flags) -> Accuracy:
    return accuracy(int(right.sum()), len(right))


def reliability(probabilities: Floats, right: Flags) -> list[Bin]:
    bins = np.searchsorted(np.arange(1, BINS) / BINS, probabilities)
    return [
        Bin(index / BINS, (index + 1) / BINS, float(probabilities[own].mean()), accuracy_of(right[own]))
        for index in range(BINS)
        if (own := bins == index).any()
    ]


def calibration_error(probabilities: Floats, right: Flags) -> float:
    """The gap between probability and accuracy in each bin, weighted by the bin's share of the answers."""
    bins = reliability(probabilities, right)
    return sum(abs(each.probability - each.accuracy.value) * each.accuracy.count for each in bins) / len(right)


def brier_score(probabilities: Floats, right: Flags) -> float:
    return float(np.mean((probabilities - right) ** 2))
