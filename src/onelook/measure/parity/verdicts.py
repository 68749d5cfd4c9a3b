"""From the runs to verdicts. `exact` is the reference in float32; `rough` is it in BF16, unless ours is float32."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from onelook.measure.gate import allowance, check_gate, largest_error
from onelook.measure.parity.reference import Continuation, Floats
from onelook.measure.parity.runs import Run, Sameness

FLOAT32_TIE = 1e-3
"""Between two logits."""
_CONTENDERS = 16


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


def judge_decisions(ours: Run, exact: Run, rough: Run | None) -> list[DecisionVerdict]:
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
        gate, inputs = check_gate(ours.probabilities[name], exact.probabilities[name]), _all(exact, "decision", name)
        error, has_images = _feature_error(ours.features[name], exact.features[name]), bool(exact.features[name])
        verdicts.append(
            DecisionVerdict(
                name=name,
                questions=len(exact.probabilities[name]),
                **inputs,
                feature_error=error if has_images else None,
                features_allowed=features_allowed if has_images else None,
                probability_error=gate.error,
                probabilities_allowed=allowed,
                changed_choices=gate.flips,
                passed=False not in inputs.values()
                and error <= features_allowed < np.inf
                and gate.error <= allowed < np.inf
                and not gate.flips,
            )
        )
    return verdicts


def judge_generations(
    ours: Run, exact: Run, rough: Run | None, decode: Callable[[list[int]], str]
) -> list[GenerationVerdict]:
    verdicts = []
    for name, theirs in exact.continuations.items():
        mine, inputs = ours.continuations[name], _all(exact, "generation", name)
        equal = [a == b for a, b in zip_longest(mine.token_ids, theirs.token_ids)]
        first = equal.index(False) if False in equal else None
        margin = None if first is None else _margin(mine, theirs, first)
        near_tie = allowance(_logit_error(rough.continuations[name], theirs)) if rough else FLOAT32_TIE
        excused = first is None or (margin is not None and margin <= near_tie < np.inf)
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


def _all(run: Run, kind: str, name: str) -> dict[str, bool | None]:
    columns: Iterable[Sequence[bool | None]] = zip(*run.inputs[kind, name], strict=True)
    merged = (False not in column if set(column) != {None} else None for column in columns)
    return dict(zip(Sameness._fields, merged, strict=True))


def _feature_error(ours: Sequence[Floats], exact: Sequence[Floats]) -> float:
    errors = [
        np.linalg.norm(mine - theirs) / np.linalg.norm(theirs) if mine.shape == theirs.shape else np.inf
        for mine, theirs in zip(ours, exact, strict=True)
    ]
    return float(np.nan_to_num(np.max([0, *errors]), nan=np.inf, posinf=np.inf))


def _margin(mine: Continuation, theirs: Continuation, position: int) -> float | None:
    """None where one side ended and the other went on after the same tokens, which no tie explains."""
    if position >= min(len(mine.token_ids), len(theirs.token_ids)):
        return None
    logits = theirs.logits[position]
    return float(logits[theirs.token_ids[position]] - logits[mine.token_ids[position]])


def _logit_error(rough: Continuation, exact: Continuation) -> float:
    """Among the likeliest tokens, for as long as both continue the same text."""
    errors = []
    for position, (approximate, logits) in enumerate(zip(rough.logits, exact.logits, strict=False)):
        contenders = np.argpartition(logits, -_CONTENDERS)[-_CONTENDERS:]
        errors.append(np.abs(approximate - logits)[contenders].max())
        if rough.token_ids[position] != exact.token_ids[position]:
            break
    return float(np.max(errors))
