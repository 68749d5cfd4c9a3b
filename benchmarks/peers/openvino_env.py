"""OpenVINO, in a Python environment of its own, because its exporter needs an older Transformers and PyTorch."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.models import CACHE, Model, made_once
from benchmarks.peers.building import ROOT, run
from benchmarks.servers import Server, launch

VERSION = "2026.4.1"
PACKAGES = "torch==2.13.0", "optimum-intel==2.4.0", f"openvino=={VERSION}", "pillow"
PYTHON = CACHE / "openvino-venv/bin/python"


def install() -> None:
    def install_once(marker: Path) -> None:
        run(sys.executable, "-m", "venv", PYTHON.parents[1])
        run(PYTHON, "-m", "pip", "install", "--quiet", *PACKAGES)
        run(PYTHON, "-m", "pip", "uninstall", "--quiet", "--yes", "torchvision")  # It breaks a CPU-only PyTorch.
        marker.touch()

    made_once(CACHE / f"openvino-installed-{VERSION}", install_once)


def exported(model: Model) -> Path:
    """No adapter is applied, since a merged one would cost nothing."""

    def export(out: Path) -> None:
        with _variables() as variables:
            run(PYTHON, "-m", "benchmarks.peers.openvino_exporter", model.base, out, variables=variables)

    install()
    return made_once(CACHE / f"{model.key}-openvino", export)


@contextmanager
def serve(folder: Path, precision: str, threads: int) -> Iterator[Server]:
    command = PYTHON, "-m", "benchmarks.peers.openvino_server", folder, "--precision", precision, "--threads", threads
    with _variables() as variables, launch(command, variables) as server:
        yield server


@contextmanager
def _variables() -> Iterator[dict[str, str]]:
    """Telemetry is off twice over: by a declined consent in a scratch home, and by the switches for CI."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "intel").mkdir()
        Path(home, "intel/openvino_telemetry").write_text("0")
        yield {"HOME": home, "CI": "true", "NNCF_CI": "1", "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT)}
