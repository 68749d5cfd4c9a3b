"""The body of `/v1/systemone`, with the fields in which clients send images beside the state."""

import base64
import io
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import PIL.Image
from pydantic import ConfigDict, Field, SkipValidation, StrictStr, field_validator

from onelook.protocol.content import Content
from onelook.protocol.document import read_object
from onelook.protocol.errors import Location, RequestError
from onelook.protocol.folders import Folders
from onelook.protocol.image import REFERENCE, Image, check_image_count
from onelook.protocol.lifting import is_encoded_image, read_image, refuse_unknown_images
from onelook.protocol.limits import MAX_IMAGE_MENTIONS, MAX_IMAGES, MAX_QUESTIONS
from onelook.protocol.questions import CuaForm, Question, Score
from onelook.protocol.request import Attachment, MaxPixels, Orders, Request, assemble, strings_in
from onelook.protocol.schema import Schema, at

_MAX_ALIAS_LENGTH = 256
_EXAMPLE = {
    "model": "jev-latest",
    "state": "Dialog: 'Save changes to report.txt?' Buttons: Save, Discard, Cancel",
    "questions": {
        "next": {
            "type": "choice",
            "instructions": "Keep the changes",
            "criteria": {"save": "Click Save", "discard": "Click Discard"},
        },
        "blocked": {"type": "noul", "instructions": "Is a dialog open?"},
    },
}


class Media(Schema):
    """An image in `data`, as base64 or a data URL."""

    model_config = ConfigDict(extra="allow")  # the image's other forms, which `read_image` knows

    type: Literal["image"] | None = None
    x_region: Any = Field(
        None,
        description="The part to look at: left, top, right and bottom, in pixels.",
        json_schema_extra={"type": ["array", "null"], "items": {"type": "number"}, "minItems": 4, "maxItems": 4},
    )

    @field_validator("type", mode="before")
    @classmethod
    def _check_type(cls, kind: Any) -> Any:
        if kind not in ("image", None):
            raise RequestError("only images are supported")
        return kind


class Asset(Media):
    """An image, in base64 or in the multipart part that `part` names."""

    data_base64: StrictStr | None = None
    part: StrictStr | None = None


class SystemOneRequest(Schema, json_schema_extra={"examples": [_EXAMPLE]}):
    """Questions about one state. For a screenshot, the state is `{"image": "data:image/png;base64,…"}`."""

    # The protocol lets clients add fields of their own. The fields marked SkipValidation are checked by `assemble`,
    # with these same types, after references have taken the place of their images.
    model_config = ConfigDict(extra="allow")

    model: StrictStr | None = Field(None, description="Any name. The response names the weights that answered.")
    state: SkipValidation[Content | None] = Field(None, description="Needed unless `images` or `media` has an image.")
    questions: SkipValidation[dict[str, Annotated[Question, Field(discriminator="type")]]] = Field(
        json_schema_extra={"minProperties": 1, "maxProperties": MAX_QUESTIONS}
    )
    assets: dict[str, Asset] | None = Field(None, description="Images, by the text that stands for each.")
    images: list[SkipValidation[str | dict[str, Any]]] | None = Field(
        None, description="Images as base64 or data URLs.", json_schema_extra={"maxItems": MAX_IMAGES}
    )
    media: list[Media] | None = Field(None, description="Images that are placed at `<image:N>`, counting from 1.")
    x_cua: SkipValidation[CuaForm | None] = None
    x_max_pixels: MaxPixels | None = Field(None, description="Lowers the area at which each image is seen.")
    x_orders: Orders | None = Field(None, description="Averages over this many orders of each question's options.")

    @field_validator("assets", "images", "media", mode="before")
    @classmethod
    def _check_count(cls, entries: Any) -> Any:
        if isinstance(entries, dict | list):
            check_image_count(len(entries))
        return entries


def parse_request(
    body: bytes | dict[str, Any],
    parts: Mapping[str, bytes] | None = None,
    folder: Path | None = None,
    allowed: Sequence[Path] = (),
) -> Request:
    """Check a body. `parts` are its multipart files.

    Only with a `folder` may an image be `{"path": …}`, which must then lie inside it or inside one of `allowed`.
    """
    fields = read_object(body)
    sent = SystemOneRequest.parse({"questions": None} | fields)
    refuse_unknown_images(fields, SystemOneRequest.model_fields)
    folders = None if folder is None else Folders(folder, allowed)
    images = _NamedImages(sent, parts or {}, folders)
    state, questions = images.refer(sent.state), images.refer_in(sent.questions)
    request = assemble(
        state,
        questions,
        images.attachments(),
        sent.x_cua,
        max_pixels=sent.x_max_pixels,
        orders=sent.x_orders,
        folders=folders,
    )
    return _with_legends(request, fields["questions"])


def to_body(request: Request) -> dict[str, Any]:
    """The body that `parse_request` turns back into this request."""
    questions = {name: question.model_dump(exclude_none=True) for name, question in request.questions.items()}
    body = {"model": "jev-latest", "state": "" if request.state is None else request.state, "questions": questions}
    mentioned = {reference for text in strings_in(body) for reference in REFERENCE.findall(text)}
    entries = {each.reference: _entry(each.image) for each in request.images}
    listed = [entry for reference, entry in entries.items() if reference not in mentioned]
    extras = {
        "images": [entry if "x_region" in entry else entry["data_base64"] for entry in listed],
        "assets": {reference: entry for reference, entry in entries.items() if reference in mentioned},
        "x_cua": request.cua and request.cua.model_dump(),
        "x_max_pixels": request.max_pixels,
        "x_orders": request.orders if request.orders > 1 else None,
    }
    return body | {name: value for name, value in extras.items() if value}


class _NamedImages:
    """Reads `images`, `media` and `assets`, and puts their references where the client's own names for them stood."""

    def __init__(self, sent: SystemOneRequest, parts: Mapping[str, bytes], folders: Folders | None) -> None:
        self._folders = folders
        self._found: list[Attachment] = []
        self._aliases: dict[str, Attachment] = {}
        self._mentions: Counter[str] = Counter()
        for index, item in enumerate(sent.images or ()):
            self._add(item, ("images", index))
        for index, entry in enumerate(sent.media or ()):
            self._aliases[f"<image:{index + 1}>"] = self._add(dict(entry), ("media", index))
        self._add_assets(sent.assets, parts)
        self._any_alias = re.compile("|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))))

    def refer(self, value: Any) -> Any:
        """`value` with a reference for each alias within a string."""
        if not self._aliases:
            return value
        if isinstance(value, dict):
            return {key: self.refer(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.refer(item) for item in value]
        if isinstance(value, str) and any(alias in value for alias in self._aliases) and not is_encoded_image(value):
            return self._any_alias.sub(self._mention, value)
        return value

    def refer_in(self, questions: Any) -> Any:
        """As `refer`, for instructions and descriptions. A question's type and its options' names stay as they are."""
        if not isinstance(questions, dict):
            return questions

        def referring(question: dict[str, Any]) -> dict[str, Any]:
            only_names = question.get("type") == "choice" and isinstance(question.get("criteria"), list)
            fields = ["instructions"] if only_names else ["instructions", "criteria"]
            return question | {name: self.refer(question[name]) for name in fields if name in question}

        return {name: referring(each) if isinstance(each, dict) else each for name, each in questions.items()}

    def attachments(self) -> list[Attachment]:
        """Images that stand nowhere come first, as they would before the text of a chat message."""
        for each in self._found:
            if each.loc[0] == "assets" and not self._mentions[each.reference]:
                raise RequestError("the asset's name appears in no state, instructions or criteria", each.loc)
        return sorted(self._found, key=lambda each: bool(self._mentions[each.reference]))

    def _add_assets(self, assets: dict[str, Asset] | None, parts: Mapping[str, bytes]) -> None:
        if assets == {}:
            raise RequestError("must be an object with at least one asset, or left out", ("assets",))
        unclaimed = dict(parts)
        for alias, asset in (assets or {}).items():
            if not alias.strip() or len(alias) > _MAX_ALIAS_LENGTH or alias in self._aliases:
                raise RequestError(f"a name must be unique, and have 1 to {_MAX_ALIAS_LENGTH} characters", ("assets",))
            if asset.part is not None and asset.part not in unclaimed:
                raise RequestError("must name a multipart part that no other asset uses", ("assets", alias, "part"))
            entry = dict(asset) if asset.part is None else dict(asset) | {"data_base64": unclaimed.pop(asset.part)}
            self._aliases[alias] = self._add(entry, ("assets", alias), alias if REFERENCE.fullmatch(alias) else None)
        if unclaimed:
            raise RequestError(f"no asset uses the multipart part {next(iter(unclaimed))!r}", ("assets",))

    def _add(self, entry: Any, loc: Location, reference: str | None = None) -> Attachment:
        with at(*loc):
            check_image_count(len(self._found) + 1)
            image = read_image(entry, self._folders)
        self._found.append(Attachment(image, reference or image.reference, loc))
        return self._found[-1]

    def _mention(self, alias: re.Match[str]) -> str:
        if self._mentions.total() >= MAX_IMAGE_MENTIONS:
            raise RequestError(f"images are mentioned more often than the limit of {MAX_IMAGE_MENTIONS:,} times")
        reference = self._aliases[alias[0]].reference
        self._mentions[reference] += 1
        return reference


def _with_legends(request: Request, sent: dict[str, Any]) -> Request:
    """A score's answer repeats its levels as they were sent, with the client's names for images."""
    questions = dict(request.questions)
    for name, question in questions.items():
        if isinstance(question, Score) and question.criteria != sent[name]["criteria"]:
            questions[name] = question.with_legend(sent[name]["criteria"])
    return replace(request, questions=questions)


def _entry(image: Image) -> dict[str, Any]:
    if not isinstance(image.source, bytes):
        image = _as_png(image)
    assert isinstance(image.source, bytes)
    region = {"x_region": list(image.region)} if image.region else {}
    return {"type": "image", "data_base64": base64.b64encode(image.source).decode(), **region}


def _as_png(image: Image) -> Image:
    """A file of the very pixels that an engine in this process would see, whatever the PIL image's mode."""
    from onelook.protocol.decoding import decode  # a client that sends only files needs no NumPy

    file = io.BytesIO()
    PIL.Image.fromarray(decode(image)).save(file, "PNG", compress_level=1)
    return Image(file.getvalue())
