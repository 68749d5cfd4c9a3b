"""A session for clients that name none, added in Ray Serve's proxy before its router reads the header.

Clusters name this module by its import path in their settings, which is why it stays outside `ray_app/`.
"""

from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send


def middleware() -> list[Middleware]:
    """Ray calls this when `RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH` names it."""
    return [Middleware(ConnectionAsSession)]


class ConnectionAsSession:
    """An agent keeps its connection open, so its follow-up questions reach the replica that has its screenshot."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope.get("client"):
            MutableHeaders(scope=scope).setdefault("x-session-id", "{}:{}".format(*scope["client"]))
        await self._app(scope, receive, send)
