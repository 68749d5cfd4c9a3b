"""A checked request for generated text, and its result."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, WithJsonSchema, field_validator

from onelook.protocol.answers import Usage
from onelook.protocol.content import to_json_values
from onelook.protocol.errors import Location, RequestError
from onelook.protocol.image import Image, as_image, check_image_count
from onelook.protocol.lifting import image_in, split_images
from onelook.protocol.limits import MAX_MESSAGES, MAX_STOP_LENGTH, MAX_STOPS
from onelook.protocol.request import Attachment
from onelook.protocol.schema import Schema, at

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
TokenCount = Annotated[StrictInt, Field(ge=1)]
Temperature = Annotated[float, Field(ge=0, le=2, strict=True)]
Part = str | Attachment
_Share = Annotated[float, Field(ge=0, le=1, strict=True)]
_Penalty = Annotated[float, Field(ge=-2, le=2, strict=True)]
_STRING_OR_STRINGS = WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}})
_UNREAD_FIELDS = ("cache_control", "id", "reasoning", "reasoning_content")
"""A client's notes on a message, and the reasoning behind an earlier reply, which Qwen's template leaves out too."""


class Sampling(Schema):
    """How each token is chosen, and when to end. Temperature 0 always takes the likeliest."""

    max_tokens: TokenCount | None = None
    temperature: Temperature = 0
    top_k: StrictInt = Field(default=0, ge=-1, description="Sample among this many tokens. 0 and -1 mean all.")
    top_p: _Share = 1
    min_p: _Share = 0
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    repetition_penalty: float = Field(default=1, ge=0.1, le=10, strict=True)
    seed: StrictInt | None = None
    stop: Annotated[list[str], _STRING_OR_STRINGS] = Field(default_factory=list, max_length=MAX_STOPS)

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
    parts: tuple[Part, ...]
    name: str | None = None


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
    """`token_ids` include the tokens that ended the generation, whereas `text` has no stop token or stop string."""

    model_config = ConfigDict(frozen=True)

    model: str
    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    usage: Usage
    tokens_per_second: float | None
    """Timed from the first token to the last, so the prompt is not counted. It is None for a single token."""


def build_chat(
    prompt: str | Sequence[Mapping[str, Any]],
    sampling: Sampling,
    images: Sequence[Image] = (),
    *,
    system: str | None = None,
    think: bool = False,
    raw: bool = False,
) -> Chat:
    """Check `prompt`: either the text of one user turn, which follows `images`, or a list of OpenAI's messages."""
    if not isinstance(prompt, str):
        if raw or images or system is not None:
            raise RequestError("raw, images and system go with a prompt that is a string, not with messages")
        return Chat(_read_messages(prompt), sampling, think)
    if raw and (think or system is not None):
        raise RequestError("a raw prompt has no chat template, so system and think cannot apply")
    given = [as_image(image) for image in images] if isinstance(images, list | tuple) else [None]
    if None in given:
        raise RequestError("must be a list of onelook.Image", ("images",))
    if not (prompt or images):
        raise RequestError("the prompt is empty")
    found: list[Attachment] = []
    first = [] if system is None else [Message("system", _read_text(system, found, ("system",)))]
    shown = [_attach(image, found, ("images", index)) for index, image in enumerate(given) if image]
    said = (_text(prompt, ("prompt",)),) if raw else _read_text(prompt, found, ("prompt",))
    return Chat((*first, Message("user", (*shown, *said))), sampling, think, raw)


def _read_messages(messages: Any) -> tuple[Message, ...]:
    if not isinstance(messages, list | tuple) or not 1 <= len(messages) <= MAX_MESSAGES:
        raise RequestError(f"must be an array of 1 to {MAX_MESSAGES:,} messages", ("messages",))
    images: list[Attachment] = []
    read = [_read_message(message, images, ("messages", index)) for index, message in enumerate(messages)]
    return _with_one_system_turn(read)


def _with_one_system_turn(messages: list[Message]) -> tuple[Message, ...]:
    """Qwen was trained on one system turn, at the start, so all system messages are joined there in their order."""
    system = [message for message in messages if message.role == "system"]
    if len(system) > 1:
        parts = [part for message in system for part in ("\n\n", *message.parts)]
        system = [Message("system", _joined(parts[1:]))]
    return (*system, *(message for message in messages if message.role != "system"))


def _joined(parts: Iterable[Part]) -> tuple[Part, ...]:
    """Join neighbouring texts, since the chat template spends interpreted code on every part."""
    joined: list[Part] = []
    for is_text, group in groupby(parts, key=lambda part: isinstance(part, str)):
        run = list(group)
        joined += ["".join(map(str, run))] if is_text else run
    return tuple(joined)


def _read_message(message: Any, images: list[Attachment], loc: Location) -> Message:
    if not isinstance(message, Mapping):
        raise RequestError("must be an object with a role and content", loc)
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"must be one of {', '.join(_ROLES)}", (*loc, "role"))
    for field, value in message.items():
        # Clients send a reply back whole, with its empty fields such as `tool_calls`.
        if value and field not in ("role", "content", "name", *_UNREAD_FIELDS):
            raise RequestError("is not supported", (*loc, field))
    name = _text(message["name"], (*loc, "name")) if message.get("name") else None
    if isinstance(content, str):
        return Message(_ROLES[role], _read_text(content, images, (*loc, "content")), name)
    if not isinstance(content, list | tuple):
        raise RequestError("must be a string or an array of parts", (*loc, "content"))
    parts = (_read_part(part, images, (*loc, "content", index)) for index, part in enumerate(content))
    return Message(_ROLES[role], _joined(chain.from_iterable(parts)), name)


def _read_part(part: Any, images: list[Attachment], loc: Location) -> tuple[Part, ...]:
    """Text, or an image in the form of any API that `image_in` knows."""
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return _read_text(text, images, loc)
        case {"image_url": _}:
            loc = (*loc, "image_url")
    with at(*loc):
        image = as_image(part) or image_in(part)
    if image is None:
        raise RequestError("must be a text part with text, or an image_url part with image_url.url", loc)
    return (_attach(image, images, loc),)


def _read_text(text: Any, images: list[Attachment], loc: Location) -> tuple[Part, ...]:
    """A text, cut at the encoded images in it. The model could make nothing of their base64."""
    text = _text(text, loc)
    with at(*loc):
        image = image_in(text)
        pieces = [image] if image else split_images(text)
    return tuple(piece if isinstance(piece, str) else _attach(piece, images, loc) for piece in pieces)


def _attach(image: Image, images: list[Attachment], loc: Location) -> Attachment:
    with at(*loc):
        check_image_count(len(images) + 1)
    images.append(Attachment(image, image.reference, loc))
    return images[-1]


def _text(text: Any, loc: Location) -> str:
    if not isinstance(text, str):
        raise RequestError("must be a string", loc)
    return str(to_json_values(text, {}, loc))
