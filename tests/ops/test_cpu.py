"""Each tuned kernel against its plain twin."""

import numpy as np
import pytest
import torch

from onelook.ops.batch import NO_SLOT, Batch, Run
from onelook.ops.cpu import hardware, launch, onednn
from onelook.ops.cpu.backend import CpuOps
from onelook.ops.cpu.onednn_int8 import OneDnnInt8Linear
from onelook.ops.interface import DeltaState, DeltaWeights, KeyValues, Lora, Norm, Rotation
from onelook.ops.reference import ReferenceOps
from support.forests import ROWS, SLOTS, ragged_batch

PLAIN = ReferenceOps(torch.device("cpu"), torch.float32)
LENGTHS = [3, 1, 2, 150, 1, 33, 64, 290]


@pytest.fixture(params=["float32", "bfloat16"])
def ops(request, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(hardware, "has", lambda feature, has=hardware.has: feature != "amx-bf16" and has(feature))
    return CpuOps(request.param)


def random(ops, *shape, scale=1.0):
    return (torch.randn(shape) * scale).to(ops.dtype)


def assert_close(ours, plain):
    tolerance = 3e-5 if ours.dtype == torch.float32 else 1e-2
    torch.testing.assert_close(ours.float(), plain, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("updated", [False, True])
def test_add_norm(ops, layer_norm, updated):
    residual, update = torch.randn(5, 200) + 3, random(ops, 5, 200) if updated else None
    norm, copy = Norm(torch.randn(200), torch.randn(200) if layer_norm else None, 0.1), residual.clone()
    assert_close(ops.add_norm(residual, update, norm), PLAIN.add_norm(copy, update, norm))
    assert torch.equal(residual, copy)


def test_activations(ops):
    x = random(ops, 7, 300, scale=4)
    x[0, :4] = torch.tensor([-500, 500, -90, 0])
    assert_close(ops.swiglu(x), PLAIN.swiglu(x.float()))
    assert_close(ops.gelu(x.clone()), PLAIN.gelu(x.float()))
    values, gates = x.view(7, 3, 2, 50).unbind(2)
    assert_close(ops.gate(values.clone(), gates), PLAIN.gate(values.float(), gates.float()))


@pytest.mark.parametrize(("size", "pairs", "normalised"), [(256, 32, True), (72, 36, False)])
def test_rotate(ops, size, pairs, normalised):
    x, angles = random(ops, 9, 4, 2, size)[:, :, 1], torch.randn(9, pairs)
    arguments = Rotation(angles.cos(), angles.sin()), Norm(torch.randn(size), None, 0.1) if normalised else None
    assert_close(ops.rotate(x, *arguments), PLAIN.rotate(x, *arguments))


@pytest.mark.parametrize(("patches", "size"), [(4, 64), (300, 72), (529, 20)])
def test_attend_all(ops, patches, size):
    qkv = random(ops, patches, 3, 2, size, scale=1.5)
    assert_close(ops.attend_all(*qkv.unbind(1)), PLAIN.attend_all(*qkv.float().unbind(1)))


@pytest.mark.parametrize(("heads", "size"), [(8, 256), (6, 16), (2, 9)])
@pytest.mark.parametrize("final", [False, True])
def test_attend(ops, heads, size, final):
    batch = ragged_batch(LENGTHS).final if final else ragged_batch(LENGTHS)
    queries, cache = random(ops, batch.starts[-1], heads, size, scale=3), random(ops, 2, ROWS, 2, size)
    unused = sorted(set(range(ROWS)) - set(batch.contexts))
    cache[:, unused] = torch.nan
    assert_close(
        ops.attend(queries, KeyValues(*cache), batch), PLAIN.attend(queries.float(), KeyValues(*cache.float()), batch)
    )


@pytest.mark.parametrize(("key_size", "value_size", "taps"), [(128, 128, 4), (16, 44, 2)])
def test_delta_net(ops, key_size, value_size, taps):
    batch, heads, channels = ragged_batch(LENGTHS), 4, 4 * key_size + 4 * value_size
    norm = Norm(torch.randn(value_size), None, 1e-3)
    weights = DeltaWeights(torch.randn(taps, channels), -torch.rand(heads), torch.randn(heads) - 2, norm)
    state = DeltaState(torch.randn(SLOTS, heads, key_size, value_size), torch.randn(SLOTS, taps - 1, channels))
    copy = DeltaState(*(pool.clone() for pool in state))
    inputs = random(ops, sum(LENGTHS), channels + heads * value_size), random(ops, sum(LENGTHS), 2 * heads)
    launch.workspace(1 << 17).fill(np.nan)  # Other kernels leave anything in the scratch memory.
    assert_close(ops.delta_net(*inputs, weights, state, batch), PLAIN.delta_net(*inputs, weights, copy, batch))
    assert_close(state.recurrent, copy.recurrent)
    assert torch.equal(state.tails, copy.tails)


def test_a_run_that_is_not_finite_leaves_the_next_alone(ops):
    batch = Batch((Run(3, NO_SLOT, NO_SLOT, np.arange(3), True), Run(3, 0, NO_SLOT, np.arange(3, 6), True)))
    weights = DeltaWeights(torch.randn(4, 56), -torch.rand(1), torch.randn(1), Norm(torch.ones(16), None, 1e-3))
    qkvz, state = random(ops, 6, 72), DeltaState(torch.randn(1, 1, 20, 16), torch.randn(1, 3, 56))
    qkvz[:3] = torch.nan
    assert ops.delta_net(qkvz, random(ops, 6, 2), weights, state, batch)[3:].isfinite().all()


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 5, 20])
def test_linear(ops, stored, tokens, monkeypatch):
    monkeypatch.setattr(onednn, "WIDENED_VALUES", 64 * 99)
    parts, bias = [(torch.randn(n, 99) / 20).to(stored) for n in (150, 7)], torch.randn(157) / 10
    x, lora = random(ops, tokens, 99), Lora(torch.randn(4, 99) / 10, torch.randn(7, 4) / 10)
    linear, expected = ops.linear(parts, bias, {"text": [None, lora]}), x.float() @ torch.cat(parts).float().T
    assert_close(linear(x), expected + bias)
    linear.pack()
    assert_close(linear(x), expected + bias)
    assert_close(linear(x, "text")[:, 150:], (expected + bias)[:, 150:] + x.float() @ lora.down.T @ lora.up.T)
    assert_close(ops.logits(x.float(), parts[0]), expected[:, :150])


def test_without_onednn_decoding_still_reads_the_weights_as_they_are_stored(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    assert not hardware.has_fast_bfloat16()
    assert not OneDnnInt8Linear.is_exact()
    weight, x = torch.randn(40, 64).bfloat16(), torch.randn(20, 64)
    linear, expected = CpuOps("float32").linear([weight]), x @ weight.float().T
    assert_close(linear(x), expected)
    monkeypatch.delattr(linear, "product")
    assert_close(linear(x[:1]), expected[:1])
