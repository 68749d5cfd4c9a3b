"""The tokenizer, the chat template and the tokens that end a turn."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from onelook.checkpoint.config import Config, Index
from onelook.checkpoint.faults import refuse
from onelook.checkpoint.files import file_in, read_optional_json, read_text, refuse_lfs_pointer, typed
from onelook.protocol.errors import CheckpointError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_TOKENIZER = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_END_OF_TURN = "<|im_end|>"


@dataclass(frozen=True)
class _Token:
    content: str
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


@dataclass(frozen=True)
class _Settings:
    added_tokens_decoder: dict[int, _Token] = field(default_factory=dict)
    eos_token: str | _Token | None = None
    chat_template: str | list[dict[str, str]] | None = None


@dataclass(frozen=True)
class _Generation:
    eos_token_id: Index | tuple[Index, ...] | None = None


def _read_settings(folder: Path) -> _Settings:
    return typed(_Settings, read_optional_json(folder, _SETTINGS), folder / _SETTINGS)


def check_tokenizer_files(folder: Path) -> None:
    """What can be told without the half second that parsing the vocabulary takes."""
    if not os.path.lexists(folder / _TOKENIZER):
        raise CheckpointError(f"{folder / _TOKENIZER} is missing; copy the tokenizer's files from the original model")
    with file_in(folder, _TOKENIZER).open("rb") as file:
        refuse_lfs_pointer(folder / _TOKENIZER, file.read(64))
    _read_settings(folder)


def read_tokenizer(folder: Path, config: Config) -> "Tokenizer":
    from tokenizers import AddedToken, Tokenizer

    text = read_text(folder, _TOKENIZER)
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{folder / _TOKENIZER} is not a tokenizer: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    listed = sorted(_read_settings(folder).added_tokens_decoder.items())
    tokenizer.add_tokens([AddedToken(**vars(token)) for _, token in listed])
    wanted = [(token.content, number, _SETTINGS) for number, token in listed]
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
    refuse(folder / _TOKENIZER, faults)
    return tokenizer


def read_chat_template(folder: Path) -> str:
    if os.path.lexists(folder / _TEMPLATE):
        return read_text(folder, _TEMPLATE)
    template = read_optional_json(folder, "chat_template.json").get("chat_template")
    template = template or _read_settings(folder).chat_template
    if isinstance(template, list):
        named = [entry for entry in template if isinstance(entry, dict) and entry.get("name") == "default"]
        template = named[0].get("template") if named else None
    if not isinstance(template, str):
        raise CheckpointError(f"{folder} has no chat template; copy {_TEMPLATE} from the original model")
    return template


def read_stop_token_ids(folder: Path, config: Config) -> frozenset[int]:
    """The configs name only the end of a document; a chat also ends on the tokenizer's end of turn."""
    name = "generation_config.json"
    stops: set[int] = set()
    for ids in (
        config.text.eos_token_id,
        typed(_Generation, read_optional_json(folder, name), folder / name).eos_token_id,
    ):
        stops.update([ids] if isinstance(ids, int) else ids or ())
    settings = _read_settings(folder)
    ends = {_END_OF_TURN, getattr(settings.eos_token, "content", settings.eos_token)}
    added = settings.added_tokens_decoder or read_tokenizer(folder, config).get_added_tokens_decoder()
    return frozenset(stops | {number for number, token in added.items() if token.content in ends})
