"""What can be set about a server, apart from its model."""

from dataclasses import dataclass, field
from typing import Literal

from onelook.protocol.errors import SetupError
from onelook.protocol.limits import MAX_BODY_BYTES

DEFAULT_MAX_WAITING = 64
DEFAULT_UPLOAD_SECONDS = 30.0
LogLevel = Literal["debug", "info", "warning", "error"]
LogFormat = Literal["text", "json"]


@dataclass(frozen=True)
class ServerSettings:
    """Each of `api_keys` admits one tenant. `no_auth` lets programs reach a server without keys under any host name."""

    api_keys: tuple[str, ...] = field(default=(), repr=False)
    no_auth: bool = False
    max_body_bytes: int = MAX_BODY_BYTES
    upload_seconds: float = DEFAULT_UPLOAD_SECONDS
    max_waiting: int = DEFAULT_MAX_WAITING
    log_level: LogLevel = "info"
    log_format: LogFormat = "text"

    def __post_init__(self) -> None:
        if isinstance(self.api_keys, str):  # each of its letters would become a key
            raise SetupError("the API keys must be a tuple of strings, not one string")
        if not all(key and key.isascii() and key.isprintable() and " " not in key for key in self.api_keys):
            raise SetupError("an API key must be printable ASCII without spaces, and not empty")
        if self.api_keys and self.no_auth:
            raise SetupError("--no-auth contradicts the API key from --api-key or ONELOOK_API_KEY")
