"""A JSON document from outside, read strictly: what other parsers read in more than one way is refused."""

import json
from collections import Counter
from typing import Any

from onelook.protocol.content import TOO_DEEP, to_json_values
from onelook.protocol.errors import RequestError
from onelook.protocol.limits import MAX_VALUES


def read_object(document: bytes | dict[str, Any], what: str = "the request") -> dict[str, Any]:
    """The object in `document`, free of repeated keys, NaN, lone surrogates and deep nesting.

    `what` is the document's name in messages.
    """
    value = _decode(document, what) if isinstance(document, bytes) else document
    if not isinstance(value, dict):
        raise RequestError(f"{what} must be a JSON object")
    checked: dict[str, Any] = to_json_values(value, {})
    return checked


def _decode(document: bytes, what: str) -> Any:
    if _has_too_many_values(document):
        raise RequestError(f"{what} is over the limit of {MAX_VALUES:,} values (counted by commas and brackets)")
    try:
        return json.loads(document, object_pairs_hook=_unique_keys)
    except RequestError:
        raise
    except json.JSONDecodeError as error:
        raise RequestError(_explain(error, what)) from None
    except UnicodeDecodeError as error:
        raise RequestError(f"{what} is not UTF-8 text (byte {error.start})") from None
    except RecursionError:
        raise RequestError(TOO_DEEP) from None
    except ValueError:
        raise RequestError("a number is too large") from None


def _has_too_many_values(document: bytes) -> bool:
    """Judged before parsing, which would hold the interpreter for seconds and take twenty times the memory."""
    return len(document) > MAX_VALUES and sum(map(document.count, b",[{")) > MAX_VALUES


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise RequestError(f"the key {key[:100]!r} appears twice in one object")
    return value


def _explain(error: json.JSONDecodeError, what: str) -> str:
    if not error.doc.strip():
        return f"{what} is empty"
    cause = "more follows the first value, and a request is one object" if error.msg == "Extra data" else error.msg
    return f"invalid JSON at line {error.lineno}, column {error.colno}: {cause.removesuffix(' at')}"
