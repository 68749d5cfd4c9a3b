"""What it costs to ask a request's questions in several orders of their options. The counts take turns, run by run."""

from collections.abc import Sequence

from benchmarks.arguments import parser_for, positive
from benchmarks.models import find_model
from benchmarks.tables import print_table
from benchmarks.timing import Samples, timed
from benchmarks.workloads import find_workloads
from onelook.measure.bench import warm_up


def main() -> None:
    parser = parser_for(__doc__, model="4b")
    parser.add_argument("request", nargs="?", default="one-question", help="a headline workload's name, or a file")
    parser.add_argument("--orders", type=positive, nargs="+", default=[4], help="each is compared with one order")
    parser.add_argument("--runs", type=positive, default=3)
    args = parser.parse_args()
    model, (workload,) = find_model(args.model), find_workloads([args.request])
    seconds, tokens = {count: Samples() for count in (1, *args.orders)}, {}
    with model.load(dtype=args.dtype, cache_size=0) as engine:
        warm_up(engine, with_image=bool(workload.request().images))
        for _ in range(args.runs):
            for count, samples in seconds.items():
                request = workload.request().with_settings(orders=count)
                taken, response = timed(lambda each: engine.submit(each).result(), request)
                samples.append(taken)
                tokens[count] = response.usage.x_computed_tokens

    def row(count: int) -> Sequence[object]:
        ratios = Samples(own / single for own, single in zip(seconds[count], seconds[1], strict=True))
        return count, f"{tokens[count]:,}", seconds[count], ratios.shown_as("{}×") if count > 1 else ""

    head = f"Orders of `{workload.name}`, {model.name}", "Tokens computed", "Seconds", "Against one order"
    print_table(head, map(row, seconds))


if __name__ == "__main__":
    main()
