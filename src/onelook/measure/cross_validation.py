"""Choosing a calibration's parameters: each is kept only if it helps on screenshots that its fit has not seen."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from onelook.batches.labels import Label
from onelook.measure.dataset import Examples
from onelook.measure.metrics import Flags
from onelook.measure.recalibration import probabilities
from onelook.measure.scaling import AnswerScores, LabelledLogits, Parameters
from onelook.protocol.calibration import option_keys, question_key
from onelook.protocol.questions import Question

FOLDS = 5
FEWEST_SCREENSHOTS = 2 * FOLDS
LABELS_PER_OPTION = 15
"""A question gets biases only with this many labels for each of its options."""
_SMALLEST_GAIN = 0.001
"""A parameter must lower the held-out log loss by this much, and by more than the gain's standard error."""


@dataclass(frozen=True)
class Candidate:
    """A type's temperature or a question's biases, and whether the labels supported it."""

    name: str
    labels: int
    kept: bool
    labels_needed: int = 0
    """If there are fewer labels than this, it was not tried."""


@dataclass
class QuestionAnswers:
    """The labelled answers to one question, with its options in the order in which they first came."""

    id: str
    question: Question
    probabilities: list[list[float]] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)
    subjects: list[str] = field(default_factory=list)


def group_by_type(found: Examples) -> dict[str, list[QuestionAnswers]]:
    """Questions are told apart by their words, as the calibration will tell them apart."""
    groups: dict[str, QuestionAnswers] = {}
    known: dict[int, tuple[QuestionAnswers, list[int]]] = {}  # by question object, which the rows of a sheet share
    for example in found.examples:
        for name, label in example.labels.items():
            question = example.questions[name]
            if id(question) not in known:
                asked = groups.setdefault(question_key(question), QuestionAnswers(name, question))
                known[id(question)] = asked, [*map(option_keys(question).index, option_keys(asked.question))]
            (asked, order), given = known[id(question)], probabilities(example.answers[name])
            asked.probabilities.append([given[position] for position in order])
            asked.labels.append(tuple(map(order.index, label)))
            asked.subjects.append(example.subject)
    by_type: dict[str, list[QuestionAnswers]] = defaultdict(list)
    for asked in groups.values():
        by_type[asked.question.type].append(asked)
    return by_type


class TypeFit:
    """The temperature of one type of question, and the biases of the questions of that type.

    `before` scores the answers as they were given, and `after` scores each by a fit that did not see its screenshot.
    """

    def __init__(self, questions: list[QuestionAnswers], subject_numbers: dict[str, int]) -> None:
        self.questions = questions
        self.subjects = np.array([subject_numbers[subject] for asked in questions for subject in asked.subjects])
        self._option_counts = np.array([len(option_keys(asked.question)) for asked in questions])
        label_counts = np.array([len(asked.labels) for asked in questions])
        self._bias_starts = np.cumsum(self._option_counts) - self._option_counts
        ranges = zip(self._bias_starts, self._option_counts, label_counts, strict=True)
        self._data = LabelledLogits(
            [row for asked in questions for row in asked.probabilities],
            [label for asked in questions for label in asked.labels],
            np.concatenate([np.tile(np.arange(start, start + options), labels) for start, options, labels in ranges]),
        )
        self._trials: dict[tuple[bool, bytes], tuple[Parameters, AnswerScores]] = {}
        self._choose(label_counts >= LABELS_PER_OPTION * self._option_counts, label_counts)

    def _choose(self, eligible: Flags, label_counts: np.ndarray) -> None:
        """Each question's biases must beat a temperature alone. The temperature must then beat the biases alone."""
        none, ends = np.zeros_like(eligible), np.cumsum(label_counts)
        self.before, self.has_biases = self._cross_validate(False, none)[1], none.copy()
        scaled, biased = self._cross_validate(True, none)[1], self._cross_validate(True, eligible)[1]
        for index in np.flatnonzero(eligible):
            rows = slice(ends[index] - label_counts[index], ends[index])
            self.has_biases[index] = self._helps(scaled, biased, rows) and self._helps(self.before, biased, rows)
        unscaled, scaled = (self._cross_validate(temperature, self.has_biases)[1] for temperature in (False, True))
        self.has_temperature = self._helps(unscaled, scaled)
        self.parameters, self.after = self._cross_validate(self.has_temperature, self.has_biases)

    def _cross_validate(self, temperature: bool, biased: Flags) -> tuple[Parameters, AnswerScores]:
        """The parameters that fit all the labels, and each answer's scores under those of the other folds."""
        if (trial := (temperature, biased.tobytes())) not in self._trials:
            free, folds = np.repeat(biased, self._option_counts), self.subjects % FOLDS
            whole = self._data.fit(np.ones(len(folds), bool), temperature, free)
            held_out = np.empty((len(AnswerScores._fields), len(folds)))
            for fold in range(FOLDS):
                parameters = self._data.fit(folds != fold, temperature, free, start=whole)
                held_out[:, folds == fold] = np.stack(self._data.score(parameters))[:, folds == fold]
            self._trials[trial] = whole, AnswerScores(*held_out)
        return self._trials[trial]

    def _helps(self, without: AnswerScores, with_it: AnswerScores, rows: slice = slice(None)) -> bool:
        """Answers about one screenshot are not independent, so the standard error is over screenshots."""
        gains, subjects = (without.log_loss - with_it.log_loss)[rows], self.subjects[rows]
        residuals = np.bincount(subjects, gains - gains.mean())
        error = np.sqrt((residuals**2).sum()) / len(gains)
        return bool(len(np.unique(subjects)) >= FEWEST_SCREENSHOTS and gains.mean() > max(_SMALLEST_GAIN, error))

    def bias_candidates(self) -> list[Candidate]:
        return [
            Candidate(asked.id, len(asked.labels), bool(kept), int(LABELS_PER_OPTION * options))
            for asked, kept, options in zip(self.questions, self.has_biases, self._option_counts, strict=True)
        ]

    def biases(self) -> list[tuple[Question, dict[str, float]]]:
        return [
            (asked.question, dict(zip(option_keys(asked.question), self.parameters.biases[start:], strict=False)))
            for asked, start, kept in zip(self.questions, self._bias_starts, self.has_biases, strict=True)
            if kept
        ]
