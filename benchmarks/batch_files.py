"""Measures `onelook batch`: a kill and a resume, memory against length, and throughput against the server.

python benchmarks/batch_files.py resume memory throughput -- --model FOLDER [MODEL OPTIONS]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from http_load import Bodies, Server, answered, started

from onelook.measure.outcomes import distribution
from onelook.protocol.answers import Response

BATCH = [sys.executable, "-c", "from onelook.cli.app import main; main()", "batch"]
SMALL = (96, 64)
CLIENTS = 8


def write(path: Path, bodies: list[bytes]) -> Path:
    path.write_text("".join(json.dumps({"id": n} | json.loads(body)) + "\n" for n, body in enumerate(bodies)))
    return path


def small_lines(count: int) -> list[bytes]:
    """Every line differs. Three in four have a screenshot."""
    bodies = Bodies()
    return [bodies.screenshot(SMALL) if number % 4 else bodies.text() for number in range(count)]


def start(source: Path, out: Path, options: list[str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen([*BATCH, source, out, *options], stderr=subprocess.DEVNULL)


def peak_megabytes(process: subprocess.Popen[bytes]) -> float:
    """Waits for its end. Linux only."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"onelook batch ended with status {process.returncode}")
    return usage.ru_maxrss * 1024 / 1e6


def wait_for_lines(process: subprocess.Popen[bytes], out: Path, count: int) -> float:
    """The time at which the output has this many lines. With 0, that is when the model has loaded."""
    while not (out.exists() and out.read_bytes().count(b"\n") >= count):
        if process.poll():
            sys.exit(f"onelook batch ended with status {process.returncode}")
        time.sleep(0.02)
    return time.perf_counter()


def read(out: Path) -> tuple[list[int], list[float]]:
    records = [json.loads(line) for line in out.read_bytes().splitlines()]
    answers = [answer for record in records for answer in Response.model_validate(record).answers.values()]
    return [record["id"] for record in records], [p for answer in answers for p in distribution(answer).values()]


def resume(folder: Path, options: list[str], _: argparse.Namespace) -> None:
    source, out, whole = write(folder / "in", small_lines(2000)), folder / "out", folder / "whole"
    with start(source, out, options) as process:
        wait_for_lines(process, out, 1000)
        process.kill()
    kept = out.read_bytes().count(b"\n")
    for path in (out, whole):
        peak_megabytes(start(source, path, options))
    (ids, resumed), (whole_ids, expected) = read(out), read(whole)
    gap = max(abs(a - b) for a, b in zip(resumed, expected, strict=True))
    print(f"killed at line {kept} of 2000; ids equal and in order: {ids == whole_ids == list(range(2000))}")
    print(f"largest difference from an uninterrupted run: {gap:.2g}")


def memory(folder: Path, options: list[str], _: argparse.Namespace) -> None:
    for count in (2_000, 20_000):
        process = start(write(folder / "in", small_lines(count)), folder / f"out{count}", options)
        print(f"{count:,} lines: {peak_megabytes(process):.0f} MB at the peak", flush=True)


def serve_all(server: Server, bodies: list[bytes]) -> float:
    """Requests a second. Each client takes the next body when it has its answer."""
    queue, began = iter(bodies), time.perf_counter()

    def client(_: int) -> None:
        with server.connect() as connection:
            for body in queue:
                answered(connection, body)

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))
    return len(bodies) / (time.perf_counter() - began)


def throughput(folder: Path, options: list[str], arguments: argparse.Namespace) -> None:
    """The same 640x384 screenshots, in turn through each. Neither is charged for loading the model."""
    maker = Bodies()
    with started(options) as server:
        for run in range(arguments.runs):
            bodies, out = [maker.screenshot() for _ in range(arguments.lines)], folder / f"out{run}"
            with start(write(folder / "in", bodies), out, options) as process:
                began = wait_for_lines(process, out, 0)
                in_batch = len(bodies) / (wait_for_lines(process, out, len(bodies)) - began)
            served = serve_all(server, bodies)
            print(f"lines a second: batch {in_batch:.1f}, server with {CLIENTS} clients {served:.1f}", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (resume, memory, throughput)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--lines", type=int, default=150, help="in each run of throughput")
    parser.add_argument("--runs", type=int, default=3)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments = parser.parse_args(sys.argv[1:split])
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), sys.argv[split + 1 :], arguments)


if __name__ == "__main__":
    main()
