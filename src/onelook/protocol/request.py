"""A checked request: the one form in which every interface hands work to the engine."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onelook.protocol.content import Content, check_content, to_json_values
from onelook.protocol.errors import Location, RequestError
from onelook.protocol.image import REFERENCE, Image
from onelook.protocol.limits import MAX_IMAGES, MAX_QUESTIONS
from onelook.protocol.questions import Choice, CuaForm, Question, parse_question
from onelook.protocol.schema import at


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


def build_request(
    state: Content,
    questions: Mapping[str, Question | Mapping[str, Any]],
    cua: CuaForm | Mapping[str, Any] | None = None,
) -> Request:
    """Check Python values, among which an `Image` may stand anywhere."""
    found: dict[str, tuple[Image, Location]] = {}
    body = to_json_values({"state": state, "questions": questions, "x_cua": cua}, found)
    if any(reference not in found for text in strings_in(body) for reference in REFERENCE.findall(text)):
        raise RequestError("a text mentions an image that is not in the request: put the Image itself in the state too")
    images = [Attachment(image, reference, loc) for reference, (image, loc) in found.items()]
    return assemble(body["state"], body["questions"], images, body["x_cua"])


def assemble(state: Any, questions: Any, images: Sequence[Attachment] = (), cua: Any = None) -> Request:
    """Check the shape of JSON values in which references already stand for the images."""
    check_image_count(len(images))
    if _is_only_images(state, images):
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
    return Request(state, checked, tuple(images), form)


def check_image_count(count: int) -> None:
    if count > MAX_IMAGES:
        raise RequestError(f"the request is over the limit of {MAX_IMAGES} images")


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
    if isinstance(state, dict | list) and len(state) == 1:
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
    for name, options in form.options.items():
        question = questions.get(name)
        if not isinstance(question, Choice):
            raise RequestError("no choice question has this id", ("options", name))
        for option in options:
            if option not in question.criteria:
                raise RequestError("the question has no such option", ("options", name, option))
    return form
