"""Judges each case from the two sides' outputs.

`exact` is the reference in float32. `rough` is the reference in BF16, whose own error sets what we are allowed; it is
`None` when onelook ran in float32.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from onelook.measure.gate import allowance, compare_answers, is_within, largest_error
from onelook.measure.parity.outputs import InputsMatch, Outputs
from onelook.measure.parity.reference import Continuation, Floats

FLOAT32_TIE = 1e-3
"""In float32, two logits that are this close count as a tie, and either token may be chosen."""
_CONTENDERS = 16
"""How many of the highest logits count when the reference's own error is measured."""


@dataclass(frozen=True)
class DecisionVerdict:
    name: str
    questions: int
    token_ids: bool | None
    pixels: bool | None
    positions: bool | None
    feature_error: float | None
    """The norm of the difference over the norm of the reference's features, in the worst image."""
    features_allowed: float | None
    probability_error: float
    probabilities_allowed: float
    changed_choices: int
    passed: bool


@dataclass(frozen=True)
class GenerationVerdict:
    name: str
    token_ids: bool | None
    pixels: bool | None
    positions: bool | None
    window: int
    agreement: float
    first_difference: int | None
    margin: float | None
    """By how much the reference's logits prefer its token to ours, at the first difference."""
    near_tie: float
    tokens_per_second: float | None
    reference_tokens_per_second: float | None
    text: str
    reference_text: str
    passed: bool


def judge_decisions(ours: Outputs, exact: Outputs, rough: Outputs | None) -> list[DecisionVerdict]:
    """As in the gate, what is allowed follows from the reference's worst error over all the requests."""
    names = list(exact.probabilities)
    if not names:
        return []
    allowed = features_allowed = allowance(None)
    if rough:
        allowed = allowance(max(largest_error(rough.probabilities[x], exact.probabilities[x]) for x in names))
        features_allowed = allowance(max(_feature_error(rough.features[x], exact.features[x]) for x in names))
    verdicts = []
    for name in names:
        answers = compare_answers(ours.probabilities[name], exact.probabilities[name], allowed)
        inputs = _inputs_match(exact, "decision", name)
        error, has_images = _feature_error(ours.features[name], exact.features[name]), bool(exact.features[name])
        verdicts.append(
            DecisionVerdict(
                name=name,
                questions=len(exact.probabilities[name]),
                **inputs,
                feature_error=error if has_images else None,
                features_allowed=features_allowed if has_images else None,
                probability_error=answers.error,
                probabilities_allowed=allowed,
                changed_choices=answers.flips,
                passed=False not in inputs.values() and is_within(error, features_allowed) and answers.passed,
            )
        )
    return verdicts


def judge_generations(
    ours: Outputs, exact: Outputs, rough: Outputs | None, decode: Callable[[list[int]], str]
) -> list[GenerationVerdict]:
    verdicts = []
    for name, theirs in exact.continuations.items():
        mine, inputs = ours.continuations[name], _inputs_match(exact, "generation", name)
        equal = [a == b for a, b in zip_longest(mine.token_ids, theirs.token_ids)]
        first = equal.index(False) if False in equal else None
        margin = None if first is None else _margin(mine, theirs, first)
        near_tie = allowance(_logit_error(rough.continuations[name], theirs)) if rough else FLOAT32_TIE
        excused = first is None or (margin is not None and is_within(margin, near_tie))
        verdicts.append(
            GenerationVerdict(
                name=name,
                **inputs,
                window=len(equal),
                agreement=sum(equal) / len(equal),
                first_difference=first,
                margin=margin,
                near_tie=near_tie,
                tokens_per_second=mine.tokens_per_second,
                reference_tokens_per_second=(rough or exact).continuations[name].tokens_per_second,
                text=decode(mine.token_ids),
                reference_text=decode(theirs.token_ids),
                passed=False not in inputs.values() and excused,
            )
        )
    return verdicts


def _inputs_match(outputs: Outputs, kind: str, name: str) -> dict[str, bool | None]:
    """For each kind of input, whether it was equal in all of a case's prompts."""
    columns: Iterable[Sequence[bool | None]] = zip(*outputs.inputs[kind, name], strict=True)
    merged = (False not in column if set(column) != {None} else None for column in columns)
    return dict(zip(InputsMatch._fields, merged, strict=True))


def _feature_error(ours: Sequence[Floats], exact: Sequence[Floats]) -> float:
    errors = [
        np.linalg.norm(mine - theirs) / np.linalg.norm(theirs) if mine.shape == theirs.shape else np.inf
        for mine, theirs in zip(ours, exact, strict=True)
    ]
    return float(np.nan_to_num(np.max([0, *errors]), nan=np.inf, posinf=np.inf))


def _margin(mine: Continuation, theirs: Continuation, position: int) -> float | None:
    """It is `None` where one side ended and the other went on after the same tokens, which no tie explains."""
    if position >= min(len(mine.token_ids), len(theirs.token_ids)):
        return None
    logits = theirs.logits[position]
    return float(logits[theirs.token_ids[position]] - logits[mine.token_ids[position]])


def _logit_error(rough: Continuation, exact: Continuation) -> float:
    """The largest error among the likeliest tokens, for as long as both precisions continue the same text."""
    errors = []
    for position, (approximate, logits) in enumerate(zip(rough.logits, exact.logits, strict=False)):
        contenders = np.argpartition(logits, -_CONTENDERS)[-_CONTENDERS:]
        errors.append(np.abs(approximate - logits)[contenders].max())
        if rough.token_ids[position] != exact.token_ids[position]:
            break
    return float(np.max(errors))
