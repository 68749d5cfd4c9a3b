"""Several things wrong with a checkpoint, reported at once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from onelook.protocol.errors import CheckpointError

_SHOWN = 12


class BrokenCheckpointError(CheckpointError):
    """`faults` has one line for each thing that is wrong. The message shows no more of them than fit a screen."""

    def __init__(self, faults: Sequence[str]) -> None:
        super().__init__(faults)
        self.faults = tuple(faults)

    def __str__(self) -> str:
        if len(self.faults) == 1:
            return self.faults[0]
        lines = [f"the checkpoint has {len(self.faults)} faults:", *self.faults[:_SHOWN]]
        if len(self.faults) > _SHOWN:
            lines.append(f"and {len(self.faults) - _SHOWN} more, which `onelook inspect` lists")
        return "\n  ".join(lines)


def refuse(where: object, faults: Sequence[str]) -> None:
    """Raise if there are any faults, saying which file or folder has them."""
    if faults:
        raise BrokenCheckpointError([f"{where}: {fault}" for fault in faults])


def faults_of(error: CheckpointError) -> tuple[str, ...]:
    return error.faults if isinstance(error, BrokenCheckpointError) else (str(error),)


@contextmanager
def collecting(faults: list[str]) -> Iterator[None]:
    """Note a block's faults and go on, so that one report covers every part."""
    try:
        yield
    except CheckpointError as error:
        faults.extend(faults_of(error))
