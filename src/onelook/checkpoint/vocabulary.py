"""The tokenizer's files, and the tokens that end a turn."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onelook.checkpoint.config import Config, Index
from onelook.checkpoint.faults import refuse
from onelook.checkpoint.files import read_bytes, read_optional_json, typed
from onelook.protocol.errors import CheckpointError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_TOKENIZER = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_GENERATION = "generation_config.json"
_SLOW_VOCABULARY = "vocab.json"
_END_OF_TURN = "<|im_end|>"
_ENCODING_STAGES = ("normalizer", "pre_tokenizer", "model", "added_tokens")


@dataclass(frozen=True)
class _Token:
    content: str
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


@dataclass(frozen=True)
class _TokenizerSettings:
    added_tokens_decoder: dict[int, _Token] = field(default_factory=dict)
    eos_token: str | _Token | None = None


@dataclass(frozen=True)
class _Generation:
    eos_token_id: Index | tuple[Index, ...] | None = None


@dataclass(frozen=True)
class Vocabulary:
    """The files as they were read. They are parsed only when a tokenizer is asked for, which takes half a second."""

    folder: Path = field(compare=False)
    """Where `tokenizer.json` lies."""
    content: bytes = field(repr=False)
    settings: _TokenizerSettings
    config: Config

    def tokenizer(self) -> Tokenizer:
        from tokenizers import AddedToken, Tokenizer

        try:
            tokenizer = Tokenizer.from_buffer(self.content)
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{self.folder / _TOKENIZER} is not a tokenizer: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        listed = sorted(self.settings.added_tokens_decoder.items())
        tokenizer.add_tokens([AddedToken(**vars(token)) for _, token in listed])
        refuse(self.folder / _TOKENIZER, self._misfits(tokenizer))
        return tokenizer

    def differences(self, other: Vocabulary) -> set[str]:
        """The stages of encoding in which two tokenizers differ. Saving one again changes its bytes but no stage."""
        if self == other:
            return set()
        ours, theirs = (json.loads(vocabulary.tokenizer().to_str()) for vocabulary in (self, other))
        return {stage for stage in _ENCODING_STAGES if ours[stage] != theirs[stage]}

    def end_of_turn_ids(self) -> set[int]:
        ends = {_END_OF_TURN, getattr(self.settings.eos_token, "content", self.settings.eos_token)}
        added = self.settings.added_tokens_decoder or self.tokenizer().get_added_tokens_decoder()
        return {number for number, token in added.items() if token.content in ends}

    def _misfits(self, tokenizer: Tokenizer) -> list[str]:
        config = self.config
        wanted = [(token.content, number, _SETTINGS) for number, token in self.settings.added_tokens_decoder.items()]
        marks = {
            "<|image_pad|>": config.image_token_id,
            "<|vision_start|>": config.vision_start_token_id,
            "<|vision_end|>": config.vision_end_token_id,
        }
        wanted += [(mark, number, "config.json") for mark, number in marks.items() if number is not None]
        faults = [
            f"{token!r} is token {tokenizer.token_to_id(token)}, but {file} says {number}"
            for token, number, file in wanted
            if tokenizer.token_to_id(token) != number
        ]
        size = max([tokenizer.get_vocab_size(with_added_tokens=False) - 1, *tokenizer.get_added_tokens_decoder()]) + 1
        if size > config.text.vocab_size:
            faults.append(f"it has {size} tokens, but the model's vocab_size is {config.text.vocab_size}")
        return faults


def read_vocabulary(folders: Sequence[Path], config: Config) -> Vocabulary:
    """Read the first of `folders` that has a tokenizer. They lead from an adapter's own folder to the base's."""
    home = _first_with(folders, _TOKENIZER)
    if home is None:
        raise CheckpointError(
            f"{folders[-1] / _TOKENIZER} is missing; copy the tokenizer's files from the original model"
        )
    nearer = folders[: folders.index(home)]
    where = _first_with(nearer, _SETTINGS) or home
    settings = typed(_TokenizerSettings, read_optional_json(where, _SETTINGS), where / _SETTINGS)
    vocabulary = Vocabulary(home, read_bytes(home, _TOKENIZER), settings, config)
    if slow := _first_with(nearer, _SLOW_VOCABULARY):
        _check_same_words(slow, vocabulary)
    return vocabulary


def read_end_of_document_ids(folder: Path, config: Config) -> frozenset[int]:
    generation = typed(_Generation, read_optional_json(folder, _GENERATION), folder / _GENERATION)
    given = (config.text.eos_token_id, generation.eos_token_id)
    return frozenset(number for ids in given for number in ([ids] if isinstance(ids, int) else ids or ()))


def _first_with(folders: Sequence[Path], name: str) -> Path | None:
    return next((folder for folder in folders if os.path.lexists(folder / name)), None)


def _check_same_words(folder: Path, vocabulary: Vocabulary) -> None:
    """A tokenizer saved in Transformers' slow form cannot be read. The base's will do if it has the same tokens."""
    words: dict[str, Any] = read_optional_json(folder, _SLOW_VOCABULARY)
    known = vocabulary.tokenizer().get_vocab()
    if any(known.get(word) != number for word, number in words.items()):
        raise CheckpointError(
            f"{folder / _SLOW_VOCABULARY} differs from the base's vocabulary; save that tokenizer as {_TOKENIZER}"
        )
