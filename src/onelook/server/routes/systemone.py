"""`POST /v1/systemone`."""

from fastapi import APIRouter
from starlette.requests import Request as HttpRequest

from onelook.protocol.answers import Response
from onelook.protocol.wire import SystemOneRequest, parse_request
from onelook.server.plumbing.openapi import documented
from onelook.server.plumbing.service import service_of

router = APIRouter(tags=["Decisions"])


@router.post("/v1/systemone", summary="Answer questions about a state", **documented(SystemOneRequest))
async def systemone(http: HttpRequest) -> Response:
    """The System One protocol. The body is JSON, or multipart with the JSON in a part named `request`."""
    service = service_of(http)
    request = await service.read(http, lambda body: parse_request(body.document, body.parts))
    return await service.decide(http, request)
