"""Times onelook beside llama.cpp and Transformers in one run, one model in memory at a time, and draws the chart.

    python benchmarks/peers.py TWIN REQUEST.json... --llama llama_peer.py --oracle oracle.py --chart peers.svg

onelook runs before and after its peers, and its figure is the mean of the two, so that the machine's drift cancels.
Int8 is timed where the CPU allows it.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from onelook.ops.cpu.int8 import fastest_int8

Seconds = dict[str, float]
COLOURS = {
    "Transformers": "#b8bec9",
    "llama.cpp BF16": "#7d8696",
    "llama.cpp Q8_0": "#9aa2b1",
    "onelook": "#2f6fed",
    "onelook int8": "#14a38b",
}


def run(*command: object) -> str:
    return subprocess.check_output([str(part) for part in command], text=True)


def time_onelook(twin: Path, requests: list[Path], dtype: str) -> Seconds:
    model = "--model", twin / "base", "--adapter", twin / "adapter", "--dtype", dtype
    report = json.loads(
        run(Path(sys.executable).with_name("onelook"), "bench", *requests, *model, "--runs", 1, "--json")
    )
    seconds = {
        path.stem: own["paths"]["onelook"]["p50"] for path, own in zip(requests, report["workloads"], strict=True)
    }
    print(f"onelook {dtype}: {seconds}, peak bytes {report['peak_memory_bytes']}", flush=True)
    return seconds


def time_peer(tool: Path, twin: Path, requests: list[Path], *flags: object) -> Seconds:
    lines = [json.loads(line) for line in run(sys.executable, tool, twin, *requests, *flags).splitlines()]
    print(tool.name, [(line["request"], line["seconds"], line.get("peak_rss_gb")) for line in lines], flush=True)
    return {Path(line["request"]).stem: line["seconds"] for line in lines}


def chart(times: dict[str, Seconds]) -> str:
    """Bars on a scale of their own for each workload."""
    shapes, y = [], 8
    for workload in times["onelook"]:
        bars = {engine: own[workload] for engine, own in times.items() if workload in own}
        shapes.append(f'<text x="12" y="{y + 18}" font-weight="bold">{workload}</text>')
        y += 26
        for engine, seconds in bars.items():
            width = 480 * seconds / max(bars.values())
            shapes.append(f'<text x="112" y="{y + 13}" text-anchor="end">{engine}</text>')
            shapes.append(f'<rect x="120" y="{y}" width="{width:.0f}" height="17" rx="2" fill="{COLOURS[engine]}"/>')
            shapes.append(f'<text x="{126 + width:.0f}" y="{y + 13}">{seconds:.1f} s</text>')
            y += 21
    style = 'font-family="sans-serif" font-size="13"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{y + 12}" {style}>'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("twin", type=Path)
    parser.add_argument("requests", type=Path, nargs="+")
    parser.add_argument("--llama", type=Path, required=True)
    parser.add_argument("--oracle", type=Path, required=True)
    parser.add_argument("--oracle-on", nargs="*", default=["eight-questions"], help="workloads to give Transformers")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    before = time_onelook(args.twin, args.requests, "auto")
    llama = time_peer(args.llama, args.twin, args.requests, "--runs", 1)
    int8 = time_onelook(args.twin, args.requests, "int8") if fastest_int8() else {}
    q8 = time_peer(args.llama, args.twin, args.requests, "--runs", 1, "--type", "q8_0")
    after = time_onelook(args.twin, args.requests, "auto")
    slow = [path for path in args.requests if path.stem in args.oracle_on]
    times = {
        "Transformers": time_peer(args.oracle, args.twin, slow, "--dtype", "bfloat16", "--reuse") if slow else {},
        "llama.cpp BF16": llama,
        "llama.cpp Q8_0": q8,
        "onelook": {name: statistics.mean([before[name], after[name]]) for name in before},
        "onelook int8": int8,
    }
    print("", "Engine", *before, "", sep=" | ")
    for engine, own in times.items():
        print(
            "", engine, *(f"{own[x]:.1f} ({llama[x] / own[x]:.2f}×)" if x in own else "" for x in before), "", sep=" | "
        )
    if args.chart:
        args.chart.write_text(chart(times))


if __name__ == "__main__":
    main()
