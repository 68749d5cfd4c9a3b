"""The lowest probability above which answers reach a target accuracy, with 95% confidence.

Trying every threshold and keeping the lowest that looks good would often pick a lucky one. So the thresholds are tested
in an order that is fixed before any label is seen, as in Learn then Test (Angelopoulos et al., 2021). The search starts
at a few sizes, which share the 5% risk evenly. From each it moves down for as long as an exact binomial test passes,
and a search that reaches the next start hands its share of the risk on.
"""

import math
from dataclasses import dataclass
from decimal import ROUND_FLOOR, Decimal
from itertools import pairwise

import numpy as np

from onelook.measure.extras import import_extra
from onelook.measure.metrics import Accuracy, Flags, Floats, accuracy_of
from onelook.protocol.errors import SetupError

RISK = 0.05
_LARGEST_FORECAST = 100
"""The forecast of how many labels are needed gives up at this many times the present number."""


@dataclass(frozen=True)
class Threshold:
    """Act on answers whose probability is at least `threshold`, if there is one. `accuracy` is theirs on the labels."""

    target: float
    labels: int
    threshold: float | None = None
    coverage: float = 0
    accuracy: Accuracy | None = None
    labels_needed: int | None = None
    """Without a threshold: about how many labels like these would give one. None if the answers are too often wrong."""


def check_target(target: float) -> None:
    if not 0 < target < 1:
        raise SetupError(f"the target is a share between 0 and 1, such as 0.98, and {target:g} is not")
    import_extra("scipy.special", "eval", "--target")


def fewest_labels(target: float, risk: float = RISK) -> int:
    """The fewest answers that can show the target, which they do only if all of them are right."""
    return math.ceil(math.log(risk) / math.log(target))


def find_threshold(probabilities: Floats, right: Flags, target: float) -> Threshold:
    order = np.argsort(-probabilities, kind="stable")
    probabilities, right = probabilities[order], right[order]
    ends = np.flatnonzero(np.diff(probabilities, append=-1))  # a threshold cannot separate equal probabilities
    counts, errors = (ends + 1).astype(np.float64), np.cumsum(~right)[ends].astype(np.float64)
    cut = _lowest_passing(counts, errors, target)
    if cut is None:
        return Threshold(target, len(right), labels_needed=_forecast(counts, errors, target))
    kept = int(counts[cut])
    threshold = _shortest_decimal(probabilities[kept - 1], probabilities[kept] if kept < len(right) else 0)
    return Threshold(target, len(right), threshold, kept / len(right), accuracy_of(right[:kept]))


def _lowest_passing(counts: Floats, errors: Floats, target: float) -> int | None:
    """Each cut keeps `counts` answers with `errors` among them. Returns the index of the widest that passes."""
    from scipy.special import betainc

    if counts[-1] < fewest_labels(target):
        return None
    searches = int(math.log2(counts[-1] / fewest_labels(target))) + 1
    sizes = np.geomspace(min(fewest_labels(target, RISK / searches), counts[-1]), counts[-1], searches)
    starts = np.searchsorted(counts, sizes - 1e-6)
    # The chance of so few errors if the accuracy were only the target. It is the binomial distribution's tail.
    p_values, hopeful = np.ones(len(counts)), errors < counts * (1 - target)
    p_values[hopeful] = betainc((counts - errors)[hopeful], errors[hopeful] + 1, target)
    lowest, risk = None, 0.0
    for start, end in pairwise([*starts, len(counts)]):
        risk += RISK / searches
        failed = np.flatnonzero(p_values[start:end] > risk)
        passed = failed[0] if len(failed) else end - start
        lowest = int(start + passed - 1) if passed else lowest
        risk = 0 if len(failed) else risk
    return lowest


def _forecast(counts: Floats, errors: Floats, target: float) -> int | None:
    """The same search on ever more labels that are right as often as these. It is an estimate, not a promise.

    Cuts that keep under a quarter of the answers are left out: a short lucky streak says little about a longer one.
    """
    total, wide = counts[-1], counts >= counts[-1] / 4
    counts, errors = counts[wide], errors[wide]
    if not (errors < counts * (1 - target)).any():
        return None
    size = max(fewest_labels(target), int(total) + 1)
    while size <= max(total * _LARGEST_FORECAST, fewest_labels(target)):
        if _lowest_passing(counts * size / total, errors * size / total, target) is not None:
            return size
        size = math.ceil(size * 1.2)
    return None


def _shortest_decimal(kept: float, dropped: float) -> float:
    """A short number that keeps the same answers: at most the lowest kept probability, and above the next one."""
    for digits in range(2, 18):
        rounded = float(Decimal(repr(float(kept))).quantize(Decimal(10) ** -digits, ROUND_FLOOR))
        if rounded > dropped:
            return rounded
    return float(kept)
