"""Read a checkpoint's files without trusting them."""

import codecs
import json
import os
import reprlib
from collections import Counter
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import Any, cast

from pydantic import TypeAdapter, ValidationError

from onelook.checkpoint.faults import BrokenCheckpointError
from onelook.protocol.errors import CheckpointError

MAX_TEXT_BYTES = 100_000_000
"""The safetensors format's limit on a header. It suits the other text files too: a tokenizer takes about 20 MB."""


def file_in(folder: Path, name: str) -> Path:
    """The regular file `name`, which must lie in `folder` or, for a snapshot of the Hub's cache, in its blobs."""
    portable = PureWindowsPath(name)  # it knows both kinds of slash and drive letters on any system
    if portable.anchor or ".." in portable.parts or not name.isprintable():
        raise CheckpointError(f"{folder}: the file name {name!r} must be a plain relative path without '..'")
    path = folder / name
    if not os.path.lexists(path):
        raise CheckpointError(f"{path} is missing")
    target = Path(os.path.realpath(path))
    if not any(target.is_relative_to(root) for root in _roots(folder)):
        raise CheckpointError(f"{path} is a symlink that leads out of the checkpoint, to {target}; copy the file in")
    if not target.is_file():
        raise CheckpointError(f"{path} is not a regular file, or is a broken link")
    return path


def _roots(folder: Path) -> list[Path]:
    """The folders into which a checkpoint's symlinks may lead."""
    real = folder.resolve()
    repositories = [p.parent for p in real.parents if p.name == "snapshots" and p.parent.name.startswith("models--")]
    # A repository's blobs may themselves be links into a store that the whole cache shares.
    return [real, *((owner / "blobs").resolve() for folder in repositories for owner in (folder, folder.parent))]


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")


def read_bytes(folder: Path, name: str) -> bytes:
    """The whole of a small text file, without the byte order mark that some editors add."""
    path = file_in(folder, name)
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise CheckpointError(f"{path} is larger than {MAX_TEXT_BYTES:,} bytes")
    content = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    refuse_lfs_pointer(path, content)
    return content


def read_text(folder: Path, name: str) -> str:
    try:
        return read_bytes(folder, name).decode().replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{folder / name} is not UTF-8 text: {error}") from None


def read_json(folder: Path, name: str) -> dict[str, Any]:
    return parse_json(read_text(folder, name), folder / name)


def read_optional_json(folder: Path, name: str) -> dict[str, Any]:
    return read_json(folder, name) if os.path.lexists(folder / name) else {}


def parse_json(text: str | bytes, where: object) -> dict[str, Any]:
    """A JSON object. A key given twice is refused, since other programs may have read the other value."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise CheckpointError(f"{where} has the duplicate key {key!r}")
        return result

    try:
        value = json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{where} must hold a JSON object")
    return value


@cache
def _validator(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def typed[T](kind: type[T], value: object, where: object, *inside: str) -> T:
    """Check `value` against the annotations of `kind`, naming each field at fault. `inside` is the path to `value`."""
    try:
        return cast(T, _validator(cast(type, kind)).validate_python(value))
    except ValidationError as error:
        faults = []
        for fault in error.errors():
            field = ".".join(map(str, (*inside, *fault["loc"])))
            problem = f"is {reprlib.repr(fault['input'])}: {fault['msg']}"
            faults.append(f"{where}: {field} {'is missing' if fault['type'] == 'missing' else problem}")
        raise BrokenCheckpointError(faults) from None
