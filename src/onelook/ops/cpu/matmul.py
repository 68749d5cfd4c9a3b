"""The kernels of an integer matrix product: quantizing the tokens, packing the weights, and the loops around a tile.

Tokens are the left operand and weights the right. The depth is cut into blocks of `BLOCK_WORDS`, each with its own
scales. A token's result is the same sequence of operations wherever it stands, and whichever thread computes it.
"""

from numba import prange

from onelook.ops.cpu.elements import FLOAT32
from onelook.ops.cpu.elementwise import add_norm_row, copy_row, gelu_row, swiglu_row
from onelook.ops.cpu.hardware import LANES
from onelook.ops.cpu.launch import Array, Pointer, inlined, kernel, routine
from onelook.ops.cpu.quantize import INT16_LENGTH, pack_panel
from onelook.ops.cpu.simd import LINE, ahead, get, put, row
from onelook.ops.cpu.tile import FLOAT32_TILE, ROWS, Panel, Tile, multiply
from onelook.ops.cpu.transpose import SIDE, transpose
from onelook.ops.cpu.work_queue import next_task

BLOCK_WORDS = 256
"""A block of one weight panel stays in the first-level cache while many tokens go by."""
TILES_AT_A_TIME = 12
"""These tiles of tokens stay in the second-level cache while many panels go by."""
PANELS_A_THREAD = 48
"""These panels stay in the last-level cache while all tokens go by."""
PANELS_A_TASK = 4
"""Neighbouring panels write neighbouring memory, over which two cores would otherwise contend."""
STREAMED_BYTES = 8 << 20
"""A larger result would leave the cache before it is read."""
PLAIN, ADD_NORM, SWIGLU, GELU = range(4)
"""What `quantize_tokens` can compute on the way, so that its result is never stored in floats."""
_TILES_THAT_FETCH_A_BLOCK = 6
"""It takes this many tiles that prefetch one line a turn to cover the next block."""
LORA_DEPTH = 256
_LORA_TILE = Tile(FLOAT32, lanes=LINE)


@kernel
def column_squares(weight: Array, out: Array) -> None:
    """Sum the squares of each column, over as many equal shares of the rows as `out` has rows. It starts as zeros."""
    for share in prange(len(out)):
        total = row(out, (share,))
        for index in range(share * len(weight) // len(out), (share + 1) * len(weight) // len(out)):
            values = row(weight, (index,))
            for i in range(weight.shape[1]):
                put(total, i, get(total, i) + get(values, i) * get(values, i))


@kernel
def pack_weights(tile: Tile, weight: Array, factors: Array, queue: Array, scratch: Array, out: Array) -> None:
    """Fill `out`, which is `[panels, blocks, panel]`."""
    for thread in prange(len(scratch)):
        while True:
            panel = next_task(queue)
            if panel >= len(out):
                break
            rows, stride = row(weight, (panel * LANES,)), weight.strides[0] // weight.itemsize
            count, memory = len(weight) - panel * LANES, row(scratch, (thread,))
            _pack_blocks(tile.right, rows, stride, count, factors, memory, row(out, (panel, 0)), out.shape[2])


@routine
def _pack_blocks(
    panel: Panel,
    rows: Pointer,
    stride: int,
    count: int,
    factors: Array,
    scratch: Pointer,
    out: Pointer,
    out_stride: int,
) -> None:
    block = BLOCK_WORDS * panel.element.per_word
    for start in range(0, len(factors), block):
        size, own = min(block, len(factors) - start), ahead(row(factors, ()), start)
        target = ahead(out, start // block * out_stride)
        pack_panel(panel, ahead(rows, start), stride, count, size, own, INT16_LENGTH, scratch, target)


@kernel
def quantize_tokens(
    tile: Tile,
    step: int,
    x: Array,
    update: Array,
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

    While the rows are at hand in float32, they are also multiplied by the LoRA's `[panels, inputs, LINE]`, which gives
    `low_rank`: a float32 panel for each tile.
    """
    inputs = len(factors)
    stride = -(-inputs // LINE) * LINE + LINE
    for thread in prange(len(scratch)):
        rows = row(scratch, (thread,))
        memory = ahead(rows, SIDE * stride)
        while True:
            index = next_task(queue)
            if index >= out.shape[1]:
                break
            count = min(ROWS, len(x) - index * ROWS)
            for r in range(count):
                token, own = index * ROWS + r, ahead(rows, r * stride)
                if step == ADD_NORM:
                    add_norm_row(row(x, (token,)), row(update, (token,)), True, scale, bias, eps, own)
                elif step == SWIGLU:
                    swiglu_row(row(x, (token,)), inputs, own)
                elif step == GELU:
                    gelu_row(row(x, (token,)), inputs, own)
                else:
                    copy_row(row(x, (token,)), inputs, own)
            _pack_blocks(tile.left, rows, stride, count, factors, memory, row(out, (0, index)), out.strides[0] // 4)
            if len(lora_down):
                _lora_down(rows, stride, lora_down, memory, row(low_rank, (index,)))


@routine
def _lora_down(rows: Pointer, stride: int, down: Array, scratch: Pointer, out: Pointer) -> None:
    panels, inputs, _ = down.shape
    rank, sums = panels * LINE, ahead(scratch, (LORA_DEPTH + 1) * SIDE)
    for i in range(SIDE * rank):
        put(sums, i, 0)
    for start in range(0, inputs, LORA_DEPTH):
        depth = min(LORA_DEPTH, inputs - start)
        transpose(ahead(rows, start), stride, SIDE, depth, scratch, ROWS)
        for panel in range(panels):
            own = ahead(sums, panel * LINE)
            multiply(_LORA_TILE, scratch, row(down, (panel, start)), depth, own, rank, own, rank, own)
    transpose(sums, rank, ROWS, rank, out, ROWS)


@kernel
def matmul(
    tile: Tile,
    tokens: Array,
    weights: Array,
    words: int,
    bias: Array,
    low_rank: Array,
    lora_up: Array,
    count: int,
    queue: Array,
    scratch: Array,
    out: Array,
) -> None:
    """`out = bias + low_rank @ lora_up + tokens @ weights`, for `count` tokens with a depth of `words`.

    `out` has rows for whole tiles. A piece of work is one panel of weights and one share of the tokens, and a task is a
    few pieces in a row. A thread looks one piece ahead, so as to prefetch its panel.
    """
    tiles, panels, threads = tokens.shape[1], len(weights), len(scratch)
    shares = max(-(-tiles // TILES_AT_A_TIME), min(tiles // 4, -(-4 * threads // panels)))
    pieces = max(1, min(PANELS_A_TASK, panels * shares // (16 * threads)))
    aligned = (out.ctypes.data % (4 * LINE)) + out.strides[0] % (4 * LINE) == 0
    streams = aligned and len(out) * out.strides[0] > STREAMED_BYTES
    for thread in prange(threads):
        piece = next_task(queue) * pieces
        while piece < panels * shares:
            following = piece + 1 if (piece + 1) % pieces else next_task(queue) * pieces
            panel, share = _place(piece, panels, shares, threads)
            next_panel, _ = _place(min(following, panels * shares - 1), panels, shares, threads)
            first, end = share * tiles // shares, (share + 1) * tiles // shares
            upcoming, totals = row(weights, (next_panel, 0)), row(scratch, (thread,))
            operands = tokens, weights, words, bias, low_rank, lora_up
            _panel_product(tile, *operands, panel, first, end, count, upcoming, totals, streams, out)
            piece = following


@inlined
def _place(piece: int, panels: int, shares: int, threads: int) -> tuple[int, int]:
    """A piece's panel and share. Every share meets one group of panels before the next group is touched."""
    group = PANELS_A_THREAD * threads
    first = piece // (group * shares) * group
    share, offset = divmod(piece - first * shares, min(group, panels - first))
    return first + offset, share


@routine
def _panel_product(
    tile: Tile,
    tokens: Array,
    weights: Array,
    words: int,
    bias: Array,
    low_rank: Array,
    lora_up: Array,
    panel: int,
    first: int,
    end: int,
    count: int,
    next_weights: Pointer,
    totals: Pointer,
    streams: bool,
    out: Array,
) -> None:
    blocks, block_size, rank = weights.shape[1], weights.shape[2], lora_up.shape[1]
    columns, biases = min(LANES, out.shape[1] - panel * LANES), ahead(row(bias, ()), panel * LANES)
    whole_end = end - (count - (end - 1) * ROWS <= ROWS // 2)
    prefetch_share = -(-block_size // (max(1, whole_end - first) * LINE)) * LINE
    for block in range(blocks):
        right, depth = row(weights, (panel, block)), min(BLOCK_WORDS, words - block * BLOCK_WORDS)
        upcoming = ahead(right, block_size) if block < blocks - 1 else next_weights
        for index in range(first, end):
            source = target = ahead(totals, (index - first) * ROWS * LANES)
            source_stride = target_stride = LANES
            if block == 0 and rank:
                left, up = row(low_rank, (index,)), row(lora_up, (panel, 0))
                multiply(FLOAT32_TILE, left, up, rank, biases, 0, source, LANES, up)
            elif block == 0:
                source, source_stride = biases, 0
            writes_out = block == blocks - 1 and columns == LANES
            if writes_out:
                target, target_stride = ahead(row(out, (index * ROWS,)), panel * LANES), out.strides[0] // 4
            left, share = row(tokens, (block, index)), ahead(upcoming, (index - first) * prefetch_share)
            if index >= whole_end:
                multiply(tile.short, left, right, depth, source, source_stride, target, target_stride, upcoming)
            elif index == first and end - first < _TILES_THAT_FETCH_A_BLOCK:
                multiply(tile.fetching_all, left, right, depth, source, source_stride, target, target_stride, upcoming)
            elif writes_out and streams:
                multiply(tile.streaming, left, right, depth, source, source_stride, target, target_stride, share)
            else:
                multiply(tile.prefetching, left, right, depth, source, source_stride, target, target_stride, share)
    if columns < LANES:
        for token in range(first * ROWS, min(end * ROWS, count)):
            own = ahead(totals, (token - first * ROWS) * LANES)
            copy_row(own, columns, ahead(row(out, (token,)), panel * LANES))
