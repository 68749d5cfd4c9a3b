"""Plain text to token ids, in pieces that can be tokenized once and used in many prompts."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
from tokenizers import Regex, Tokenizer, pre_tokenizers

from onelook.ops.batch import Indexes

# How Qwen's tokenizers split text into words before BPE. Qwen3.5 differs in keeping combining marks with their letters.
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN35_WORDS = QWEN2_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_WORD_BOUNDARY = re.compile(r"(?<=\n)[!-~]|(?<=[A-Za-z])[ \"]|(?<=[0-9])[!-~]")
"""Matches where, under both patterns, a word ends whatever stands on either side, and nothing is normalized across.

These are the start of a line that is not indented, a space or quotation mark after a letter, and the end of a digit.
"""
_CHUNK = 4096
"""A long text is cut about this often, so that texts that begin alike share their chunks."""
_PROBE = 1 << 15
"""How far to search for a place to cut, in characters, and how much of a huge text is tokenized at a time."""


class TextTokenizer:
    """A tokenizer without the added tokens, special or not, so that no text can become one."""

    def __init__(self, tokenizer: Tokenizer, words: str | None = None) -> None:
        """`words` replaces the tokenizer's own pattern for words."""
        self._plain = Tokenizer(tokenizer.model)
        self._plain.normalizer = tokenizer.normalizer
        self._plain.pre_tokenizer = _splitting_into(words) if words else tokenizer.pre_tokenizer
        self.words = _words_of(self._plain)
        """The pattern in use, if the tokenizer is built like Qwen's."""

    def can_cut(self, before: str, after: str) -> bool:
        """Whether the two texts, tokenized apart, are sure to give the tokens of both together."""
        return self._knows_boundaries and bool(_WORD_BOUNDARY.match(before[-1:] + after[:1], 1))

    def chunks(self, text: str) -> Iterator[str]:
        """The text in parts whose tokens, put together, are its own. One that has nowhere to be cut stays long."""
        start = 0
        while self._knows_boundaries and (cut := _WORD_BOUNDARY.search(text, start + _CHUNK, start + _PROBE)):
            yield text[start : cut.start()]
            start = cut.start()
        yield text[start:]

    def encode(self, text: str) -> Indexes:
        # The batch form computes no offsets, and lets other threads run meanwhile.
        return np.array(self._plain.encode_batch_fast([text])[0].ids, dtype=np.int64)

    def is_surely_over(self, text: str, limit: int) -> bool:
        """Tells a huge text from one that may fit, after little more work than `limit` tokens take."""
        if len(text) <= limit + _PROBE:
            return False
        pieces = (text[start : start + _PROBE] for start in range(0, len(text), _PROBE))
        counts = (len(self.encode(piece)) - 16 for piece in pieces)  # a cut at any place adds only a few tokens
        return any(total > limit for total in accumulate(counts))

    @property
    def _knows_boundaries(self) -> bool:
        return self.words in (QWEN2_WORDS, QWEN35_WORDS)


def _splitting_into(words: str) -> pre_tokenizers.PreTokenizer:
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(words), behavior="isolated"), to_bytes])


def _words_of(tokenizer: Tokenizer) -> str | None:
    normalizer, steps = (
        part and json.loads(part.__getstate__()) for part in (tokenizer.normalizer, tokenizer.pre_tokenizer)
    )
    match normalizer, steps:
        case None | {"type": "NFC"}, {
            "pretokenizers": [
                {"type": "Split", "pattern": {"Regex": str(words)}, "behavior": "Isolated", "invert": False},
                {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
            ]
        }:
            return words
    return None
