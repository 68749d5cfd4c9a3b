"""A line's `expected` answers, and how a response fares against them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onelook.protocol.answers import NoulAnswer, Response
from onelook.protocol.errors import RequestError
from onelook.protocol.outcomes import Outcome, likeliest
from onelook.protocol.questions import Choice, Noul, Question
from onelook.protocol.schema import at

_YES_OR_NO = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True, slots=True)
class Verdict:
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


def read_labels(expected: Any, questions: Mapping[str, Question]) -> dict[str, tuple[Outcome, ...]]:
    """The outcomes that count as right, for each question that has a label other than null."""
    if not isinstance(expected, dict):
        raise RequestError("must be an object that maps question ids to their right answers", ("expected",))
    labels = {}
    for name, label in expected.items():
        with at("expected", name):
            if name not in questions:
                raise RequestError("no question has this id")
            if label == []:
                raise RequestError("a list must hold at least one right answer")
            if label is not None:
                listed = label if isinstance(label, list) else [label]
                labels[name] = tuple(_outcome(each, questions[name]) for each in listed)
    return labels


def judge(line: int, id: Any, labels: Mapping[str, tuple[Outcome, ...]], response: Response) -> list[Verdict]:
    verdicts = []
    for name, expected in labels.items():
        answer = response.answers[name]
        outcome, probability = likeliest(answer)
        # A noul has no confidence of its own, so it gets that of a choice between two options.
        confidence = 2 * probability - 1 if isinstance(answer, NoulAnswer) else answer.confidence
        verdicts.append(Verdict(line, id, name, outcome, expected, probability, confidence))
    return verdicts


def _outcome(label: Any, question: Question) -> Outcome:
    if isinstance(label, float) and label.is_integer():  # as a data frame writes a column with gaps
        label = int(label)
    text = label if isinstance(label, str) else json.dumps(label)
    if isinstance(question, Choice):
        if text not in question.criteria:
            raise RequestError(f"{text[:100]!r} is not the name of one of the question's options")
        return text
    if isinstance(question, Noul):
        if text.lower() not in _YES_OR_NO:
            raise RequestError(f"must be true or false, not {text[:100]!r}")
        return _YES_OR_NO[text.lower()]
    by_text = [level for level, words in enumerate(question.legend) if isinstance(label, str) and words == label]
    by_number = [level for level in range(len(question.legend)) if str(level) == text]
    if not (by_text or by_number):
        raise RequestError(f"must be a level's text, or its number from 0 to {len(question.legend) - 1}")
    return (by_text or by_number)[0]
