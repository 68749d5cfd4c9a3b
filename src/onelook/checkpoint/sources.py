"""From what the user typed to folders on disk."""

from dataclasses import dataclass
from pathlib import Path

from onelook.checkpoint.marker import Recipe
from onelook.protocol.errors import CheckpointError

_DEMO = Path(__file__).parent.parent / "demo" / "model"


@dataclass(frozen=True)
class Source:
    folder: Path
    name: str
    recipe: Recipe | None = None


def find_sources(model: str | Path | None, adapter: str | Path | None) -> tuple[Source, Source | None]:
    def local(given: str | Path | None) -> Source:
        if given is None or not Path(given).is_dir():
            raise CheckpointError(f"{given} is not a folder")
        return Source(Path(given), Path(given).resolve().name)

    return Source(_DEMO, "demo") if model == "demo" else local(model), None if adapter is None else local(adapter)
