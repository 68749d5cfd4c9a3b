"""Finding the images in JSON values, in all the forms that clients and other APIs write them.

To *lift* an image is to take it out of a value, and leave its reference in its place.

An image that stayed in a prompt as text would get a confident answer about something else. So whatever is plainly
meant as an image is either read, or refused with the reason.
"""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, NoReturn

from onelook.protocol.errors import Location, RequestError
from onelook.protocol.folders import Folders
from onelook.protocol.formats import IMAGE_SUFFIXES, READABLE, SIGNATURE_BYTES, format_of
from onelook.protocol.image import DATA_URL_HEAD, REFERENCE, Image, decode_base64
from onelook.protocol.schema import at

Found = Callable[[Image, Location], str]
"""Is given each image and its place, and returns the text that stands for it."""

# The vocabulary of image blocks: OpenAI's, Anthropic's, Gemini's, MCP's, Bedrock's, LangChain's and our own. Each is
# an object, or a few nested ones, with one key that carries the image and others that only describe it.
_IMAGE_TYPES = ("image", "image_url", "input_image", "computer_screenshot")
_NEUTRAL_TYPES = (None, "base64", "url", "file", "media", "resource")
_MEDIA_TYPE_KEYS = ("mimeType", "mime_type", "mediaType", "media_type")
_DESCRIBING_KEYS = frozenset(
    {"type", "format", "detail", "source_type", "encoding", "uri", "cache_control", "annotations", "_meta"}
).union(_MEDIA_TYPE_KEYS, ("x_region", "region"))
_CARRYING_KEYS = frozenset(
    {"data", "data_base64", "base64", "b64_json", "bytes", "blob", "url", "path", "image", "image_url", "imageUrl"}
    | {"source", "resource", "inline_data", "inlineData", "file_data", "fileData", "file_uri", "fileUri", "file_id"}
)

_FILE_NAME = re.compile(rf".{{1,4096}}(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}|\.hei[cf])", re.IGNORECASE)
_ADDRESS = re.compile(r"(?:https?|file)://", re.IGNORECASE)
_IMAGE_FIELD = re.compile(r"(?:image|img|screenshot)s?(?:[_-]?(?:path|file|url)s?)?", re.IGNORECASE)
_MAYBE_IMAGE_FIELDS = ("screen", "before", "after")  # which may just as well hold the address of a page
_BASE64_START = re.compile(r"\s*([\w+/-]{36}[\w+/\r\n-]*)", re.ASCII)
_MIN_INLINE_LENGTH = 1000
"""Base64 within a longer text is an image from this length on. The icons in a page's HTML are mostly shorter."""
_INLINE_STARTS = ("iVBORw0KGgo", "/9j/", "UklGR", "R0lGOD", ";base64,")
_INLINE_IMAGE = re.compile(
    rf"(?:data:[\w/.+;=-]{{0,100}};base64,|(?<![\w+/]))([A-Za-z0-9+/]{{{_MIN_INLINE_LENGTH},}}={{0,2}})", re.ASCII
)


class _Block(NamedTuple):
    """What is left of a block without its wrapper: the innermost key, its value, and what the wrapper said of it."""

    key: str
    payload: Any
    is_declared_image: bool
    region: Any


def lift(value: Any, loc: Location, found: Found, folders: Folders | None = None) -> Any:
    """A copy of `value` in which each image, with its wrapper, has given way to the text that `found` returns."""
    if isinstance(value, list):
        return [lift(item, (*loc, index), found, folders) for index, item in enumerate(value)]
    if isinstance(value, str):
        try:
            pieces = split_images(value)
        except RequestError as error:  # `at` does the same, but is too slow for every string of a large state
            raise RequestError(error.message, loc) from None
        return "".join([piece if isinstance(piece, str) else found(piece, loc) for piece in pieces])
    if not isinstance(value, dict):
        return value
    if (block := _unwrap(value)) is None or not _holds_image(block):
        if "x_region" in value:
            raise RequestError("must stand beside only an image's path, url or data", (*loc, "x_region"))
        return {check_name(key, loc): lift(item, (*loc, key), found, folders) for key, item in value.items()}
    if _is_reference(block.payload) and block.region is None:  # the wrapper of an image that was taken out before
        return block.payload
    with at(*loc):
        image = _read(block, folders)
    return found(image, loc)


def image_in(value: Any) -> Image | None:
    """The image that this one value is: a data URL, the base64 of an image file, or an image block."""
    if isinstance(value, str):
        return Image.from_base64(value) if is_encoded_image(value) else None
    block = _unwrap(value) if isinstance(value, dict) else None
    return _read(block, None) if block and _holds_image(block) else None


def read_image(value: Any, folders: Folders | None = None) -> Image:
    """Read a value that can only be an image, such as an entry of `images`. Keys that mean nothing here are ignored."""
    if not isinstance(value, dict):
        return _read(_Block("", value, True, None), folders)
    known = {key: item for key, item in value.items() if key in _CARRYING_KEYS or key in _DESCRIBING_KEYS}
    return _read(_unwrap(known | {"type": "image"}) or _Block("", None, True, None), folders)


def split_images(text: str) -> list[str | Image]:
    """A text cut at its images. It may be one as a whole, or have some pasted in, as Markdown and tools' output do."""
    if is_encoded_image(text):
        return [Image.from_base64(text)]
    if len(text) < _MIN_INLINE_LENGTH or not any(start in text for start in _INLINE_STARTS):
        return [text]
    pieces: list[str | Image] = []
    end = 0
    for match in _INLINE_IMAGE.finditer(text):
        if _format_of_base64(match[1]) in READABLE:
            pieces += [text[end : match.start()], Image.from_base64(match[1])]
            end = match.end()
    return [piece for piece in (*pieces, text[end:]) if piece != ""]


def check_name(name: str, loc: Location) -> str:
    """Keys and the names of options are always text."""
    if is_encoded_image(name):
        raise RequestError("a key or an option's name cannot be an image: put the image in its value", loc)
    return name


def refuse_images(value: Any, loc: Location, reason: str) -> None:
    """For a field that the model is never shown as more than text."""

    def refuse(_: Image, place: Location) -> NoReturn:
        raise RequestError(reason, place)

    lift(value, loc, refuse)


def refuse_unknown_images(fields: Mapping[str, Any], known: Collection[str]) -> None:
    """A body's unknown fields are ignored, but the sender of an image in one believes that the model sees it."""
    for name, value in fields.items():
        if name in known:
            continue
        reason = f"the field {name[:100]!r} is unknown, so its image would not be seen: put the image in the state"
        if _locates_image(name, value):
            raise RequestError(reason, (name,))
        try:
            refuse_images(value, (), reason)
        except RequestError:  # an image that could not even be read is just as much in the wrong place
            raise RequestError(reason, (name,)) from None


def declare_named_images(state: Any) -> Any:
    """Wrap the fields of a state that name an image's file or address in image blocks, which `lift` opens or refuses.

    Only a state's own screenshot field counts, or a state of nothing but such fields. In a record like
    `{"image": "cat.png", "price": 3}` the name is one more piece of text.
    """
    if not isinstance(state, dict):
        return state
    named = {key: value for key, value in state.items() if _locates_image(key, value)}
    if len(named) < len(state):
        named = {key: value for key, value in named.items() if key.lower().startswith("screenshot")}
        if isinstance(image := state.get("image"), dict) and set(image) == {"path"}:
            named["image"] = image

    def declared(value: Any) -> Any:
        return [*map(declared, value)] if isinstance(value, list) else {"type": "image", "image": value}

    return state | {key: declared(value) for key, value in named.items()}


def _unwrap(value: dict[str, Any]) -> _Block | None:
    """None unless the object only wraps one value. Any other key might be something that the model should read."""
    if _CARRYING_KEYS.isdisjoint(value) or isinstance(value.get("region"), str):  # such as "sidebar" or "us-east"
        return None
    kind = value.get("type")
    if kind in ("image_url", "input_image") and "image_url" in value:
        keys = ["image_url"]
    else:
        keys = [key for key, item in value.items() if item is not None and key not in _DESCRIBING_KEYS]
    if len(keys) != 1 or keys[0] not in _CARRYING_KEYS or kind not in (*_IMAGE_TYPES, *_NEUTRAL_TYPES):
        return None
    media_types = [str(item) for key, item in value.items() if key in _MEDIA_TYPE_KEYS]
    is_declared = kind in _IMAGE_TYPES or any(media_type.startswith("image/") for media_type in media_types)
    region = value.get("x_region", value.get("region"))
    if keys == ["image"] and not is_declared and region is None:  # a label for the model to read, and no wrapper
        return None
    payload = value[keys[0]]
    if isinstance(payload, dict) and (inner := _unwrap(payload)):
        return _Block(inner.key, inner.payload, is_declared or inner.is_declared_image, inner.region or region)
    if isinstance(payload, dict) and keys == ["image_url"]:
        payload = payload.get("url")
    return _Block(keys[0], payload, is_declared, region) if is_declared or isinstance(payload, str) else None


def _holds_image(block: _Block) -> bool:
    if block.is_declared_image:
        return True
    return _is_file_name(block.payload) if block.key == "path" else is_encoded_image(block.payload)


def _read(block: _Block, folders: Folders | None) -> Image:
    key, payload, _, region = block
    if isinstance(payload, bytes):
        return Image(payload, region)
    if not isinstance(payload, str) or key == "file_id":
        raise RequestError("must hold an image, as base64 or a data URL")
    if _is_reference(payload):
        raise RequestError("must hold the image itself, not a mention of it (in Python, write Image(source, region))")
    if key == "path":
        if folders is None:
            raise RequestError(
                "paths are opened only for request files: send the image itself, as base64 or in Python as"
                ' onelook.Image. A file\'s name that is meant as text needs another key than "path"'
            )
        return Image(folders.find(payload), region)
    if _is_file_name(payload):
        raise RequestError(
            'a file name is not an image: send base64, in a request file write {"path": …}, or in Python Image(path)'
        )
    return Image.from_base64(payload, region)


def _is_file_name(text: str) -> bool:
    return bool(_FILE_NAME.fullmatch(text)) and "://" not in text


def _is_reference(value: Any) -> bool:
    return isinstance(value, str) and bool(REFERENCE.fullmatch(value))


def _locates_image(field: str, value: Any) -> bool:
    """Whether a field's name speaks of an image, and its value only says where that is."""
    is_surely_image = bool(_IMAGE_FIELD.fullmatch(field))
    if not (is_surely_image or field.lower() in _MAYBE_IMAGE_FIELDS):
        return False
    if isinstance(value, list):
        return bool(value) and all(_locates_image(field, item) for item in value)
    if isinstance(value, dict) and set(value) in ({"path"}, {"url"}):
        (place,) = value.values()
        if is_surely_image and isinstance(place, str):
            return not (is_encoded_image(place) or _is_reference(place))
        value = place
    if not isinstance(value, str):
        return False
    return bool(_FILE_NAME.fullmatch(value) or (is_surely_image and _ADDRESS.match(value)))


def is_encoded_image(text: str) -> bool:
    """Whether the whole text is an image, sound or damaged, and not a sentence that begins like one."""
    head = DATA_URL_HEAD.match(text)
    payload = text[head.end() :] if head else text
    media_type = head[1].lower() if head else ""
    if media_type.startswith("image/svg") and payload.lstrip().startswith(("<", "%")):
        return True
    if _format_of_base64(payload):
        return _is_only_base64(payload)
    return media_type.startswith("image/") and media_type.endswith(";base64") and " " not in payload.rstrip()


def _is_only_base64(text: str) -> bool:
    """Base64 is one line, or many short ones that may be indented. With more after it, it is part of a text."""
    text = text.strip()
    if "\n" not in text:
        return " " not in text
    lines = [line.strip() for line in text.split("\n")]
    return not any(" " in line for line in lines) and len(lines[0]) < _MIN_INLINE_LENGTH


def _format_of_base64(text: str) -> str | None:
    start = _BASE64_START.match(text, 0, SIGNATURE_BYTES * 4 // 3)
    if start is None:
        return None
    digits = "".join(start[1].split())
    return format_of(decode_base64(digits[: len(digits) // 4 * 4]) or b"")
