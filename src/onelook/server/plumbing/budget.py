"""One bound on the memory that all requests' bodies hold, from their first byte to the last of the response."""

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from onelook.protocol.errors import OverloadedError

_LARGEST_BODIES = 8
"""The budget has room for this many bodies of the largest size."""
_LARGE_RESPONSE = 2**16
"""A response with more bytes than this keeps its lease until the client has read it."""


class BodyBudget:
    """Middleware that gives each request a `Lease`, and ends it once the response has left."""

    def __init__(self, app: ASGIApp, max_body_bytes: int) -> None:
        self._app = app
        self.size = self.free = _LARGEST_BODIES * max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_drain(message: Message) -> None:
            # A response repeats the request's ids and names, so it can be as large. uvicorn would keep a last chunk
            # in its buffer and return at once, but before one more, empty chunk it waits for the client to read.
            if len(message.get("body", b"")) > _LARGE_RESPONSE and not message.get("more_body"):
                await send({**message, "more_body": True})
                message = {"type": "http.response.body"}
            await send(message)

        lease = scope["onelook.lease"] = Lease(self)
        try:
            await self._app(scope, receive, send_and_drain)
        finally:
            lease.end()


class Lease:
    """One request's part of the budget. Only the event loop touches it, so it needs no lock."""

    def __init__(self, budget: BodyBudget) -> None:
        self._budget = budget
        self._held = 0

    def hold(self, size: int) -> None:
        """Hold `size` bytes in all. A request counts as half the budget at most, so it always fits an idle server."""
        budget = self._budget
        size = min(size, budget.size // 2)
        if size - self._held > budget.free:
            raise OverloadedError(1)
        budget.free -= size - self._held
        self._held = size

    def end(self) -> None:
        self.hold(0)


def lease_of(http: Request) -> Lease:
    lease: Lease = http.scope["onelook.lease"]
    return lease
