"""Each Triton kernel against its plain twin: on a GPU if there is one, and otherwise under the interpreter."""

import numpy as np
import pytest
import torch

from onelook.ops.batch import NO_SLOT, Batch, Run
from onelook.ops.check import CASES, Inputs, Sizes, close
from onelook.ops.cuda.tables import Capacity, Layout, addresses
from onelook.ops.interface import DeltaState, DeltaWeights, KeyValues, Norm
from onelook.ops.reference import ReferenceOps
from support.cuda import DEVICE, DTYPES, INTERPRETED, cuda_ops, imitate_a_gpu, pytestmark  # noqa: F401
from support.forests import ROWS, SLOTS, ragged_batch

PLAIN = ReferenceOps(DEVICE, torch.float32)
LENGTHS = [3, 1, 2, 1, 130, 1, 64, 33]
ODD = Sizes(200, 1100, 2, 1, 40, 6, 2, 1, 24, 40, 3, 1, 72, 1100, long_run=70, patches=140)
"""No size is a power of two, so that every mask matters."""
WIDE = Sizes(2560, 96, 2, 1, 256, 32, 1, 1, 128, 128, 4, 1, 64)
"""The 4B's heads, though few of them, at the lengths of the start-up check."""


@pytest.fixture(params=DTYPES, ids=str)
def ops(request, monkeypatch):
    torch.manual_seed(0)
    imitate_a_gpu(monkeypatch)
    return cuda_ops(request.param)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_close(ops, ours, plain):
    if ops.dtype == torch.float32:
        torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)
    else:
        assert close(ours, plain, 3e-2)  # as at start-up


def padded(batch, *pools):
    """The batch in roomy tables, and the number of tokens that they hold."""
    need, where = Capacity.of(batch), addresses(*(pool[None] for pool in pools))
    capacity = Capacity(need.tokens + 21, need.runs + 2, need.outputs + 2, need.contexts + 9)
    return Layout(capacity, len(where), DEVICE).place(batch, where), capacity.tokens


def with_nan(x, rows):
    return torch.cat([x, x.new_full((rows - len(x), *x.shape[1:]), torch.nan)])


@pytest.mark.parametrize("op", CASES)
@pytest.mark.parametrize(("sizes", "dtype"), [(ODD, DTYPES[0]), (WIDE, torch.bfloat16)], ids=["odd", "wide"])
def test_op_equals_the_reference(op, sizes, dtype, monkeypatch):
    imitate_a_gpu(monkeypatch)
    ops = cuda_ops(dtype)
    ours, plain = (CASES[op](side, Inputs(side, dtype, sizes), sizes) for side in (ops, PLAIN))
    for mine, theirs in zip(ours, plain, strict=True):
        assert_close(ops, mine, theirs)


def test_gates_survive_extreme_values(ops):
    x = torch.tensor([[-500, 500, -90, 0] * 8], device=DEVICE, dtype=ops.dtype)
    assert_close(ops, ops.swiglu(x), PLAIN.swiglu(x.float()))


def test_attention_on_a_ragged_padded_tree(ops):
    batch, cache = ragged_batch(LENGTHS), KeyValues(*(random(ROWS, 2, 16, dtype=ops.dtype) for _ in range(2)))
    for pool in cache:
        pool[sorted(set(range(ROWS)) - (set(batch.contexts) - set(batch.rows)))] = torch.nan
    copy, (placed, tokens) = KeyValues(*(pool.float().clone() for pool in cache)), padded(batch, *cache)
    keys, values = random(2, sum(LENGTHS), 2, 16, dtype=ops.dtype)
    ops.write_kv_cache(with_nan(keys, tokens), with_nan(values, tokens), cache, placed)
    PLAIN.write_kv_cache(keys.float(), values.float(), copy, batch)
    torch.testing.assert_close(torch.stack(cache).float(), torch.stack(copy), atol=0, rtol=0, equal_nan=True)

    queries = 3 * random(sum(LENGTHS), 4, 16, dtype=ops.dtype)
    expected = PLAIN.attend(queries.float(), copy, batch)
    assert_close(ops, ops.attend(with_nan(queries, tokens), cache, placed)[: len(queries)], expected)
    final = ops.attend(ops.outputs(with_nan(queries, tokens), placed), cache, placed.final)
    assert_close(ops, final[: len(batch.outputs)], PLAIN.outputs(expected, batch))


def test_padding_patches_are_not_attended_to(ops):
    qkv = random(70, 3, 2, 16, dtype=ops.dtype)
    with ops.first_patches(torch.tensor([70], device=DEVICE)):
        ours = ops.attend_all(*with_nan(qkv, 200).unbind(1))
    assert_close(ops, ours[:70], PLAIN.attend_all(*qkv.float().unbind(1)))
    assert_close(ops, ops.attend_all(*qkv[:4].unbind(1)), PLAIN.attend_all(*qkv[:4].float().unbind(1)))


def delta_case(ops, batch, qkvz, ba, decay_rate):
    """Four value heads on two key heads, all of 16."""
    weights = DeltaWeights(random(4, 128) / 2, decay_rate.to(DEVICE), random(4), Norm(random(16), None, 1e-3))
    state = DeltaState(random(SLOTS, 4, 16, 16), random(SLOTS, 3, 128))
    copy, (placed, tokens) = DeltaState(*(pool.clone() for pool in state)), padded(batch, *state)
    ours = ops.delta_net(with_nan(qkvz, tokens), with_nan(ba, tokens), weights, state, placed)
    assert_close(ops, ours[: len(qkvz)], PLAIN.delta_net(qkvz, ba, weights, copy, batch))
    assert_close(ops, state.recurrent, copy.recurrent)
    assert torch.equal(state.tails, copy.tails)


def test_delta_net_on_a_ragged_padded_tree(ops):
    inputs = (random(sum(LENGTHS), width, dtype=ops.dtype) for width in (192, 8))
    delta_case(ops, ragged_batch(LENGTHS), *inputs, -torch.tensor([1e-3, 0.05, 0.5, 4]))


def test_delta_net_on_identical_tokens_that_never_decay(ops):
    """A blank screen: the hardest case for the triangular inverse."""
    batch = Batch((Run(64, NO_SLOT, 0, np.arange(64), output=True),))
    ba = torch.tensor([6.0] * 4 + [-12.0] * 4, device=DEVICE, dtype=ops.dtype).repeat(64, 1)
    delta_case(ops, batch, random(1, 192, dtype=ops.dtype).repeat(64, 1), ba, -torch.ones(4))
