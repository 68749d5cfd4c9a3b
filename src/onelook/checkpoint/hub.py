"""Fetch a model from the Hugging Face Hub. Importing this module is slow, so a cached model never does."""

import logging
import os
import re
import shutil
from pathlib import Path

from filelock import FileLock
from huggingface_hub import HfApi, constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import are_symlinks_supported, http_get
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from onelook.checkpoint.config import read_config
from onelook.checkpoint.files import typed
from onelook.checkpoint.hub_cache import CachedRepository, needed_files
from onelook.checkpoint.published import DIGEST, Listing, PublishedFile
from onelook.checkpoint.weights import refuse_other_formats
from onelook.protocol.errors import CheckpointError, SetupError

_log = logging.getLogger("onelook")
_FAILURES = (OSError, errors.HTTPError)  # type: ignore[attr-defined]  # the base error of whichever httpx it uses


def fetch(repository: CachedRepository, revision: str, refresh: bool) -> str:
    """Bring the needed files of `revision` into the cache, and return its commit.

    Where the Hub cannot be asked, a whole cached snapshot will do, unless the point was to `refresh` a branch.
    """
    try:
        listing = find_listing(repository, revision)
    except _FAILURES as error:
        commit = repository.commit(revision)
        if commit and repository.is_whole(commit) and (commit == revision or not refresh):
            return commit
        raise _explained(error, repository, revision) from None
    try:
        _download_needed(repository, listing)
    except _FAILURES as error:
        raise _explained(error, repository, revision) from None
    repository.save_listing(revision, listing)
    return listing.commit


def find_listing(repository: CachedRepository, revision: str) -> Listing:
    """The Hub is asked only for what is not known, so a mirror can never replace a pinned file's hash."""
    if repository.commit(revision) == revision and (known := repository.listing(revision)):
        return known
    api = HfApi()
    try:
        commit = api.model_info(repository.id, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT).sha or ""
        if known := repository.listing(commit):
            return known
        entries = list(api.list_repo_tree(repository.id, revision=commit, recursive=True))
    except ValueError as error:  # a malformed id, or a proxy's web page in place of JSON
        raise OSError(error) from error
    hashed = [(file, file.lfs.sha256 if file.lfs else file.blob_id) for file in entries if isinstance(file, RepoFile)]
    # A gated repository may hide its weights' hashes. Fetching its config then gives the error that says so.
    files = {file.path: {"size": file.size, "digest": digest} for file, digest in hashed if re.match(DIGEST, digest)}
    return typed(Listing, {"commit": commit, "files": files}, f"the Hub's listing of {repository.id}")


def _download_needed(repository: CachedRepository, listing: Listing) -> None:
    snapshot = repository.snapshot(listing.commit)
    for name in needed_files(snapshot, listing.files):
        if name not in listing.files:
            refuse_other_formats(repository.id, list(listing.files))
            raise CheckpointError(f"{repository.id} has no file {name!r} at revision {listing.commit}")
        if not (snapshot / name).exists():
            download = download_weights if name.endswith(".safetensors") else _download_small_file
            download(repository, listing.commit, name, listing.files[name])
        if name == "config.json":
            read_config(snapshot)  # refuse a model that cannot run before fetching its weights


def _download_small_file(repository: CachedRepository, commit: str, name: str, file: PublishedFile) -> None:
    # Without a network this fails at once and with the cause, where `hf_hub_download` would retry and then hide it.
    get_hf_file_metadata(hf_hub_url(repository.id, name, revision=commit), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    path = hf_hub_download(repository.id, name, revision=commit, cache_dir=repository.folder.parent)
    _discard_if_damaged(Path(path), file, f"{repository.id}/{name}")


def download_weights(repository: CachedRepository, commit: str, name: str, file: PublishedFile) -> None:
    """Go on from where the last run stopped. `hf_hub_download` cannot: it deletes a partial file, with Xet or not."""
    blob, target = repository.folder / "blobs" / file.digest, repository.snapshot(commit) / name
    partial = blob.with_suffix(".onelook.incomplete")
    lock = repository.folder.parent / ".locks" / repository.folder.name / f"{file.digest}.lock"  # the library's own
    for path in blob, target, lock:
        path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(lock):
        if target.exists():  # another process has fetched it meanwhile
            return
        if not blob.exists():
            _resume(repository, commit, name, file, partial)
            _discard_if_damaged(partial, file, f"{repository.id}/{name}")
            partial.replace(blob)
        _link_or_move(blob, target)


def _resume(repository: CachedRepository, commit: str, name: str, file: PublishedFile, partial: Path) -> None:
    with partial.open("ab") as output:
        done = min(output.tell(), file.size)
        _check_disk(partial.parent, file.size - done, name)
        _log.warning("Downloading %s/%s (%.0f MB to go)", repository.id, name, (file.size - done) / 1e6)
        url, headers = hf_hub_url(repository.id, name, revision=commit), build_hf_headers()
        http_get(url, output, resume_size=done, headers=headers, expected_size=file.size, displayed_filename=name)


def _link_or_move(blob: Path, target: Path) -> None:
    """Where there are no symlinks, as by default on Windows, the snapshot holds the only copy."""
    target.unlink(missing_ok=True)  # a link whose blob was deleted
    if are_symlinks_supported(blob.parent):
        target.symlink_to(os.path.relpath(blob, target.parent))
    else:
        blob.replace(target)


def _discard_if_damaged(path: Path, file: PublishedFile, what: str) -> None:
    if not file.matches(path):
        path.resolve().unlink()
        path.unlink(missing_ok=True)
        raise CheckpointError(f"the download of {what} does not match its published hash and was discarded; try again")


def _check_disk(folder: Path, needed: int, name: str) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise SetupError(
            f"{name} needs {needed / 1e9:.1f} GB more and {folder} has {free / 1e9:.1f} GB free: "
            "make room, or set HF_HOME to a folder on another disk"
        )


def _explained(error: Exception, repository: CachedRepository, revision: str) -> SetupError:
    name, cache = repository.id, repository.folder.parent
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    instead = (
        f"run `onelook pull` on a connected machine and copy its cache to {cache}, give --model a folder, "
        "or try `--model demo`, which needs no download"
    )
    if isinstance(error, errors.GatedRepoError):
        return SetupError(f"{name} is gated: accept its terms on the Hub, then {log_in}")
    if isinstance(error, errors.RevisionNotFoundError):
        return SetupError(f"{name} has no revision {revision!r} on the Hub")
    if isinstance(error, errors.RepositoryNotFoundError):
        return SetupError(f"{name} is neither a folder nor a model on the Hub; if it is private, {log_in}")
    if isinstance(error, errors.OfflineModeIsEnabled):
        return SetupError(f"{name} must be fetched, but HF_HUB_OFFLINE is set: unset it, {instead}")
    if isinstance(error, OSError) and error.filename:
        return SetupError(f"{name} cannot be saved in {cache} ({error}): set HF_HOME to a folder that you can write")
    if isinstance(error, errors.HfHubHTTPError) and (status := error.response.status_code) in (401, 403):
        return SetupError(f"{constants.ENDPOINT} refuses to send {name} (status {status}): {log_in}, {instead}")
    cause = " ".join(str(error).split()) or type(error).__name__
    return SetupError(f"{name} could not be fetched ({cause}): check the network and run again to resume, {instead}")
