"""Attention in int16, on what trained models give it."""

import pytest
import torch

from onelook.ops.cpu import launch
from onelook.ops.cpu.backend import CpuOps
from onelook.ops.interface import KeyValues
from onelook.ops.reference import ReferenceOps
from support.forests import ROWS, chain, ragged_batch

PLAIN = ReferenceOps(torch.device("cpu"), torch.float32)


@pytest.fixture
def ops():
    torch.manual_seed(0)
    return CpuOps("int16")


@pytest.fixture(params=["vision", "decoder"])
def attend(request):
    if request.param == "vision":
        return lambda ops, *qkv: ops.attend_all(*qkv)
    return lambda ops, queries, *cache: ops.attend(queries, KeyValues(*cache), chain([len(queries)]))


def relative_errors(ours, expected):
    return (ours - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-9)


def errors_beside_bfloat16(ops, attend, qkv, by_channel=False):
    """The largest error of any query's result or, for when one channel dwarfs the rest, of any channel."""
    exact, ours = attend(PLAIN, *qkv), attend(ops, *qkv)
    rough = attend(PLAIN, *(x.bfloat16().float() for x in qkv)).bfloat16()
    if by_channel:
        exact, ours, rough = (x.flatten(1).T for x in (exact, ours, rough))
    return [relative_errors(x, exact).max() for x in (ours, rough)]


@pytest.mark.parametrize(("tokens", "size"), [(4, 64), (300, 72), (529, 20), (200, 256)])
@pytest.mark.parametrize("values", ["random", "equal", "zero"])
def test_it_is_closer_than_bfloat16(ops, attend, tokens, size, values):
    """Equal keys and values give the largest sums that there can be."""
    qkv = torch.ones(3, tokens, 2, size) * {"equal": 3, "zero": 0}.get(values, torch.randn(3, tokens, 2, size))
    ours, rough = errors_beside_bfloat16(ops, attend, qkv)
    assert ours < max(5e-4, rough / 2)


@pytest.mark.parametrize("large", ["queries", "keys", "values"])
def test_a_channel_that_is_3000_times_the_others(ops, attend, large):
    queries, keys, values = torch.randn(3, 500, 2, 64)
    factor = {"queries": 3000, "keys": 1 / 3000}.get(large, 1)
    queries[..., 3] *= factor
    keys[..., 3] /= factor
    values[..., 3] *= 3000 if large == "values" else 1
    ours, rough = errors_beside_bfloat16(ops, attend, (queries, keys, values), by_channel=True)
    assert ours < rough / 2


@pytest.mark.parametrize("nats", [7, 9, 12])
@pytest.mark.parametrize("value", [0, 0.01, 1])
@pytest.mark.parametrize("sinks", [[0], [0, 5, 130]])
def test_attention_sinks(ops, attend, nats, value, sinks):
    queries, keys, values = torch.randn(3, 300, 2, 64)
    queries[..., 0], keys[..., 0] = 8, 0
    keys[sinks] = 0
    keys[sinks, :, 0], values[sinks] = nats, values[sinks] * value
    ours, rough = errors_beside_bfloat16(ops, attend, (queries, keys, values))
    assert ours < rough


@pytest.mark.parametrize(("heads", "size"), [(8, 256), (6, 16), (2, 9)])
@pytest.mark.parametrize("final", [False, True])
def test_a_forest_of_runs(ops, heads, size, final):
    batch = ragged_batch([3, 1, 2, 150, 1, 33, 64, 290])
    batch = batch.final if final else batch
    queries, cache = 3 * torch.randn(batch.starts[-1], heads, size), torch.randn(2, ROWS, 2, size)
    cache[:, sorted(set(range(ROWS)) - set(batch.contexts))] = torch.nan
    ours, rough = errors_beside_bfloat16(ops, lambda x, q, *kv: x.attend(q, KeyValues(*kv), batch), (queries, *cache))
    assert ours < rough / 2


@pytest.mark.parametrize("threads", [1, 64])
def test_neither_the_cuts_of_a_prompt_nor_the_threads_change_a_bit(ops, threads, monkeypatch):
    queries, cache = 3 * torch.randn(400, 4, 32), KeyValues(*torch.randn(2, 400, 2, 32))
    whole = ops.attend(queries, cache, chain([400]))
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert launch.thread_count() == threads
    assert torch.equal(ops.attend(queries, cache, chain([1, 94, 1, 1, 110, 193])), whole)


@pytest.mark.parametrize("spoilt", [0, 1, 2], ids=["queries", "keys", "values"])
def test_a_channel_that_is_not_finite_is_not_hidden(ops, attend, spoilt):
    qkv = torch.randn(3, 200, 1, 32)
    qkv[spoilt, :, :, 5] = torch.nan
    assert not attend(ops, *qkv).isfinite().all(dim=2).any()
