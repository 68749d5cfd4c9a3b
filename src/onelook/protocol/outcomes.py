"""Answers of every type in one form."""

from onelook.protocol.answers import Answer, NoulAnswer
from onelook.protocol.questions import Choice, Noul, Question

Outcome = str | int | bool
"""A choice's option, a score's level, or a noul's yes or no."""


def outcomes(question: Question) -> list[Outcome]:
    """Every possible answer, in the order of the probabilities."""
    if isinstance(question, Noul):
        return [True, False]
    return list(question.criteria) if isinstance(question, Choice) else list(range(len(question.criteria)))


def distribution(answer: Answer) -> dict[Outcome, float]:
    if isinstance(answer, NoulAnswer):
        return {True: answer.noul, False: 1 - answer.noul}
    return {outcome: probability for outcome, probability in answer.probabilities.items()}  # noqa: C416


def likeliest(answer: Answer) -> tuple[Outcome, float]:
    """The most probable outcome, the first among equals, and its probability."""
    return max(distribution(answer).items(), key=lambda pair: pair[1])
