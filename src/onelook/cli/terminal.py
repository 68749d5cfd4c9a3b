"""Text that is safe to show in a terminal."""

import sys


def printable(text: str) -> str:
    """Spell out control characters, so that text from a request or a file cannot drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def say(text: str) -> None:
    """Tell the user something on stderr, leaving stdout to results."""
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr, flush=True)
