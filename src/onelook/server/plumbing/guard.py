"""Who may use the server: holders of a key or, if it has none, anyone but a web page from another origin."""

import hashlib
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from onelook.server.plumbing.tracing import route_path
from onelook.server.settings import ServerSettings

_PUBLIC = re.compile(r"/|/health|/openapi\.json|/docs(/.*)?|/static/.*")
_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[a-z0-9._-]+))(?::[0-9]+)?")


class Guard:
    """Refuses a request before any of its body is read. Routes added later are guarded too."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers, keys = Headers(scope=scope), self._settings.api_keys
            if not keys:
                _check_origin(headers, self._settings.no_auth)
            elif not (scope["method"] in ("GET", "HEAD") and _PUBLIC.fullmatch(route_path(scope))):
                _check_key(headers, keys)
        await self._app(scope, receive, send)


def tenant_of(headers: Headers) -> str:
    """Whose cache a request uses: that of its Bearer token, checked or not. Requests without one share a cache.

    The engine keeps the name beside its cached work, so it gets a digest and never the secret itself.
    """
    token = _bearer_token(headers)
    return hashlib.sha256(token).hexdigest() if token else ""


def _bearer_token(headers: Headers) -> bytes:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token.strip().encode() if scheme.lower() == "bearer" else b""


def has_key(headers: Headers, keys: tuple[str, ...]) -> bool:
    token = _bearer_token(headers)
    return any(hmac.compare_digest(token, key.encode()) for key in keys)


def _check_key(headers: Headers, keys: tuple[str, ...]) -> None:
    if not has_key(headers, keys):
        message = (
            "the API key is wrong"
            if _bearer_token(headers)
            else "this server needs the header 'Authorization: Bearer KEY'"
        )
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
    """Whether the host is an IP address or localhost, the names that no outside DNS server can answer for."""
    match = _HOST.fullmatch(host)
    name = (match["v6"] or match["name"]) if match else ""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return True
