"""Where a request's time goes on the CPU, op by op, and how much of it one thread does alone.

The serial share comes from Amdahl's law. With T1 on one thread and T2 on two, the serial time is 2 × T2 − T1, and the
share is that part of T1. It is an upper bound, since whatever the two cores compete for counts as serial too.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from benchmarks.arguments import parser_for, positive
from benchmarks.models import Model, find_model
from benchmarks.profiler import Profile, Profiler
from benchmarks.tables import print_table
from benchmarks.timing import figure, in_own_process
from benchmarks.workloads import answer, find_workloads
from onelook.measure.bench import warm_up
from onelook.measure.workloads import Workload

Profiles = dict[str, Profile]


def profile_all(model: Model, dtype: str, threads: int | None, workloads: Sequence[Workload], runs: int) -> Profiles:
    """The fastest run of each workload, which is the one that the machine disturbed least."""
    profiler, profiles = Profiler(dtype), {}
    with model.load(device="cpu", dtype=dtype, threads=threads, cache_size=0) as engine:
        print(f"{engine.info}\n", flush=True)
        for workload in workloads:
            warm_up(engine, with_image=bool(workload.request().images))
            candidates = [profiler.profile(partial(answer, engine, workload)) for _ in range(runs)]
            profiles[workload.name] = min(candidates, key=lambda profile: profile.total_seconds)
    return profiles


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


def serial_rows(one: Profile, two: Profile) -> Iterator[list[str]]:
    pairs = {group: (one.seconds[group], two.seconds[group]) for group in groups([two])}
    for group, (alone, together) in (pairs | {"All": (one.total_seconds, two.total_seconds)}).items():
        share = (2 * together - alone) / one.total_seconds
        yield [group, figure(alone), figure(together), f"{alone / together:.2f}×", f"{share:.1%}"]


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
    model = find_model(args.model)
    profiles = in_own_process(profile_all, model, args.dtype, 2 if args.serial else args.threads, workloads, args.runs)
    columns = [f"`{name}`" for name in profiles]
    print_table([f"{model.name}: share of the time, at GFLOP/s", *columns], time_rows(list(profiles.values())))
    if args.serial:
        chosen = [workload for workload in workloads if workload.name == args.serial]
        one = in_own_process(profile_all, model, args.dtype, 1, chosen, args.runs)[args.serial]
        head = f"{model.name}, `{args.serial}`", "Seconds on 1 thread", "On 2", "Speed-up", "Serial share"
        print_table(head, serial_rows(one, profiles[args.serial]))


if __name__ == "__main__":
    main()
