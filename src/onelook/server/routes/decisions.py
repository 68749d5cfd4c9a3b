"""`POST /v1/decisions`: OpenAI's form of the same questions."""

import json
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictStr
from starlette.requests import Request as HttpRequest

from onelook.protocol.answers import Answer, ChoiceAnswer, NoulAnswer
from onelook.protocol.document import read_object
from onelook.protocol.errors import Location, RequestError
from onelook.protocol.lifting import refuse_unknown_images
from onelook.protocol.limits import MAX_LEVELS, MAX_OPTIONS, MAX_QUESTIONS
from onelook.protocol.request import Attachment, MaxPixels, Orders, Request, assemble, lift_images
from onelook.protocol.schema import Schema, at
from onelook.server.plumbing.body import Body
from onelook.server.plumbing.openapi import documented
from onelook.server.plumbing.service import service_of

router = APIRouter(tags=["Decisions"])
_TOOL_ITEMS = (
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    "computer_call",
    "computer_call_output",
)
_Parts = Annotated[Any, Field(json_schema_extra={"type": ["string", "array"], "items": {"type": "object"}})]
_EXAMPLE = {"input": "Charged twice", "questions": [{"type": "predicate", "instructions": "Is this about billing?"}]}


class DecisionChoice(Schema):
    value: StrictStr | StrictBool
    description: str | None = None


class DecisionLevel(Schema):
    label: str
    description: str | None = None


class DecisionQuestion(Schema):
    """A choice has `choices`, a score has `levels`, and a predicate has neither."""

    type: Literal["predicate", "choice", "score"]
    name: str | None = None
    instructions: _Parts
    choices: list[DecisionChoice] | None = Field(None, min_length=2, max_length=MAX_OPTIONS, fail_fast=True)
    levels: list[DecisionLevel] | None = Field(None, min_length=1, max_length=MAX_LEVELS, fail_fast=True)


class DecisionRequest(Schema, json_schema_extra={"examples": [_EXAMPLE]}):
    """`input` is text, or messages and tool items. Content is text, or `input_text`, `input_image` and `input_json`."""

    model_config = ConfigDict(extra="ignore")

    model: str | None = None
    input: _Parts
    questions: list[DecisionQuestion] = Field(min_length=1, max_length=MAX_QUESTIONS, fail_fast=True)
    x_max_pixels: MaxPixels | None = Field(None, description="See each image at no more than this area.")
    x_orders: Orders | None = Field(None, description="Average each answer over this many orders of its options.")

    @classmethod
    def read(cls, body: dict[str, Any]) -> Self:
        refuse_unknown_images(body, cls.model_fields)
        return cls.parse(body)


class Decision(BaseModel):
    model: str
    answers: list[dict[str, Any]]
    usage: dict[str, Any]


@router.post("/v1/decisions", summary="Answer questions in OpenAI's form", **documented(DecisionRequest, openai=True))
async def decisions(http: HttpRequest) -> Decision:
    service = service_of(http)

    def parse(body: Body) -> tuple[list[DecisionQuestion], Request]:
        asked = DecisionRequest.read(read_object(body.document))
        return asked.questions, to_request(asked)

    questions, request = await service.read(http, parse)
    response = await service.decide(http, request)
    usage = {
        "input_tokens": response.usage.input_tokens,
        "input_tokens_details": {"cached_tokens": response.usage.x_cached_tokens, "cache_write_tokens": 0},
        "output_tokens": 0,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": response.usage.input_tokens,
    }
    answers = [_answer(question, response.answers[str(index)]) for index, question in enumerate(questions)]
    return Decision(model=response.model, answers=answers, usage=usage)


def to_request(asked: DecisionRequest) -> Request:
    """Questions get their positions as ids, since names may be missing or repeated."""
    images: list[Attachment] = []
    state = _state(asked.input, images)
    questions = {str(i): _question(question, images, ("questions", i)) for i, question in enumerate(asked.questions)}
    return assemble(state, questions, images, max_pixels=asked.x_max_pixels, orders=asked.x_orders)


def _state(given: Any, images: list[Attachment]) -> Any:
    """A lone user message is the state itself. A conversation keeps its roles, as JSON."""
    if isinstance(given, str):
        return given
    items = [_item(item, images, ("input", index)) for index, item in enumerate(_objects(given, ("input",)))]
    return items[0]["content"] if len(items) == 1 and items[0].get("role") == "user" else items


def _item(item: dict[str, Any], images: list[Attachment], loc: Location) -> dict[str, Any]:
    if item.get("type") in _TOOL_ITEMS:
        output = {"output": _text(item["output"], images, (*loc, "output"))} if "output" in item else {}
        return {key: value for key, value in item.items() if key != "role"} | output
    if not isinstance(item.get("role"), str):
        raise RequestError("must be a message with a role, a tool call or a tool's output", loc)
    with at(*loc):
        refuse_unknown_images(item, ("role", "content"))
    return {"role": item["role"], "content": _text(item.get("content"), images, (*loc, "content"))}


def _text(content: Any, images: list[Attachment], loc: Location) -> str:
    """The content as one text, with a reference in place of each image, which is appended to `images`."""
    if isinstance(content, str):
        return str(lift_images(content, images, loc))
    if isinstance(content, dict):  # a computer call's output is a single part
        return _part(content, images, loc)
    return "\n".join(_part(part, images, (*loc, index)) for index, part in enumerate(_objects(content, loc)))


def _part(part: dict[str, Any], images: list[Attachment], loc: Location) -> str:
    match lift_images(part, images, (*loc, "image_url") if "image_url" in part else loc):
        case str(reference):
            return reference
        case {"type": "input_text" | "output_text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "input_json", "data": data}:
            return json.dumps(data, ensure_ascii=False)
    raise RequestError("must be input_text with text, input_image with image_url, or input_json with data", loc)


def _objects(value: Any, loc: Location) -> list[dict[str, Any]]:
    if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
        raise RequestError("must be a string, or an array of at least one object", loc)
    return value


def _question(question: DecisionQuestion, images: list[Attachment], loc: Location) -> dict[str, Any]:
    for kind, field in (("choice", "choices"), ("score", "levels")):
        if (question.type == kind) != (getattr(question, field) is not None):
            raise RequestError(f"belongs in every {kind} question, and in no other", (*loc, field))
    asked = {"instructions": _text(question.instructions, images, (*loc, "instructions"))}
    if question.choices:
        return {"type": "choice", **asked, "criteria": _options(question.choices, (*loc, "choices"))}
    if question.levels:
        levels = [_level(level, images, (*loc, "levels", index)) for index, level in enumerate(question.levels)]
        return {"type": "score", **asked, "criteria": levels}
    return {"type": "noul", **asked}


def _level(level: DecisionLevel, images: list[Attachment], loc: Location) -> str:
    return f"{level.label}: {_text(level.description, images, loc)}" if level.description else level.label


def _options(choices: list[DecisionChoice], loc: Location) -> dict[str, str | None]:
    values = [choice.value for choice in choices]
    if len(set(values)) < len(values):
        raise RequestError("each value may appear only once", loc)
    names = [value if isinstance(value, str) else json.dumps(value) for value in values]
    if len(set(names)) < len(names):  # the values include both true and "true", so quotes must tell them apart
        names = [json.dumps(value, ensure_ascii=False) for value in values]
    return {name: choice.description or None for name, choice in zip(names, choices, strict=True)}


def _answer(question: DecisionQuestion, answer: Answer) -> dict[str, Any]:
    head = {"type": question.type, "name": question.name}
    if isinstance(answer, NoulAnswer):
        return {**head, "probability": answer.noul}
    rows: list[dict[str, Any]]
    if isinstance(answer, ChoiceAnswer):
        rows = [{"value": choice.value} for choice in question.choices or ()]
        result = {"choice": rows[list(answer.probabilities).index(answer.choice)]["value"]}
    else:
        rows = [{"value": index, "label": level.label} for index, level in enumerate(question.levels or ())]
        result = {"score": answer.score}
    probabilities = [row | {"probability": p} for row, p in zip(rows, answer.probabilities.values(), strict=True)]
    return {**head, **result, "confidence": answer.confidence, "probabilities": probabilities}
