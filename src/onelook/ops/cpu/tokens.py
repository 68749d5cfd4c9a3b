"""Makes the left operand of an integer product: the tokens' quantized panels, and their first product with a LoRA.

The work goes a block of channels at a time, which stays in the first-level cache from the norm or gate that makes it to
its panel.
"""

from numba import prange

from onelook.ops.cpu.elements import FLOAT32, Element
from onelook.ops.cpu.elementwise import add_and_measure, copy_row, gelu_row, norm_row, swiglu_row
from onelook.ops.cpu.launch import Array, Pointer, kernel, routine
from onelook.ops.cpu.quantize import INT16_LENGTH, finish_panel, quantize_row, scratch_for, skip_row
from onelook.ops.cpu.simd import LINE, ahead, get, prefetch_far, put, row
from onelook.ops.cpu.tile import ROWS, Tile, multiply
from onelook.ops.cpu.transpose import SIDE, transpose
from onelook.ops.cpu.work_queue import next_task

PLAIN, ADD_NORM, SWIGLU, GELU = range(4)
"""What `quantize_tokens` can compute on the way, so that its result is never stored in floats."""
_STRIDE = 4 * Element.block + LINE
"""The distance between a block's rows. The extra line keeps them from competing for the same sets of the cache."""
_LORA_TILE = Tile(FLOAT32, lanes=LINE, left_stride=_STRIDE)


def scratch_size(tile: Tile, rank: int) -> int:
    """How many floats a thread of `quantize_tokens` needs."""
    return ROWS * _STRIDE + SIDE * rank + 2 * LINE + scratch_for(tile.left, tile.element.block * tile.element.per_word)


@kernel
def quantize_tokens(
    tile: Tile,
    step: int,
    x: Array,
    other: Array,
    scale: Array,
    bias: Array,
    eps: float,
    factors: Array,
    lora_down: Array,
    queue: Array,
    scratch: Array,
    out: Array,
    low_rank: Array,
) -> None:
    """Apply `step` to each row of `x`, and fill `out`, which is `[blocks, tiles, panel]`.

    `other` is the update for `ADD_NORM`, the values that `x` gates for `SWIGLU`, and otherwise empty. While the rows
    are at hand in float32, they are also multiplied by the LoRA's `[panels, inputs, LINE]`, which gives `low_rank`: a
    float32 panel for each tile.
    """
    for thread in prange(len(scratch)):
        while True:
            index = next_task(queue)
            if index >= out.shape[1]:
                break
            following, memory = index + len(scratch), row(scratch, (thread,))
            _task(tile, step, x, other, scale, bias, eps, factors, lora_down, index, following, memory, out, low_rank)


@routine
def _task(
    tile: Tile,
    step: int,
    x: Array,
    other: Array,
    scale: Array,
    bias: Array,
    eps: float,
    factors: Array,
    lora_down: Array,
    index: int,
    following: int,
    memory: Pointer,
    out: Array,
    low_rank: Array,
) -> None:
    """One tile of tokens. `following` is the tile that this thread is likely to take next."""
    channels, rank, first = tile.element.block * tile.element.per_word, len(lora_down) * LINE, index * ROWS
    count, share = min(ROWS, len(x) - first), -(-out.shape[2] // ROWS)
    rows, sums = memory, ahead(memory, ROWS * _STRIDE)
    means = ahead(sums, SIDE * rank)
    inverse_norms, quantizing = ahead(means, LINE), ahead(means, 2 * LINE)
    for i in range(SIDE * rank):
        put(sums, i, 0)
    if rank:  # The LoRA's tile multiplies the spare rows too, where old bits could be slow subnormals.
        for i in range(count * _STRIDE, ROWS * _STRIDE):
            put(rows, i, 0)
    if step == ADD_NORM:
        for r in range(count):
            mean, inverse_norm = add_and_measure(x, other, first + r, len(bias) > 0, eps)
            put(means, r, mean)
            put(inverse_norms, r, inverse_norm)

    for block in range(len(out)):
        start, panel = block * channels, row(out, (block, index))
        size, own_factors = min(channels, len(factors) - start), ahead(row(factors, ()), start)
        # How far on the next block lies, which a gate fetches meanwhile.
        later = channels if block + 1 < len(out) else (following - index) * ROWS * x.strides[0] // 4 - start
        for r in range(count):
            source, own = ahead(row(x, (first + r,)), start), ahead(rows, r * _STRIDE)
            if step == ADD_NORM:
                norm_row(source, start, size, get(means, r), get(inverse_norms, r), scale, bias, own)
            elif step == SWIGLU:
                swiglu_row(source, ahead(row(other, (first + r,)), start), size, own, later)
            elif step == GELU:
                gelu_row(source, size, own, later)
            else:
                copy_row(source, size, own)
            for i in range(r * share, (r + 1) * share, LINE):  # The panel will be written in one burst.
                prefetch_far(panel, i)
            quantize_row(tile.left, r, own, size, own_factors, INT16_LENGTH, quantizing)
        for r in range(count, ROWS):
            skip_row(tile.left, r, size, quantizing)
        finish_panel(tile.left, size, quantizing, panel)
        for part in range(len(lora_down)):
            own = ahead(sums, part * LINE)
            multiply(_LORA_TILE, rows, row(lora_down, (part, start)), size, own, rank, own, rank, own)
    transpose(sums, rank, ROWS, rank, row(low_rank, (index,)), ROWS)
