"""`onelook bench`."""

import json
import sys
from contextlib import ExitStack
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from onelook.cli.decide import naming, read_body
from onelook.cli.options import ModelOptions, with_model_options
from onelook.cli.terminal import printable, say
from onelook.protocol.errors import ModelError, RequestError, SetupError

if TYPE_CHECKING:
    from onelook.engine.engine import Engine
    from onelook.measure.workloads import Workload

FLOAT32_TOLERANCE, ROUNDED_TOLERANCE = 1e-4, 0.05


class Peer(StrEnum):
    reference = "reference"


@with_model_options
def bench(
    options: ModelOptions,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[REQUEST.json]...", help="Default: four drawn workloads.", show_default=False),
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Timed runs of each workload.")] = 5,
    cached: Annotated[bool, typer.Option("--cached", help="Time follow-ups on a cached screenshot.")] = False,
    against: Annotated[Peer | None, typer.Option(help="Alternate with the plain path, and compare answers.")] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help=f"For --against. Default: {FLOAT32_TOLERANCE} in float32, else {ROUNDED_TOLERANCE}."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print raw samples and the environment.")] = False,
) -> None:
    """Time requests on this machine."""
    if options.reference and (against or cached):
        raise SetupError("--reference times the plain path alone, which has no cache: leave it or the other flag out")
    workloads = _read(files or [])
    from onelook.measure.machine import environment, peak_memory

    with ExitStack() as stack:
        engine = stack.enter_context(options.load())
        engines = {"reference" if options.reference else "onelook": engine}
        if against:
            same = "auto" if engine.info.dtype.startswith("int") else engine.info.dtype
            engines["reference"] = stack.enter_context(options.load(reference=True, dtype=same))
        if tolerance is None:
            tolerance = FLOAT32_TOLERANCE if engine.info.dtype == "float32" else ROUNDED_TOLERANCE
        report: dict[str, Any] = {
            "runs": runs,
            "screenshot_cached": cached,
            "workloads": _measure(engines, _warmed(engines, workloads), runs, cached, tolerance),
            "peak_memory_bytes": peak_memory(engine.info.device),
            "engines": {path: asdict(each.info) for path, each in engines.items()},
            "environment": environment(engine.info.device),
        }
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)
    if apart := [row["name"] for row in report["workloads"] if not row.get("agrees", True)]:
        raise ModelError(f"the two paths disagree on {', '.join(apart)} (the tolerance is {tolerance:g})")


def _read(files: list[str]) -> list["Workload"]:
    """Every file is checked before a model loads."""
    from onelook.measure.workloads import Workload

    workloads = []
    for file in files:
        with naming(file):
            workloads.append(Workload(Path(file).stem, read_body(file), Path(file).parent))
            workloads[-1].request()
    return workloads


def _warmed(engines: dict[str, "Engine"], given: list["Workload"]) -> list["Workload"]:
    """The workloads, ready to time. Of the drawn ones, those of a modality that the model lacks are left out."""
    from onelook.measure.bench import warm_up
    from onelook.measure.workloads import drawn_workloads

    modalities = [(workload, bool(workload.request().images)) for workload in given or drawn_workloads()]
    refusals = {}
    for with_image in sorted({with_image for _, with_image in modalities}):
        try:
            for engine in engines.values():
                warm_up(engine, with_image)
        except RequestError as error:
            refusals[with_image] = error
    kept = [workload for workload, with_image in modalities if with_image not in refusals]
    for with_image, refusal in refusals.items():
        if given or not kept:
            raise RequestError(refusal.message)
        say(f"The workloads {'with' if with_image else 'without'} a screenshot are left out: {refusal.message}")
    return kept


def _measure(
    engines: dict[str, "Engine"], workloads: list["Workload"], runs: int, cached: bool, tolerance: float
) -> list[dict[str, Any]]:
    from rich.console import Console
    from rich.progress import Progress

    from onelook.measure.bench import compare, time_workload

    rows = []
    # Drawn only between runs, so that it takes no time from them.
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task("Timing", total=len(workloads) * len(engines) * runs, visible=sys.stderr.isatty())
        for workload in workloads:
            with naming(workload.name):
                timings = time_workload(
                    engines, workload, runs, cached=cached, after_run=lambda: bar.update(task, advance=1, refresh=True)
                )
            row: dict[str, Any] = {"name": workload.name, "paths": {p: t.summary() for p, t in timings.items()}}
            if len(timings) > 1:
                ours, plain = timings.values()
                agreement = compare(ours, plain)
                row |= asdict(agreement) | {"agrees": agreement.holds(tolerance)}
                row["speed_up"] = plain.percentile(50) / ours.percentile(50)
            rows.append(row)
    return rows


def _show(report: dict[str, Any]) -> None:
    for row in report["workloads"]:
        print(printable(row["name"]))
        for path, timing in row["paths"].items():
            stages = ", ".join(f"{name} {_duration(seconds)}" for name, seconds in timing["stages"].items())
            tokens = f"{timing['computed_tokens']:,} of {timing['prompt_tokens']:,} prompt tokens computed"
            print(f"  {path:<10} p50 {_duration(timing['p50'])}, p95 {_duration(timing['p95'])}, {tokens}")
            print(f"  {'':<10} {stages}")
        if "agrees" in row:
            verdict = "agree" if row["agrees"] else f"DISAGREE, with {row['changed_choices']} clear choices changed"
            gap = f"the largest difference in a probability is {row['largest_difference']:.2g}"
            print(f"  {row['speed_up']:.2f} times as fast; the answers {verdict}: {gap}")
    cache = "The screenshot was cached" if report["screenshot_cached"] else "Only the system prompt was cached"
    memory = ", ".join(f"{size / 1e9:.2f} GB {where}" for where, size in report["peak_memory_bytes"].items())
    both = ", with both paths loaded" * (len(report["engines"]) > 1)
    print(f"\n{report['runs']} run{'s' * (report['runs'] > 1)} each. {cache}. Peak memory: {memory}{both}.")


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"
