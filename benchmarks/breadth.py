"""Times small and large requests through Python, HTTP and the CLI, beside the floor that their matmuls set.

The floor is the arithmetic of the projections and of attention, at the rate of one large projection in the same run.
No run finds its state in a cache. The CLI's figure is one whole process, with its imports and loading.
"""

from collections.abc import Sequence
from functools import partial

from benchmarks.arguments import parser_for, positive
from benchmarks.models import Model, find_model
from benchmarks.profiler import Profiler, matmul_rate
from benchmarks.servers import serve
from benchmarks.startup import command_seconds
from benchmarks.tables import print_table
from benchmarks.timing import Samples, figure, in_own_process
from benchmarks.workloads import answer, text_state
from onelook.measure.bench import warm_up
from onelook.measure.workloads import Workload, make_workload, screenshot, warm_up_workload

Columns = dict[str, list[float]]
INTERFACES = ("python", "http", "cli")


def make_workloads(model: Model) -> list[Workload]:
    def workload(name: str, state: object, questions: int = 1, options: int = 2) -> Workload:
        labels = [f"Row {number}" for number in range(options)]
        return make_workload(name, state, {f"Open item {number}": labels for number in range(questions)})

    return [
        *(workload(f"{w}×{h}", screenshot(w, h)) for w, h in [(320, 240), (1280, 800), (3840, 2160)]),
        *(workload(f"640×480, {count} questions", screenshot(640, 480), questions=count) for count in (8, 80)),
        workload("640×480, 255 options", screenshot(640, 480), options=255),
        *(workload(f"Text, {tokens:,} tokens", text_state(model, tokens)) for tokens in (200, 1500, 15000)),
    ]


def through_python(model: Model, dtype: str, workloads: Sequence[Workload], runs: int) -> Columns:
    profiler = Profiler(dtype)
    with model.load(device="cpu", dtype=dtype, cache_size=0) as engine:
        for with_image in (False, True):
            warm_up(engine, with_image)
        profiles = [[profiler.profile(partial(answer, engine, x)) for _ in range(runs)] for x in workloads]
    rate = matmul_rate(dtype)
    return {
        "Floor": [own[0].total_flops / rate for own in profiles],
        "Python": [Samples(profile.total_seconds for profile in own).median for own in profiles],
    }


def through_http(flags: Sequence[str], workloads: Sequence[Workload], runs: int) -> Columns:
    with serve(*flags, "--cache-size", 0) as server:
        for with_image in (False, True):
            server.ask(warm_up_workload(with_image).body)
        return {"HTTP": [Samples(server.ask(x.body).seconds for _ in range(runs)).median for x in workloads]}


def through_cli(flags: Sequence[str], workloads: Sequence[Workload]) -> Columns:
    return {"CLI": [command_seconds("decide", "-", "--json", *flags, given=x.body) for x in workloads]}


def main() -> None:
    parser = parser_for(__doc__, model="0.8b")
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--runs", type=positive, default=1, help="for Python and HTTP, which show the median")
    args = parser.parse_args()
    model = find_model(args.model)
    flags, workloads = [*model.flags, "--device", "cpu", "--dtype", args.dtype], make_workloads(model)
    columns: Columns = {}
    if "python" in args.interfaces:
        columns |= in_own_process(through_python, model, args.dtype, workloads, args.runs)
    if "http" in args.interfaces:
        columns |= through_http(flags, workloads, args.runs)
    if "cli" in args.interfaces:
        columns |= through_cli(flags, workloads)
    rows = ([x.name, *map(figure, seconds)] for x, *seconds in zip(workloads, *columns.values(), strict=True))
    print_table([f"Seconds, {model.name}" + f" in {args.dtype}" * (args.dtype != "auto"), *columns], rows)


if __name__ == "__main__":
    main()
