"""A checked request for generated text, and its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator

from onelook.protocol.answers import Usage
from onelook.protocol.content import to_json_values
from onelook.protocol.errors import Location, RequestError
from onelook.protocol.image import Image
from onelook.protocol.limits import MAX_MESSAGES, MAX_STOP_LENGTH, MAX_STOPS
from onelook.protocol.request import Attachment, check_image_count
from onelook.protocol.schema import Schema, at

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
TokenCount = Annotated[StrictInt, Field(ge=1)]
Temperature = Annotated[float, Field(ge=0, le=2, strict=True)]
TopP = Annotated[float, Field(ge=0, le=1, strict=True)]


class Sampling(Schema):
    """How each token is chosen, and when to end. Temperature 0 always takes the likeliest."""

    max_tokens: TokenCount | None = None
    temperature: Temperature = 0
    top_p: TopP = 1
    seed: StrictInt | None = None
    stop: list[str] = Field(default_factory=list, max_length=MAX_STOPS)

    @field_validator("stop", mode="before")
    @classmethod
    def _check_stops(cls, stop: Any) -> Any:
        stops = to_json_values([stop] if isinstance(stop, str) else stop or [], {})
        if isinstance(stops, list) and any(isinstance(x, str) and not 1 <= len(x) <= MAX_STOP_LENGTH for x in stops):
            raise RequestError(f"a stop string must have 1 to {MAX_STOP_LENGTH} characters")
        return stops


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | Attachment, ...]


@dataclass(frozen=True)
class Chat:
    """With `raw`, the one message is the whole prompt: there is no template, and its control tokens count."""

    messages: tuple[Message, ...]
    sampling: Sampling
    think: bool = False
    raw: bool = False

    @property
    def images(self) -> list[Attachment]:
        return [part for message in self.messages for part in message.parts if isinstance(part, Attachment)]


class Completion(BaseModel):
    """`token_ids` are all that were generated, with those that ended it. `text` has no stop token or stop string."""

    model_config = ConfigDict(frozen=True)

    model: str
    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    usage: Usage
    tokens_per_second: float | None
    """From the first token to the last, so without the prompt. None for a single token."""


def build_chat(
    prompt: str | Sequence[Mapping[str, Any]],
    sampling: Sampling,
    images: Sequence[Image] = (),
    *,
    system: str | None = None,
    think: bool = False,
    raw: bool = False,
) -> Chat:
    """Check a user's turn, which its images open, or a list of OpenAI's messages."""
    if not isinstance(prompt, str):
        if raw or images or system is not None:
            raise RequestError("raw, images and system go with a prompt that is a string, not with messages")
        return Chat(_read_messages(prompt), sampling, think)
    if raw and (think or system is not None):
        raise RequestError("a raw prompt has no chat template, so system and think cannot apply")
    if not (isinstance(images, list | tuple) and all(isinstance(image, Image) for image in images)):
        raise RequestError("must be a list of onelook.Image", ("images",))
    if not (prompt or images):
        raise RequestError("the prompt is empty")
    check_image_count(len(images))
    attachments = [Attachment(image, image.reference, ("images", index)) for index, image in enumerate(images)]
    first = [] if system is None else [Message("system", (_text(system, ("system",)),))]
    return Chat((*first, Message("user", (*attachments, _text(prompt, ("prompt",))))), sampling, think, raw)


def _read_messages(messages: Any) -> tuple[Message, ...]:
    if not isinstance(messages, list | tuple) or not 1 <= len(messages) <= MAX_MESSAGES:
        raise RequestError(f"must be an array of 1 to {MAX_MESSAGES:,} messages", ("messages",))
    images: list[Attachment] = []
    return tuple(_read_message(message, images, ("messages", index)) for index, message in enumerate(messages))


def _read_message(message: Any, images: list[Attachment], loc: Location) -> Message:
    if not isinstance(message, Mapping):
        raise RequestError("must be an object with a role and content", loc)
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"must be one of {', '.join(_ROLES)}", (*loc, "role"))
    for name, value in message.items():
        if name not in ("role", "content") and value:  # clients send a reply back with its empty fields
            raise RequestError("is not supported", (*loc, name))
    if isinstance(content, str):
        return Message(_ROLES[role], (_text(content, (*loc, "content")),))
    if not isinstance(content, list | tuple):
        raise RequestError("must be a string or an array of parts", (*loc, "content"))
    return Message(_ROLES[role], tuple(_read_part(x, images, (*loc, "content", i)) for i, x in enumerate(content)))


def _read_part(part: Any, images: list[Attachment], loc: Location) -> str | Attachment:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return _text(text, loc)
        case {"type": "image_url", "image_url": {"detail": detail}} if detail not in (None, "auto", "high"):
            raise RequestError("is not supported: send the image at the size wanted", (*loc, "image_url", "detail"))
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            with at(*loc, "image_url"):
                return _read_part(Image.from_base64(url), images, (*loc, "image_url"))
        case Image():
            check_image_count(len(images) + 1)
            images.append(Attachment(part, part.reference, loc))
            return images[-1]
    raise RequestError("must be a text part with text, or an image_url part with image_url.url", loc)


def _text(text: Any, loc: Location) -> str:
    if not isinstance(text, str):
        raise RequestError("must be a string", loc)
    return str(to_json_values(text, {}, loc))
