"""The folder that training writes: the best adapter so far and, until the end, what is needed to resume."""

import io
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import filelock
import torch

from onelook.protocol.errors import SetupError

UNFINISHED = "onelook-training"
"""The subfolder that marks a folder as that of a run which has not finished."""


def _check_free(path: Path) -> None:
    """Refuse a folder with anything in it, unless training left it unfinished."""
    if os.path.lexists(path) and not path.is_dir():
        raise SetupError(f"{path} is not a folder: choose another --out")
    if path.is_dir() and any(path.iterdir()) and not (path / UNFINISHED).is_dir():
        raise SetupError(f"{path} is not empty, and is not a training run that could be resumed: choose another --out")


class OutFolder:
    """Held by one process at a time. Each file is replaced whole, so a kill never leaves half of one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unfinished = path / UNFINISHED
        self._state = self._unfinished / "state.pt"
        self._lock = filelock.FileLock(self._unfinished / "lock", blocking=False)

    def __enter__(self) -> Self:
        _check_free(self.path)
        self._is_new = not self.path.exists()
        self._unfinished.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout:
            raise SetupError(f"another process is training into {self.path}") from None
        return self

    def __exit__(self, *_: object) -> None:
        """Clean up if there is no state to resume from, since the run has then either finished or never begun."""
        self._lock.release()
        if not self._state.exists():
            shutil.rmtree(self._unfinished)
        if self._is_new and not any(self.path.iterdir()):
            self.path.rmdir()

    def read_state(self) -> dict[str, Any] | None:
        if not self._state.exists():
            return None
        try:
            state: dict[str, Any] = torch.load(self._state, map_location="cpu", weights_only=True)
        except Exception as error:  # PyTorch's reader raises many kinds on a damaged file
            raise SetupError(f"{self._state} is damaged, so training cannot resume: choose another --out") from error
        return state

    def write_state(self, state: Mapping[str, Any]) -> None:
        content = io.BytesIO()
        torch.save(state, content)
        self._replace(self._state, content.getbuffer())

    def write_files(self, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():
            self._replace(self.path / name, content)

    def finish(self) -> None:
        self._state.unlink(missing_ok=True)

    def _replace(self, path: Path, content: bytes | memoryview) -> None:
        partial = self._unfinished / "partial"
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        path.parent.mkdir(exist_ok=True)
        partial.replace(path)
