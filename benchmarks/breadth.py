"""Times small and large requests through Python, HTTP and the CLI, beside the floor of their matrix products.

    python benchmarks/breadth.py --model MODEL [--adapter ADAPTER] [--dtype auto] [--runs N]

No run finds its state in a cache. The CLI's figure is a whole process, with loading.
"""

import argparse
import base64
import io
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import breakdown

import onelook
from onelook.checkpoint import open_checkpoint
from onelook.demo.screens import Screen
from onelook.measure.workloads import smallest
from onelook.protocol.wire import parse_request

COMMAND = Path(sys.executable).with_name("onelook")


def cases(model: str) -> dict[str, bytes]:
    def screen(width: int, height: int) -> dict[str, str]:
        file = io.BytesIO()
        Screen.random(width).draw().resize((width, height)).save(file, "PNG")
        return {"image": base64.b64encode(file.getvalue()).decode()}

    def body(state: object, questions: int = 1, options: int = 2) -> bytes:
        question = {"type": "choice", "criteria": [f"Row {n}" for n in range(options)]}
        asked = {f"q{n}": question | {"instructions": f"Open item {n}"} for n in range(questions)}
        return json.dumps({"state": state, "questions": asked}).encode()

    def text(tokens: int) -> str:
        return tokenizer.decode(table[:tokens])

    tokenizer = open_checkpoint(model).tokenizer()
    table = tokenizer.encode("\n".join(f"row {n}: cell 'Order {n * 37}' | button 'Open'" for n in range(2000))).ids
    return {
        "320×240": body(screen(320, 240)),
        "1280×800": body(screen(1280, 800)),
        "3840×2160": body(screen(3840, 2160)),
        "640×480, 8 questions": body(screen(640, 480), questions=8),
        "640×480, 80 questions": body(screen(640, 480), questions=80),
        "640×480, 255 options": body(screen(640, 480), options=255),
        "Text, 200 tokens": body(text(200)),
        "Text, 1,500 tokens": body(text(1500)),
        "Text, 15,000 tokens": body(text(15000)),
    }


def timed(action: Callable[[], object], runs: int) -> float:
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def through_python(args: argparse.Namespace, bodies: dict[str, bytes]) -> tuple[list[float], list[float]]:
    def decide(body: bytes) -> None:
        engine.submit(parse_request(body)).result()

    breakdown.watch_all()
    seconds, flops = [], []
    with onelook.load(args.model, adapter=args.adapter, dtype=args.dtype, cache_size=0) as engine:
        decide(smallest(True).body)
        decide(smallest(False).body)
        for body in bodies.values():
            breakdown.flops.clear()
            seconds.append(timed(partial(decide, body), args.runs))
            flops.append(breakdown.flops.total() / args.runs)
    rate = breakdown.best_rate(engine.info.dtype)
    return seconds, [work / rate for work in flops]


def through_http(flags: list[str], bodies: dict[str, bytes], runs: int) -> list[float]:
    def post(body: bytes) -> None:
        request = Request(f"{url}/v1/systemone", body, {"Content-Type": "application/json"})
        with build_opener(ProxyHandler({})).open(request) as response:
            response.read()

    command = [COMMAND, "serve", *flags, "--port", "0", "--cache-size", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[1] for line in server.stderr if (found := re.match(r"Ready on (\S+): ", line)))
            post(smallest(True).body)
            post(smallest(False).body)
            return [timed(partial(post, body), runs) for body in bodies.values()]
        finally:
            server.terminate()


def through_cli(flags: list[str], bodies: dict[str, bytes]) -> list[float]:
    with tempfile.TemporaryFile() as output:
        run = partial(
            subprocess.run, [COMMAND, "decide", "-", "--json", *flags], stdout=output, stderr=output, check=True
        )
        return [timed(partial(run, input=body), 1) for body in bodies.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--adapter")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--runs", type=int, default=1, choices=range(1, 21), metavar="N")
    args = parser.parse_args()
    flags = ["--model", args.model, "--dtype", args.dtype, *(["--adapter", args.adapter] if args.adapter else [])]
    bodies = cases(args.model)
    python, floor = through_python(args, bodies)
    columns = floor, python, through_http(flags, bodies, args.runs), through_cli(flags, bodies)
    print("| Request | Floor | Python | HTTP | CLI |\n|---|---|---|---|---|")
    for name, *seconds in zip(bodies, *columns, strict=True):
        print(f"| {name} | {' | '.join(f'{x:.3g}' for x in seconds)} |")


if __name__ == "__main__":
    main()
