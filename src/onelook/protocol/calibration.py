"""`calibration.json`: temperatures and option biases that bring a model's probabilities closer to the truth.

It extends OneJev's file of that name, which has only `temperatures`. A question's calibrated probabilities are
`softmax(log(p) / temperature + bias)`, where `p` is what the model would otherwise answer.
"""

import json
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StringConstraints, field_validator, model_validator

from onelook.protocol.document import read_object
from onelook.protocol.errors import RequestError, SetupError
from onelook.protocol.image import REFERENCE
from onelook.protocol.questions import Choice, Noul, Question, parse_question
from onelook.protocol.schema import at

VERSION = 1
_Kind = Annotated[str, StringConstraints(pattern=r"^(?:choice|score|noul|box)(?::[0-9]+)?$")]
_Temperature = Annotated[float, Field(strict=True, ge=1e-6, le=1e6)]
_Bias = Annotated[float, Field(strict=True, ge=-1e6, le=1e6)]


class FittedModel(BaseModel):
    """The model that a calibration was fitted to. The fingerprint decides, and the name is for messages."""

    model_config = ConfigDict(frozen=True)

    name: str
    fingerprint: str


class QuestionBiases(BaseModel):
    """What to add to the logits of one question's options, by their `option_keys`. An option left out gets 0."""

    model_config = ConfigDict(frozen=True)

    question: dict[str, Any]
    biases: dict[str, _Bias]

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        with at("question"):
            keys = option_keys(parse_question(self.question))
        for key in self.biases:
            if key not in keys:
                raise RequestError("the question has no such option", ("biases", key))
        return self


class Calibration(BaseModel):
    """Fields that it does not know, such as OneJev's `source`, are ignored. An empty one changes no answer."""

    model_config = ConfigDict(frozen=True)

    version: StrictInt = VERSION
    model: FittedModel | None = None
    """None fits any model."""
    temperatures: dict[_Kind, _Temperature] = {}
    """By a question's type and number of options, as in `choice:3`, or by its type alone."""
    biases: list[QuestionBiases] = []

    @field_validator("version")
    @classmethod
    def _check_version(cls, version: int) -> int:
        if version != VERSION:
            raise RequestError(f"is {version}, and this onelook reads version {VERSION}: upgrade it, or calibrate anew")
        return version

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            fields = read_object(path.expanduser().read_bytes(), "the file")
            with at():
                calibration = cls.model_validate(fields)
            if fields and not calibration.model_fields_set:
                raise RequestError("this is not a calibration: it has no temperatures and no biases")
            return calibration
        except OSError as error:
            raise SetupError(f"cannot read the calibration {path}: {error.strerror}") from None
        except RequestError as error:
            raise SetupError(f"{path}: {error}") from None

    def check_model(self, name: str, fingerprint: str) -> None:
        if self.model is not None and self.model.fingerprint != fingerprint:
            raise SetupError(
                f"the calibration was fitted to {self.model.name} ({self.model.fingerprint}), and this model is "
                f"{name} ({fingerprint}): run `onelook calibrate` on this model's answers"
            )

    def temperature(self, question: Question) -> float:
        general = self.temperatures.get(question.type, 1.0)
        return self.temperatures.get(f"{question.type}:{len(option_keys(question))}", general)

    def bias(self, question: Question) -> list[float]:
        """One for each option, in the question's order. They go by its words, since ids such as `q1` get reused."""
        biases = self._biases_by_question.get(question_key(question), {}) if self.biases else {}
        return [biases.get(key, 0.0) for key in option_keys(question)]

    @cached_property
    def _biases_by_question(self) -> dict[str, dict[str, float]]:
        return {question_key(parse_question(each.question)): each.biases for each in self.biases}


def option_keys(question: Question) -> list[str]:
    """A choice's names, a score's levels as "0", "1" and so on, or a noul's "true" and "false"."""
    if isinstance(question, Noul):
        return ["true", "false"]
    return list(question.criteria) if isinstance(question, Choice) else [*map(str, range(len(question.criteria)))]


def question_key(question: Question) -> str:
    """Equal for questions that differ only in the order of a choice's options, or in their images' references."""
    return REFERENCE.sub("<image>", json.dumps(question.model_dump(exclude_none=True), sort_keys=True))
