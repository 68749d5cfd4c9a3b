"""The code blocks and links of a Markdown page."""

import re
from dataclasses import dataclass
from textwrap import dedent

_BLOCK = re.compile(
    r"(?:^ *<!-- *(?P<note>[^\n]*?) *-->\s*?)?^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^ *```", re.M | re.S
)


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    code: str
    note: str
    """The comment on the line before it."""


def blocks(text):
    for found in _BLOCK.finditer(text):
        line = text.count("\n", 0, found.start("code")) + 1
        yield Block(line, found["language"], dedent(found["code"]), found["note"] or "")


def links(text):
    """The targets of the links that stay inside the repository."""
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", _BLOCK.sub("", text)) if "://" not in target]


def anchors(text):
    """Of the headings, as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", _BLOCK.sub("", text), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
