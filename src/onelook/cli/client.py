"""Asking a running server in place of a local model."""

import hashlib
import ipaddress
import json
from time import monotonic, sleep
from types import TracebackType
from typing import Any, Self

import httpx2

from onelook.protocol.answers import Response
from onelook.protocol.errors import Location, ModelError, OnelookError, OverloadedError, RequestError, SetupError
from onelook.protocol.request import Request
from onelook.protocol.wire import to_body

_PATIENCE = 120  # seconds of waiting for a server that is busy or still loading
_CONNECT_SECONDS = 10


class Client:
    """Raises the errors that a local engine would. Safe to share between threads."""

    def __init__(self, url: str, api_key: str | None = None, patience: float = _PATIENCE) -> None:
        base = _base_url(url)
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise SetupError("the API key must be printable ASCII")
        self.url = str(base.copy_with(userinfo=b"")).rstrip("/")
        self._patience = patience
        self._http = httpx2.Client(
            base_url=base,
            headers={"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {}),
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),  # a CPU may rightly take minutes to answer
            trust_env=not _is_local(base.host),  # a proxy has no business seeing screenshots meant for this machine
        )

    def health(self) -> dict[str, Any]:
        """The server's `model`, and its `x_notice` if it has one."""
        return self._call("GET", "/health")

    def decide(self, request: Request) -> Response:
        sent = to_body(request)
        try:
            body = self._call("POST", "/v1/systemone", json.dumps(sent).encode(), {"x-session-id": _session(request)})
        except RequestError as error:
            raise RequestError(error.message, _own_location(error.loc, request, sent)) from None
        try:
            return Response.model_validate(body)
        except ValueError:
            raise SetupError(f"{self.url} did not answer as a System One server") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._http.close()

    def _call(
        self, method: str, path: str, content: bytes | None = None, headers: dict[str, str] | None = None
    ) -> dict[str, Any]:
        deadline = monotonic() + self._patience
        while True:
            try:
                reply = self._http.request(method, path, content=content, headers=headers)
            except httpx2.HTTPError as error:
                raise SetupError(f"no answer from {self.url} ({error}); is `onelook serve` running there?") from None
            if reply.status_code not in (429, 503) or monotonic() + _retry_after(reply) > deadline:
                return self._read(reply)
            sleep(_retry_after(reply))

    def _read(self, reply: httpx2.Response) -> dict[str, Any]:
        try:
            body = reply.json()
        except ValueError:
            body = None
        if reply.status_code == 200 and isinstance(body, dict):
            return body
        raise self._error(reply, body)

    def _error(self, reply: httpx2.Response, body: Any) -> OnelookError:
        match reply.status_code, body:
            case 422, {"detail": [{"msg": str(message), "loc": ["body", *loc]}, *_]}:
                return RequestError(message, tuple(loc))
            case 413, {"detail": {"message": str(message)}}:
                return RequestError(message)
            case 401, _:
                return SetupError(f"{self.url} needs its API key: set --api-key or ONELOOK_API_KEY")
            case 429, _:
                return OverloadedError(_retry_after(reply))
            case 500, {"detail": {"message": str(message)}}:
                return ModelError(message)
            case status, {"detail": {"message": str(message)}}:
                return SetupError(f"{self.url} answered {status}: {message}")
        return SetupError(f"{self.url} did not answer as a System One server (status {reply.status_code})")


def _own_location(loc: Location, request: Request, sent: dict[str, Any]) -> Location:
    """Where the user put the image that the server knows only by its place in the body."""
    assets = sent.get("assets", {})
    listed = [each for each in request.images if each.reference not in assets]
    places: dict[Location, Location] = {("images", index): each.loc for index, each in enumerate(listed)}
    places |= {("assets", each.reference): each.loc for each in request.images}
    return places.get(loc, loc)


def _session(request: Request) -> str:
    """The same for requests about one screenshot or text, which a cluster then sends to the replica that has it."""
    subject = request.images[0].image.source if request.images else json.dumps(request.state).encode()
    return hashlib.sha256(subject if isinstance(subject, bytes) else subject.tobytes()).hexdigest()[:32]


def _base_url(url: str) -> httpx2.URL:
    """People give the host alone, the API's root or the whole route."""
    try:
        parsed = httpx2.URL(url.strip() if "://" in url else f"http://{url.strip()}")
    except httpx2.InvalidURL:
        parsed = httpx2.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise SetupError(f"{url!r} is not a server's address, such as http://127.0.0.1:8000")
    return parsed.copy_with(path=parsed.path.rstrip("/").removesuffix("/systemone").removesuffix("/v1") or "/")


def _is_local(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _retry_after(reply: httpx2.Response) -> float:
    seconds = reply.headers.get("retry-after", "")
    return max(1, int(seconds)) if seconds.isdecimal() else 1
