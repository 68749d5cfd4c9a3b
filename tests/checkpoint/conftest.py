import shutil

import pytest
from huggingface_hub import constants

from onelook.checkpoint import open_checkpoint
from onelook.checkpoint.faults import faults_of
from onelook.protocol.errors import CheckpointError


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty Hub cache, and no network."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    return tmp_path / "cache"


@pytest.fixture
def base(checkpoint, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(checkpoint / "base", tmp_path / "base")


@pytest.fixture
def adapter(checkpoint, tmp_path):
    return shutil.copytree(checkpoint / "adapter", tmp_path / "adapter")


@pytest.fixture
def refusal():
    """Open a checkpoint that must be refused, and return all its faults as text."""

    def refusal(*arguments, **options):
        with pytest.raises(CheckpointError) as caught:
            open_checkpoint(*arguments, **options)
        return "\n".join(faults_of(caught.value))

    return refusal
