"""`onelook.json`: what a checkpoint says about itself that its weights cannot show."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, with_config

from onelook.checkpoint.adapter import AdapterKey
from onelook.checkpoint.files import read_optional_json, typed

MARKER = "onelook.json"
Recipe = Literal["cua", "stock", "onejev"]


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Marker:
    recipe: Recipe | None = None
    name: Annotated[str, Field(min_length=1)] | None = None
    notice: str | None = None
    modalities: Annotated[tuple[AdapterKey, ...], Field(min_length=1)] | None = None
    """What a lone adapter answers, in place of what its tensor names suggest."""


def read_marker(folder: Path) -> Marker:
    return typed(Marker, read_optional_json(folder, MARKER), folder / MARKER)
