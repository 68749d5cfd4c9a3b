"""`POST /v1/systemone`."""

from concurrent.futures import Future
from typing import Annotated, Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.requests import Request as HttpRequest

from onelook.protocol.answers import Response
from onelook.protocol.content import Content
from onelook.protocol.limits import MAX_IMAGES, MAX_QUESTIONS
from onelook.protocol.questions import CuaForm, Question
from onelook.protocol.wire import parse_request
from onelook.server.plumbing.body import Body
from onelook.server.plumbing.openapi import documented
from onelook.server.plumbing.service import service_of

router = APIRouter(tags=["Decisions"])
_EXAMPLE = {
    "model": "jev-latest",
    "state": "Dialog: 'Save changes to report.txt?' Buttons: Save, Discard, Cancel",
    "questions": {
        "next": {
            "type": "choice",
            "instructions": "Keep the changes",
            "criteria": {"save": "Click Save", "discard": "Click Discard"},
        },
        "blocked": {"type": "noul", "instructions": "Is a dialog open?"},
    },
}


class Asset(BaseModel):
    """An image, in base64 or in the multipart part that `part` names."""

    type: Literal["image"] = "image"
    data_base64: str | None = None
    part: str | None = None


class SystemOneRequest(BaseModel, json_schema_extra={"examples": [_EXAMPLE]}):
    """Questions about one state. For a screenshot, the state is `{"image": "data:image/png;base64,…"}`."""

    model: str | None = Field(None, description="Any name. The response names the weights that answered.")
    state: Content
    questions: dict[str, Annotated[Question, Field(discriminator="type")]] = Field(
        min_length=1, max_length=MAX_QUESTIONS
    )
    assets: dict[str, Asset] | None = Field(None, description="Images, by the text that stands for each.")
    images: list[str] | None = Field(None, max_length=MAX_IMAGES, description="Images as base64 or data URLs.")
    media: list[dict[str, Any]] | None = Field(None, description="Images `{type, data}`, placed at `<image:N>`.")
    x_cua: CuaForm | None = None


@router.post("/v1/systemone", summary="Answer questions about a state", **documented(SystemOneRequest))
async def systemone(http: HttpRequest) -> Response:
    """The System One protocol. The body is JSON, or multipart with the JSON in a part named `request`."""
    service = service_of(http)

    def start(body: Body) -> Future[Response]:
        return service.engine.submit(parse_request(body.document, body.parts))

    return await service.finish(http, await service.prepare(http, start, Future.cancel))
