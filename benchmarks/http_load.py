"""Starts `onelook serve` on a free loopback port and measures it.

    python benchmarks/http_load.py overhead throughput overload memory health -- --model FOLDER [SERVE OPTIONS]

Every screenshot is new to the server. The clients run on the same machine, and take some of its time.
"""

import argparse
import base64
import http.client
import io
import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import PIL.Image
import psutil

from onelook.demo.screens import Screen

QUESTIONS = {
    "next": {"type": "choice", "instructions": "Save the file", "criteria": {"Save": None, "Cancel": None}},
    "open": {"type": "noul", "instructions": "Is a dialog open?"},
}
SIZE = (640, 384)
MOST_CONNECTIONS = 400


@dataclass(frozen=True)
class Server:
    port: int
    process: psutil.Process

    def connect(self) -> "closing[http.client.HTTPConnection]":
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=300))


@dataclass(frozen=True)
class Reply:
    status: int
    ms: float
    body: bytes


class Bodies:
    """Requests that differ in their state, so that no cache helps."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._screen = Screen.random(0).draw()
        self._palette_screen = self._screen.quantize(255)

    def text(self) -> bytes:
        return self._body(f"Dialog {next(self._numbers)}: 'Save changes?' Buttons: Save, Cancel")

    def screenshot(self, size: tuple[int, int] = SIZE) -> bytes:
        """A palette image, which is cheap enough to make during a run."""
        image = self._palette_screen.resize(size)
        image.putpalette([*image.getpalette()[: 255 * 3], *self._colour()])
        image.paste(255, (0, 0, 48, 48))
        return self._with_image(image, compress_level=1)

    def full_screenshot(self) -> bytes:
        image = self._screen.resize((1280, 800), PIL.Image.Resampling.LANCZOS)
        image.paste(self._colour(), (0, 0, 48, 48))
        return self._with_image(image)

    def _colour(self) -> tuple[int, ...]:
        return tuple(next(self._numbers).to_bytes(3))

    def _with_image(self, image: PIL.Image.Image, **settings: int) -> bytes:
        file = io.BytesIO()
        image.save(file, "PNG", **settings)
        return self._body({"image": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"})

    def _body(self, state: object) -> bytes:
        return json.dumps({"state": state, "questions": QUESTIONS}).encode()


@contextmanager
def started(options: list[str]) -> Iterator[Server]:
    command = [sys.executable, "-c", "from onelook.cli.app import main; main()", "serve", *options]
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as file:
        process = subprocess.Popen([*command, "--host", "127.0.0.1", "--port", "0"], stderr=file)
        try:
            while not (ready := re.search(r"Ready on http://127\.0\.0\.1:(\d+):", log.read_text("utf-8"))):
                if process.poll() is not None:
                    sys.exit(log.read_text("utf-8"))
                time.sleep(0.1)
            print(log.read_text("utf-8"))
            yield Server(int(ready[1]), psutil.Process(process.pid))
        finally:
            process.terminate()
            process.wait()


def call(connection: http.client.HTTPConnection, body: bytes | None = None) -> Reply:
    """Post a request, or with no body ask for `/health`."""
    start = time.perf_counter()
    connection.request(*(("POST", "/v1/systemone", body) if body else ("GET", "/health")))
    response = connection.getresponse()
    data = response.read()
    return Reply(response.status, 1000 * (time.perf_counter() - start), data)


def answered(connection: http.client.HTTPConnection, body: bytes) -> Reply:
    reply = call(connection, body)
    if reply.status != 200:
        sys.exit(f"status {reply.status}: {reply.body.decode()}")
    return reply


def closed_loop(
    server: Server, clients: int, seconds: float, make: Callable[[], bytes]
) -> tuple[float, list[float], list[float]]:
    """Requests a second, their times, and those of `/health` meanwhile. Each client waits for its last answer."""

    def client() -> list[float]:
        times = []
        with server.connect() as connection:
            while time.perf_counter() < start + seconds:
                times.append(answered(connection, make()).ms)
        return times

    start, health_ms = time.perf_counter(), []
    with ThreadPoolExecutor(clients) as pool, server.connect() as watcher:
        running = [pool.submit(client) for _ in range(clients)]
        while not all(each.done() for each in running):
            health_ms.append(call(watcher).ms)
            time.sleep(0.05)
    times = [ms for each in running for ms in each.result()]
    return len(times) / (time.perf_counter() - start), times, health_ms


def overhead(server: Server, bodies: Bodies, _: argparse.Namespace) -> None:
    """The client's time less the engine's stages. The engine's scheduling is in no stage, so it counts as HTTP's."""
    for name, make, runs in (("text", bodies.text, 100), ("1280x800", bodies.full_screenshot, 20)):
        requests = [make() for _ in range(runs + 2)]
        with server.connect() as connection:
            replies = [answered(connection, body) for body in requests][2:]
        added = [reply.ms - 1000 * sum(json.loads(reply.body)["x_seconds"].values()) for reply in replies]
        print(
            f"overhead, {name}, {len(requests[0]):,} bytes, {runs} runs: p50 {median(added):.1f} ms and "
            f"p95 {np.percentile(added, 95):.1f} ms added to a request of {median(r.ms for r in replies):.1f} ms"
        )


def throughput(server: Server, bodies: Bodies, arguments: argparse.Namespace) -> None:
    for (name, make), clients in itertools.product((("text", bodies.text), ("640x384", bodies.screenshot)), (1, 8, 32)):
        rate, times, health_ms = closed_loop(server, clients, arguments.seconds, make)
        print(
            f"throughput, {name}, {clients} clients: {rate:.1f} a second, p50 {median(times):.0f} ms, "
            f"p99 {np.percentile(times, 99):.0f} ms of {len(times)}; slowest /health {max(health_ms):.0f} ms"
        )


def health(server: Server, bodies: Bodies, arguments: argparse.Namespace) -> None:
    _, times, health_ms = closed_loop(server, 2, arguments.seconds, bodies.full_screenshot)
    print(
        f"health, during {len(times)} requests of 1280x800: p50 {median(health_ms):.1f} ms, "
        f"slowest {max(health_ms):.0f} ms of {len(health_ms)}"
    )


def overload(server: Server, bodies: Bodies, arguments: argparse.Namespace) -> None:
    """Requests arrive at ten times the rate that the server sustains, whatever became of the earlier ones."""

    def once(body: bytes) -> Reply:
        try:
            with server.connect() as connection:
                return call(connection, body)
        except OSError:
            return Reply(0, 0, b"")

    capacity = closed_loop(server, 8, arguments.seconds / 2, bodies.screenshot)[0]
    requests = [bodies.screenshot() for _ in range(round(10 * capacity * arguments.seconds))]
    start, sent = time.perf_counter(), []
    with ThreadPoolExecutor(MOST_CONNECTIONS) as pool:
        for index, body in enumerate(requests):
            time.sleep(max(0, start + index / (10 * capacity) - time.perf_counter()))
            sent.append(pool.submit(once, body))
        offered = len(requests) / (time.perf_counter() - start)
    replies = [each.result() for each in sent]
    print(f"overload: {offered:.0f} a second offered, {capacity:.1f} sustained; status 0 is a lost connection")
    for status, count in sorted(Counter(reply.status for reply in replies).items()):
        times = [reply.ms for reply in replies if reply.status == status]
        print(f"  status {status}: {count} requests, p50 {median(times):.0f} ms, slowest {max(times):.0f} ms")


def memory(server: Server, bodies: Bodies, arguments: argparse.Namespace) -> None:
    sizes = random.Random(0)

    def client(count: int) -> None:
        with server.connect() as connection:
            for _ in range(count):
                answered(connection, bodies.screenshot((sizes.randint(160, 640), sizes.randint(120, 480))))

    share = arguments.screenshots // 40
    with ThreadPoolExecutor(4) as pool:
        for tenth in range(1, 11):
            list(pool.map(client, [share] * 4))
            print(
                f"memory after {4 * share * tenth} screenshots: {server.process.memory_info().rss / 1e6:.0f} MB",
                flush=True,
            )


def main() -> None:
    measures = {measure.__name__: measure for measure in (overhead, throughput, health, overload, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measures", nargs="+", choices=measures)
    parser.add_argument("--seconds", type=float, default=8, help="of each timed run")
    parser.add_argument("--screenshots", type=int, default=5000, help="for `memory`")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments, bodies = parser.parse_args(sys.argv[1:split]), Bodies()
    with started(sys.argv[split + 1 :]) as server:
        for name in arguments.measures:
            measures[name](server, bodies, arguments)


if __name__ == "__main__":
    main()
