"""Writing the user's files so that neither a crash nor a second run can leave one half written."""

import filecmp
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from onelook.protocol.errors import SetupError


def check_folder(path: Path) -> None:
    """Called before the work that will fill `path`, which may take hours."""
    if not path.resolve().parent.is_dir():
        raise SetupError(f"the folder {path.parent} does not exist")
    if path.is_dir():
        raise SetupError(f"{path} is a folder, and a file's name is needed here")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep a second run from writing `path`. The system frees the lock of a run that is killed."""
    check_folder(path)
    try:
        with FileLock(f"{path.resolve()}.lock", timeout=0):
            yield
    except Timeout:
        raise SetupError(f"another run is writing {path}") from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """What the block writes replaces `path` in one step. If it equals what is there, the file is not touched."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.tmp")
    draft.unlink(missing_ok=True)  # a run that was killed may have left its draft
    try:
        with draft.open("wb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        filecmp.clear_cache()  # it would trust sizes and times, which two drafts in a row can share
        if not (target.exists() and filecmp.cmp(draft, target, shallow=False)):
            try:
                draft.replace(target)
            except PermissionError:
                raise SetupError(f"cannot replace {path}: close the program that has it open, and run again") from None
    finally:
        draft.unlink(missing_ok=True)
