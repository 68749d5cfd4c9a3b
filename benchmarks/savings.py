"""What each saving is worth: one request's stages on the plain path, then with the tree, the kernels and int8."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

from benchmarks.arguments import parser_for
from benchmarks.models import Model, find_model
from benchmarks.tables import print_table
from benchmarks.timing import figure, in_own_process
from benchmarks.workloads import answer, find_workloads
from onelook.measure.bench import warm_up
from onelook.measure.workloads import Workload
from onelook.ops import selection

STEPS: dict[str, tuple[dict[str, Any], bool]] = {
    "The plain path": ({"reference": True}, False),
    "With image reuse, the prefix tree and only the letters' logits": ({}, True),
    "And with the kernels": ({}, False),
    "And with int8": ({"dtype": "int8"}, False),
}
"""The load options of each step, and whether it replaces the kernels with the plain ops."""


def stage_seconds(model: Model, workload: Workload, options: Mapping[str, Any], plain_ops: bool) -> list[float]:
    without_kernels = patch.object(selection, "cpu_ops", return_value=selection.cpu_ops("auto", reference=True))
    with without_kernels if plain_ops else nullcontext(), model.load(device="cpu", **options) as engine:
        warm_up(engine, with_image=bool(workload.request().images))
        stages = answer(engine, workload).x_seconds
    return [*(stages.get(stage, 0) for stage in ("vision", "decoder", "logits")), sum(stages.values())]


def main() -> None:
    parser = parser_for(__doc__, model="0.8b", dtype=False)
    parser.add_argument("request", nargs="?", default="eight-questions", help="a headline workload's name, or a file")
    args = parser.parse_args()
    model, (workload,) = find_model(args.model), find_workloads([args.request])
    rows = ([name, *map(figure, in_own_process(stage_seconds, model, workload, *x))] for name, x in STEPS.items())
    print_table([f"Seconds for `{workload.name}`, {model.name}", "Vision", "Decoder", "Logits", "All"], rows)


if __name__ == "__main__":
    main()
