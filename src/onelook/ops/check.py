"""Tries a backend against the reference ops before it is trusted with answers."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onelook.ops.batch import NO_SLOT, Batch, Run
from onelook.ops.interface import DeltaState, DeltaWeights, KeyValues, Norm, Ops, Rotation
from onelook.ops.reference import ReferenceOps


def disagreement(ops: Ops) -> str | None:
    """Names the first op that fails, or whose result differs from the CPU's in float32."""
    tolerance = 1e-3 if ops.dtype == torch.float32 else 3e-2
    plain = ReferenceOps(torch.device("cpu"), torch.float32)
    name = "set-up"
    try:
        for (name, compute), (_, expect) in zip(_cases(ops, ops.dtype), _cases(plain, ops.dtype), strict=True):
            ours, expected = compute().float().cpu(), expect()
            if not (ours - expected).norm() <= tolerance * expected.norm():
                return f"{name} gave other numbers"
    except Exception as error:  # a device may lack an operator, and says so in its own way
        return f"{name}: {error}"
    return None


def _cases(ops: Ops, precision: torch.dtype) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    """Every op, on the same small tree whatever the backend."""
    generator = torch.Generator().manual_seed(0)

    def floats(*shape: int) -> Any:
        return torch.randn(shape, generator=generator).to(precision).to(ops.device, torch.float32)

    def values(*shape: int) -> Any:
        return floats(*shape).to(ops.dtype)

    rows = np.arange(100)
    runs = Run(70, NO_SLOT, 0, rows[:70], False), Run(2, 0, 1, rows[:72], True), Run(28, 1, NO_SLOT, rows, True)
    batch, cache = Batch(runs), KeyValues(values(100, 2, 64), values(100, 2, 64))
    norm = Norm(floats(64), None, 1e-6)
    delta = DeltaWeights(floats(4, 192), -floats(2).abs(), floats(2), norm)
    state = DeltaState(floats(2, 2, 32, 64), floats(2, 3, 192))

    def attend() -> Tensor:
        ops.remember(values(100, 2, 64), values(100, 2, 64), cache, batch)
        return ops.attend(values(100, 4, 64), cache, batch)

    yield "matrix", lambda: ops.matrix([floats(32, 64), floats(16, 64)], floats(48))(values(100, 64))
    yield "logits", lambda: ops.logits(floats(2, 64), values(26, 64))
    yield "RMS norm", lambda: ops.add_norm(floats(100, 64), values(100, 64), norm)
    yield "layer norm", lambda: ops.add_norm(floats(100, 64), None, Norm(floats(64), floats(64), 1e-6))
    yield "swiglu", lambda: ops.swiglu(values(100, 64))
    yield "gelu", lambda: ops.gelu(values(100, 64))
    yield "gate", lambda: ops.gate(values(100, 2, 64), values(100, 2, 64))
    yield "rotate", lambda: ops.rotate(values(100, 2, 64), Rotation(floats(100, 8), floats(100, 8)), norm)
    yield "attend_all", lambda: ops.attend_all(values(100, 2, 64), values(100, 2, 64), values(100, 2, 64))
    yield "attend", attend
    yield "delta_net", lambda: ops.delta_net(values(100, 320), values(100, 4), delta, state, batch)
    yield "outputs", lambda: ops.outputs(values(100, 64), batch)
