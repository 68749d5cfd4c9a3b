"""Throughput and memory of one-thread replicas on Ray Serve, in a network namespace that has loopback alone.

python benchmarks/replicas.py [--counts 1 2] [--requests 24] -- --model FOLDER [MODEL OPTIONS]

Eight clients send new 1280x800 screenshots with two questions each. Give folders as absolute paths.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import psutil
from batch_files import serve_all
from http_load import Bodies, Server, started

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.isolation import require_isolation, run_isolated

SIZE = (1280, 800)


def memory(server: Server) -> str:
    """Proportional set sizes, in which a page that several processes share counts once."""
    own, rays = 0, 0
    for process in [server.process, *server.process.children(recursive=True)]:
        if process.status() != psutil.STATUS_ZOMBIE:
            is_replica, size = "ServeReplica" in " ".join(process.cmdline()), process.memory_full_info().pss
            own, rays = own + size * is_replica, rays + size * (not is_replica)
    return f"{own / 1e9:.2f} GB in the replicas and {rays / 1e9:.2f} GB in Ray's other processes"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--counts", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--requests", type=int, default=24, help="for each replica")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("options", nargs="*")
    arguments = parser.parse_args()
    if not arguments.isolated:
        with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:
            sys.exit(run_isolated(Path(__file__).resolve(), "--isolated", *sys.argv[1:], folder=folder).returncode)
    require_isolation()
    maker = Bodies()
    for count in arguments.counts:
        with started([*arguments.options, "--replicas", str(count), "--threads", "1"]) as server:
            serve_all(server, [maker.screenshot((64, 64)) for _ in range(16)])
            rate = serve_all(server, [maker.screenshot(SIZE) for _ in range(count * arguments.requests)])
            print(f"{count} × 1 thread: {rate:.3f} requests a second; {memory(server)}", flush=True)


if __name__ == "__main__":
    main()
