"""What each saving is worth: one request's stages on the plain path, then with the tree, the kernels and int8.

python benchmarks/savings.py TWIN REQUEST.json
"""

import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch

import onelook
from onelook.measure.bench import warm_up
from onelook.ops.cpu.int8 import fastest_int8
from onelook.ops.reference import ReferenceOps
from onelook.protocol.wire import parse_request

PLAIN_OPS = patch("onelook.ops.selection.CpuOps", lambda dtype, **_: ReferenceOps(torch.device("cpu"), dtype))
STEPS = {
    "Plain path": ({"reference": True}, nullcontext()),
    "Image reuse, label rows and the prefix tree": ({}, PLAIN_OPS),
    "And the kernels": ({}, nullcontext()),
} | ({"And int8": ({"dtype": "int8"}, nullcontext())} if fastest_int8() else {})


def main(twin: Path, request: Path) -> None:
    print("| | Vision | Decoder | Projection | All |\n|---|---|---|---|---|")
    for name, (options, ops) in STEPS.items():
        with ops, onelook.load(twin / "base", adapter=twin / "adapter", device="cpu", **options) as engine:
            warm_up(engine, with_image=True)
            stages = engine.submit(parse_request(request.read_bytes())).result().x_seconds
        figures = stages["vision"], stages["decoder"], stages["logits"], sum(stages.values())
        print(f"| {name} | {' | '.join(f'{seconds:.3g}' for seconds in figures)} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
