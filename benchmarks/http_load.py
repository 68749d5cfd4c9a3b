"""Starts `onelook serve` and measures its throughput, its overhead, and how it behaves under load.

Every state is new to the server. The clients run on the same machine, and take some of its time. Arguments after `--`
go to `onelook serve`.
"""

import random
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.arguments import parser_for, positive
from benchmarks.models import find_model
from benchmarks.servers import DECISIONS, Reply, Server, serve
from benchmarks.tables import print_table
from benchmarks.timing import figure
from benchmarks.traffic import Bodies, send_all

Rows = Iterator[Sequence[object]]
MOST_CONNECTIONS = 400


def closed_loop(server: Server, clients: int, seconds: float, make: Callable[[], bytes]) -> tuple[float, list[Reply]]:
    """Requests a second and the replies, when the clients keep asking for this long."""
    end = time.perf_counter() + seconds
    return send_all(server, iter(lambda: make() if time.perf_counter() < end else b"", b""), clients)


def milliseconds(seconds: Sequence[float], percentile: float) -> str:
    return figure(1000 * float(np.percentile(seconds, percentile)))


def throughput(server: Server, bodies: Bodies, args: Namespace) -> Rows:
    for clients in (1, 8, 32):
        cells: list[object] = [clients]
        for make in (bodies.text, bodies.screenshot):
            rate, replies = closed_loop(server, clients, args.seconds, make)
            cells += [figure(rate), *(milliseconds([reply.seconds for reply in replies], rank) for rank in (50, 99))]
        yield cells


def overhead(server: Server, bodies: Bodies, _: Namespace) -> Rows:
    """This is the client's time less the engine's stages. Scheduling is in no stage, so it counts as HTTP's."""
    for name, make, runs in (("text", bodies.text, 100), ("1280×800", bodies.full_screenshot, 20)):
        _rate, (_first, *replies) = send_all(server, [make() for _run in range(runs + 1)], clients=1)
        added = [reply.seconds - sum(reply.json()["x_seconds"].values()) for reply in replies]
        yield f"What HTTP adds to the engine's stages for {name}, median", f"{milliseconds(added, 50)} ms"


def health(server: Server, bodies: Bodies, args: Namespace) -> Rows:
    waits = []
    with ThreadPoolExecutor(1) as pool, server.connect() as watcher:
        load = pool.submit(closed_loop, server, 32, args.seconds, bodies.screenshot)
        while not load.done():
            waits.append(watcher.call("/health").seconds)
            time.sleep(0.05)
        load.result()
    yield "`/health` under 32 clients", f"median {milliseconds(waits, 50)} ms, slowest {milliseconds(waits, 100)} ms"


def overload(server: Server, bodies: Bodies, args: Namespace) -> Rows:
    """Requests arrive at ten times the rate that the server sustains, whatever became of the earlier ones."""

    def outcome(body: bytes) -> str:
        try:
            with server.connect() as connection:
                return f"with status {connection.call(DECISIONS, body).status}"
        except OSError:
            return "lost connections"

    sustained, _ = closed_loop(server, 8, args.seconds / 2, bodies.screenshot)
    requests = [bodies.screenshot() for _ in range(round(10 * sustained * args.seconds))]
    start, sent = time.perf_counter(), []
    with ThreadPoolExecutor(MOST_CONNECTIONS) as pool:
        for index, body in enumerate(requests):
            time.sleep(max(0, start + index / (10 * sustained) - time.perf_counter()))
            sent.append(pool.submit(outcome, body))
        offered = len(requests) / (time.perf_counter() - start)
    counts = Counter({"lost connections": 0})
    counts.update(each.result() for each in sent)
    result = ", ".join(f"{count:,} {kind}" for kind, count in counts.most_common())
    yield f"{offered / sustained:.0f} times the load that it sustains, for {args.seconds:g} s", result


def memory(server: Server, bodies: Bodies, args: Namespace) -> Rows:
    sizes, resident = random.Random(0), []
    for _ in range(5):
        fifth = [(sizes.randint(160, 640), sizes.randint(120, 480)) for _ in range(args.screenshots // 5)]
        send_all(server, map(bodies.screenshot, fifth), clients=4)
        resident.append(f"{server.process.memory_info().rss / 1e6:.0f}")
    yield f"Memory after each fifth of {args.screenshots:,} screenshots of varying size", f"{', '.join(resident)} MB"


def main() -> None:
    measures = {measure.__name__: measure for measure in (overhead, health, overload, memory)}
    parser = parser_for(__doc__, model="demo")
    parser.add_argument("flags", nargs="*", help="for `onelook serve`")
    parser.add_argument("--parts", nargs="+", choices=["throughput", *measures], default=["throughput", *measures])
    parser.add_argument("--seconds", type=float, default=4, help="of each timed run")
    parser.add_argument("--screenshots", type=positive, default=5000, help="for the memory")
    args = parser.parse_args()
    model, bodies = find_model(args.model), Bodies()
    with serve(*model.flags, "--dtype", args.dtype, *args.flags) as server:
        if "throughput" in args.parts:
            head = "Clients", "Text: requests/s", "p50 ms", "p99 ms", "640×384: requests/s", "p50 ms", "p99 ms"
            print_table(head, throughput(server, bodies, args))
        if chosen := [measure for name, measure in measures.items() if name in args.parts]:
            rows = (row for measure in chosen for row in measure(server, bodies, args))
            print_table([f"The server, {model.name}", "Result"], rows)


if __name__ == "__main__":
    main()
