"""Prompts as token ids, built so that no text can become a control token, and the plans that ask for them."""

import copy
import enum
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
from tokenizers import Tokenizer

from onelook.checkpoint import Config
from onelook.model.qwen import Logits
from onelook.ops.batch import Indexes
from onelook.prompt.images import Picture
from onelook.prompt.text import TextTokenizer
from onelook.protocol.errors import CheckpointError, RequestError
from onelook.protocol.limits import MAX_TOKENIZED


class Control(NamedTuple):
    """One of the tokenizer's added tokens, such as `<|im_start|>`."""

    name: str


class Mark(enum.Enum):
    """A place in a prompt where the model's state is worth keeping."""

    FIXED = enum.auto()
    """Everything before it is the same in all requests of all clients, and is kept for good."""
    SHARED = enum.auto()
    """Later prompts may start the same way. The end of a prompt's last image is always one."""


Part = str | Control | Mark | Picture


@dataclass(frozen=True, eq=False)
class Prompt:
    pieces: Indexes | tuple[Indexes, ...]
    """The token ids, whole or as consecutive arrays. A request's prompts hold the same arrays for the same text."""
    labels: tuple[int, ...] | None
    """The tokens whose logits are wanted. None asks for the whole vocabulary."""
    images: tuple[tuple[int, Picture], ...] = ()
    """Each picture, paired with the index of its first token."""
    fixed: int = 0
    """The number of tokens before `Mark.FIXED`."""
    shared: tuple[int, ...] = ()
    """The number of tokens before each `Mark.SHARED`."""

    @property
    def ids(self) -> Indexes:
        """Joined anew on each use, so that a thousand prompts about one long state do not hold a thousand copies."""
        return np.concatenate(self.pieces) if isinstance(self.pieces, tuple) else self.pieces

    @property
    def length(self) -> int:
        return sum(map(len, self.pieces)) if isinstance(self.pieces, tuple) else len(self.pieces)


@dataclass(frozen=True)
class Ask:
    """A round of a decision: the logits of each prompt's labels.

    The prompts are built as they are taken, so that the engine can stop between two. Equal ones are the same object.
    """

    prompts: Iterable[Prompt]

    def __iter__(self) -> Iterator[Prompt]:
        return iter(self.prompts)


@dataclass(frozen=True)
class Prefill:
    """The start of a generation: the whole vocabulary's logits after this prompt, whose state is kept for `Decode`."""

    prompt: Prompt


@dataclass(frozen=True)
class Decode:
    """The next step of a generation: the whole vocabulary's logits after one more token."""

    token: int


PlanStep = Ask | Prefill | Decode
type Plan[Result] = Generator[PlanStep, list[Logits], Result]
"""A request's work. It yields a step, is sent one row of logits for each prompt or token, and returns its result."""


@dataclass
class _TokenCache:
    """What has been tokenized for one request."""

    chunks: dict[str, Indexes] = field(default_factory=dict)
    pieces: dict[str | Picture, tuple[Indexes, ...]] = field(default_factory=dict)
    """The chunks' tokens for each whole text, and the placeholders of each picture."""
    tokenized: int = 0


class Prompter:
    """Builds the prompts of one model, and refuses any over `max_tokens`."""

    def __init__(self, tokenizer: Tokenizer, config: Config, max_tokens: int, words: str | None = None) -> None:
        """`words` replaces the pre-tokenizer's regular expression, for a model that was trained with another."""
        self.tokenizer, self.config, self.max_tokens = tokenizer, config, max_tokens
        self.text = TextTokenizer(tokenizer, words)
        self._constants: dict[str, Indexes] = {}
        self._cache: _TokenCache | None = None

    def add_constants(self, parts: Iterable[Part]) -> None:
        """Tokenize a recipe's own words once for all requests."""
        self._constants |= {part: self.text.encode(part) for part in parts if isinstance(part, str)}

    def for_request(self) -> Self:
        """A copy that tokenizes each text once. It serves one request, so that no client can time another's text."""
        prompter = copy.copy(self)
        prompter._cache = _TokenCache(dict(self._constants))
        return prompter

    def token(self, name: str) -> int:
        token: int | None = self.tokenizer.token_to_id(name)
        if token is None:
            raise CheckpointError(f"the tokenizer has no token {name!r}, which the prompt needs")
        return token

    def encode(self, text: str) -> list[int]:
        ids: list[int] = np.concatenate(self._encode(text, _TokenCache())).tolist()
        return ids

    def build(self, parts: Iterable[Part], labels: Sequence[int] | None) -> Prompt:
        """Neighbouring strings give the tokens that they would give as one, across marks too.

        Text that many prompts share should be a part of its own that ends a line: it is then tokenized only once.
        """
        pieces: list[Indexes] = []
        images: list[tuple[int, Picture]] = []
        marks: list[tuple[Mark, int]] = []
        cache, length = self._cache or _TokenCache(), 0
        for run in self._runs(parts):
            if isinstance(run, Control):
                new: tuple[Indexes, ...] = (np.array([self.token(run.name)], dtype=np.int64),)
            elif isinstance(run, Picture):
                images.append((length + 1, run))
                new = self._placeholders(run, cache)
            else:
                new = self._encode(_joined(run), cache)
                marks += [(mark, length + offset) for mark, offset in self._marks_in(run, new, cache)]
            pieces += new
            length += sum(map(len, new))
            if length > self.max_tokens:
                raise self._too_long()
        shared = [end for mark, end in marks if mark is Mark.SHARED]
        shared += [start + picture.tokens + 1 for start, picture in images[-1:]]
        fixed = max((end for mark, end in marks if mark is Mark.FIXED), default=0)
        whole = tuple(pieces) or np.empty(0, np.int64)
        return Prompt(whole, None if labels is None else tuple(labels), tuple(images), fixed, tuple(shared))

    def _runs(self, parts: Iterable[Part]) -> Iterator[Control | Picture | list[str | Mark]]:
        """Controls, pictures, and the strings and marks between them in runs that can each be tokenized alone."""
        run: list[str | Mark] = []
        last = ""
        for part in parts:
            if isinstance(part, Mark):
                run.append(part)
            elif not isinstance(part, str):
                yield from [run, part] if run else [part]
                run, last = [], ""
            elif last and self.text.can_cut(last, part):
                yield run
                run, last = [part], part
            elif part:
                run.append(part)
                last = part
        if run:
            yield run

    def _marks_in(
        self, run: list[str | Mark], pieces: Sequence[Indexes], cache: _TokenCache
    ) -> Iterator[tuple[Mark, int]]:
        """Each mark with the number of the run's tokens before it. A token that straddles a mark belongs after it."""
        for index, part in enumerate(run):
            if isinstance(part, Mark) and any(isinstance(later, str) for later in run[index:]):
                before = self._encode(_joined(run[:index]), cache)
                yield part, common_length(np.concatenate(before), np.concatenate(pieces))
            elif isinstance(part, Mark):
                yield part, sum(map(len, pieces))

    def _placeholders(self, picture: Picture, cache: _TokenCache) -> tuple[Indexes, ...]:
        if picture not in cache.pieces:
            marks = self.config.vision_start_token_id, self.config.image_token_id, self.config.vision_end_token_id
            cache.pieces[picture] = (np.repeat(np.array(marks, dtype=np.int64), [1, picture.tokens, 1]),)
        return cache.pieces[picture]

    def _encode(self, text: str, cache: _TokenCache) -> tuple[Indexes, ...]:
        """Stops at the first chunk that takes the text over the limit."""
        if text not in cache.pieces:
            pieces, room = [], self.max_tokens
            for chunk in self.text.chunks(text):
                pieces.append(self._encode_chunk(chunk, room, cache))
                room -= len(pieces[-1])
                if room < 0:
                    raise self._too_long()
            cache.pieces[text] = tuple(pieces)
        return cache.pieces[text]

    def _encode_chunk(self, chunk: str, room: int, cache: _TokenCache) -> Indexes:
        if chunk not in cache.chunks:
            if self.text.is_surely_over(chunk, room):
                raise self._too_long()
            if cache.tokenized > max(MAX_TOKENIZED, self.max_tokens):
                raise RequestError(f"the request's texts are over the limit of {MAX_TOKENIZED:,} tokens in all")
            cache.chunks[chunk] = self.text.encode(chunk)
            cache.tokenized += len(cache.chunks[chunk])
        return cache.chunks[chunk]

    def _too_long(self) -> RequestError:
        return RequestError(f"the prompt is over the limit of {self.max_tokens:,} tokens (--max-prompt-tokens)")


def _joined(run: list[str | Mark]) -> str:
    return "".join([part for part in run if isinstance(part, str)])


def common_length(first: Indexes, second: Indexes) -> int:
    """How many leading tokens two sequences share."""
    count = min(len(first), len(second))
    differences = np.flatnonzero(first[:count] != second[:count])
    return int(differences[0]) if len(differences) else count
