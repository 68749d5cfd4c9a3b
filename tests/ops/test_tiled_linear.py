"""The integer linear layers: exact sums, close to float32, and never overflowing."""

import numpy as np
import pytest
import torch

from onelook.ops.cpu import buffers, hadamard, launch, quantize, tiled_linear
from onelook.ops.cpu.backend import CpuOps
from onelook.ops.cpu.elements import INT8_ELEMENTS, INT8_PORTABLE, INT16_PORTABLE
from onelook.ops.cpu.onednn_int8 import OneDnnInt8Linear
from onelook.ops.cpu.tile import INT8_TILE, INT16_TILE, ROWS, Tile
from onelook.ops.cpu.tiled_linear import TiledLinear
from onelook.ops.interface import Lora, Norm
from onelook.ops.reference import ReferenceOps

PLAIN = ReferenceOps(torch.device("cpu"), torch.float32)
TILES = pytest.mark.parametrize("tile", [INT16_TILE, INT8_TILE], ids=["int16", "int8"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[*(element for element in INT8_ELEMENTS if element != INT8_PORTABLE), None], ids=str)
def int8(request):
    """Makes each kind of int8 layer that has instructions on this CPU."""
    if request.param:
        return lambda parts: layer(Tile(request.param), parts)
    if not OneDnnInt8Linear.is_exact():
        pytest.skip("oneDNN's int8 sums saturate on this CPU")
    return lambda parts: OneDnnInt8Linear(torch.float32, parts, None, {})


def layer(tile, parts, bias=None, loras=None):
    return TiledLinear(tile, [part.bfloat16() for part in parts], bias, loras or {})


def weights(outputs, inputs):
    return torch.randn(outputs, inputs).bfloat16().float()


def relative_errors(ours, expected):
    return (ours - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)


@pytest.mark.parametrize(("tokens", "inputs"), [(1, 64), (4, 99), (13, 192), (300, 1100)])
def test_int16_with_a_bias_and_a_lora(tokens, inputs):
    parts, bias, x = [weights(n, inputs) for n in (205, 1, 64)], torch.randn(270), torch.randn(tokens, inputs)
    loras = {
        "text": [
            Lora(torch.randn(r, inputs), torch.randn(n, r)) if r else None for r, n in [(5, 205), (0, 1), (16, 64)]
        ]
    }
    x[:, 5] *= 1000
    x[:1] *= 1000
    x[1:2] = 0
    ours, plain = layer(INT16_TILE, parts, bias, loras), PLAIN.linear(parts, bias, loras)
    for adapter in "text", "multimodal", None:
        assert relative_errors(ours(x, adapter), plain(x, adapter)).max() < 9e-4
    assert ours(x[:0], "text").shape == (0, 270)


@pytest.mark.parametrize("stored", [torch.float32, torch.float16])
def test_weights_may_be_stored_in_other_precisions(stored):
    weight, x = torch.randn(40, 64).to(stored), torch.randn(9, 64)
    assert relative_errors(TiledLinear(INT16_TILE, [weight], None, {})(x), x @ weight.float().T).max() < 5e-4


@pytest.mark.parametrize("case", ["in every token", "in one token", "beside one large weight"])
def test_a_huge_channel_with_small_weights_behind_it_costs_less_than_in_bfloat16(case):
    weight, x = weights(2048, 512), torch.randn(40, 512)
    x[: 1 if case == "in one token" else None, [7, 300]] *= 3000
    weight[:, [7, 300]] /= 4096
    if case == "beside one large weight":
        weight[0, 7] = 1
    expected = (x @ weight.T)[:, 1:]
    in_bfloat16 = relative_errors((x.bfloat16().float() @ weight.T).bfloat16()[:, 1:], expected).mean()
    assert relative_errors(layer(INT16_TILE, [weight])(x)[:, 1:], expected).mean() < in_bfloat16


def test_winograd_and_direct_steps_give_the_same_bits():
    """The rows of one sign give the largest sums that there can be, and the lone values the largest words."""
    lone = torch.eye(800) + weights(800, 800) / 1024  # Beside exact zeros, a sum that overflowed would go unnoticed.
    rows = torch.cat([torch.ones(8, 800), -torch.ones(8, 800), lone, -lone, weights(30, 800)]).bfloat16().float()
    other = Tile(INT16_PORTABLE, "DD" if "W" in INT16_TILE.steps else "DW")
    ours, expected = layer(INT16_TILE, [rows])(rows), rows @ rows.T
    assert torch.equal(ours, layer(other, [rows])(rows))
    assert relative_errors(ours, expected).max() < 2e-3


def test_portable_int8_gives_the_same_bits_as_the_instruction():
    if INT8_TILE.element.group or INT8_TILE.element == INT8_PORTABLE:
        pytest.skip("this CPU has no int8 instruction with 32-bit sums")
    weight, x = weights(70, 1200), torch.randn(21, 1200)
    ours, portable = (layer(tile, [weight])(x) for tile in (INT8_TILE, Tile(INT8_PORTABLE)))
    # Adding the offset before rounding can move a value that lies within a float's error of a tie.
    assert (ours == portable).all(dim=0).float().mean() > 0.9
    assert relative_errors(ours, portable).max() < 1e-3


@TILES
def test_a_token_does_not_depend_on_its_neighbours(tile):
    lora = Lora(torch.randn(16, 600), torch.randn(100, 16))
    linear, x = layer(tile, [weights(100, 600)], None, {"text": [lora]}), torch.randn(300, 600)
    together = linear(x, "text")
    for tokens in slice(0, 1), slice(5, 8), slice(131, 150), slice(299, 300):
        assert torch.equal(linear(x[tokens], "text"), together[tokens])


@pytest.mark.parametrize("matvec", [False, True])
@pytest.mark.parametrize("tile", [Tile(INT16_TILE.element, "DW"), INT8_TILE], ids=["int16", "int8"])
def test_either_loop_gives_one_token_the_bits_that_it_has_among_others(tile, matvec, monkeypatch):
    """The parts end inside panels and inside a wide tile, and the last block of the depth is short."""
    monkeypatch.setattr(tiled_linear, "PREFERS_MATVEC", matvec)
    sizes, x = {205: 5, 1: 0, 70: 16}, torch.randn(9, 1100)
    loras = [Lora(torch.randn(rank, 1100), torch.randn(size, rank)) if rank else None for size, rank in sizes.items()]
    linear = layer(tile, [weights(size, 1100) for size in sizes], torch.randn(276), {"text": loras})
    for adapter in "text", None, "text":
        assert torch.equal(linear(x[3:4], adapter), linear(x, adapter)[3:4])
        linear.pack()


@TILES
def test_what_was_in_the_scratch_memory_reaches_no_row(tile, monkeypatch):
    """Not even the spare rows of the last tile, where subnormals would slow some CPUs down."""
    lora = Lora(torch.randn(16, 1100), torch.randn(64, 16))
    linear, x = layer(tile, [weights(64, 1100)], None, {"text": [lora]}), torch.randn(ROWS - 1, 1100)
    linear.pack()
    launch.workspace(1 << 17).fill(np.nan)
    made = []
    monkeypatch.setattr(buffers, "array", lambda *shape: made.append(np.zeros(shape, np.float32)) or made[-1])
    linear(x, "text")
    assert np.isfinite(made[0]).all()
    assert made[0].shape == (ROWS, 64)


def test_packing_changes_no_result(monkeypatch):
    monkeypatch.setattr(tiled_linear, "UNPACKED_BYTES", 40_000)
    parts = [weights(n, 300) for n in (333, 70)]
    loras = [Lora(torch.randn(8, 300), torch.randn(n, 8)) for n in (333, 70)]
    linear, x = layer(INT16_TILE, parts, torch.randn(403), {"text": loras}), torch.randn(20, 300)
    before = linear(x, "text")
    linear.pack()
    assert not linear.stored
    assert torch.equal(linear(x, "text"), before)


@pytest.mark.parametrize("sizes", [(2048, 64), (2047, 65), (2048, 65)])
def test_results_that_bypass_the_cache_are_the_same(sizes):
    """Such stores fault on an address that is not aligned, as a part's are after an odd number of columns."""
    linear, x = layer(INT16_TILE, [weights(size, 32) for size in sizes]), torch.randn(1100, 32)
    assert torch.equal(linear(x), torch.cat([linear(half) for half in x.chunk(2)]))


@TILES
@pytest.mark.parametrize("threads", [1, 3, 64])
def test_any_number_of_threads_gives_the_same_bits(tile, threads, monkeypatch):
    """Threads race for their tasks. These are the kernels' logical threads, so they can outnumber the cores."""
    parts, x = [weights(1500, 256)], torch.randn(200, 256)
    expected = layer(tile, parts)(x)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert launch.thread_count() == threads
    assert torch.equal(layer(tile, parts)(x), expected)


@pytest.mark.parametrize("layer_norm", [False, True])
def test_fused_ops_equal_the_pairs_that_they_stand_for(layer_norm):
    ops, parts = CpuOps("int16"), [weights(50, 1100)]
    loras = {"text": [Lora(torch.randn(3, 1100), torch.randn(50, 3))]}
    norm = Norm(torch.randn(1100), torch.randn(1100) if layer_norm else None, 0.1)
    residual, update, wide = torch.randn(11, 1100), torch.randn(11, 1100), torch.randn(11, 2200)

    def results(ops, linear):
        own = residual.clone()
        normed = ops.norm_linear(own, update, norm, linear, "text")
        return normed, own, ops.swiglu_linear(wide, linear, "text"), ops.gelu_linear(update, linear, "text")

    ours, plain = results(ops, layer(INT16_TILE, parts, None, loras)), results(PLAIN, PLAIN.linear(parts, None, loras))
    assert all(relative_errors(*pair).max() < 9e-4 for pair in zip(ours, plain, strict=True))


@pytest.mark.parametrize(("tokens", "inputs"), [(1, 64), (6, 96), (7, 192), (25, 2560)])
def test_int8_stays_close_when_a_channel_and_a_token_are_outliers(int8, tokens, inputs):
    parts, x = [weights(n, inputs) for n in (205, 24)], torch.randn(tokens, inputs)
    x[:, 5] *= 100
    x[0] *= 1000
    x[1:2] = parts[0][3] = 0
    linear = int8(parts)
    assert relative_errors(linear(x), x @ torch.cat(parts).T).max() <= 0.02
    assert linear(x[:0]).shape == (0, 229)


@pytest.mark.parametrize("kept", [1, 2, 3, 8, 32, 256])
def test_int8_sums_do_not_overflow_when_a_token_equals_a_row(int8, kept):
    """The rows are chosen as they are after the transform: a few equal values, of one sign or of both."""
    transform = torch.ones(1, 1)
    while len(transform) < hadamard.BLOCK:
        transform = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), transform)
    channels = torch.arange(256).view(4, 4, 16).permute(0, 2, 1).flatten()  # Each word's four channels are together.
    rotated = torch.zeros(48, 256)
    rotated[:, channels[:kept]] = torch.cat([torch.ones(8, kept), -torch.ones(8, kept), torch.randn(32, kept).sign()])
    rows = (rotated @ transform / 16).bfloat16().float()
    # More rows give all columns one length, so that equalizing them leaves the chosen rows as they are.
    squares = rows.square().sum(0)
    weight = torch.cat([rows, (squares.max() + 1 - squares).sqrt()[None]])
    torch.testing.assert_close(int8([weight])(rows)[:, :48], rows @ rows.T, atol=0.035 * kept, rtol=0)


def test_rounding_cannot_take_a_group_past_16_bits():
    assert (quantize.GROUP_LENGTH + np.sqrt(32) / 2) ** 2 < 2**15


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("channel", [0, 511])
def test_integers_do_not_hide_a_value_that_is_not_finite(int8, bad, channel):
    good, x = weights(16, 512), torch.randn(16, 512)
    spoilt = good.clone()
    spoilt[3, channel] = x[5, channel] = bad
    for make in int8, lambda parts: layer(INT16_TILE, parts):
        assert make([good])(x).isfinite().sum(dim=1).tolist() == [16] * 5 + [0] + [16] * 10
        assert not make([spoilt])(x).isfinite()[:, 3].any()


def test_sensitive_weights_keep_16_bits():
    ops, weight, x = CpuOps("int8"), weights(64, 256).bfloat16(), torch.randn(20, 256).bfloat16()
    errors = (
        relative_errors(ops.linear([weight], sensitive=sensitive)(x.to(ops.dtype)), x.float() @ weight.float().T).mean()
        for sensitive in (True, False)
    )
    assert next(errors) < 0.003 < next(errors)
