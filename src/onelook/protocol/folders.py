"""Where a request file may have its images."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onelook.protocol.errors import RequestError


@dataclass(frozen=True)
class Folders:
    """Paths start from `home`, the request file's folder, and must end inside it or inside one of `allowed`.

    A request file may have come from anyone, and must not be able to send the user's other pictures to a server.
    """

    home: Path
    allowed: Sequence[Path] = ()

    def find(self, path: str) -> Path:
        """The file that a request's path names, with every link followed."""
        if "\0" in path:
            raise RequestError("must be a file's name", ("path",))
        written = self.home / path.replace("\\", "/")
        target = Path(os.path.realpath(written))
        if not any(target.is_relative_to(os.path.realpath(folder)) for folder in (self.home, *self.allowed)):
            seems_inside = Path(os.path.abspath(written)).is_relative_to(os.path.abspath(self.home))  # noqa: PTH100
            where = f"leads through a symbolic link to {str(target)!r}, which is" if seems_inside else "is"
            remedy = f"allow it with --allow-folder {str(target.parent)!r}"
            raise RequestError(f"{path!r} {where} outside the request's folder, {self.home}: {remedy}", ("path",))
        if os.path.lexists(target) and not os.path.isfile(target):  # noqa: PTH113 (it raises no error of its own)
            raise RequestError(f"{path!r} is not a regular file, but a folder, a pipe or a device", ("path",))
        return target
