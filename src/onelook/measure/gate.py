"""The accuracy gate: how far answers may lie from those of Transformers + PEFT in float32."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

FLOAT32_ERROR = 1e-4
SLACK = 0.01
"""Allowed on top of twice the reference's own error in BF16."""
CLEAR_MARGIN = 0.05
"""A choice that leads by this much in float32 must not change."""

Key = TypeVar("Key", bound=Hashable)
Answers = Mapping[Key, Sequence[float]]


class Verdict(NamedTuple):
    """The largest error of any probability, the most that it may be, and how many clear choices changed."""

    error: float
    allowed: float
    flips: int
    passed: bool


def check_gate(ours: Answers[Key], float32: Answers[Key], bfloat16: Answers[Key] | None = None) -> Verdict:
    """Each mapping holds every question's probabilities. Without `bfloat16`, ours must be as good as float32."""
    error = largest_error(ours, float32)
    allowed = allowance(None if bfloat16 is None else largest_error(bfloat16, float32))
    flips = sum(_margin(exact) >= CLEAR_MARGIN and _top(ours[key]) != _top(exact) for key, exact in float32.items())
    return Verdict(error, allowed, flips, error <= allowed < math.inf and not flips)


def allowance(bfloat16_error: float | None) -> float:
    """The error that we may have where the reference has this one in BF16. None asks for float32's."""
    return FLOAT32_ERROR if bfloat16_error is None else 2 * bfloat16_error + SLACK


def largest_error(ours: Answers[Key], exact: Answers[Key]) -> float:
    """NaN counts as an infinite error, since `max` would pass over it."""
    if not exact or ours.keys() != exact.keys():
        raise ValueError("both sides must answer the same questions, and at least one")
    errors = [abs(mine - theirs) for key in exact for mine, theirs in zip(ours[key], exact[key], strict=True)]
    return math.inf if any(map(math.isnan, errors)) else float(max(errors))


def _top(probabilities: Sequence[float]) -> int:
    return max(range(len(probabilities)), key=probabilities.__getitem__)


def _margin(probabilities: Sequence[float]) -> float:
    first, second, *_ = [*sorted(map(float, probabilities), reverse=True), 0.0]
    return first - second
