"""From what the user typed to folders on disk: a name, a Hub id or a path, for the base and for the adapter."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

from onelook.checkpoint import published
from onelook.checkpoint.adapter import adapter_folders
from onelook.checkpoint.files import read_json, typed
from onelook.checkpoint.hub_cache import CachedRepository, needed_files
from onelook.checkpoint.lora_settings import SETTINGS
from onelook.checkpoint.marker import Recipe
from onelook.checkpoint.published import CUA_ADAPTER, CUA_BASE, Listing
from onelook.checkpoint.tensor_file import GGUF
from onelook.checkpoint.weights import has_weights, refuse_other_formats
from onelook.protocol.errors import CheckpointError

NO_ADAPTER = "none"
_log = logging.getLogger("onelook")
_DEMO = Path(__file__).resolve().parent.parent / "demo" / "model"
_WORD = r"\w[\w.-]*"
_HUB_ID = re.compile(rf"(?P<id>(?P<owner>{_WORD})/{_WORD})(@(?P<revision>{_WORD}(/{_WORD})*))?", re.ASCII)


@dataclass(frozen=True)
class Source:
    """A folder, with what its origin tells: a Hub id may imply a recipe, and comes with the files' hashes."""

    folder: Path
    name: str
    recipe: Recipe | None = None
    listing: Listing | None = None

    def verify(self) -> dict[str, bool]:
        """Whether each file in use has its published hash. Empty where none are known."""
        if self.listing is None:
            return {}
        files = self.listing.files
        names = [name for name in needed_files(self.folder, files) if name in files]
        return {name: (self.folder / name).exists() and files[name].matches(self.folder / name) for name in names}


@dataclass(frozen=True)
class _Origin:
    base_model_name_or_path: str | None = None
    revision: str | None = None


def find_sources(model: str | Path | None, adapter: str | Path | None, refresh: bool) -> tuple[Source, Source | None]:
    """The base and the adapter. `refresh` asks the Hub where a cached branch has moved to."""
    wants_adapter = adapter != NO_ADAPTER
    tuned = _find(adapter, refresh) if adapter is not None and wants_adapter else None
    if model is None and tuned:
        return _base_of(tuned, refresh), tuned
    if model is None or model == "cua-s1":
        base = _from_hub(CUA_BASE, None, refresh)
        return base, tuned or (_from_hub(CUA_ADAPTER, None, refresh) if wants_adapter else None)
    given = Source(_DEMO, "demo") if model == "demo" else _find(model, refresh)
    holds_adapter = bool(adapter_folders(given.folder))
    if os.path.lexists(given.folder / "config.json"):
        if holds_adapter and not has_weights(given.folder):
            raise CheckpointError(
                f"{given.folder} holds an adapter and a config.json, but no model's weights; pass it as --adapter"
            )
        if holds_adapter and adapter is None:
            _log.warning("Applying the adapter in %s. If it is merged already, pass --adapter none.", given.folder)
            return given, given
        return given, tuned
    if holds_adapter and tuned:
        raise CheckpointError(f"{given.folder} is an adapter, not a base model for another adapter")
    if holds_adapter:
        return _base_of(given, refresh), given if wants_adapter else None
    refuse_other_formats(given.folder, [path.name for path in given.folder.iterdir()])
    raise CheckpointError(f"{given.folder} is not a model: it has neither config.json nor {SETTINGS}")


def _find(given: str | Path, refresh: bool) -> Source:
    path = Path(given).expanduser() if str(given).startswith(("~/", "~\\")) else Path(given)
    if given and path.is_dir():
        return _from_folder(path)
    if path.is_file():
        raise CheckpointError(
            f"{path} {GGUF if path.suffix == '.gguf' else 'is a file; give the folder that holds it'}"
        )
    hub = _HUB_ID.fullmatch(given) if isinstance(given, str) else None
    if hub is None:
        raise CheckpointError(f"{str(given)!r} is not a folder, a Hub id (owner/name[@revision]), cua-s1 or demo")
    if Path(hub["owner"]).is_dir() and not hub["revision"] and not published.known_recipe(hub["id"]):
        raise CheckpointError(f"there is no folder {given}; for the Hub's model of that name, write {given}@main")
    return _from_hub(hub["id"], hub["revision"], refresh)


def _from_folder(folder: Path) -> Source:
    real = folder.resolve()
    repository = CachedRepository.holding(real)
    return _from_cache(repository, real.name) if repository else Source(folder, real.name)


def _from_cache(repository: CachedRepository, commit: str) -> Source:
    recipe = published.known_recipe(repository.id)
    return Source(repository.snapshot(commit), f"{repository.id}@{commit}", recipe, repository.listing(commit))


def _from_hub(name: str, revision: str | None, refresh: bool) -> Source:
    """A whole cached snapshot is used without asking the Hub: starts are quick, and answers do not change unasked."""
    repository, pinned = CachedRepository.named(name), published.pinned(name)
    revision = revision or (pinned.commit if pinned else "main")
    commit = repository.commit(revision)
    may_have_moved = refresh and commit != revision
    if commit is None or may_have_moved or not (repository.listing(commit) and repository.is_whole(commit)):
        from onelook.checkpoint.hub import fetch

        commit = fetch(repository, revision, refresh)
    return _from_cache(repository, commit)


def _base_of(adapter: Source, refresh: bool) -> Source:
    folders = adapter_folders(adapter.folder).values() or [adapter.folder]
    origins = {typed(_Origin, read_json(folder, SETTINGS), folder / SETTINGS) for folder in folders}
    origin, advice = origins.pop(), "name its base with --model, and the adapter with --adapter"
    if origins or not (name := origin.base_model_name_or_path):
        raise CheckpointError(f"{adapter.folder} does not name one base model; {advice}")
    if not Path(name).is_dir() and not _HUB_ID.fullmatch(name):
        raise CheckpointError(f"{adapter.folder} was made on {name!r}, which is not here; {advice}")
    return _find(f"{name}@{origin.revision}" if origin.revision and not Path(name).is_dir() else name, refresh)
