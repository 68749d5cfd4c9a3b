"""Who may use the server: holders of the key, or without one, anyone but a web page from another origin."""

import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from onelook.server.settings import Settings
from onelook.server.tracing import route_path

_PUBLIC = re.compile(r"/|/health|/openapi\.json|/docs(/.*)?|/static/.*")
_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]+))(?::[0-9]+)?")


class Guard:
    """Refuses a request before any of its body is read. Routes added later are guarded too."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers, key = Headers(scope=scope), self._settings.api_key
            if key is None:
                _check_origin(headers, self._settings.no_auth)
            elif not (scope["method"] in ("GET", "HEAD") and _PUBLIC.fullmatch(route_path(scope))):
                _check_key(headers, key)
        await self._app(scope, receive, send)


def _check_key(headers: Headers, key: str) -> None:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(token.strip().encode(), key.encode()):
        message = "the API key is wrong" if token else "this server needs the header 'Authorization: Bearer KEY'"
        raise HTTPException(401, message, {"www-authenticate": "Bearer"})


def _check_origin(headers: Headers, no_auth: bool) -> None:
    """Browsers name the page in `Origin`. A page can also point its own domain at this machine, which `Host` shows."""
    host, origin = headers.get("host", "localhost").lower(), headers.get("origin")
    if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
        raise HTTPException(403, "a web page from another origin cannot use this server")
    if not _cannot_be_rebound(host) and (origin is not None or not no_auth):
        remedy = "--api-key" if origin else "--api-key or --no-auth"
        raise HTTPException(403, f"address this server as localhost or by its IP address, or start it with {remedy}")


def _cannot_be_rebound(host: str) -> bool:
    match = _HOST.fullmatch(host)
    name = (match["v6"] or match["name"]) if match else ""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return True
