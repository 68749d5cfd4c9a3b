"""From generated tokens to pieces of text that never have to be taken back."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream


class Transcript:
    """Holds back a character that is not whole yet, and any text that may turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._stream = DecodeStream(skip_special_tokens=True)
        self._tokens: list[int] = []
        self._held = ""
        self.text = ""
        """The pieces given out so far."""
        self.stopped = False
        """Whether a stop string has appeared. The text ends before it."""

    def add(self, token: int) -> str:
        self._tokens.append(token)
        self._held += self._stream.step(self._tokenizer, token) or ""
        return self._release(self._safe_length())

    def finish(self) -> str:
        """What was held back. A character that was cut short becomes U+FFFD."""
        if self.stopped:
            return ""
        self._held = self._tokenizer.decode(self._tokens, skip_special_tokens=True)[len(self.text) :]
        return self._release(len(self._held))

    def _safe_length(self) -> int:
        """How much of the held text cannot be the start of a stop string."""
        held = self._held
        may_stop = (start for start in range(len(held)) if any(stop.startswith(held[start:]) for stop in self._stops))
        return next(may_stop, len(held))

    def _release(self, count: int) -> str:
        found = [start for stop in self._stops if (start := self._held.find(stop)) >= 0]
        self.stopped = bool(found)
        count = min(found, default=count)
        piece, self._held = self._held[:count], self._held[count:]
        self.text += piece
        return piece
