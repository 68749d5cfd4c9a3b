"""Content: the text and JSON values, with images among them, that states and questions are made of."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, WithJsonSchema

from onelook.protocol.errors import Location, RequestError
from onelook.protocol.image import Image, as_image, check_image_count, is_image_object
from onelook.protocol.limits import MAX_NESTING
from onelook.protocol.schema import at

TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"


def _is_array(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray | memoryview)


def check_content(value: Any) -> Any:
    if isinstance(value, str | Mapping | BaseModel) or _is_array(value) or is_image_object(value):
        return value
    if value is None or isinstance(value, int | float):
        raise RequestError("must be a string, an object or an array")
    raise RequestError(_not_json(value))


Content = Annotated[
    Any,
    AfterValidator(check_content),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "object"}, {"type": "array", "items": {}}]}),
]


def to_json_values(value: Any, images: dict[str, tuple[Image, Location]], loc: Location = ()) -> Any:
    """A copy of `value` that is sure to be valid JSON. Each image becomes its reference, and is noted in `images`."""
    if isinstance(value, str):
        return _check_text(value, loc)
    if value is None or isinstance(value, int | float):
        return _check_number(value, loc)
    if not isinstance(value, dict | list) and is_image_object(value):
        return _note_image(value, images, loc)
    if len(loc) > MAX_NESTING:
        raise RequestError(TOO_DEEP, loc[:3])
    if isinstance(value, BaseModel):
        value = dict(value)
    if isinstance(value, Mapping):
        return {_check_key(key, loc): to_json_values(item, images, (*loc, key)) for key, item in value.items()}
    if _is_array(value):
        return [to_json_values(item, images, (*loc, index)) for index, item in enumerate(value)]
    raise RequestError(_not_json(value), loc)


def _note_image(value: object, images: dict[str, tuple[Image, Location]], loc: Location) -> str:
    """An object that stands in several places is one image, even a PIL image, which has no reference of its own."""
    for reference, (image, _) in images.items():
        if str(value) == reference or (value is image.source and image.region is None):
            return reference
    with at(*loc):
        new = as_image(value)
    assert new is not None
    images[new.reference] = new, loc
    check_image_count(len(images))
    return new.reference


def _not_json(value: object) -> str:
    return f"{type(value).__name__} is not a JSON value (an image goes in onelook.Image)"


def _check_key(key: object, loc: Location) -> str:
    if not isinstance(key, str):
        raise RequestError(f"keys must be strings, not {type(key).__name__}", loc)
    return _check_text(key, loc)


def _check_text(text: str, loc: Location) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            surrogate = f"U+{ord(text[error.start]):04X}"
            raise RequestError(f"the text is not valid Unicode: it holds the lone surrogate {surrogate}", loc) from None
    return str.__str__(text)  # the value of a string enum, not its name


def _check_number(number: float | None, loc: Location) -> float | None:
    if isinstance(number, float) and not math.isfinite(number):
        raise RequestError(f"{number} is not a JSON number", loc)
    if isinstance(number, int) and number.bit_length() > 1024:  # beyond the range of a float
        raise RequestError("the number is too large", loc)
    return number
