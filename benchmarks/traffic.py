"""Requests that are all new to the server, and clients that send them."""

import base64
import io
import itertools
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

from benchmarks.servers import Reply, Server
from benchmarks.timing import timed
from onelook.demo.screens import Screen

QUESTIONS = {
    "next": {"type": "choice", "instructions": "Save the file", "criteria": {"Save": None, "Cancel": None}},
    "open": {"type": "noul", "instructions": "Is a dialog open?"},
}
_MARK = 0, 0, 48, 48
"""The corner of a screenshot that gets a new colour each time."""


class Bodies:
    """Makes bodies that differ in their state, so that no cache helps."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._screen = Screen.random(0).draw()
        self._palette_screen = self._screen.quantize(255)

    def text(self) -> bytes:
        return self._body(f"Dialog {next(self._numbers)}: 'Save changes?' Buttons: Save, Cancel")

    def screenshot(self, size: tuple[int, int] = (640, 384)) -> bytes:
        """A palette image, which is cheap enough to make during a run."""
        image = self._palette_screen.resize(size)
        image.putpalette([*(image.getpalette() or [])[: 255 * 3], *self._colour()])
        image.paste(255, _MARK)
        return self._with_image(image, compress_level=1)

    def full_screenshot(self) -> bytes:
        image = self._screen.resize((1280, 800), Image.Resampling.LANCZOS)
        image.paste(self._colour(), _MARK)
        return self._with_image(image, compress_level=6)

    def _colour(self) -> tuple[int, ...]:
        return tuple(next(self._numbers).to_bytes(3))

    def _with_image(self, image: Image.Image, compress_level: int) -> bytes:
        file = io.BytesIO()
        image.save(file, "PNG", compress_level=compress_level)
        return self._body({"image": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"})

    def _body(self, state: object) -> bytes:
        return json.dumps({"state": state, "questions": QUESTIONS}).encode()


def send_all(server: Server, bodies: Iterable[bytes], clients: int) -> tuple[float, list[Reply]]:
    """Requests a second, and the replies. Each client takes the next body when it has its answer.

    The clients share one iterator, so `bodies` must not be a generator, which only one thread at a time may advance.
    """
    queue = iter(bodies)

    def client(_: int) -> list[Reply]:
        with server.connect() as connection:
            return [connection.ask(body) for body in queue]

    with ThreadPoolExecutor(clients) as pool:
        seconds, replies = timed(lambda: [reply for own in pool.map(client, range(clients)) for reply in own])
    return len(replies) / seconds, replies
