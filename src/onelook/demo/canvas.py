"""Smooth boxes and text on a Pillow image, cheap enough to draw a new screen for every training example."""

from functools import lru_cache

from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]


class Canvas:
    """Every shape is a cached antialiased mask, through which a colour is pasted."""

    def __init__(self, size: tuple[int, int], colour: Colour) -> None:
        self.image = Image.new("RGB", size, colour)

    def box(self, x: int, y: int, width: int, height: int, colour: Colour, radius: int = 0) -> None:
        mask = _rounded(width, height, radius) if radius else None
        self.image.paste(colour, (x, y, x + width, y + height), mask)

    def text(self, x: int, middle: int, words: str, colour: Colour, size: int = 14) -> None:
        self.image.paste(colour, (x, middle - size), _lettering(words, size))

    def tick(self, x: int, y: int, side: int, colour: Colour) -> None:
        self.image.paste(colour, (x, y), _tick(side))

    def dim(self, share: float) -> None:
        self.image = self.image.point([round(level * (1 - share)) for level in range(256)] * 3)


def mix(first: Colour, second: Colour, share: float) -> Colour:
    red, green, blue = (round(a + (b - a) * share) for a, b in zip(first, second, strict=True))
    return red, green, blue


@lru_cache(maxsize=1024)
def _rounded(width: int, height: int, radius: int) -> Image.Image:
    mask = Image.new("L", (width * 4, height * 4))
    ImageDraw.Draw(mask).rounded_rectangle((0, 0, width * 4 - 1, height * 4 - 1), radius * 4, fill=255)
    return mask.reduce(4)


@lru_cache(maxsize=1024)
def _lettering(words: str, size: int) -> Image.Image:
    """Drawn three times too large: at small sizes, hinting spaces the letters of Pillow's font unevenly."""
    font = ImageFont.load_default(size * 3)
    mask = Image.new("L", (int(font.getlength(words)) + 3, size * 6))
    ImageDraw.Draw(mask).text((0, size * 3), words, fill=255, font=font, anchor="lm")
    return mask.reduce(3)


@lru_cache(maxsize=8)
def _tick(side: int) -> Image.Image:
    mask = Image.new("L", (side * 4, side * 4))
    points = [(side, side * 2.1), (side * 1.75, side * 2.8), (side * 3, side * 1.3)]
    ImageDraw.Draw(mask).line(points, fill=255, width=side * 2 // 5, joint="curve")
    return mask.reduce(4)
