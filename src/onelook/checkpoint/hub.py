"""Fetch a model from the Hugging Face Hub. Importing this module is slow, so a cached model never does."""

import logging
import shutil
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import WeakFileLock, build_hf_headers  # type: ignore[attr-defined]

from onelook.checkpoint.config import read_config
from onelook.checkpoint.files import typed
from onelook.checkpoint.hub_cache import CachedRepository, needed_files
from onelook.checkpoint.published import Listing, PublishedFile
from onelook.checkpoint.weights import refuse_other_formats
from onelook.protocol.errors import CheckpointError, SetupError

_log = logging.getLogger("onelook")
_FAILURES = (OSError, errors.HTTPError)  # type: ignore[attr-defined]  # the base error of whichever httpx it uses


def fetch(repository: CachedRepository, revision: str, refresh: bool) -> str:
    """Bring the needed files of `revision` into the cache, and return its commit.

    Where the Hub cannot be asked, a whole cached snapshot will do, unless the point was to `refresh` a branch.
    """
    try:
        listing = _list(repository.id, revision)
    except _FAILURES as error:
        commit = repository.commit(revision)
        if commit and repository.is_whole(commit) and (commit == revision or not refresh):
            return commit
        raise _explained(error, repository, revision) from None
    listing = repository.listing(listing.commit) or listing  # pinned hashes outrank a mirror's word
    try:
        _download_needed(repository, listing)
    except _FAILURES as error:
        raise _explained(error, repository, revision) from None
    repository.remember(revision, listing)
    return listing.commit


def _list(repository: str, revision: str) -> Listing:
    try:
        info = HfApi().model_info(
            repository, revision=revision, files_metadata=True, timeout=constants.HF_HUB_ETAG_TIMEOUT
        )
    except ValueError as error:  # a malformed id, or a proxy's web page in place of JSON
        raise OSError(error) from error
    files = {
        file.rfilename: {"size": file.size, "digest": file.lfs.sha256 if file.lfs else file.blob_id}
        for file in info.siblings or ()
    }
    return typed(Listing, {"commit": info.sha, "files": files}, f"the Hub's listing of {repository}")


def _download_needed(repository: CachedRepository, listing: Listing) -> None:
    snapshot = repository.snapshot(listing.commit)
    for name in needed_files(snapshot, listing.files):
        if name not in listing.files:
            refuse_other_formats(repository.id, list(listing.files))
            raise CheckpointError(f"{repository.id} has no file {name!r} at revision {listing.commit}")
        if not (snapshot / name).exists():
            _download(repository, listing.commit, name, listing.files[name])
        if name == "config.json":
            read_config(snapshot)  # refuse a model that cannot run before fetching its weights


def _download(repository: CachedRepository, commit: str, name: str, file: PublishedFile) -> None:
    is_weights = name.endswith(".safetensors")
    if is_weights:
        _download_blob(repository, commit, name, file)
    # For weights this finds the blob, and only links it into the snapshot.
    path = Path(hf_hub_download(repository.id, name, revision=commit, cache_dir=repository.folder.parent))
    if not is_weights:
        _keep_if_intact(path, file, f"{repository.id}/{name}")


def _download_blob(repository: CachedRepository, commit: str, name: str, file: PublishedFile) -> None:
    """huggingface_hub starts a file afresh in each process. This goes on from where the last run stopped."""
    blob = repository.folder / "blobs" / file.digest
    partial = blob.with_suffix(".onelook.incomplete")
    lock = repository.folder.parent / ".locks" / repository.folder.name / f"{file.digest}.lock"  # the library's own
    for path in blob, lock:
        path.parent.mkdir(parents=True, exist_ok=True)
    with WeakFileLock(lock):
        if blob.exists():
            return
        with partial.open("ab") as output:
            done = min(output.tell(), file.size)
            _check_disk(blob.parent, file.size - done, name)
            _log.warning("Downloading %s/%s (%.0f MB to go)", repository.id, name, (file.size - done) / 1e6)
            url, headers = hf_hub_url(repository.id, name, revision=commit), build_hf_headers()
            http_get(url, output, resume_size=done, headers=headers, expected_size=file.size, displayed_filename=name)
        _keep_if_intact(partial, file, f"{repository.id}/{name}")
        partial.replace(blob)


def _keep_if_intact(path: Path, file: PublishedFile, what: str) -> None:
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
    cause = " ".join(str(error).split()) or type(error).__name__
    return SetupError(f"{name} could not be fetched ({cause}): check the network and run again to resume, {instead}")
