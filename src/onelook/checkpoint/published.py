"""What is known about published models: pinned revisions, file hashes and prompt recipes."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from onelook.checkpoint.files import read_json, typed
from onelook.checkpoint.marker import Recipe

CUA_BASE = "Qwen/Qwen3.5-4B"
CUA_ADAPTER = "cua-ai/cua-s1-4b-0.2"
DIGEST = "^([0-9a-f]{40}|[0-9a-f]{64})$"

_RECIPES: dict[str, Recipe] = {
    re.escape(CUA_ADAPTER): "cua",
    r"Qwen/Qwen3\.5-(0\.8|2|4|9|27)B": "stock",
    r"OmniJev/OneJev(1\.[56])?-(0\.8|4|9|27)B": "onejev",
}


@dataclass(frozen=True)
class PublishedFile:
    """`digest` is a SHA-256, or Git's shorter blob id for a file that the Hub keeps outside LFS."""

    size: int
    digest: Annotated[str, Field(pattern=DIGEST)]

    def matches(self, path: Path) -> bool:
        digest = hashlib.sha256()
        if len(self.digest) == 40:  # a Git blob id, which is a SHA-1
            digest = hashlib.sha1(b"blob %d\0" % self.size, usedforsecurity=False)
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: digest).hexdigest() == self.digest


@dataclass(frozen=True)
class Listing:
    """The files of one commit of a Hub repository."""

    commit: Annotated[str, Field(pattern="^[0-9a-f]{40}$")]
    files: dict[str, PublishedFile]


def pinned(repository: str) -> Listing | None:
    """The revision that Cua-S1 was released with. The sizes and hashes are from trycua/cua's weights.lock.json."""
    known = read_json(Path(__file__).resolve().parent, "pinned.json")
    return typed(Listing, known[repository], "pinned.json") if repository in known else None


def is_pinned(name: str) -> bool:
    repository, _, commit = name.partition("@")
    return (listing := pinned(repository)) is not None and listing.commit == commit


def known_recipe(repository: str) -> Recipe | None:
    return next((recipe for ids, recipe in _RECIPES.items() if re.fullmatch(ids, repository, re.IGNORECASE)), None)
