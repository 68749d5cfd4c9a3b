"""Prompts as token ids, built so that no text can become a control token."""

import enum
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import PreTokenizer

from onelook.checkpoint import Config
from onelook.model.qwen import Logits
from onelook.ops.batch import Indexes
from onelook.prompt.images import Picture
from onelook.protocol.errors import CheckpointError, RequestError

_PROBE = 1 << 15
"""Characters tokenized at a time to see whether a huge text is over the limit."""


class Control(NamedTuple):
    """One of the tokenizer's added tokens, such as `<|im_start|>`."""

    name: str


class Mark(enum.Enum):
    """A place in a prompt where the model's state is worth keeping."""

    FIXED = enum.auto()
    """Everything before it is the same in all requests, and is kept for good."""
    SHARED = enum.auto()
    """Later prompts may start the same way. The end of a prompt's last image is always one."""


Part = str | Control | Mark | Picture


@dataclass(frozen=True, eq=False)
class Prompt:
    ids: Indexes
    labels: tuple[int, ...] | None
    """The tokens whose logits are wanted. None asks for the whole vocabulary, and lets the prompt be continued."""
    images: tuple[tuple[int, Picture], ...] = ()
    """Each picture, after the index of its first token."""
    fixed: int = 0
    """Tokens before `Mark.FIXED`."""
    shared: tuple[int, ...] = ()
    """Tokens before each `Mark.SHARED`."""


Result = TypeVar("Result")
Plan = Generator[Iterable[Prompt] | int, list[Logits], Result]
"""Work in rounds. It yields prompts, or one token that continues its only prompt, and is sent each one's logits."""


class Prompter:
    """`pre_tokenizer` replaces the checkpoint's, for a model that was trained with another."""

    def __init__(
        self, tokenizer: Tokenizer, config: Config, max_tokens: int, pre_tokenizer: PreTokenizer | None = None
    ) -> None:
        self.tokenizer, self.config, self.max_tokens = tokenizer, config, max_tokens
        self._plain = Tokenizer(tokenizer.model)  # knows no added tokens, special or not
        self._plain.normalizer = tokenizer.normalizer
        self._plain.pre_tokenizer = pre_tokenizer or tokenizer.pre_tokenizer

    def splitting_by(self, pre_tokenizer: PreTokenizer) -> "Prompter":
        return Prompter(self.tokenizer, self.config, self.max_tokens, pre_tokenizer)

    def token(self, name: str) -> int:
        token: int | None = self.tokenizer.token_to_id(name)
        if token is None:
            raise CheckpointError(f"the tokenizer has no token {name!r}, which the prompt needs")
        return token

    def encode(self, text: str) -> list[int]:
        if len(text) > self.max_tokens + _PROBE:
            count = 0
            for start in range(0, len(text), _PROBE):
                count += len(self._encode(text[start : start + _PROBE])) - 16  # a cut can add a few tokens
                self._check_length(count)
        return self._encode(text)

    def build(self, parts: Iterable[Part], labels: Sequence[int] | None, after: Prompt | None = None) -> Prompt:
        """Neighbouring strings are tokenized as one, across marks too.

        `after` is a beginning that is built once for many prompts. It must end where no token could straddle.
        """
        ids: list[int] = after.ids.tolist() if after else []
        images = list(after.images) if after else []
        marks = [(Mark.FIXED, after.fixed), *((Mark.SHARED, end) for end in after.shared)] if after else []
        for is_text, group in groupby(parts, key=lambda part: isinstance(part, str | Mark)):
            if is_text:
                self._add_text(list(group), ids, marks)
                self._check_length(len(ids))
                continue
            for part in group:
                if isinstance(part, Control):
                    ids.append(self.token(part.name))
                elif isinstance(part, Picture):
                    images.append((len(ids) + 1, part))
                    ids += self._placeholders(part)
        self._check_length(len(ids))
        shared = [end for mark, end in marks if mark is Mark.SHARED]
        shared += [start + picture.tokens + 1 for start, picture in images[-1:]]
        fixed = max((end for mark, end in marks if mark is Mark.FIXED), default=0)
        wanted = None if labels is None else tuple(labels)
        return Prompt(np.array(ids, dtype=np.int64), wanted, tuple(images), fixed, tuple(shared))

    def _add_text(self, parts: list[Part], ids: list[int], marks: list[tuple[Mark, int]]) -> None:
        tokens, before = self.encode("".join(part for part in parts if isinstance(part, str))), ""
        for part in parts:
            if isinstance(part, str):
                before += part
            elif isinstance(part, Mark):  # a token that straddles the mark belongs after it
                marks.append((part, len(ids) + common_length(np.array(self._encode(before)), np.array(tokens))))
        ids += tokens

    def _placeholders(self, picture: Picture) -> list[int]:
        start, pad, end = self.config.vision_start_token_id, self.config.image_token_id, self.config.vision_end_token_id
        assert start is not None and pad is not None and end is not None
        return [start, *[pad] * picture.tokens, end]

    def _encode(self, text: str) -> list[int]:
        if len(text) < 2000:
            return list(self._plain.encode(text).ids)
        return list(self._plain.encode_batch_fast([text])[0].ids)  # lets other threads run meanwhile

    def _check_length(self, count: int) -> None:
        if count > self.max_tokens:
            raise RequestError(f"the prompt is over the limit of {self.max_tokens:,} tokens (--max-prompt-tokens)")


def common_length(first: Indexes, second: Indexes) -> int:
    """How many leading tokens two sequences share."""
    count = min(len(first), len(second))
    differences = np.flatnonzero(first[:count] != second[:count])
    return int(differences[0]) if len(differences) else count
