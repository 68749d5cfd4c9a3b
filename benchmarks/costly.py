"""Sends a server small bodies that ask for much work, and measures what they cost everybody else.

Each row starts a fresh server and sends its requests at once. For `--seconds`, another client asks one short question
after another. Then the costly requests' clients leave, and the row reports how soon the server is idle again.
"""

import base64
import io
import json
import select
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

import PIL.Image

from benchmarks.arguments import parser_for, positive
from benchmarks.models import find_model
from benchmarks.servers import DECISIONS, Connection, Server, serve
from benchmarks.tables import print_table
from benchmarks.timing import Samples, figure

Body = dict[str, Any]
CHAT = "/v1/chat/completions"
SHORT = json.dumps({"state": "Menu", "questions": {"q": {"type": "noul", "instructions": "Is it open?"}}}).encode()


class Case(NamedTuple):
    title: str
    copies: int
    body: Callable[[int], Body]
    """Given the copy's number, which makes the copies differ."""
    path: str = DECISIONS


def text(tokens: int, number: int) -> str:
    """Every digit is one token."""
    return f"{number:04}".ljust(tokens, "7")


def choices(count: int, options: int, instructions: Callable[[int], str] = lambda _: "Pick") -> Body:
    criteria = dict.fromkeys(map(str, range(options)))
    return {f"q{i}": {"type": "choice", "instructions": instructions(i), "criteria": criteria} for i in range(count)}


@cache
def blank(side: int, shade: int, format: str) -> Body:
    file = io.BytesIO()
    PIL.Image.new("RGBA", (side, side), (shade, 0, 0, 128)).save(file, format, lossless=True, method=0)
    return {"image": f"data:image/{format.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"}


def chat(messages: int, content: str) -> Body:
    turns = [{"role": "user", "content": content}] * messages
    return {"messages": turns, "max_tokens": 32768}


CASES = {
    "options": Case(
        "30,000 tokens × 400 questions × 255 options",
        4,
        lambda n: {"state": text(30_000, n), "questions": choices(400, 255)},
    ),
    "finals": Case(
        "30,000 tokens × 40 questions × 27 options",
        1,
        lambda n: {"state": text(30_000, n), "questions": choices(40, 27)},
    ),
    "orders": Case(
        "30,000 tokens × 400 questions × 25 orders",
        4,
        lambda n: {"state": text(30_000, n), "questions": choices(400, 25), "x_orders": 25},
    ),
    "depth": Case(
        "400 questions that each extend the last × 2 orders",
        4,
        lambda n: {"state": f"{n}", "questions": choices(400, 2, lambda i: "7" * (i + 1)), "x_orders": 2},
    ),
    "pixels": Case(
        "a blank WebP of 64 megapixels", 4, lambda n: {"state": blank(8000, 0, "WEBP"), "questions": choices(1, 2)}
    ),
    "images": Case(
        "8 images of 2.5 megapixels",
        63,
        lambda n: {"state": [blank(1568, shade, "PNG") for shade in range(8)], "questions": choices(1, 2)},
    ),
    "long": Case("4,000 tokens", 12, lambda n: {"state": text(4000, n), "questions": choices(1, 2)}),
    "longest": Case("30,000 tokens", 63, lambda n: {"state": text(30_000, n), "questions": choices(1, 2)}),
    "messages": Case("a chat of 4,096 messages", 4, lambda n: chat(4096, f"{n}"), CHAT),
    "replies": Case("a chat that asks for 32,768 tokens", 63, lambda n: chat(1, text(20, n)), CHAT),
}


def measure(server: Server, case: Case, copies: int, seconds: float) -> list[str]:
    bodies = [json.dumps(case.body(number)).encode() for number in range(copies)]
    server.ask(SHORT)
    before, waits = server.process.memory_info().rss, Samples()
    with ExitStack() as clients:
        connections = [clients.enter_context(server.connect()) for _ in bodies]
        for connection, body in zip(connections, bodies, strict=True):
            connection.request("POST", case.path, body, {"Content-Type": "application/json"})
        end, refused = time.monotonic() + seconds, 0
        while time.monotonic() < end:
            with server.connect() as connection:
                reply = connection.call(DECISIONS, SHORT)
            waits.append(1000 * reply.seconds)
            refused += reply.status != 200
            time.sleep(0.05)
        statuses = Counter(map(status_so_far, connections))
    return [
        f"{copies:,} × {case.title}",
        ", ".join(f"{count} {status}" for status, count in sorted(statuses.items())),
        f"{figure(waits.median)}, {figure(max(waits))}" + f" ({refused} refused)" * bool(refused),
        f"{seconds_until_idle(server):.1f}",
        f"{((server.peak_bytes() or before) - before) / 1e6:,.0f}",
    ]


def status_so_far(connection: Connection) -> str:
    readable, _, _ = select.select([connection.sock], [], [], 0)
    if not readable:
        return "waiting"
    return "answered" if (status := connection.getresponse().status) == 200 else f"got {status}"


def seconds_until_idle(server: Server) -> float:
    start = last_busy = time.monotonic()
    while server.process.cpu_percent(interval=0.1) > 20:
        last_busy = time.monotonic()
    return last_busy - start


def main() -> None:
    parser = parser_for(__doc__, model="tiny")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)} (default: all)")
    parser.add_argument("--times", type=positive, default=1, help="multiplies the number of requests")
    parser.add_argument("--seconds", type=positive, default=4)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    model = find_model(arguments.model)

    def row(case: Case) -> list[str]:
        with serve(*model.flags, "--dtype", arguments.dtype) as server:
            return measure(server, case, case.copies * arguments.times, arguments.seconds)

    waits, idle = "Short request: median, slowest (ms)", "Idle after leaving (s)"
    head = ["Requests", f"After {arguments.seconds} s", waits, idle, "More memory (MB)"]
    print_table(head, (row(CASES[name]) for name in arguments.cases or CASES))


if __name__ == "__main__":
    main()
