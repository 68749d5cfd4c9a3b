"""The integer kernels: close to float32, and never overflowing."""

from types import SimpleNamespace

import pytest
import torch

import onelook
from onelook.ops.cpu import int8_avx2, int16, launch, rotation
from onelook.ops.cpu.backend import CpuOps
from onelook.ops.cpu.int8_avx2 import Avx2Matrix
from onelook.ops.cpu.int8_vnni import VnniMatrix
from onelook.ops.interface import KeyValues
from onelook.ops.reference import ReferenceOps
from support.forests import ROWS, ragged_batch

PLAIN = ReferenceOps(torch.device("cpu"), torch.float32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[VnniMatrix, Avx2Matrix])
def int8(request, monkeypatch):
    if request.param is Avx2Matrix and not Avx2Matrix.is_exact():
        pytest.skip("it needs AVX2 without AVX-512")
    if request.param is VnniMatrix and not VnniMatrix.is_exact():  # all but oneDNN's own product can still run
        exact = SimpleNamespace(qlinear_prepack=lambda weight, _: weight, qlinear_pointwise=exact_product)
        monkeypatch.setattr(torch.ops, "onednn", exact)
    return request.param


def exact_product(x, scale, zero, weight, scales, _zeros, _bias, _out_scale, _out_zero, dtype, *_):
    return ((x.double() - zero) @ weight.double().T * scale * scales).to(dtype)


def relative_errors(ours, expected):
    return (ours - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "inputs"), [(0, 64), (3, 64), (13, 192), (131, 768)])
def test_int16_is_closer_than_bfloat16_with_outliers(stored, tokens, inputs):
    parts, bias, x = (
        [torch.randn(n, inputs).to(stored) for n in (205, 1)],
        torch.randn(206),
        torch.randn(tokens, inputs),
    )
    x[:, 5] *= 1000
    x[:1] *= 1000
    x[1:2] = 0
    expected = x @ torch.cat(parts).float().T + bias
    errors = (CpuOps(torch.float32, in_int16=True).matrix(parts, bias)(x) - expected).norm(dim=1)
    assert (errors <= 4e-4 * expected.norm(dim=1)).all()


def test_int16_sums_do_not_overflow_when_every_product_has_one_sign():
    rows = torch.cat([torch.ones(8, 512), -torch.ones(8, 512), torch.eye(512)[:8]])
    torch.testing.assert_close(int16.Int16Matrix([rows], None)(rows), rows @ rows.T, atol=0, rtol=1e-3)


@pytest.mark.parametrize(("patches", "size"), [(4, 64), (300, 72), (529, 20)])
@pytest.mark.parametrize("values", ["random", "equal", "outliers", "zero"])
def test_int16_attention_is_closer_than_bfloat16(patches, size, values):
    """Equal keys and values give the largest sums that there can be."""
    qkv = torch.ones(patches, 3, 2, size) * {"equal": 3, "zero": 0}.get(values, torch.randn(patches, 3, 2, size))
    if values == "outliers":
        qkv[:, 2, :, 3] *= 1000
        qkv[0, :2] *= 5
    ours = CpuOps(torch.float32, in_int16=True).attend_all(*qkv.unbind(1)).flatten(1).T
    rough, exact = (PLAIN.attend_all(*x.unbind(1)).flatten(1).T for x in (qkv.bfloat16().float(), qkv))
    assert relative_errors(ours, exact).max() < max(1e-3, relative_errors(rough, exact).max() / 2)


def test_int16_attention_keeps_many_small_weights_beside_a_large_one():
    """Each of 2,000 keys weighs 1/50,000 of the first: less than one step of a weight that counted from it."""
    queries, keys, values = torch.zeros(3, 2001, 1, 16)
    queries[..., 0], keys[0, 0, 0], values[1:] = 4, torch.tensor(50_000).log(), 1
    ours = CpuOps(torch.float32, in_int16=True).attend_all(queries, keys, values)
    torch.testing.assert_close(ours, torch.full_like(ours, 2 / 52), atol=3e-3, rtol=0)


@pytest.mark.parametrize(("heads", "size"), [(8, 256), (6, 16), (2, 9)])
def test_int16_causal_attention(heads, size):
    batch = ragged_batch([3, 1, 2, 150, 1, 33, 64, 290])
    queries, cache = 3 * torch.randn(batch.starts[-1], heads, size), torch.randn(2, ROWS, 2, size)
    cache[:, sorted(set(range(ROWS)) - set(batch.contexts))] = torch.nan
    both = (ops.attend(queries, KeyValues(*cache), batch) for ops in (CpuOps(torch.float32, in_int16=True), PLAIN))
    assert relative_errors(*both).max() < 2e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("tokens", "inputs"), [(1, 64), (6, 96), (7, 192), (25, 2560)])
def test_int8_stays_close_when_a_channel_and_a_token_are_outliers(int8, dtype, tokens, inputs):
    if inputs % int8.INPUT_MULTIPLE:
        pytest.skip("this kernel is not given such a width")
    parts, x = [torch.randn(n, inputs).to(dtype) for n in (205, 24)], torch.randn(tokens, inputs).to(dtype)
    x[:, 5] *= 100
    x[0] *= 1000
    x[1:2] = parts[0][3] = 0
    matrix = int8(parts)
    assert relative_errors(matrix(x), x.float() @ torch.cat(parts).float().T).max() <= 0.02
    assert matrix(x[:0]).shape == (0, 229)


@pytest.mark.parametrize("kept", [1, 2, 3, 8, 32, 256])
def test_int8_sums_do_not_overflow_when_a_token_equals_a_row(int8, kept):
    """The rows are chosen as they are after the rotation: a few equal values, of one sign or of both."""
    hadamard = torch.ones(1, 1)
    while len(hadamard) < rotation.BLOCK:
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), hadamard)
    channels = torch.arange(256).view(4, 4, 16).permute(0, 2, 1).flatten()  # a word's four channels together
    rotated = torch.zeros(48, 256)
    rotated[:, channels[:kept]] = torch.cat([torch.ones(8, kept), -torch.ones(8, kept), torch.randn(32, kept).sign()])
    rows = rotated @ hadamard / 16
    torch.testing.assert_close(int8([rows])(rows), rows @ rows.T, atol=0.035 * kept, rtol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("channel", [0, 511])
def test_integers_do_not_hide_a_value_that_is_not_finite(int8, bad, channel):
    weight, x = torch.randn(2, 16, 512)
    weight[3, channel] = x[5, channel] = bad
    for matrix in int8([weight]), int16.Int16Matrix([weight], None):
        finite = matrix(x).isfinite()
        assert not finite[5].any()
        assert not finite[:, 3].any()
        assert finite.sum() == 15 * 15


def test_rounding_cannot_take_a_half_group_past_16_bits():
    assert (int8_avx2.NORM + 32**0.5 / 2) ** 2 < 2**15


def test_int8_is_refused_where_no_kernel_is_right(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(int8_avx2, "has", lambda feature: False)
    with pytest.raises(onelook.SetupError, match="int8 would be wrong here"):
        onelook.load("demo", dtype="int8")


@pytest.mark.parametrize("threads", [1, 3, 40])
def test_any_number_of_threads_gives_the_same_bits(int8, threads, monkeypatch):
    """Threads race for their shares. These are the kernels' logical threads, so they can outnumber the cores."""
    parts, x, qkv = [torch.randn(1000, 256)], torch.randn(50, 256), torch.randn(3, 600, 2, 16)

    def run():
        ops = CpuOps(torch.float32, in_int16=True)
        return ops.matrix(parts)(x), int8(parts)(x), ops.attend_all(*qkv)

    expected = run()
    monkeypatch.setattr(launch.numba, "get_num_threads", lambda: threads)
    assert all(map(torch.equal, run(), expected))


def test_sensitive_weights_are_not_quantized(int8):
    ops, parts = CpuOps(torch.float32, int8=int8), [torch.randn(8, 64)]
    assert isinstance(ops.matrix(parts), int8)
    assert not isinstance(ops.matrix(parts, sensitive=True), int8)
    assert not isinstance(ops.matrix([torch.randn(8, 48)]), int8)
