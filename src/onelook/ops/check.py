"""Tries a backend against the reference ops before it is trusted with answers."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from onelook.ops.batch import NO_SLOT, Batch, Run
from onelook.ops.interface import DeltaState, DeltaWeights, KeyValues, Linear, Lora, Norm, Ops, Rotation
from onelook.ops.reference import ReferenceOps

_SLOTS, _CACHED_TOKENS = 4, 37
_SPARE_ROWS = 128
"""Rows of the KV cache beyond those of the long run."""


class Sizes(NamedTuple):
    """A model's sizes, which its kernels are compiled for, and the lengths at which they are tried."""

    hidden: int = 64
    mlp: int = 96
    heads: int = 4
    key_heads: int = 2
    head_size: int = 64
    rotary_pairs: int = 8
    delta_heads: int = 2
    delta_key_heads: int = 1
    delta_key_size: int = 32
    delta_value_size: int = 64
    taps: int = 4
    vision_heads: int = 2
    vision_head_size: int = 64
    vision_mlp: int = 64
    long_run: int = 330
    """In tokens. With `patches`, long enough for a pipelined loop to use each of its buffers more than once."""
    patches: int = 600


_SMALL = Sizes()


def disagreement(ops: Ops) -> str | None:
    """Names the first op that fails, or whose result differs from the CPU's in float32."""
    found = faults(ops, ReferenceOps(torch.device("cpu"), torch.float32), _SMALL)
    return next((f"{op} {fault}" for op, fault in found), None)


def faults(ops: Ops, plain: Ops, sizes: Sizes) -> Iterator[tuple[str, str]]:
    """Each op that fails or differs from `plain`, and how."""
    tolerance = 1e-3 if ops.dtype == torch.float32 else 3e-2
    for op, case in CASES.items():
        try:
            ours, expected = (case(side, Inputs(side, ops.dtype, sizes), sizes) for side in (ops, plain))
            agrees = all(close(mine, theirs, tolerance) for mine, theirs in zip(ours, expected, strict=True))
        except Exception as error:  # a device may lack an operator, and a compiler may refuse a kernel
            yield op, f"failed with {summary(error)}"
        else:
            if not agrees:
                yield op, "gave other numbers"


def close(ours: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Compares row by row, so that one wrong token cannot hide among right ones. NaN is never close."""
    ours, expected = (x.to(expected.device, torch.float32).flatten(1) for x in (ours, expected))
    lengths = expected.norm(dim=1)
    return bool(((ours - expected).norm(dim=1) <= tolerance * lengths.maximum(lengths.mean())).all())


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


class Inputs:
    """The same random numbers whatever the backend, rounded to `precision`."""

    def __init__(self, ops: Ops, precision: torch.dtype, sizes: Sizes = _SMALL) -> None:
        self._ops, self._precision, self._generator = ops, precision, torch.Generator().manual_seed(0)
        self.batch = _tree(sizes.long_run)
        self.tokens = int(self.batch.starts[-1])

    def floats(self, *shape: int) -> Tensor:
        numbers = torch.randn(shape, dtype=torch.float32, generator=self._generator)
        return numbers.to(self._precision).to(self._ops.device, torch.float32)

    def values(self, *shape: int) -> Tensor:
        return self.floats(*shape).to(self._ops.dtype)

    def norm(self, size: int, *, bias: bool = False) -> Norm:
        return Norm(self.floats(size), self.floats(size) if bias else None, 1e-6)

    def rotation(self, pairs: int) -> Rotation:
        return Rotation(self.floats(self.tokens, pairs), self.floats(self.tokens, pairs))

    def cache(self, sizes: Sizes) -> KeyValues:
        return KeyValues(*(self.values(sizes.long_run + _SPARE_ROWS, sizes.key_heads, sizes.head_size) for _ in "kv"))

    def linear(self, inputs: int) -> Linear:
        """A layer of two parts that widens a narrow input. Each of two adapters changes one of the parts."""
        parts = [self.floats(64, inputs), self.floats(32, inputs)]
        first, second = (Lora(self.floats(4, inputs), self.floats(len(part), 4)) for part in parts)
        return self._ops.linear(parts, self.floats(96), {"first": [first, None], "second": [None, second]})


def _tree(long_run: int) -> Batch:
    """Under a cached prefix lie a run shorter than the convolution, a long run and two leaves. A new prompt follows."""
    rows = np.random.default_rng(0).permutation(long_run + _SPARE_ROWS)
    short, long = _CACHED_TOKENS + 2, _CACHED_TOKENS + 2 + long_run
    runs = (
        Run(2, 0, 1, rows[:short], output=False),
        Run(long_run, 1, 2, rows[:long], output=False),
        Run(1, 2, NO_SLOT, rows[: long + 1], output=True),
        Run(9, 1, NO_SLOT, np.concatenate([rows[:short], rows[-9:]]), output=True),
        Run(17, NO_SLOT, 3, rows[-26:-9], output=True),
    )
    return Batch(runs)


# Each case lays out its tensors as the model does, so that it runs the very kernels that the model will.


def _linear(ops: Ops, x: Inputs, _: Sizes) -> Sequence[Tensor]:
    linear, inputs = x.linear(64), x.values(x.tokens, 64)
    return [linear(inputs, adapter) for adapter in ("first", "second", None)]


def _logits(ops: Ops, x: Inputs, sizes: Sizes) -> Sequence[Tensor]:
    return [ops.logits(x.floats(17, sizes.hidden), x.floats(70, sizes.hidden).bfloat16())]


def _add_norm(ops: Ops, x: Inputs, sizes: Sizes) -> Iterator[Tensor]:
    vision = sizes.vision_heads * sizes.vision_head_size
    for size, updated, bias in (sizes.hidden, False, False), (sizes.hidden, True, False), (vision, True, True):
        residual = x.floats(x.tokens, size) + 1
        yield ops.add_norm(residual, x.values(x.tokens, size) if updated else None, x.norm(size, bias=bias))
        yield residual


def _swiglu(ops: Ops, x: Inputs, sizes: Sizes) -> Sequence[Tensor]:
    return [ops.swiglu(x.values(9, 2 * sizes.mlp))]


def _gelu(ops: Ops, x: Inputs, _: Sizes) -> Sequence[Tensor]:
    return [ops.gelu(x.values(x.tokens, 64))]


def _norm_linear(ops: Ops, x: Inputs, sizes: Sizes) -> Iterator[Tensor]:
    for size, bias in (sizes.hidden, False), (sizes.vision_heads * sizes.vision_head_size, True):
        inputs = x.floats(9, size) + 1, x.values(9, size), x.norm(size, bias=bias)
        yield ops.norm_linear(*inputs, x.linear(size), "second")


def _swiglu_linear(ops: Ops, x: Inputs, sizes: Sizes) -> Sequence[Tensor]:
    linear = x.linear(sizes.mlp)
    return [ops.swiglu_linear(x.values(9, 2 * sizes.mlp), linear, adapter) for adapter in ("first", None)]


def _gelu_linear(ops: Ops, x: Inputs, sizes: Sizes) -> Sequence[Tensor]:
    return [ops.gelu_linear(x.values(9, sizes.vision_mlp), x.linear(sizes.vision_mlp), "second")]


def _gate(ops: Ops, x: Inputs, sizes: Sizes) -> Sequence[Tensor]:
    gates = x.values(x.tokens, sizes.heads, 2, sizes.head_size)[:, :, 1]
    return [ops.gate(x.values(*gates.shape), gates)]


def _rotate(ops: Ops, x: Inputs, sizes: Sizes) -> Sequence[Tensor]:
    queries = x.values(x.tokens, sizes.heads, 2, sizes.head_size)[:, :, 0]
    keys = x.values(x.tokens, 2, sizes.key_heads, sizes.head_size)[:, 0]
    patches = x.values(x.tokens, 3, sizes.vision_heads, sizes.vision_head_size)[:, 1]
    turned = [ops.rotate(heads, x.rotation(sizes.rotary_pairs), x.norm(sizes.head_size)) for heads in (queries, keys)]
    return [*turned, ops.rotate(patches, x.rotation(sizes.vision_head_size // 2))]


def _attend_all(ops: Ops, x: Inputs, sizes: Sizes) -> Sequence[Tensor]:
    return [ops.attend_all(*x.values(sizes.patches, 3, sizes.vision_heads, sizes.vision_head_size).unbind(1))]


def _write_kv_cache(ops: Ops, x: Inputs, sizes: Sizes) -> Sequence[Tensor]:
    cache, (keys, values) = x.cache(sizes), x.values(x.tokens, 2, sizes.key_heads, sizes.head_size).unbind(1)
    ops.write_kv_cache(keys.contiguous(), values, cache, x.batch)
    return cache


def _attend(ops: Ops, x: Inputs, sizes: Sizes) -> Iterator[Tensor]:
    cache = x.cache(sizes)
    for batch in (x.batch, x.batch.final):
        yield ops.attend(x.values(int(batch.starts[-1]), sizes.heads, sizes.head_size), cache, batch)


def _delta_net(ops: Ops, x: Inputs, sizes: Sizes) -> Sequence[Tensor]:
    heads, key_size, value_size = sizes.delta_heads, sizes.delta_key_size, sizes.delta_value_size
    channels = 2 * sizes.delta_key_heads * key_size + heads * value_size
    slow = -x.floats(heads).abs() / 50  # a quick decay would hide a wrong state
    weights = DeltaWeights(x.floats(sizes.taps, channels) / 2, slow, x.floats(heads), x.norm(value_size))
    state = DeltaState(x.floats(_SLOTS, heads, key_size, value_size) / 4, x.floats(_SLOTS, sizes.taps - 1, channels))
    inputs = x.values(x.tokens, channels + heads * value_size), x.values(x.tokens, 2 * heads)
    return [ops.delta_net(*inputs, weights, state, x.batch), *state]


def _outputs(ops: Ops, x: Inputs, _: Sizes) -> Sequence[Tensor]:
    return [ops.outputs(x.values(x.tokens, 64), x.batch)]


CASES: dict[str, Callable[[Ops, Inputs, Sizes], Sequence[Tensor] | Iterator[Tensor]]] = {
    "linear": _linear,
    "logits": _logits,
    "add_norm": _add_norm,
    "swiglu": _swiglu,
    "gelu": _gelu,
    "norm_linear": _norm_linear,
    "swiglu_linear": _swiglu_linear,
    "gelu_linear": _gelu_linear,
    "gate": _gate,
    "rotate": _rotate,
    "attend_all": _attend_all,
    "write_kv_cache": _write_kv_cache,
    "attend": _attend,
    "delta_net": _delta_net,
    "outputs": _outputs,
}
