"""Failures as HTTP responses, in the shape that each route's clients parse."""

import logging
import math
import traceback
from http import HTTPStatus
from typing import Literal

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from onelook.protocol.errors import OnelookError, OverloadedError, RequestError, SetupError

CLIENT_LEFT = 499  # nginx's status for this; it reaches only the log and the metrics
_OPENAI_PATHS = ("/v1/decisions", "/v1/chat/")
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    501: "api_error",
    503: "unavailable_error",
}
_log = logging.getLogger("onelook.server")


class NotReadyError(OnelookError):
    """The server listens, but its model is still loading or can no longer answer."""

    def __init__(self, state: Literal["loading", "failed"], reason: str) -> None:
        super().__init__(reason)
        self.state = state


def error_response(error: Exception, path: str) -> JSONResponse:
    """System One's error body, or OpenAI's on the routes that its clients call."""
    status, message, headers = _describe(error)
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    loc = error.loc if isinstance(error, RequestError) else ()
    if path.startswith(_OPENAI_PATHS):
        param = ".".join(map(str, loc)) or None
        body = {"message": f"{param}: {message}" if param else message, "type": kind, "param": param, "code": None}
        return JSONResponse({"error": body}, 400 if status == 422 else status, headers)
    if status == 422:
        return JSONResponse({"detail": [{"loc": ["body", *loc], "msg": message, "type": "value_error"}]}, status)
    state = {"status": error.state} if isinstance(error, NotReadyError) else {}
    return JSONResponse({**state, "detail": {"error_type": kind, "message": message}}, status, headers)


def log_failure(error: Exception) -> None:
    """Log where the server itself failed. A library's exception may quote the request, so its text is left out."""
    if isinstance(error, OnelookError):
        _log.error("%s: %r", type(error).__name__, str(error))
    else:
        _log.error("%s\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)).rstrip())


def _describe(error: Exception) -> tuple[int, str, dict[str, str]]:
    match error:
        case RequestError():
            return 422, error.message, {}
        case OverloadedError():
            return 429, str(error), {"retry-after": str(max(1, math.ceil(error.retry_after)))}
        case HTTPException():
            return error.status_code, error.detail, dict(error.headers or {})
        case ClientDisconnect():
            return CLIENT_LEFT, "the client closed the connection", {}
        case NotReadyError():
            return 503, str(error), {"retry-after": "5"}
        case SetupError():
            return 501, str(error), {}
        case OnelookError():
            return 500, str(error), {}
    return 500, HTTPStatus.INTERNAL_SERVER_ERROR.phrase, {}
