"""Two runs over the same screenshots: which answers changed, and how far the probabilities moved."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from onelook.batches.request_file import RequestFile
from onelook.batches.run import PathName
from onelook.measure.dataset import Example, Examples
from onelook.measure.examples import has_stored_answers, load_examples, read_run
from onelook.measure.metrics import Accuracy, accuracy
from onelook.protocol.errors import SetupError
from onelook.protocol.outcomes import Outcome, distribution, likeliest, outcomes


@dataclass(frozen=True)
class Change:
    """`answer` and `probability` are of this run, and `other_answer` and `other_probability` of the other."""

    line: int
    id: Any
    question: str
    answer: Outcome
    probability: float
    other_answer: Outcome
    other_probability: float
    expected: tuple[Outcome, ...]
    """The right outcomes, or nothing if the question has no label."""


@dataclass(frozen=True)
class Comparison:
    compared: int
    unmatched: int
    """Answers of this run that the other lacks."""
    mean_shift: float
    largest_shift: float
    """An answer's shift is the largest difference between the two runs in the probability of any of its outcomes."""
    accuracy: Accuracy | None
    other_accuracy: Accuracy | None
    """Both are over the labelled answers that the runs share."""
    changes: list[Change]
    """Where the likeliest outcome differs, with the largest shift first."""


def compare(
    run: PathName, other: PathName, *, answers: PathName | None = None, allowed: Sequence[PathName] = ()
) -> Comparison:
    """What `onelook eval RUN --against OTHER` does. Labels are those of `run`, and it need not have any."""
    found = load_examples(run, answers, None, allowed)
    return compare_examples(found, read_other(Path(other), found.path, [*map(Path, allowed)]))


def read_other(other: Path, first: Path, allowed: Sequence[Path]) -> Examples:
    """If the first run is a file of requests, it also identifies the other's answers from release 0.1.0."""
    return read_run(other, None if has_stored_answers(first) else RequestFile(first, allowed))


def compare_examples(found: Examples, other: Examples) -> Comparison:
    shifts, changes, right, other_right = [], [], [], []
    for example, counterpart in _pairs(found, other):
        for name, answer in example.answers.items():
            other_answer = counterpart.answers.get(name)
            ours, theirs = distribution(answer), distribution(other_answer) if other_answer else {}
            if not other_answer or answer.type != other_answer.type or ours.keys() != theirs.keys():
                continue
            shifts.append(max(abs(ours[outcome] - theirs[outcome]) for outcome in ours))
            label, given, other_given = example.labels.get(name, ()), likeliest(answer), likeliest(other_answer)
            expected = tuple(outcomes(example.questions[name])[position] for position in label)
            if expected:
                right.append(given[0] in expected)
                other_right.append(other_given[0] in expected)
            if given[0] != other_given[0]:
                changes.append((shifts[-1], Change(example.line, example.id, name, *given, *other_given, expected)))
    if not shifts:
        raise SetupError(f"{found.path} and {other.path} answer no question about the same screenshot or text")
    return Comparison(
        compared=len(shifts),
        unmatched=sum(len(example.answers) for example in found.examples) - len(shifts),
        mean_shift=fmean(shifts),
        largest_shift=max(shifts),
        accuracy=accuracy(sum(right), len(right)) if right else None,
        other_accuracy=accuracy(sum(other_right), len(right)) if right else None,
        changes=[change for _, change in sorted(changes, key=lambda pair: -pair[0])],
    )


def _pairs(found: Examples, other: Examples) -> Iterator[tuple[Example, Example]]:
    """Pair examples by their request or, where the questions were reworded, by their id and screenshot."""
    by_key = {example.key: example for example in other.examples}
    by_id = {(repr(example.id), example.subject): example for example in other.examples}
    for example in found.examples:
        reworded = None if example.id is None else by_id.get((repr(example.id), example.subject))
        if counterpart := by_key.get(example.key, reworded):
            yield example, counterpart
