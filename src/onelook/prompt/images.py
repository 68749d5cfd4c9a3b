"""From an image file to the pixels and patches that the model sees."""

import math
import threading
from functools import cache

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor
from torch.nn import functional

from onelook.checkpoint import Preprocessing, VisionConfig
from onelook.ops.threads import usable_cores
from onelook.ops.transfers import to_device
from onelook.protocol.decoding import Pixels, decode_rows, read_header
from onelook.protocol.image import Image
from onelook.protocol.parallel import map_in_threads

_HASHED_BYTES = 2**20
"""How much of an image one thread hashes at a time."""


class Picture:
    """An image at the size that the model sees.

    The size comes from the file's header, so that prompts can be built while another thread runs `decode`.
    """

    def __init__(
        self, image: Image, size: tuple[int, int], source_pixels: int, vision: VisionConfig, settings: Preprocessing
    ) -> None:
        self.size = size
        """Height and width."""
        self.source_pixels = source_pixels
        """The area of the file's image, to which the time and memory of `decode` are proportional."""
        self.vision, self.settings = vision, settings
        self._content: Image | tuple[Pixels, bytes] = image
        self._decoding = threading.Lock()

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of patches."""
        return self.size[0] // self.vision.patch_size, self.size[1] // self.vision.patch_size

    @property
    def token_grid(self) -> tuple[int, int]:
        return self.grid[0] // self.vision.spatial_merge_size, self.grid[1] // self.vision.spatial_merge_size

    @property
    def tokens(self) -> int:
        return math.prod(self.token_grid)

    @property
    def pixels(self) -> Pixels:
        return self._decoded()[0]

    @property
    def digest(self) -> bytes:
        """A hash of the pixels and their size, which is what tells one image's tokens from another's."""
        return self._decoded()[1]

    def decode(self) -> None:
        """Make `pixels` and `digest`, and let go of the file. Otherwise the first use of either does."""
        self._decoded()

    def patches(self, device: torch.device) -> Tensor:
        """One frame as float32 `[patches, 3 × size × size]`, with the patches of each token together."""
        (rows, columns), merge, size = self.token_grid, self.vision.spatial_merge_size, self.vision.patch_size
        pixels = to_device(self.pixels, device).view(rows, merge, size, columns, merge, size, 3)
        patches = pixels.permute(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, size * size).float()
        settings = np.array([self.settings.mean, self.settings.std], dtype=np.float32)
        mean, std = to_device(settings[..., None] * 255, device)
        return patches.sub_(mean).div_(std).flatten(1)

    def _decoded(self) -> tuple[Pixels, bytes]:
        with self._decoding:
            if isinstance(self._content, Image):
                rows = decode_rows(self._content, _decoding_threads())
                # PyTorch resizes the width first and rounds to uint8, so two steps give the same pixels as one.
                rows = rows._replace(distinct=_resize(rows.distinct, (len(rows.distinct), self.size[1])))
                pixels = _resize(rows.pixels(), self.size)
                self._content = pixels, _digest(pixels)
            return self._content


class ImageReader:
    """`max_pixels` lowers the checkpoint's own limit on an image's area; 0 leaves it."""

    def __init__(self, vision: VisionConfig, settings: Preprocessing, max_pixels: int) -> None:
        self.vision, self.settings = vision, settings
        self.most = min(settings.max_pixels, max_pixels or settings.max_pixels)

    def open(self, image: Image, max_pixels: int | None = None) -> Picture:
        """Read only the header. A request's `max_pixels` can lower the limit further, but never raise it."""
        header = read_header(image)
        return Picture(image, self.fit(*header.size, max_pixels), header.source_pixels, self.vision, self.settings)

    def read(self, image: Image, max_pixels: int | None = None) -> Picture:
        picture = self.open(image, max_pixels)
        picture.decode()
        return picture

    def fit(self, height: int, width: int, max_pixels: int | None = None) -> tuple[int, int]:
        """The nearest size in whole tokens whose area is within the limits, by the reference's rule."""
        most = min(self.most, max_pixels or self.most)
        least = min(self.settings.min_pixels, most)
        step = self.vision.patch_size * self.vision.spatial_merge_size
        sides = [round(side / step) for side in (height, width)]
        if math.prod(sides) * step**2 > most:
            shrink = math.sqrt(height * width / most)
            sides = [max(1, math.floor(side / shrink / step)) for side in (height, width)]
        elif math.prod(sides) * step**2 < least:
            grow = math.sqrt(least / (height * width))
            sides = [math.ceil(side * grow / step) for side in (height, width)]
        return sides[0] * step, sides[1] * step


@cache
def _decoding_threads() -> int:
    """Only a few, since part of each band's work holds the interpreter's lock, and a screenshot has few bands."""
    return min(6, usable_cores())


def _digest(pixels: Pixels) -> bytes:
    """BLAKE3 is as safe as SHA-256, and several times as fast."""
    data = pixels.reshape(-1).data
    parts = [data[start : start + _HASHED_BYTES] for start in range(0, len(data), _HASHED_BYTES)]
    digests = map_in_threads(lambda part: blake3(part).digest(), parts, _decoding_threads())
    return blake3(repr(pixels.shape).encode() + b"".join(digests)).digest()


def _resize(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    """In uint8 and by PyTorch, as the model was trained. Pillow's bicubic filter gives other pixels."""
    if size == pixels.shape[:2]:
        return pixels
    planes = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    resized = functional.interpolate(planes, size, mode="bicubic", antialias=True)
    return np.ascontiguousarray(resized[0].permute(1, 2, 0).numpy())
