"""A checked request: the one form in which every interface hands work to the engine."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from pydantic import Field, StrictInt

from onelook.protocol.content import Content, check_content, to_json_values
from onelook.protocol.errors import Location, RequestError
from onelook.protocol.folders import Folders
from onelook.protocol.image import REFERENCE, Image, check_image_count
from onelook.protocol.lifting import check_name, declare_named_images, lift, refuse_images
from onelook.protocol.limits import MAX_OPTIONS, MAX_QUESTIONS, MIN_MAX_PIXELS
from onelook.protocol.questions import Choice, CuaForm, Question, parse_question
from onelook.protocol.schema import Schema, at

MaxPixels = Annotated[StrictInt, Field(ge=MIN_MAX_PIXELS)]
Orders = Annotated[StrictInt, Field(ge=1, le=MAX_OPTIONS)]


class _RequestSettings(Schema):
    max_pixels: MaxPixels | None
    orders: Orders | None


@dataclass(frozen=True)
class Attachment:
    """An image, the marker that stands wherever the request refers to it, and the field that it came in."""

    image: Image
    reference: str
    loc: Location


@dataclass(frozen=True)
class Request:
    """`state` and `questions` hold only JSON values. `state` is None when the images are all there is to it."""

    state: Content | None
    questions: dict[str, Question]
    images: tuple[Attachment, ...] = ()
    cua: CuaForm | None = None
    max_pixels: int | None = None
    """Lowers the engine's limit on the area at which each image is seen."""
    orders: int = 1
    """Over how many orders of its options each choice or noul is averaged."""

    def with_settings(self, *, max_pixels: int | None = None, orders: int | None = None) -> Self:
        """A copy with the settings that are given, once they have been checked."""
        if max_pixels is None and orders is None:
            return self
        _RequestSettings(max_pixels=max_pixels, orders=orders)
        return replace(self, max_pixels=max_pixels or self.max_pixels, orders=orders or self.orders)


def build_request(
    state: Content,
    questions: Mapping[str, Question | Mapping[str, Any]],
    cua: CuaForm | Mapping[str, Any] | None = None,
    *,
    max_pixels: int | None = None,
    orders: int | None = None,
) -> Request:
    """Check Python values, among which an `Image`, a PIL image or the SDK's image may stand anywhere."""
    found: dict[str, tuple[Image, Location]] = {}
    body = to_json_values({"state": state, "questions": questions, "x_cua": cua}, found)
    if any(reference not in found for text in strings_in(body) for reference in REFERENCE.findall(text)):
        raise RequestError("a text mentions an image that is not in the request: put the Image itself in the state too")
    images = [Attachment(image, reference, loc) for reference, (image, loc) in found.items()]
    return assemble(body["state"], body["questions"], images, body["x_cua"], max_pixels=max_pixels, orders=orders)


def assemble(
    state: Any,
    questions: Any,
    images: Sequence[Attachment] = (),
    cua: Any = None,
    *,
    max_pixels: int | None = None,
    orders: int | None = None,
    folders: Folders | None = None,
) -> Request:
    """Check JSON values, and take out the images that are written into them.

    `images` are those that the caller has taken out already. Only with `folders` are paths opened.
    """
    check_image_count(len(images))
    attachments = list(images)
    state = lift_images(declare_named_images(state), attachments, ("state",), folders)
    questions = _lift_from_questions(questions, attachments, folders)
    if len(attachments) > len(images) > 0:
        attachments = _in_reading_order(attachments, [state, questions])
    if _is_only_images(state, attachments):
        state = None
    elif state is None:
        raise RequestError("a state is required: text, an object, an array or an image", ("state",))
    else:
        with at("state"):
            check_content(state)
    with at("questions"):
        checked = _parse_questions(questions)
    with at("x_cua"):
        form = None if cua is None else _parse_form(cua, checked)
    return Request(state, checked, tuple(attachments), form).with_settings(max_pixels=max_pixels, orders=orders)


def lift_images(value: Any, attachments: list[Attachment], loc: Location, folders: Folders | None = None) -> Any:
    """A copy of a JSON value with a reference in place of each image, which is appended to `attachments`."""

    def attach(image: Image, place: Location) -> str:
        if place[:1] == ("questions",):  # many questions may each repeat one picture
            for known in attachments:
                if (known.image.source, known.image.region) == (image.source, image.region):
                    return known.reference
        with at(*place):
            check_image_count(len(attachments) + 1)
        attachments.append(Attachment(image, image.reference, place))
        return image.reference

    return lift(value, loc, attach, folders)


def _lift_from_questions(questions: Any, attachments: list[Attachment], folders: Folders | None) -> Any:
    """Only instructions and descriptions can be images. A malformed question is left for its parser to refuse."""
    if not isinstance(questions, dict) or len(questions) > MAX_QUESTIONS:
        return questions

    def lift_from(question: dict[str, Any], loc: Location) -> dict[str, Any]:
        lifted, criteria, place = dict(question), question.get("criteria"), (*loc, "criteria")
        if "instructions" in question:
            lifted["instructions"] = lift_images(question["instructions"], attachments, (*loc, "instructions"), folders)
        if isinstance(criteria, dict):  # an option may be named "data" or "path", so the object itself is no image
            lifted["criteria"] = {
                check_name(name, place): lift_images(text, attachments, (*place, name), folders)
                for name, text in criteria.items()
            }
        elif question.get("type") == "choice":
            refuse_images(criteria, place, "a list holds only the options' names: for images write {name: image}")
        elif isinstance(criteria, list):
            lifted["criteria"] = lift_images(criteria, attachments, place, folders)
        return lifted

    return {
        name: lift_from(question, ("questions", name)) if isinstance(question, dict) else question
        for name, question in questions.items()
    }


def _in_reading_order(attachments: list[Attachment], values: Any) -> list[Attachment]:
    """Images that stand nowhere come first, as they would before the text of a chat message."""
    mentions = dict.fromkeys(reference for text in strings_in(values) for reference in REFERENCE.findall(text))
    places = {reference: place for place, reference in enumerate(mentions)}
    return sorted(attachments, key=lambda each: places.get(each.reference, -1))


def strings_in(value: Any) -> Iterator[str]:
    """The string values in a JSON value, in order. Keys are not among them."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def _is_only_images(state: Any, images: Sequence[Attachment]) -> bool:
    if state in (None, "", {}, []):
        return bool(images)
    while isinstance(state, dict | list) and len(state) == 1:
        (state,) = state.values() if isinstance(state, dict) else state
    return len(images) == 1 and isinstance(state, str) and state.strip() == images[0].reference


def _parse_questions(questions: Any) -> dict[str, Question]:
    if not isinstance(questions, dict) or not questions:
        raise RequestError("must be an object that maps at least one id to a question")
    if len(questions) > MAX_QUESTIONS:
        raise RequestError(f"{len(questions)} questions are over the limit of {MAX_QUESTIONS}")
    if "" in questions:
        raise RequestError("a question's id cannot be empty")
    checked = {}
    for name, question in questions.items():
        with at(name):
            checked[name] = parse_question(question)
    return checked


def _parse_form(cua: Any, questions: dict[str, Question]) -> CuaForm:
    form = CuaForm.parse(cua)
    refuse_images(cua, (), "Cua's form holds only text: put the image in the state or in a question")
    for name, options in form.options.items():
        question = questions.get(name)
        if not isinstance(question, Choice):
            raise RequestError("no choice question has this id", ("options", name))
        for option in options:
            if option not in question.criteria:
                raise RequestError("the question has no such option", ("options", name, option))
    return form
