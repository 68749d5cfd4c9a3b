"""`onelook bench`."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onelook.cli.options import AllowFolderFlag, ModelOptions, with_model_options
from onelook.cli.request_files import naming, read_body
from onelook.cli.terminal import printable, say
from onelook.protocol.errors import ModelError, SetupError

if TYPE_CHECKING:
    from onelook.measure.bench import BenchReport
    from onelook.measure.workloads import Workload


class Peer(StrEnum):
    reference = "reference"


@with_model_options
def bench(
    options: ModelOptions,
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="[REQUEST.json]...", help="Default: four built-in workloads.", show_default=False),
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Timed runs of each workload.")] = 5,
    cached: Annotated[bool, typer.Option("--cached", help="Time follow-ups on a cached screenshot.")] = False,
    against: Annotated[Peer | None, typer.Option(help="Alternate with the plain path, and compare answers.")] = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="For --against. Default: 0.0001 in float32, else 0.05.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print raw samples and the environment.")] = False,
    allow_folder: AllowFolderFlag = None,
) -> None:
    """Time requests on this machine."""
    if options.reference and (against or cached):
        raise SetupError("--reference times the plain path alone, which has no cache: leave it or the other flag out")
    given = _read(files or [], allow_folder or [])
    from onelook.measure.bench import plain_dtype, run_bench, warm_up_for

    with ExitStack() as stack:
        engine = stack.enter_context(options.load())
        engines = {"reference" if options.reference else "onelook": engine}
        if against:
            plain = options.load(reference=True, dtype=plain_dtype(engine.info.dtype))
            engines["reference"] = stack.enter_context(plain)
        workloads = warm_up_for(engines, given, say)
        with _progress_bar(len(workloads) * len(engines) * runs) as advance:
            report = run_bench(engines, workloads, runs, cached=cached, tolerance=tolerance, after_run=advance)
    if as_json:
        print(json.dumps(report.summary(), indent=2))
    else:
        _show(report)
    if failed := {x.name: x.agreement for x in report.workloads if x.agreement and not x.agreement.passed}:
        allowed = next(iter(failed.values())).allowed
        raise ModelError(f"the two paths disagree on {', '.join(failed)} (the tolerance is {allowed:g})")


def _read(files: list[str], allowed: list[Path]) -> list[Workload]:
    """Every file is checked before a model loads."""
    from onelook.measure.workloads import Workload

    workloads = []
    for file in files:
        with naming(file):
            workloads.append(Workload(Path(file).stem, read_body(file), Path(file).parent, allowed))
            workloads[-1].request()
    return workloads


@contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[], None]]:
    """The bar is drawn only when it advances, which is between runs, so it takes no time from them."""
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task("Timing", total=total, visible=sys.stderr.isatty())
        yield lambda: bar.update(task, advance=1, refresh=True)


def _show(report: BenchReport) -> None:
    for result in report.workloads:
        print(printable(result.name))
        for path, timing in result.timings.items():
            p50, p95, usage = _duration(timing.percentile(50)), _duration(timing.percentile(95)), timing.usage
            tokens = f"{usage.x_computed_tokens:,} of {usage.input_tokens:,} prompt tokens computed"
            stages = ", ".join(f"{name} {_duration(seconds)}" for name, seconds in timing.stages.items())
            print(f"  {path:<10} p50 {p50}, p95 {p95}, {tokens}")
            print(f"  {'':<10} {stages}")
        if agreement := result.agreement:
            verdict = "agree" if agreement.passed else f"DISAGREE, with {agreement.flips} clear choices changed"
            gap = f"the largest difference in a probability is {agreement.error:.2g}"
            print(f"  {result.speed_up:.2f} times as fast; the answers {verdict}: {gap}")
    cache = "The screenshot was cached" if report.screenshot_cached else "Only the system prompt was cached"
    memory = ", ".join(f"{size / 1e9:.2f} GB {where}" for where, size in report.peak_memory_bytes.items())
    both = ", with both paths loaded" * (len(report.engines) > 1)
    print(f"\n{report.runs} run{'s' * (report.runs > 1)} each. {cache}. Peak memory: {memory}{both}.")


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"
