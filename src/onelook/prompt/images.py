"""From an image file to the pixels and patches that the model sees."""

import hashlib
import io
import math
from dataclasses import dataclass

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from onelook.checkpoint import Preprocessing, VisionConfig
from onelook.protocol.errors import RequestError
from onelook.protocol.image import Image
from onelook.protocol.limits import MAX_IMAGE_PIXELS

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
MAX_ASPECT = 200
_TOO_LARGE = f"over the limit of {MAX_IMAGE_PIXELS // 10**6} megapixels"


@dataclass(frozen=True, eq=False)
class Picture:
    """An image at the size that the model sees."""

    pixels: NDArray[np.uint8]
    """`[height, width, 3]`"""
    digest: bytes
    """Of the pixels and their size: what tells one image's tokens from another's."""
    vision: VisionConfig
    settings: Preprocessing

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of patches."""
        return len(self.pixels) // self.vision.patch_size, self.pixels.shape[1] // self.vision.patch_size

    @property
    def token_grid(self) -> tuple[int, int]:
        return self.grid[0] // self.vision.spatial_merge_size, self.grid[1] // self.vision.spatial_merge_size

    @property
    def tokens(self) -> int:
        return math.prod(self.token_grid)

    def patches(self, device: torch.device) -> Tensor:
        """One frame as float32 `[patches, 3 × size × size]`, with the patches of each token together."""
        (rows, columns), merge, size = self.token_grid, self.vision.spatial_merge_size, self.vision.patch_size
        pixels = torch.from_numpy(self.pixels).to(device).view(rows, merge, size, columns, merge, size, 3)
        patches = pixels.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, size * size).float()
        mean, std = (torch.tensor(x, device=device)[:, None] * 255 for x in (self.settings.mean, self.settings.std))
        return patches.sub_(mean).div_(std).flatten(1)


class ImageReader:
    """`max_pixels` lowers the checkpoint's own limit on an image's area; 0 leaves it."""

    def __init__(self, vision: VisionConfig, settings: Preprocessing, max_pixels: int) -> None:
        self.vision, self.settings = vision, settings
        self.most = min(settings.max_pixels, max_pixels or settings.max_pixels)
        self.least = min(settings.min_pixels, self.most)

    def read(self, image: Image) -> Picture:
        pixels = decode(image)
        size = self.fit(*pixels.shape[:2])
        if size != pixels.shape[:2]:  # in uint8 and by PyTorch, as the model was trained: Pillow gives other pixels
            planes = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
            resized = functional.interpolate(planes, size, mode="bicubic", antialias=True)
            pixels = np.ascontiguousarray(resized[0].permute(1, 2, 0).numpy())
        digest = hashlib.sha256(repr(size).encode())
        digest.update(pixels.data)
        return Picture(pixels, digest.digest(), self.vision, self.settings)

    def fit(self, height: int, width: int) -> tuple[int, int]:
        """The nearest size in whole tokens whose area is within the limits."""
        step = self.vision.patch_size * self.vision.spatial_merge_size
        sides = [round(side / step) for side in (height, width)]
        if math.prod(sides) * step**2 > self.most:
            shrink = math.sqrt(height * width / self.most)
            sides = [max(1, math.floor(side / shrink / step)) for side in (height, width)]
        elif math.prod(sides) * step**2 < self.least:
            grow = math.sqrt(self.least / (height * width))
            sides = [math.ceil(side * grow / step) for side in (height, width)]
        return sides[0] * step, sides[1] * step


def decode(image: Image) -> NDArray[np.uint8]:
    """RGB pixels as a viewer would show them: upright, and over white."""
    source = image.source
    try:
        opened = PIL.Image.open(io.BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source
        _check_size(*opened.size)
        return np.array(_flatten(PIL.ImageOps.exif_transpose(opened)))
    except (RequestError, MemoryError):
        raise
    except PIL.UnidentifiedImageError:
        raise RequestError("not a PNG, JPEG, WebP, GIF or BMP image") from None
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise RequestError(f"the image is {_TOO_LARGE}") from None
    except Exception as error:  # Pillow's decoders raise many kinds on a damaged file
        raise RequestError(f"the image is damaged: {error}") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_IMAGE_PIXELS:
        raise RequestError(f"a {width}×{height} image is {_TOO_LARGE}")
    if not width or not height:
        raise RequestError("the image has no pixels")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise RequestError(f"the sides of a {width}×{height} image are over the limit of {MAX_ASPECT} to 1")


def _flatten(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
        levels = np.asarray(image).clip(0, 65535).astype(np.uint32)
        levels[levels == image.info.get("transparency", -1)] = 65535
        image = PIL.Image.fromarray(((levels + 128) // 257).astype(np.uint8))
    if image.has_transparency_data:
        layer, image = image.convert("RGBA"), PIL.Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")
