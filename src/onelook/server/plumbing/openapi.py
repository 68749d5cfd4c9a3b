"""The OpenAPI description of the routes' bodies and errors.

Routes read their own bodies, so that limits apply before any parsing. FastAPI therefore has to be given their schemas.
"""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

_COMPONENTS = "#/components/schemas/"


class Fault(BaseModel):
    loc: list[str | int]
    msg: str
    type: str


class InvalidRequest(BaseModel):
    detail: list[Fault]


class Reason(BaseModel):
    error_type: str
    message: str


class Refusal(BaseModel):
    detail: Reason


class OpenAIReason(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(BaseModel):
    error: OpenAIReason


def documented(body: type[BaseModel], *, openai: bool = False) -> dict[str, Any]:
    """Arguments for a route's decorator, which describe its body and its errors."""
    schema = body.model_json_schema(ref_template=_COMPONENTS + "{model}")
    for definition in schema.get("$defs", {}).values():
        if definition.get("title") in ("Choice", "Score", "Noul"):  # only Python gives their `type` a default
            definition.setdefault("required", []).append("type")
    refusals = {
        401: "The API key is missing or wrong.",
        403: "A web page from another origin sent the request.",
        408: "The body arrived too slowly.",
        413: "The body is too large.",
        415: "The Content-Encoding is unknown.",
        429: "The queue is full. Try again after `Retry-After` seconds.",
        500: "The model failed on this request.",
    }
    invalid = {
        "description": "The request is invalid or over a limit.",
        "model": OpenAIError if openai else InvalidRequest,
    }
    responses = {
        code: {"description": text, "model": OpenAIError if openai else Refusal} for code, text in refusals.items()
    }
    return {
        "responses": {400 if openai else 422: invalid, **responses},
        "openapi_extra": {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}},
    }


def complete_description(app: FastAPI, needs_key: bool) -> None:
    """Have the app's description list the bodies' definitions among its components, and the key if it has one."""
    describe = app.openapi

    def openapi() -> dict[str, Any]:
        description = describe()
        components = description.setdefault("components", {})
        for operations in description["paths"].values():
            content = operations.get("post", {}).get("requestBody", {}).get("content", {})
            definitions = content.get("application/json", {}).get("schema", {}).pop("$defs", {})
            components.setdefault("schemas", {}).update(definitions)
        if needs_key:
            components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
            description["security"] = [{"key": []}]
        return description

    app.openapi = openapi  # type: ignore[method-assign]
