"""Listing and downloading against the real Hub, or the mirror that HF_ENDPOINT names, when it answers."""

import os

import pytest
from huggingface_hub import HfApi, constants, errors

from onelook.checkpoint import open_checkpoint
from onelook.checkpoint.hub import download_weights, find_listing
from onelook.checkpoint.hub_cache import CachedRepository
from onelook.protocol.errors import CheckpointError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.skipif("ONELOOK_TEST_HUB" not in os.environ, reason="ONELOOK_TEST_HUB is not set")


@pytest.fixture(autouse=True)
def online(cache, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    try:
        HfApi().model_info(MODEL, timeout=5)
    except (OSError, errors.HTTPError) as error:
        pytest.skip(f"the Hub does not answer: {error}")


def test_another_architecture_is_refused_by_its_config_alone(cache):
    with pytest.raises(CheckpointError, match="model_type is 'llama'"):
        open_checkpoint(MODEL)
    assert [path.name for path in cache.glob("*/snapshots/*/*")] == ["config.json"]


def test_a_download_resumes_and_has_the_listed_hash(cache, caplog):
    """A small file goes the way of the weights here, to keep the test quick."""
    repository = CachedRepository.named(MODEL)
    listing = find_listing(repository, "main")
    assert len(listing.files["model.safetensors"].digest) == 64
    file, path = listing.files["tokenizer.json"], repository.snapshot(listing.commit) / "tokenizer.json"
    download_weights(repository, listing.commit, path.name, file)
    whole = path.read_bytes()
    path.resolve().unlink()
    (repository.folder / f"blobs/{file.digest}.onelook.incomplete").write_bytes(whole[:1_000_000])
    download_weights(repository, listing.commit, path.name, file)
    assert path.read_bytes() == whole
    assert "(1 MB to go)" in caplog.text
