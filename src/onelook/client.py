"""`onelook.connect`: ask a running server as one would ask a local engine. It imports no PyTorch."""

import asyncio
import hashlib
import ipaddress
import json
import os
import threading
import weakref
from asyncio import sleep
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from time import monotonic
from typing import Any, Self

import httpx2

from onelook.protocol.answers import Response
from onelook.protocol.decider import Decider
from onelook.protocol.errors import Location, ModelError, OnelookError, OverloadedError, RequestError, SetupError
from onelook.protocol.request import Request
from onelook.protocol.wire import to_body

PATIENCE = 120
"""Seconds to keep asking a server that says it is full or still loading."""
RETRY_SECONDS = (0, 0.5, 2, 5)
"""The pause before each new attempt at a request that was lost, for example with a replica that died."""
_CONNECT_SECONDS = 10


def connect(url: str = "http://127.0.0.1:8000", api_key: str | None = None, *, patience: float = PATIENCE) -> Client:
    """A client of the `onelook serve` at `url`. Nothing is sent until the first question.

    The key defaults to `ONELOOK_API_KEY`. If that lists several, as a server's may, the first is used.
    """
    if api_key is None:
        api_key = os.environ.get("ONELOOK_API_KEY")
    return Client(url, api_key, patience)


class Client(Decider):
    """Raises the errors that a local engine would. It is safe to share between threads and between event loops.

    Every request runs on the client's own event loop, in a background thread. Blocking and async callers therefore
    share one connection pool and one retry loop, and cancelling either closes the connection, which stops the server.
    """

    def __init__(self, url: str, api_key: str | None = None, patience: float = PATIENCE) -> None:
        base = _base_url(url)
        key = next(iter((api_key or "").split()), "")
        if not (key.isascii() and key.isprintable()):
            raise SetupError("the API key must be printable ASCII")
        self.url = str(base.copy_with(userinfo=b"")).rstrip("/")
        self._patience, self._has_key, self._has_answered = patience, bool(key), False
        self._http = httpx2.AsyncClient(
            base_url=base,
            headers={"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {}),
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),  # a CPU may rightly take minutes to answer
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=32),
            trust_env=not _is_local(base.host),  # a proxy has no business seeing screenshots meant for this machine
        )
        self._loop, self._lock, closed = asyncio.new_event_loop(), threading.Lock(), asyncio.Event()
        arguments = (self._loop, self._http, closed)
        self._thread = threading.Thread(target=_run_until, args=arguments, name="onelook-client", daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, self._loop.call_soon_threadsafe, closed.set)

    def submit(self, request: Request, progress: Callable[[float], None] | None = None) -> Future[Response]:
        """Send a request and return at once. A server reports no progress, so `progress` is never called."""
        return self._start(lambda: self._ask(request))

    def health(self) -> dict[str, Any]:
        """Wait for the server to be ready. Returns its `model`, and its `x_notice` if it has one."""
        return self._start(lambda: self._call("GET", "/health")).result()

    def close(self) -> None:
        """Close the connections. Requests that still wait fail."""
        with self._lock:
            self._stop()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start[T](self, work: Callable[[], Coroutine[Any, Any, T]]) -> Future[T]:
        with self._lock:
            if not self._stop.alive:
                raise OnelookError("the client is closed")
            if not self._thread.is_alive():
                raise SetupError("a client does not survive a fork: call onelook.connect in each process")
            return asyncio.run_coroutine_threadsafe(self._unless_closed(work), self._loop)

    async def _unless_closed[T](self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """`close` cancels every request. Their callers did not ask for that, and get an ordinary error."""
        try:
            return await work()
        except asyncio.CancelledError:
            if self._stop.alive:
                raise
            raise OnelookError("the client is closed") from None

    async def _ask(self, request: Request) -> Response:
        sent, content, session = await asyncio.to_thread(_encode, request)
        try:
            body = await self._call("POST", "/v1/systemone", content, {"x-session-id": session})
        except RequestError as error:
            raise RequestError(error.message, _own_location(error.loc, request, sent)) from None
        try:
            return Response.model_validate(body)
        except ValueError:
            raise SetupError(f"{self.url} did not answer as a System One server") from None

    async def _call(
        self, method: str, path: str, content: bytes | None = None, headers: dict[str, str] | None = None
    ) -> dict[str, Any]:
        """The only place that retries. A decision changes nothing on the server, so sending it again is safe."""
        deadline, pauses = monotonic() + self._patience, iter(RETRY_SECONDS)
        while True:
            try:
                reply = await self._http.request(method, path, content=content, headers=headers)
            except httpx2.HTTPError as cause:
                reason = str(cause) or type(cause).__name__
                error: OnelookError = SetupError(
                    f"no answer from {self.url} ({reason}); is `onelook serve` running there?"
                )
                # An address that has never answered is more likely wrong than restarting.
                pause = next(pauses, None) if self._has_answered else None
            else:
                self._has_answered, body = True, _json(reply)
                if reply.status_code == 200 and isinstance(body, dict):
                    return body
                error, pause = self._error(reply, body), None
                if reply.status_code in (429, 503) and monotonic() + _retry_after(reply) <= deadline:
                    pause = _retry_after(reply)
                elif reply.status_code in (500, 502, 504) and not isinstance(error, ModelError):
                    pause = next(pauses, None)
            if pause is None:
                raise error
            await sleep(pause)

    def _error(self, reply: httpx2.Response, body: Any) -> OnelookError:
        match reply.status_code, body:
            case 422, {"detail": [{"msg": str(message), "loc": ["body", *loc]}, *_]}:
                return RequestError(message, tuple(loc))
            case 413, {"detail": {"message": str(message)}}:
                return RequestError(message)
            case 401, _ if self._has_key:
                return SetupError(f"{self.url} refused the API key")
            case 401, _:
                return SetupError(f"{self.url} needs its API key: give api_key, --api-key or ONELOOK_API_KEY")
            case 429, _:
                return OverloadedError(_retry_after(reply))
            case 500, {"detail": {"message": str(message)}}:
                return ModelError(message)
            case status, {"detail": {"message": str(message)}}:
                return SetupError(f"{self.url} answered {status}: {message}")
        return SetupError(f"{self.url} did not answer as a System One server (status {reply.status_code})")


def _run_until(loop: asyncio.AbstractEventLoop, http: httpx2.AsyncClient, closed: asyncio.Event) -> None:
    """The client's thread. It holds no reference to the client, so that one that is dropped closes too."""

    async def serve() -> None:
        await closed.wait()
        requests = asyncio.all_tasks() - {asyncio.current_task()}
        for request in requests:
            request.cancel()
        await asyncio.gather(*requests, return_exceptions=True)
        await http.aclose()

    loop.run_until_complete(serve())
    loop.close()


def _encode(request: Request) -> tuple[dict[str, Any], bytes, str]:
    """The body, its bytes, and a session id that is the same for requests about one screenshot or text.

    A cluster sends a session's requests to one replica, whose cache then has the screenshot.
    """
    body = to_body(request)
    subject = next(iter(body.get("images", [])), None) or [*body.get("assets", {}).values()][:1] or body["state"]
    return body, json.dumps(body).encode(), hashlib.sha256(json.dumps(subject).encode()).hexdigest()[:32]


def _own_location(loc: Location, request: Request, sent: dict[str, Any]) -> Location:
    """Where the user put the image that the server knows only by its place in the body."""
    assets = sent.get("assets", {})
    listed = [each for each in request.images if each.reference not in assets]
    places: dict[Location, Location] = {("images", index): each.loc for index, each in enumerate(listed)}
    places |= {("assets", each.reference): each.loc for each in request.images}
    return places.get(loc, loc)


def _base_url(url: str) -> httpx2.URL:
    """The server's root, whether the user gave the host alone, the API's root or the whole route."""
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


def _json(reply: httpx2.Response) -> Any:
    try:
        return reply.json()
    except ValueError:
        return None


def _retry_after(reply: httpx2.Response) -> float:
    seconds = reply.headers.get("retry-after", "")
    return max(1, int(seconds)) if seconds.isdecimal() else 1
