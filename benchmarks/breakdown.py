"""Where a request's time goes on the CPU, op by op, and how much of it one thread does alone.

The serial share comes from Amdahl's law. With T1 on one thread and T2 on two, the serial time is 2 × T2 − T1, and the
share is that part of T1. It is an upper bound, since whatever the two cores compete for counts as serial too.
A drift of 1% in the machine's speed moves it by a whole point, so one engine takes turns on one thread and on two.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numba

from benchmarks.arguments import parser_for, positive
from benchmarks.models import find_model
from benchmarks.profiler import Profile, Profiler
from benchmarks.tables import print_table
from benchmarks.timing import Samples, figure
from benchmarks.workloads import answer, find_workloads
from onelook import Engine
from onelook.measure.bench import warm_up
from onelook.ops.threads import use_threads


def fastest(profile: Callable[[], Profile], runs: int) -> Profile:
    """The fastest run is the one that the machine disturbed least."""
    return min((profile() for _ in range(runs)), key=lambda each: each.total_seconds)


def on_one_thread_and_two(engine: Engine, profile: Callable[[], Profile], runs: int) -> Iterator[list[Profile]]:
    """Yields a pair for each run. Every other pair is measured in the reverse order."""

    def on(threads: int) -> Profile:
        for set_count in (numba.set_num_threads, use_threads):  # Both counts belong to the model's thread.
            engine._worker.call(partial(set_count, threads)).result()
        return profile()

    for run in range(runs):
        pair = {threads: on(threads) for threads in ((1, 2) if run % 2 else (2, 1))}
        yield [pair[1], pair[2]]


def groups(profiles: Sequence[Profile]) -> list[str]:
    """The groups of ops, the slowest first."""
    names = {name for profile in profiles for name in profile.seconds}
    return sorted(names, key=lambda name: -sum(profile.seconds.get(name, 0) for profile in profiles))


def time_rows(profiles: Sequence[Profile]) -> Iterator[list[str]]:
    def cell(profile: Profile, group: str) -> str:
        if group not in profile.seconds:
            return ""
        rate = f" at {profile.flops[group] / profile.seconds[group] / 1e9:,.0f}" if profile.flops[group] else ""
        return f"{profile.seconds[group] / profile.total_seconds:.1%}{rate}"

    yield ["Seconds", *(figure(profile.total_seconds) for profile in profiles)]
    yield ["TFLOP", *(figure(profile.total_flops / 1e12) for profile in profiles)]
    for group in groups(profiles):
        yield [group, *(cell(profile, group) for profile in profiles)]


def serial_rows(pairs: Sequence[Sequence[Profile]]) -> Iterator[list[object]]:
    """The speed-up and the share are taken within each pair."""

    def row(name: str, seconds: Callable[[Profile], float]) -> list[object]:
        medians = [figure(Samples(map(seconds, own)).median) for own in zip(*pairs, strict=True)]
        speed_ups = Samples(seconds(one) / seconds(two) for one, two in pairs)
        shares = Samples((2 * seconds(two) - seconds(one)) / one.total_seconds for one, two in pairs)
        spread = f" ({min(shares):.1%} to {max(shares):.1%})" if len(pairs) > 1 else ""
        return [name, *medians, f"{speed_ups.median:.2f}×", f"{shares.median:.1%}{spread}"]

    for group in groups([two for _, two in pairs]):
        yield row(group, lambda profile: profile.seconds[group])  # noqa: B023, as it is called at once
    yield row("All", lambda profile: profile.total_seconds)


def main() -> None:
    parser = parser_for(__doc__, model="4b")
    parser.add_argument("requests", nargs="*", help="names of headline workloads, or files (default: all four)")
    parser.add_argument("--runs", type=positive, default=1)
    threads = parser.add_mutually_exclusive_group()
    threads.add_argument("--threads", type=positive)
    threads.add_argument("--serial", metavar="NAME", help="run on two threads, and this request on one as well")
    args = parser.parse_args()
    workloads = find_workloads(args.requests)
    if args.serial and args.serial not in [workload.name for workload in workloads]:
        parser.error("--serial must name one of the requests")
    model, profiler = find_model(args.model), Profiler(args.dtype)
    with model.load(device="cpu", dtype=args.dtype, threads=2 if args.serial else args.threads, cache_size=0) as engine:
        print(f"{engine.info}\n", flush=True)
        for with_image in {bool(workload.request().images) for workload in workloads}:
            warm_up(engine, with_image)
        profilers = {x.name: partial(profiler.profile, partial(answer, engine, x)) for x in workloads}
        columns = [f"`{name}`" for name in profilers]
        profiles = [fastest(profile, args.runs) for profile in profilers.values()]
        print_table([f"{model.name}: share of the time, at GFLOP/s", *columns], time_rows(profiles))
        if args.serial:
            head = f"{model.name}, `{args.serial}`", "Seconds on 1 thread", "On 2", "Speed-up", "Serial share"
            print_table(head, serial_rows(list(on_one_thread_and_two(engine, profilers[args.serial], args.runs))))


if __name__ == "__main__":
    main()
