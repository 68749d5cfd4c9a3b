import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["HF_HUB_OFFLINE"] = "1"  # no test downloads anything
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it on import, and Transformers imports Triton


@pytest.fixture(scope="session")
def shared_data():
    """Reference data that is not part of the project."""
    if "ONELOOK_TEST_DATA" not in os.environ:
        pytest.skip("ONELOOK_TEST_DATA is not set")
    return Path(os.environ["ONELOOK_TEST_DATA"])


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A small random model: `base/`, `adapter/text/` and `adapter/multimodal/`."""
    from support.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="session")
def oracle(checkpoint):
    from support.oracle import Oracle

    return Oracle(checkpoint / "base", checkpoint / "adapter")


@pytest.fixture(scope="session")
def engine(checkpoint):
    import onelook

    with onelook.load(checkpoint / "base", adapter=checkpoint / "adapter", device="cpu", dtype="float32") as engine:
        yield engine
