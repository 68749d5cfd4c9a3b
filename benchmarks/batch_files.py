"""Measures `onelook batch`: a kill and a resume, memory against length, and throughput against the server."""

import json
import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.arguments import parser_for, positive
from benchmarks.models import find_model
from benchmarks.servers import ONELOOK, serve
from benchmarks.tables import print_table
from benchmarks.timing import Samples, timed
from benchmarks.traffic import Bodies, send_all
from onelook.measure.gate import largest_error, probabilities_of
from onelook.protocol.answers import Response

Rows = Iterator[tuple[str, str]]
CLIENTS = 8


def write_lines(path: Path, bodies: Sequence[bytes]) -> Path:
    path.write_text("".join(json.dumps({"id": n} | json.loads(body)) + "\n" for n, body in enumerate(bodies)))
    return path


def small_bodies(count: int) -> list[bytes]:
    """They all differ, and three in four have a screenshot."""
    bodies = Bodies()
    return [bodies.screenshot((96, 64)) if number % 4 else bodies.text() for number in range(count)]


def start(source: Path, out: Path, flags: Sequence[str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen([*ONELOOK, "batch", source, out, *flags], stderr=subprocess.DEVNULL)


def run_to_the_end(source: Path, out: Path, flags: Sequence[str]) -> float:
    """Returns the process's peak memory in megabytes, as Linux counts it."""
    process = start(source, out, flags)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    stop_if_failed(process)
    return usage.ru_maxrss * 1024 / 1e6


def wait_for_lines(process: subprocess.Popen[bytes], out: Path, count: int) -> None:
    """With a count of 0, this waits until the model has loaded, which is when the output is created."""
    while not (out.exists() and out.read_bytes().count(b"\n") >= count):
        stop_if_failed(process)
        time.sleep(0.02)


def stop_if_failed(process: subprocess.Popen[bytes]) -> None:
    if process.poll():
        sys.exit(f"onelook batch ended with status {process.returncode}")


def read_answers(out: Path) -> dict[tuple[int, int, str], list[float]]:
    """The keys hold each line's place and id, so two files have the same keys only if their lines are in one order."""
    return {
        (place, record["id"], name): probabilities
        for place, record in enumerate(map(json.loads, out.read_bytes().splitlines()))
        for name, probabilities in probabilities_of(Response.model_validate(record)).items()
    }


def resume(folder: Path, flags: Sequence[str], _: Namespace) -> Rows:
    source, resumed, whole = write_lines(folder / "in", small_bodies(2000)), folder / "resumed", folder / "whole"
    with start(source, resumed, flags) as process:
        wait_for_lines(process, resumed, 1000)
        process.kill()
    for out in (resumed, whole):
        run_to_the_end(source, out, flags)
    error = largest_error(read_answers(resumed), read_answers(whole))
    yield "Killed halfway through 2,000 lines and resumed", f"The lines of an uninterrupted run, within {error:.1g}"


def memory(folder: Path, flags: Sequence[str], _: Namespace) -> Rows:
    sources = {count: write_lines(folder / f"in{count}", small_bodies(count)) for count in (2_000, 20_000)}
    peaks = {count: run_to_the_end(source, folder / f"out{count}", flags) for count, source in sources.items()}
    yield "Peak memory", "; ".join(f"{peak:.0f} MB for {count:,} lines" for count, peak in peaks.items())


def throughput(folder: Path, flags: Sequence[str], args: Namespace) -> Rows:
    """The same 640×384 screenshots go through each in turn. Neither is charged for loading the model."""
    maker, in_batch, served = Bodies(), Samples(), Samples()
    with serve(*flags) as server:
        for run in range(args.runs):
            bodies, out = [maker.screenshot() for _ in range(args.lines)], folder / f"out{run}"
            with start(write_lines(folder / "in", bodies), out, flags) as process:
                wait_for_lines(process, out, 0)
                seconds, _ = timed(wait_for_lines, process, out, len(bodies))
            in_batch.append(len(bodies) / seconds)
            served.append(send_all(server, bodies, CLIENTS)[0])
    yield "Lines a second", f"{in_batch}, against {served} for the server with {CLIENTS} clients"


def main() -> None:
    parts = {part.__name__: part for part in (resume, memory, throughput)}
    parser = parser_for(__doc__, model="demo")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--lines", type=positive, default=600, help="in each run of the throughput")
    parser.add_argument("--runs", type=positive, default=3)
    args = parser.parse_args()
    model = find_model(args.model)

    def rows() -> Rows:
        for name in args.parts:
            with tempfile.TemporaryDirectory() as folder:
                yield from parts[name](Path(folder), [*model.flags, "--dtype", args.dtype], args)

    print_table([f"`onelook batch`, {model.name}", "Result"], rows())


if __name__ == "__main__":
    main()
