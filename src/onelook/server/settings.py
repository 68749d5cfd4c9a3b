"""What can be set about a server, apart from its model."""

from dataclasses import dataclass, field

from onelook.protocol.errors import SetupError
from onelook.protocol.limits import MAX_BODY_BYTES

DEFAULT_MAX_WAITING = 64


@dataclass(frozen=True)
class Settings:
    """`no_auth` lets programs reach a server that has no key under any host name."""

    api_key: str | None = field(default=None, repr=False)
    no_auth: bool = False
    max_body_bytes: int = MAX_BODY_BYTES
    upload_seconds: float = 30.0
    max_waiting: int = DEFAULT_MAX_WAITING

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and " " not in key):
            raise SetupError("the API key must be printable ASCII without spaces, and not empty")
        if key is not None and self.no_auth:
            raise SetupError("--no-auth contradicts the API key from --api-key or ONELOOK_API_KEY")
