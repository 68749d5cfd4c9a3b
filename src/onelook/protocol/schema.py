"""Pydantic models whose failures are `RequestError`s."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from onelook.protocol.errors import RequestError

_MANY_FIELDS = 64
"""An object with more fields than this is searched for an unknown one before pydantic sees it."""
_PLAIN_WORDS = {
    "missing": "this field is required",
    "extra_forbidden": "unknown field",
    "dict_type": "must be an object",
    "model_type": "must be an object",
    "list_type": "must be an array",
    "string_type": "must be a string",
}


@contextmanager
def at(*loc: str | int) -> Iterator[None]:
    """Report the first fault found in the block as a `RequestError` under the field `loc`."""
    try:
        yield
    except RequestError as error:
        raise RequestError(error.message, (*loc, *error.loc)) from None
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        cause = first.get("ctx", {}).get("error")
        if not isinstance(cause, RequestError):
            cause = RequestError(_PLAIN_WORDS.get(first["type"], first["msg"][:1].lower() + first["msg"][1:]))
        field = [part for part in first["loc"] if part != "[key]"]
        raise RequestError(cause.message, (*loc, *field, *cause.loc)) from None


class Schema(BaseModel):
    """A part of a request. Unknown fields are refused, since a misspelt one would silently change the prompt."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    if not TYPE_CHECKING:  # type checkers keep the signature that they derive from the fields

        def __init__(self, /, **fields):
            with at():
                super().__init__(**fields)

    @model_validator(mode="before")
    @classmethod
    def _stop_at_first_unknown_field(cls, value: Any) -> Any:
        """Pydantic would describe every one of them, which for a huge object holds the interpreter for seconds."""
        if isinstance(value, dict) and len(value) > _MANY_FIELDS and cls.model_config.get("extra") == "forbid":
            known = {field.alias or name for name, field in cls.model_fields.items()}
            for name in value:
                if name not in known:
                    raise RequestError(_PLAIN_WORDS["extra_forbidden"], (name,))
        return value

    @classmethod
    def parse(cls, value: Any, *loc: str | int) -> Self:
        with at(*loc):
            return cls.model_validate(value)
