"""`POST /v1/decisions`: OpenAI's form of the same questions."""

import json
from concurrent.futures import Future
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictStr
from starlette.requests import Request as HttpRequest

from onelook.protocol.answers import Answer, ChoiceAnswer, NoulAnswer, Response
from onelook.protocol.document import read_object
from onelook.protocol.errors import Location, RequestError
from onelook.protocol.image import Image
from onelook.protocol.limits import MAX_LEVELS, MAX_OPTIONS, MAX_QUESTIONS
from onelook.protocol.request import Attachment, Request, assemble, check_image_count
from onelook.protocol.schema import Schema, at
from onelook.server.plumbing.body import Body
from onelook.server.plumbing.openapi import documented
from onelook.server.plumbing.service import service_of

router = APIRouter(tags=["Decisions"])
_TOOL_ITEMS = ("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output")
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
    choices: list[DecisionChoice] | None = Field(None, min_length=2, max_length=MAX_OPTIONS)
    levels: list[DecisionLevel] | None = Field(None, min_length=1, max_length=MAX_LEVELS)


class DecisionRequest(Schema, json_schema_extra={"examples": [_EXAMPLE]}):
    """`input` is text, or messages and tool items. Content is text, or `input_text`, `input_image` and `input_json`."""

    model_config = ConfigDict(extra="ignore")

    model: str | None = None
    input: _Parts
    questions: list[DecisionQuestion] = Field(min_length=1, max_length=MAX_QUESTIONS)


class Decision(BaseModel):
    model: str
    answers: list[dict[str, Any]]
    usage: dict[str, Any]


@router.post("/v1/decisions", summary="Answer questions in OpenAI's form", **documented(DecisionRequest, openai=True))
async def decisions(http: HttpRequest) -> Decision:
    service = service_of(http)

    def start(body: Body) -> tuple[list[DecisionQuestion], Future[Response]]:
        asked = DecisionRequest.parse(read_object(body.document))
        return asked.questions, service.engine.submit(to_request(asked))

    questions, work = await service.prepare(http, start, lambda started: started[1].cancel())
    response = await service.finish(http, work)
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
    return assemble(state, questions, images)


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
    return {"role": item["role"], "content": _text(item.get("content"), images, (*loc, "content"))}


def _text(content: Any, images: list[Attachment], loc: Location) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(_part(part, images, (*loc, index)) for index, part in enumerate(_objects(content, loc)))


def _part(part: dict[str, Any], images: list[Attachment], loc: Location) -> str:
    match part:
        case {"type": "input_text" | "output_text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "input_json", "data": data}:
            return json.dumps(data, ensure_ascii=False)
        case {"type": "input_image", "image_url": str(url)}:
            with at(*loc, "image_url"):
                check_image_count(len(images) + 1)
                image = Image.from_base64(url)
            images.append(Attachment(image, image.reference, (*loc, "image_url")))
            return image.reference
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
        levels = [f"{each.label}: {each.description}" if each.description else each.label for each in question.levels]
        return {"type": "score", **asked, "criteria": levels}
    return {"type": "noul", **asked}


def _options(choices: list[DecisionChoice], loc: Location) -> dict[str, str | None]:
    values = [choice.value for choice in choices]
    if len(set(values)) < len(values):
        raise RequestError("each value may appear only once", loc)
    names = [value if isinstance(value, str) else json.dumps(value) for value in values]
    if len(set(names)) < len(names):  # both true and "true"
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
