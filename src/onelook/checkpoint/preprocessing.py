"""The image settings of `preprocessor_config.json`, which newer checkpoints keep in `processor_config.json`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from onelook.checkpoint.config import Positive, Size, VisionConfig
from onelook.checkpoint.faults import refuse
from onelook.checkpoint.files import read_optional_json, typed

_Mean = Annotated[float, Field(strict=True, allow_inf_nan=False)]
_BICUBIC = 3


@dataclass(frozen=True)
class Preprocessing:
    """Limits on an image's area, and each channel's mean and deviation on the scale 0 to 1."""

    min_pixels: int
    max_pixels: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


# Every published size has these, and a fine-tune is often saved without its processor.
_PUBLISHED = Preprocessing(65_536, 16_777_216, (0.5, 0.5, 0.5), (0.5, 0.5, 0.5))


@dataclass(frozen=True)
class _ImageSettings:
    min_pixels: Size
    max_pixels: Size
    image_mean: tuple[_Mean, _Mean, _Mean]
    image_std: tuple[Positive, Positive, Positive]


def find_preprocessing(folders: Sequence[Path]) -> Path:
    """The first of `folders` that has image settings, or else the last."""
    return next((folder for folder in folders if _read_raw(folder)[1]), folders[-1])


def _read_raw(folder: Path) -> tuple[Path, dict[str, Any]]:
    where = folder / "processor_config.json"
    if raw := typed(dict, read_optional_json(folder, where.name).get("image_processor", {}), where, "image_processor"):
        return where, raw
    return folder / "preprocessor_config.json", read_optional_json(folder, "preprocessor_config.json")


def read_preprocessing(folder: Path, vision: VisionConfig) -> Preprocessing:
    where, raw = _read_raw(folder)
    if not raw:
        return _PUBLISHED
    raw = {name: value for name, value in raw.items() if value is not None}
    needed = {
        "patch_size": vision.patch_size,
        "temporal_patch_size": vision.temporal_patch_size,
        "merge_size": vision.spatial_merge_size,
        "resample": _BICUBIC,
        "rescale_factor": 1 / 255,
    } | dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True)
    wrong = [name for name, value in needed.items() if raw.get(name, value) != value]
    refuse(where, [f"{name} is {raw[name]!r}, but this model needs {needed[name]!r}" for name in wrong])
    size = typed(dict, raw.get("size", {}), where, "size")
    area = {"min_pixels": size.get("shortest_edge"), "max_pixels": size.get("longest_edge")}
    fields = area | size | raw
    for name in area:
        if isinstance(limit := fields[name], float) and limit.is_integer():  # typed as 1e6, for example
            fields[name] = int(limit)
    settings = typed(_ImageSettings, fields, where)
    if settings.min_pixels > settings.max_pixels:
        refuse(where, [f"the least area ({settings.min_pixels}) is above the greatest ({settings.max_pixels})"])
    return Preprocessing(settings.min_pixels, settings.max_pixels, settings.image_mean, settings.image_std)
