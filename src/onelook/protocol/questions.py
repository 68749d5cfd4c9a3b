"""The three kinds of question, named as in the official SDK, and Cua's own form for options."""

from collections import Counter
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from onelook.protocol.content import Content
from onelook.protocol.errors import RequestError
from onelook.protocol.limits import MAX_LEVELS, MAX_OPTIONS, MAX_QUESTIONS
from onelook.protocol.schema import Schema


def _check_count(items: Any, most: int, what: str) -> Any:
    if isinstance(items, dict | list | tuple) and not 1 <= len(items) <= most:
        raise RequestError(f"needs 1 to {most} {what}, not {len(items)}")
    return items


class Choice(Schema):
    """Pick one option. `criteria` maps each name to its description or null; a list of names also does."""

    type: Literal["choice"] = "choice"
    instructions: Content | None = None
    criteria: dict[str, Content | None] = Field(min_length=1, max_length=MAX_OPTIONS)

    @field_validator("criteria", mode="before")
    @classmethod
    def _accept_names(cls, criteria: Any) -> Any:
        _check_count(criteria, MAX_OPTIONS, "options")
        if not isinstance(criteria, list | tuple):
            return criteria
        if not all(isinstance(name, str) for name in criteria):
            raise RequestError("a list of options must hold only their names, as strings")
        name, count = Counter(criteria).most_common(1)[0]
        if count > 1:
            raise RequestError(f"the option {name!r} is given twice")
        return dict.fromkeys(criteria)


class Score(Schema):
    """Rate on a scale. `criteria` describes the levels, from 0 up."""

    type: Literal["score"] = "score"
    instructions: Content | None = None
    criteria: list[Content] = Field(min_length=1, max_length=MAX_LEVELS)
    _legend: list[Content] | None = PrivateAttr(None)

    @field_validator("criteria", mode="before")
    @classmethod
    def _check_levels(cls, criteria: Any) -> Any:
        if isinstance(criteria, set | frozenset):
            raise RequestError("levels have an order, so they must be a list")
        return _check_count(criteria, MAX_LEVELS, "levels")

    @property
    def legend(self) -> list[Content]:
        """The levels as the answer repeats them."""
        return self._legend or self.criteria

    def with_legend(self, legend: list[Content]) -> Self:
        """The same question, whose answer shows other words than the model reads."""
        copy = self.model_copy()
        copy._legend = legend
        return copy


class Noul(Schema):
    """Yes or no. `criteria` may say what counts as "true" and as "false"."""

    type: Literal["noul"] = "noul"
    instructions: Content | None = None
    criteria: dict[Literal["true", "false"], Content | None] | None = None

    @field_validator("criteria", mode="before")
    @classmethod
    def _check_meanings(cls, criteria: Any) -> Any:
        if isinstance(criteria, dict) and len(criteria) > MAX_OPTIONS:
            raise RequestError("has only the keys 'true' and 'false'")
        return criteria

    @model_validator(mode="after")
    def _check_something_is_asked(self) -> Self:
        if self.instructions is None and all(value is None for value in (self.criteria or {}).values()):
            raise RequestError("a noul needs instructions or criteria")
        return self


Question = Choice | Score | Noul


def parse_question(value: Any) -> Question:
    if not isinstance(value, dict):
        raise RequestError("a question must be an object")
    match value.get("type"):
        case "choice":
            return Choice.parse(value)
        case "score":
            return Score.parse(value)
        case "noul":
            return Noul.parse(value)
        case "box":
            raise RequestError("box questions are not supported: these models choose among options", ("type",))
    raise RequestError("must be 'choice', 'score' or 'noul'", ("type",))


class CuaOption(Schema):
    """How Cua shows an option: `A. {role} "{label}" -> {action}`. The label defaults to the option's description."""

    role: str = "Decision"
    action: str = "select"
    label: str | None = None
    entity_id: str | None = None


class CuaForm(Schema):
    """The parts of Cua's prompt that System One has no field for. `options` is keyed by question, then by option."""

    app: str = "Cua Driver"
    task_family: str = "closed-candidate decision"
    options: dict[str, dict[str, CuaOption]] = Field(default_factory=dict)

    @field_validator("options", mode="before")
    @classmethod
    def _parse_options(cls, options: Any) -> Any:
        """One at a time, so that the first fault ends it. Pydantic would go on to describe all the others."""
        if not isinstance(options, dict):
            return options
        if len(options) > MAX_QUESTIONS:
            raise RequestError(f"{len(options)} questions are over the limit of {MAX_QUESTIONS}")
        parsed = {}
        for name, own in options.items():
            if not isinstance(own, dict) or len(own) > MAX_OPTIONS:
                raise RequestError(f"must be an object of at most {MAX_OPTIONS} options", (name,))
            parsed[name] = {key: CuaOption.parse(option, name, key) for key, option in own.items()}
        return parsed
