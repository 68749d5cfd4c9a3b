"""The body of `/v1/systemone`, with every way in which clients send an image."""

import base64
import io
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from onelook.protocol.document import read_object
from onelook.protocol.errors import Location, RequestError
from onelook.protocol.image import REFERENCE, Image
from onelook.protocol.limits import MAX_IMAGE_MENTIONS
from onelook.protocol.questions import Score
from onelook.protocol.request import Attachment, Request, assemble, check_image_count, strings_in
from onelook.protocol.schema import at

_MAX_ALIAS_LENGTH = 256
# A data URL, or how the signature of a PNG, JPEG, WebP, GIF or BMP file begins in base64.
_ENCODED_IMAGE = re.compile(r"\s*(?:(?i:data:[^,]{0,200};base64,)|iVBORw0KGg|/9j/|_9j_|UklGR|R0lGOD|Qk[0-3].{5}AAAA)")
_ADDRESS = re.compile(r"(?:https?|file)://", re.IGNORECASE)
_FILE_NAME = re.compile(r"(?!\w{1,20}://).{1,4096}\.(?:png|jpe?g|webp|gif|bmp)", re.IGNORECASE)


def parse_request(
    body: bytes | dict[str, Any], parts: Mapping[str, bytes] | None = None, folder: Path | None = None
) -> Request:
    """Check a body. `parts` are its multipart files. Only with a `folder` may an image be `{"path": …}`, inside it."""
    fields = read_object(body)
    if not isinstance(fields.get("model"), str | None):
        raise RequestError("must be a string", ("model",))
    images = _Images(folder)
    images.add_listed(fields.get("images"))
    images.add_media(fields.get("media"))
    images.add_assets(fields.get("assets"), parts or {})
    state = images.refer(images.lift_from_state(fields.get("state")))
    sent = fields.get("questions")
    questions = {name: images.refer_in(question) for name, question in sent.items()} if isinstance(sent, dict) else sent
    request = assemble(state, questions, images.attachments(), fields.get("x_cua"))
    return _with_legends(request, fields["questions"])


def to_body(request: Request) -> dict[str, Any]:
    """The body that `parse_request` turns back into this request."""
    questions = {name: question.model_dump(exclude_none=True) for name, question in request.questions.items()}
    body = {"model": "jev-latest", "state": "" if request.state is None else request.state, "questions": questions}
    mentioned = {reference for text in strings_in(body) for reference in REFERENCE.findall(text)}
    listed = [_base64(each.image) for each in request.images if each.reference not in mentioned]
    assets = {
        each.reference: {"type": "image", "data_base64": _base64(each.image)}
        for each in request.images
        if each.reference in mentioned
    }
    extras = {"images": listed, "assets": assets, "x_cua": request.cua and request.cua.model_dump()}
    return body | {name: value for name, value in extras.items() if value}


class _Images:
    """Collects a body's images, and puts their references where the client's own names for them stood."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._found: list[Attachment] = []
        self._aliases: dict[str, Attachment] = {}
        self._mentions: Counter[str] = Counter()

    def add_listed(self, images: Any) -> None:
        for index, item in enumerate(_array(images, "images")):
            self._add(item, ("images", index))

    def add_media(self, media: Any) -> None:
        for index, item in enumerate(_array(media, "media")):
            _check_entry(item, ("media", index))
            self._aliases[f"<image:{index + 1}>"] = self._add(item.get("data", item), ("media", index))

    def add_assets(self, assets: Any, parts: Mapping[str, bytes]) -> None:
        if assets is not None and not (isinstance(assets, dict) and assets):
            raise RequestError("must be an object with at least one asset, or left out", ("assets",))
        unclaimed = dict(parts)
        for alias, entry in (assets or {}).items():
            if not alias.strip() or len(alias) > _MAX_ALIAS_LENGTH or alias in self._aliases:
                raise RequestError(f"a name must be unique, and have 1 to {_MAX_ALIAS_LENGTH} characters", ("assets",))
            _check_entry(entry, ("assets", alias))
            part = entry.get("part")
            if part is not None and not (isinstance(part, str) and part in unclaimed):
                raise RequestError("must name a multipart part that no other asset uses", ("assets", alias, "part"))
            data = entry.get("data_base64", entry) if part is None else unclaimed.pop(part)
            self._aliases[alias] = self._add(data, ("assets", alias), alias if REFERENCE.fullmatch(alias) else None)
        if unclaimed:
            raise RequestError(f"no asset uses the multipart part {next(iter(unclaimed))!r}", ("assets",))

    def lift_from_state(self, state: Any) -> Any:
        """Replace the images written into the state: all of it, its `image` field, or parts of chat messages."""
        if isinstance(state, str) and self._is_image(state):
            return self._add(state, ("state",))
        if isinstance(state, list):
            return [self._lift_from_message(item, ("state", index)) for index, item in enumerate(state)]
        if not isinstance(state, dict):
            return state
        image = state.get("image")
        if self._is_image(image) or (len(state) == 1 and self._is_meant_as_image(image)):
            state = state | {"image": self._add(image, ("state", "image"))}
        if isinstance(messages := state.get("messages"), list):
            lifted = [self._lift_from_message(item, ("state", "messages", i)) for i, item in enumerate(messages)]
            state = state | {"messages": lifted}
        return state

    def refer(self, value: Any) -> Any:
        """`value` with a reference for each lifted image, and for each alias within a string."""
        if not self._found:
            return value
        if isinstance(value, Attachment):
            self._mentions[value.reference] += 1
            return value.reference
        if isinstance(value, dict):
            return {key: self.refer(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.refer(item) for item in value]
        if isinstance(value, str) and any(alias in value for alias in self._aliases):
            longest_first = sorted(self._aliases, key=len, reverse=True)
            return re.sub("|".join(map(re.escape, longest_first)), self._mention, value)
        return value

    def refer_in(self, question: Any) -> Any:
        if not isinstance(question, dict):
            return question
        only_names = question.get("type") == "choice" and isinstance(question.get("criteria"), list)
        fields = ["instructions"] if only_names else ["instructions", "criteria"]
        return question | {name: self.refer(question[name]) for name in fields if name in question}

    def attachments(self) -> list[Attachment]:
        """Images that stand nowhere come first, as they would before the text of a chat message."""
        for each in self._found:
            if each.loc[0] == "assets" and not self._mentions[each.reference]:
                raise RequestError("the asset's name appears in no state, instructions or criteria", each.loc)
        return sorted(self._found, key=lambda each: bool(self._mentions[each.reference]))

    def _mention(self, alias: re.Match[str]) -> str:
        if self._mentions.total() >= MAX_IMAGE_MENTIONS:
            raise RequestError(f"images are mentioned more often than the limit of {MAX_IMAGE_MENTIONS:,} times")
        reference = self._aliases[alias[0]].reference
        self._mentions[reference] += 1
        return reference

    def _lift_from_message(self, item: Any, loc: Location) -> Any:
        if isinstance(item, dict) and item.get("type") == "image_url":
            return self._add(item.get("image_url"), (*loc, "image_url"))
        if isinstance(item, dict) and isinstance(content := item.get("content"), list):
            lifted = [self._lift_from_message(part, (*loc, "content", index)) for index, part in enumerate(content)]
            return item | {"content": lifted}
        return item

    def _is_image(self, value: Any) -> bool:
        if isinstance(value, dict):
            return self._folder is not None and set(value) == {"path"}
        return isinstance(value, str) and bool(_ENCODED_IMAGE.match(value))

    def _is_meant_as_image(self, value: Any) -> bool:
        """Answering about the text of an address would look like answering about the picture."""
        if isinstance(value, dict):
            return set(value) in ({"path"}, {"url"})
        if not isinstance(value, str) or value in self._aliases:
            return False
        return bool(_ADDRESS.match(value) or _FILE_NAME.fullmatch(value))

    def _add(self, data: Any, loc: Location, reference: str | None = None) -> Attachment:
        with at(*loc):
            check_image_count(len(self._found) + 1)
            image = self._read(data)
        self._found.append(Attachment(image, reference or image.reference, loc))
        return self._found[-1]

    def _read(self, data: Any) -> Image:
        if isinstance(data, dict) and "path" in data:
            return _read_inside(self._folder, data["path"])
        if isinstance(data, dict):
            data = data.get("url")
        if isinstance(data, bytes):
            return Image(data)
        if not isinstance(data, str):
            raise RequestError("must hold an image, as base64 or a data URL")
        if _FILE_NAME.fullmatch(data):
            raise RequestError('a file name is not an image: send base64, or in a request file write {"path": …}')
        return Image.from_base64(data)


def _read_inside(folder: Path | None, path: Any) -> Image:
    if folder is None:
        raise RequestError("paths are opened only for request files: send the image itself, as base64 or a data URL")
    if not isinstance(path, str) or "\0" in path:
        raise RequestError("must be a file's name", ("path",))
    target = Path(os.path.realpath(folder / path.replace("\\", "/")))
    if not target.is_relative_to(folder.resolve()):
        raise RequestError(f"{path!r} is outside the request's folder, {folder}", ("path",))
    return Image(target)


def _array(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list | None):
        raise RequestError("must be an array", (name,))
    return value or []


def _check_entry(entry: Any, loc: Location) -> None:
    if not isinstance(entry, dict):
        raise RequestError("must be an object", loc)
    if entry.get("type") not in ("image", None):
        raise RequestError("only images are supported", (*loc, "type"))


def _with_legends(request: Request, sent: dict[str, Any]) -> Request:
    """A score's answer repeats its levels as they were sent, with the client's names for images."""
    questions = dict(request.questions)
    for name, question in questions.items():
        if isinstance(question, Score) and question.criteria != sent[name]["criteria"]:
            questions[name] = question.with_legend(sent[name]["criteria"])
    return replace(request, questions=questions)


def _base64(image: Image) -> str:
    source = image.source
    if not isinstance(source, bytes):
        file = io.BytesIO()
        source.save(file, "PNG", exif=source.getexif())
        source = file.getvalue()
    return base64.b64encode(source).decode()
