"""A repository's place in the Hugging Face cache, and which of its files a model needs. No network is used here."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from onelook.checkpoint import adapter, published, weights
from onelook.checkpoint.files import read_json, typed
from onelook.checkpoint.lora_settings import SETTINGS
from onelook.checkpoint.marker import MARKER
from onelook.checkpoint.published import Listing
from onelook.protocol.errors import CheckpointError

_ABOUT = (MARKER, "calibration.json")
_TOKENIZER_AND_IMAGE_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
)


@dataclass(frozen=True)
class CachedRepository:
    id: str
    folder: Path

    @classmethod
    def named(cls, repository: str) -> Self:
        from huggingface_hub import constants

        return cls(repository, Path(constants.HF_HUB_CACHE) / "--".join(("models", *repository.split("/"))))

    @classmethod
    def holding(cls, snapshot: Path) -> Self | None:
        """The repository that a folder is a snapshot of, if it is one."""
        folder = snapshot.parent.parent
        if snapshot.parent.name != "snapshots" or not folder.name.startswith("models--"):
            return None
        return cls(folder.name.removeprefix("models--").replace("--", "/"), folder)

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def commit(self, revision: str) -> str | None:
        """The commit itself, or the one that a branch or tag had when it was last fetched."""
        ref = self.folder / "refs" / revision
        commit = ref.read_text().strip() if ref.is_file() else revision
        return commit if re.fullmatch("[0-9a-f]{40}", commit) else None

    def listing(self, commit: str) -> Listing | None:
        """Other programs fetch only part of a repository, so only a listing can tell that a snapshot is whole."""
        if (pinned := published.pinned(self.id)) and pinned.commit == commit:
            return pinned
        with suppress(CheckpointError):
            return typed(Listing, read_json(self.folder / "onelook", f"{commit}.json"), self.id)
        return None

    def save_listing(self, revision: str, listing: Listing) -> None:
        """Store the listing, and the commit that a branch points to, so that the next start needs no network."""
        notes = {self.folder / "onelook" / f"{listing.commit}.json": json.dumps(asdict(listing))}
        if self.commit(revision) != listing.commit:
            notes[self.folder / "refs" / revision] = listing.commit
        with suppress(OSError):  # a cache that already holds every file may be read-only
            for path, text in notes.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text)

    def is_whole(self, commit: str) -> bool:
        """Whether every needed file is there; without a listing, as far as the snapshot itself shows."""
        snapshot, listing = self.snapshot(commit), self.listing(commit)
        names = listing.files if listing else {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*")}
        return all((snapshot / name).exists() for name in needed_files(snapshot, names))


def needed_files(snapshot: Path, names: Collection[str]) -> Iterator[str]:
    """Yield those of a repository's files that a model or adapter needs, the config first.

    The shards' names are read from the index in `snapshot`, so fetch each file before asking for the next.
    """
    adapters = [parent for parent in ("", *(f"{m}/" for m in adapter.ADAPTER_KEYS)) if parent + SETTINGS in names]
    if not adapters or weights.SINGLE in names or weights.INDEX in names:
        yield "config.json"
        yield from (name for name in (*_TOKENIZER_AND_IMAGE_FILES, "generation_config.json") if name in names)
        if weights.INDEX in names and weights.SINGLE not in names:
            yield weights.INDEX
            yield from sorted(set(weights.read_routes(snapshot, vision_only=False).values()))
        else:
            yield weights.SINGLE
    yield from (name for name in _ABOUT if name in names)
    for parent in dict.fromkeys(["", *adapters] if adapters else []):
        yield from (parent + name for name in _TOKENIZER_AND_IMAGE_FILES if parent + name in names)
        if f"{parent}vocab.json" in names and f"{parent}tokenizer.json" not in names:
            yield f"{parent}vocab.json"
    yield from (parent + name for parent in adapters for name in (SETTINGS, adapter.WEIGHTS))
