"""Throughput and memory of one-thread replicas on Ray Serve, in a network namespace that has loopback alone.

Eight clients send new 1280×800 screenshots with two questions each. Arguments after `--` go to `onelook serve`.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from benchmarks.arguments import parser_for, positive
from benchmarks.models import find_model
from benchmarks.servers import Server, serve
from benchmarks.tables import print_table
from benchmarks.timing import figure
from benchmarks.traffic import Bodies, send_all
from tests.support.isolation import require_isolation, run_isolated

CLIENTS = 8
ROOT = Path(__file__).resolve().parents[1]
AGAIN = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from benchmarks.replicas import main; main()"
"""Starts this module again in the isolated run, which has another working folder."""


def memory(server: Server) -> list[str]:
    """In the replicas, and in Ray's other processes. A page that several processes share counts once."""
    sizes = {True: 0, False: 0}
    for process in [server.process, *server.process.children(recursive=True)]:
        if process.status() != psutil.STATUS_ZOMBIE:
            sizes["ServeReplica" in " ".join(process.cmdline())] += process.memory_full_info().pss
    return [f"{size / 1e9:.1f} GB" for size in sizes.values()]


def rows(args: argparse.Namespace) -> Iterator[Sequence[object]]:
    bodies = Bodies()
    for count in args.counts:
        with serve(*args.flags, "--replicas", count, "--threads", 1) as server:
            send_all(server, [bodies.screenshot((64, 64)) for _ in range(2 * CLIENTS)], CLIENTS)
            rate, _ = send_all(server, [bodies.screenshot((1280, 800)) for _ in range(count * args.requests)], CLIENTS)
            yield count, figure(rate), *memory(server)


def main() -> None:
    parser = parser_for(__doc__, model="0.8b")
    parser.add_argument("flags", nargs="*", help="for `onelook serve`")
    parser.add_argument("--counts", type=positive, nargs="+", default=[1, 2])
    parser.add_argument("--requests", type=positive, default=24, help="for each replica")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.isolated:
        require_isolation()
        head = "One-thread replicas", "Requests a second", "Memory in replicas", "Memory in Ray's own processes"
        print_table(head, rows(args))
        return
    # The model is found out here, because the isolated run has another home folder and so another cache.
    flags = *find_model(args.model).flags, "--dtype", args.dtype, *args.flags
    arguments = "--counts", *args.counts, "--requests", args.requests, "--isolated", "--", *flags
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:
        sys.exit(run_isolated("-c", AGAIN, *arguments, folder=folder).returncode)


if __name__ == "__main__":
    main()
