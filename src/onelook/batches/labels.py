"""Labels, as people write them in a line's `expected` or in a cell: which of a question's outcomes are right."""

import json
import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from onelook.batches.items import some
from onelook.protocol.errors import RequestError
from onelook.protocol.outcomes import outcomes
from onelook.protocol.questions import Choice, Noul, Question
from onelook.protocol.schema import at

Label = tuple[int, ...]
"""The right outcomes, by their positions in `outcomes(question)`. Any of them counts as a right answer."""

_SEPARATOR = "|"
# A spreadsheet saves a cell that says true or false in the words of its own language.
_YES = ("yes", "y", "true", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar")
_NO = ("no", "n", "false", "falsch", "faux", "falso", "onwaar")
# Three digits after the mark are left out: 1,000 may be one or a thousand.
_NUMBER = re.compile(r"([-+]?[0-9]{1,18}(?:[.,][0-9]{1,2})?) ?(%?)")


def read_expected(expected: Any, questions: Mapping[str, Question]) -> dict[str, Label]:
    """A line's label for each question that has one other than null."""
    if not isinstance(expected, dict | None):
        raise RequestError("must be an object that maps question ids to their right answers", ("expected",))
    labels = {}
    for name, label in (expected or {}).items():
        with at("expected", name):
            if name not in questions:
                raise RequestError("no question has this id")
            if label == []:
                raise RequestError("a list must hold at least one right answer")
            if label is not None:
                listed = label if isinstance(label, list) else [label]
                labels[name] = tuple(dict.fromkeys(_position(each, questions[name]) for each in listed))
    return labels


def read_cell(text: str, question: Question) -> Label:
    """A cell holds one outcome, or several with `|` between them."""
    try:
        return (_position(text, question),)
    except RequestError:
        if _SEPARATOR not in text:
            raise
    return tuple(dict.fromkeys(_position(part.strip(), question) for part in text.split(_SEPARATOR)))


def cell_text(label: Label, question: Question) -> str:
    names = outcome_names(question)
    return f" {_SEPARATOR} ".join(names[position] for position in label)


def outcome_names(question: Question) -> list[str]:
    """How a sheet and a report write each outcome. Levels go by number unless each has a text of its own."""
    if isinstance(question, Noul):
        return ["yes", "no"]
    names = list(question.criteria)
    if isinstance(question, Choice) or (all(isinstance(name, str) for name in names) and len(set(names)) == len(names)):
        return names
    return [str(level) for level in outcomes(question)]


def _position(label: Any, question: Question) -> int:
    """An exact name wins. Otherwise the label must mean exactly one outcome, in any letter case or number format."""
    text, names = label if isinstance(label, str) else json.dumps(label), outcome_names(question)
    numbers = [str(level) for level in range(len(names))]
    if isinstance(question, Noul):
        spellings = [names, ["1", "0"]]
    elif isinstance(question, Choice):
        spellings = [names]
    else:
        spellings = [[str(level) for level in question.criteria], numbers] if isinstance(label, str) else [numbers]
    for spelling in spellings:
        if text in spelling:
            return spelling.index(text)
        for normalise in (_folded, _meaning):
            matches = [position for position, name in enumerate(spelling) if normalise(name) == normalise(text)]
            if len(matches) == 1:
                return matches[0]
            if matches:
                raise RequestError(f"{text[:100]!r} could be {' or '.join(repr(spelling[each]) for each in matches)}")
    shown = some([name[:40] for name in names])
    levels = "" if isinstance(question, Choice | Noul) else f", or a level's number from 0 to {len(names) - 1}"
    raise RequestError(f"{text[:100]!r} is not one of the question's answers: {shown}{levels}")


def _folded(text: str) -> str:
    """Also undoes what a spreadsheet's autocorrection does to apostrophes."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("’", "'").split())


def _meaning(text: str) -> object:
    folded = _folded(text)
    if number := _NUMBER.fullmatch(folded):
        return Decimal(number[1].replace(",", ".")), number[2]
    return "yes" if folded in _YES else "no" if folded in _NO else folded
