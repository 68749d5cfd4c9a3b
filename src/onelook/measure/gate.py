"""Judges whether two sets of answers agree. `bench`, `parity`, the tests and the benchmarks all ask here."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from onelook.protocol.answers import Response
from onelook.protocol.outcomes import distribution

FLOAT32_ERROR = 1e-4
"""How far a probability computed in float32 may lie from the reference's."""
SLACK = 0.01
"""A narrower precision may have twice the reference's own error in BF16, and this much more."""
CLEAR_MARGIN = 0.05
"""A choice that leads by this much in the reference must not change. A closer one may go either way."""

type Answers[Key: Hashable] = Mapping[Key, Sequence[float]]
"""The probabilities of each question, in the order of its options."""


class Agreement(NamedTuple):
    """The largest error of any probability, the most that it may be, and how many clear choices changed."""

    error: float
    allowed: float
    flips: int
    passed: bool


def compare_answers[Key: Hashable](ours: Answers[Key], exact: Answers[Key], allowed: float) -> Agreement:
    error = largest_error(ours, exact)
    flips = sum(_margin(theirs) >= CLEAR_MARGIN and _top(ours[key]) != _top(theirs) for key, theirs in exact.items())
    return Agreement(error, allowed, flips, is_within(error, allowed) and not flips)


def check_gate[Key: Hashable](
    ours: Answers[Key], float32: Answers[Key], bfloat16: Answers[Key] | None = None
) -> Agreement:
    """The accuracy gate, given the answers of Transformers + PEFT. Without `bfloat16`, ours must match float32's."""
    return compare_answers(ours, float32, allowance(None if bfloat16 is None else largest_error(bfloat16, float32)))


def allowance(bfloat16_error: float | None) -> float:
    """The error that we may have where the reference has this one in BF16. `None` gives the limit for float32."""
    return FLOAT32_ERROR if bfloat16_error is None else 2 * bfloat16_error + SLACK


def is_within(error: float, allowed: float) -> bool:
    """An infinite allowance comes from a reference that gave NaN, and so it excuses nothing."""
    return error <= allowed < math.inf


def largest_error[Key: Hashable](ours: Answers[Key], exact: Answers[Key]) -> float:
    """NaN counts as an infinite error, since `max` would pass over it."""
    if not exact or ours.keys() != exact.keys():
        raise ValueError("both sides must answer the same questions, and at least one")
    errors = [abs(mine - theirs) for key in exact for mine, theirs in zip(ours[key], exact[key], strict=True)]
    return math.inf if any(map(math.isnan, errors)) else float(max(errors))


def probabilities_of(response: Response) -> dict[str, list[float]]:
    return {name: list(distribution(answer).values()) for name, answer in response.answers.items()}


def _top(probabilities: Sequence[float]) -> int:
    return max(range(len(probabilities)), key=probabilities.__getitem__)


def _margin(probabilities: Sequence[float]) -> float:
    first, second, *_ = [*sorted(map(float, probabilities), reverse=True), 0.0]
    return first - second
