"""Fetches a peer's source from its PyPI package, and builds it for this CPU."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.models import CACHE

ROOT = Path(__file__).resolve().parents[2]
"""The repository, from which a peer's own Python imports its driver."""


def run(*command: object, variables: Mapping[str, str] | None = None) -> None:
    """A step of the set-up. Its output goes to standard error, which keeps standard output for the tables."""
    words = [str(word) for word in command]
    if subprocess.run(words, stdout=sys.stderr, env=os.environ | dict(variables or {})).returncode:
        sys.exit(f"this step failed: {' '.join(words)}")


def unpack_source(package: str, version: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        flags = "--quiet", "--no-deps", "--no-binary", package, "--dest", folder
        run(sys.executable, "-m", "pip", "download", *flags, f"{package}=={version}")
        with tarfile.open(next(Path(folder).iterdir())) as archive:
            archive.extractall(CACHE, filter="data")


def build(source: Path, folder: Path, settings: Sequence[str], targets: Sequence[str]) -> None:
    cmake = shutil.which("cmake", path=sysconfig.get_path("scripts")) or shutil.which("cmake")
    if not cmake:
        sys.exit("building the peers needs CMake (pip install cmake) and a C++ compiler")
    run(cmake, "-S", source, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *(f"-D{setting}" for setting in settings))
    run(cmake, "--build", folder, "-j", len(os.sched_getaffinity(0)), "--target", *targets)
