"""The plain ops on trees: against their definitions token by token, and by what they ask of a device."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from onelook.checkpoint import open_checkpoint
from onelook.model.qwen import Model
from onelook.ops import layouts
from onelook.ops.batch import NO_SLOT, Batch, Run
from onelook.ops.interface import DeltaState, DeltaWeights, KeyValues, Lora, Norm
from onelook.ops.plain_linear import FoldedLinear
from onelook.ops.reference import ReferenceOps
from support.checkpoints import write_checkpoint
from support.forests import ROWS, SLOTS, ragged_batch

CPU = torch.device("cpu")
PLAIN = ReferenceOps(CPU, torch.float32)
LENGTHS = st.lists(st.sampled_from([1, 1, 2, 3, 9, 31, 64, 65, 100]), min_size=1, max_size=9)


def token_by_token(qkvz, ba, weights, state, batch):
    """The Gated DeltaNet in float64, for four value heads on two key heads, all of 16."""
    outs, tokens = [], zip(qkvz.double(), ba.double(), strict=True)
    for run in batch.runs:
        memory, window = (pool[run.source].double() * (run.source != NO_SLOT) for pool in state)
        for _, (x, gates) in zip(range(run.length), tokens, strict=False):
            window = torch.cat([window, x[None, :128]])
            mixed, window = functional.silu((window * weights.conv).sum(0)).view(8, 1, 16), window[1:]
            q, k = (
                (mixed[:4] / (mixed[:4].square().sum(2, keepdim=True) + 1e-6).sqrt()).repeat_interleave(2, 0).chunk(2)
            )
            memory = (
                memory * (weights.decay_rate * functional.softplus(gates[4:] + weights.dt_bias)).exp()[:, None, None]
            )
            memory = memory + k.mT @ (gates[:4, None, None].sigmoid() * (mixed[4:] - k @ memory))
            out = functional.rms_norm(q @ memory / 4, [16], weights.norm.scale.double(), weights.norm.eps)
            outs.append(out.flatten() * functional.silu(x[128:]))
        if run.target != NO_SLOT:
            state.recurrent[run.target], state.tails[run.target] = memory, window
    return torch.stack(outs).float()


def assert_delta_net_is_exact(batch, qkvz, ba, decay_rate):
    weights = DeltaWeights(torch.randn(4, 128) / 2, decay_rate, torch.randn(4), Norm(torch.randn(16), None, 1e-3))
    state = DeltaState(torch.randn(SLOTS, 4, 16, 16), torch.randn(SLOTS, 3, 128))
    copy = DeltaState(*(pool.clone() for pool in state))
    ours, expected = PLAIN.delta_net(qkvz, ba, weights, state, batch), token_by_token(qkvz, ba, weights, copy, batch)
    torch.testing.assert_close((ours, *state), (expected, *copy), atol=1e-4, rtol=1e-4)


@settings(max_examples=15)
@given(LENGTHS, st.integers(0, 99))
def test_delta_net_on_any_forest(lengths, seed):
    torch.manual_seed(seed)
    inputs = torch.randn(sum(lengths), 192), torch.randn(sum(lengths), 8)
    assert_delta_net_is_exact(ragged_batch(lengths, seed), *inputs, -torch.tensor([1e-3, 0.05, 0.5, 4]))


def test_delta_net_on_a_blank_screen():
    """Identical tokens that never decay are the hardest case for the triangular solve."""
    torch.manual_seed(0)
    batch = Batch((Run(200, NO_SLOT, 0, np.arange(200), output=True),))
    ba = torch.tensor([6.0] * 4 + [-12.0] * 4).repeat(200, 1)
    assert_delta_net_is_exact(batch, torch.randn(1, 192).repeat(200, 1), ba, -torch.ones(4))


@settings(max_examples=25)
@given(LENGTHS, st.integers(0, 99), st.sampled_from([(512, 2**19), (40, 2**19), (512, 3000)]), st.booleans())
def test_attention_on_any_forest(lengths, seed, limits, final):
    torch.manual_seed(seed)
    batch = ragged_batch(lengths, seed).final if final else ragged_batch(lengths, seed)
    queries, cache = 3 * torch.randn(batch.starts[-1], 4, 8), KeyValues(*torch.randn(2, ROWS, 2, 8))
    for pool in cache:
        pool[np.setdiff1d(np.arange(ROWS), batch.contexts)] = torch.nan
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layouts, "QUERY_BLOCK", limits[0])
        patch.setattr(layouts, "SHARED_SCORES", limits[1])
        ours = PLAIN.attend(queries, cache, batch)
    contexts = [run.context[: len(run.context) - later] for run in batch.runs for later in range(run.length)[::-1]]
    for query, context, out in zip(queries, contexts, ours, strict=True):
        keys, values = (pool[context].repeat_interleave(2, 1).transpose(0, 1) for pool in cache)
        assert (out - ((query[:, None] @ keys.mT / 8**0.5).softmax(2) @ values)[:, 0]).abs().max() < 1e-4


@pytest.mark.parametrize("lengths", [[1] * 9, [600] + [1] * 14, [64, 64], [33] * 5])
def test_padding_never_doubles_the_delta_rules_work(lengths):
    assert layouts.chunks(ragged_batch(lengths), CPU, 4).tokens.numel() < 2 * sum(lengths)


@pytest.mark.parametrize("adapter", ["text", "multimodal", "absent", None])
def test_a_folded_layer_applies_only_the_adapter_that_is_asked_for(adapter):
    torch.manual_seed(0)
    parts, bias, x = [torch.randn(24, 10), torch.randn(8, 10)], torch.randn(32), torch.randn(5, 10)
    loras = {
        "text": [None, Lora(torch.randn(3, 10), torch.randn(8, 3))],
        "multimodal": [Lora(torch.randn(2, 10), torch.randn(24, 2)), Lora(torch.randn(4, 10), torch.randn(8, 4))],
    }
    own = loras.get(adapter, [None, None])
    merged = torch.cat([part + lora.up @ lora.down if lora else part for part, lora in zip(parts, own, strict=True)])
    torch.testing.assert_close(FoldedLinear(parts, bias, loras, CPU, torch.float32)(x, adapter), x @ merged.T + bias)


class Calls(TorchDispatchMode):
    """Counts PyTorch's operators that are not views, and notes each that moves data between the host and a device."""

    def __init__(self):
        super().__init__()
        self.counts, self.transfers = Counter(), []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.counts[op.overloadpacket.__name__] += not op.is_view
        if len({x.device for x in tree_leaves((args, result)) if isinstance(x, torch.Tensor) and x.dim()}) > 1:
            self.transfers.append(op)
        return result


def test_a_screenshot_with_eight_questions_takes_few_calls_and_no_wait(tmp_path):
    """The 0.8B's layers on PyTorch's meta device, which has no values that the host could wait for."""
    folder = write_checkpoint(tmp_path, num_hidden_layers=24, vision={"depth": 12})
    checkpoint = open_checkpoint(folder / "base", folder / "adapter")
    model = Model(checkpoint, ReferenceOps(torch.device("meta"), torch.bfloat16))
    branches = np.split(np.arange(380, 1380), np.cumsum([70, 70, 60, 500, 80, 70, 80]))
    leaves = [Run(len(rows), 1, NO_SLOT, np.r_[:380, rows], output=True) for rows in branches]
    batch = Batch((Run(78, NO_SLOT, 0, np.arange(78), False), Run(302, 0, 1, np.arange(380), False), *leaves))
    state, ids, before_layers = model.new_state(), np.zeros(1380, dtype=np.int64), []
    state.reserve(2, 1380)

    with Calls() as calls:
        list(model.vision.encode(torch.empty((1200, 768), device="meta"), (30, 40), "multimodal"))
        inputs = model.embed(ids, []), np.tile(ids, (3, 1)), batch, state, "multimodal"
        model.forward(*inputs, lambda _: before_layers.append(len(calls.transfers)))
    assert calls.counts.total() <= 5000
    assert calls.counts["linalg_solve_triangular"] == 18
    assert before_layers[0] == len(calls.transfers) > 0, "everything is uploaded before the first layer"
