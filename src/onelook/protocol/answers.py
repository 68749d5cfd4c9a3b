"""Answers, named as in the official SDK, and how they follow from probabilities."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from onelook.protocol.content import Content
from onelook.protocol.errors import ModelError
from onelook.protocol.questions import Choice, Noul, Question


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, json_schema_serialization_defaults_required=True)


class ChoiceAnswer(_Frozen):
    """The most probable option. `confidence` is 0 when all are equally likely, and 1 when one is certain."""

    type: Literal["choice"] = "choice"
    choice: str
    probabilities: dict[str, float]
    confidence: float


class ScoreAnswer(_Frozen):
    """The expected level. `confidence` falls as the probability spreads away from the likeliest level."""

    type: Literal["score"] = "score"
    score: float
    legend: dict[int, Content]
    probabilities: dict[int, float]
    confidence: float


class NoulAnswer(_Frozen):
    """The probability of yes."""

    type: Literal["noul"] = "noul"
    noul: float


Answer = ChoiceAnswer | ScoreAnswer | NoulAnswer


class Usage(_Frozen):
    """`input_tokens` sums every question's whole prompt; `x_computed_tokens` is what the model had to run."""

    input_tokens: int
    output_tokens: int = 0
    x_computed_tokens: int = 0
    x_cached_tokens: int = 0


class ImageSize(_Frozen):
    """The size at which the model saw an image."""

    width: int
    height: int


class Response(_Frozen):
    """One answer for each question id. `model` names the weights that answered."""

    model: str
    answers: dict[str, Annotated[Answer, Field(discriminator="type")]]
    usage: Usage
    x_images: list[ImageSize] = []
    x_seconds: dict[str, float] = {}

    @property
    def choices(self) -> dict[str, ChoiceAnswer]:
        return {name: answer for name, answer in self.answers.items() if isinstance(answer, ChoiceAnswer)}

    @property
    def scores(self) -> dict[str, ScoreAnswer]:
        return {name: answer for name, answer in self.answers.items() if isinstance(answer, ScoreAnswer)}

    @property
    def nouls(self) -> dict[str, NoulAnswer]:
        return {name: answer for name, answer in self.answers.items() if isinstance(answer, NoulAnswer)}


def answer(question: Question, probabilities: Sequence[float]) -> Answer:
    """The answer that one probability for each option or level amounts to. A noul's are [yes, no]."""
    if not all(map(math.isfinite, probabilities)):
        raise ModelError("the model's probabilities are not finite numbers; try the float32 precision")
    values = [_clamp(value) for value in probabilities]
    if isinstance(question, Noul):
        return NoulAnswer(noul=values[0])
    count, top = len(values), values.index(max(values))
    if isinstance(question, Choice):
        return ChoiceAnswer(
            choice=list(question.criteria)[top],
            probabilities=dict(zip(question.criteria, values, strict=True)),
            confidence=_clamp((values[top] * count - 1) / (count - 1)) if count > 1 else 1,
        )
    spread = sum(value * abs(level - top) for level, value in enumerate(values))
    even_spread = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
    return ScoreAnswer(
        score=sum(level * value for level, value in enumerate(values)),
        legend=dict(enumerate(question.legend)),
        probabilities=dict(enumerate(values)),
        confidence=_clamp(1 - spread / even_spread) if count > 1 else 1,
    )


def _clamp(value: float) -> float:
    """Rounding can leave a probability just outside 0 to 1, which strict clients refuse."""
    return min(1.0, max(0.0, float(value)))
