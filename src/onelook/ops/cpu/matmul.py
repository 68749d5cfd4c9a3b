"""The kernels of an integer matrix product: quantizing the tokens, packing the weights, and the loops around a tile.

Tokens are the left operand and weights the right. The depth is cut into blocks, each with its own scales. A token's
result is the same sequence of operations wherever it stands, and whichever thread computes it.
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
from onelook.ops.cpu.work_queue import next_task, next_tasks

TILES_AT_A_TIME, PANELS_AT_A_TIME = 24, 8
"""A block of these tiles of tokens stays in the second-level cache while these panels go by, and so do their sums."""
PANELS_A_THREAD = 48
"""These panels stay in the last-level cache while all tokens go by."""
STREAMED_BYTES = 8 << 20
"""A larger result would leave the cache before it is read."""
PLAIN, ADD_NORM, SWIGLU, GELU = range(4)
"""What `quantize_tokens` can compute on the way, so that its result is never stored in floats."""
_TILES_THAT_FETCH_A_BLOCK = 6
"""An ordinary tile prefetches about a sixth of the next block of weights. With fewer tiles, the first fetches all."""
LORA_DEPTH = 256
"""How many channels of a tile of tokens are transposed at a time for the LoRA's first product."""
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
    block = panel.element.block * panel.element.per_word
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

    `out` has rows for whole tiles. A task is one panel of weights and one share of the tokens. A thread takes a few
    tasks at once, and takes the next ones early, so as to prefetch their first panel.
    """
    tiles, panels, threads = tokens.shape[1], len(weights), len(scratch)
    shares = max(-(-tiles // TILES_AT_A_TIME), min(tiles // 4, -(-4 * threads // panels)))
    aligned = (out.ctypes.data % (4 * LINE)) + out.strides[0] % (4 * LINE) == 0
    streams, tasks = aligned and len(out) * out.strides[0] > STREAMED_BYTES, panels * shares
    for thread in prange(threads):
        task, end = next_tasks(queue, tasks, PANELS_AT_A_TIME, threads)
        while task < end:
            panel, group_end, share = _place(task, panels, shares, threads)
            own_panels = panel, min(group_end, panel + end - task)
            own_tiles = share * tiles // shares, (share + 1) * tiles // shares
            task += own_panels[1] - panel
            if task == end:
                task, end = next_tasks(queue, tasks, PANELS_AT_A_TIME, threads)
            upcoming = row(weights, (_place(min(task, tasks - 1), panels, shares, threads)[0], 0))
            operands, totals = (tokens, weights, words, bias, low_rank, lora_up), row(scratch, (thread,))
            _product(tile, *operands, own_panels, own_tiles, count, upcoming, totals, streams, out)


@inlined
def _place(task: int, panels: int, shares: int, threads: int) -> tuple[int, int, int]:
    """A task's panel, the end of that panel's group, and its share of the tokens.

    Tasks are ordered by group of panels, then by share, then by panel, so a group is read from memory only once.
    """
    group = PANELS_A_THREAD * threads
    first = task // (group * shares) * group
    end = min(first + group, panels)
    share, offset = divmod(task - first * shares, end - first)
    return first + offset, end, share


@routine
def _product(
    tile: Tile,
    tokens: Array,
    weights: Array,
    words: int,
    bias: Array,
    low_rank: Array,
    lora_up: Array,
    panels: tuple[int, int],
    tiles: tuple[int, int],
    count: int,
    next_weights: Pointer,
    scratch: Pointer,
    streams: bool,
    out: Array,
) -> None:
    """The results of a range of panels and a range of tiles. They are summed in `scratch` until the last block."""
    (first, end), blocks, rank = tiles, weights.shape[1], lora_up.shape[1]
    whole_end = end - (count - (end - 1) * ROWS <= ROWS // 2)
    prefetch_share = -(-weights.shape[2] // (max(1, whole_end - first) * LINE)) * LINE
    for block in range(blocks):
        depth, is_last = min(tile.element.block, words - block * tile.element.block), block == blocks - 1
        for panel in range(panels[0], panels[1]):
            right, upcoming = row(weights, (panel, block)), row(weights, (panel + 1, block))
            if panel + 1 == panels[1]:
                upcoming = next_weights if is_last else row(weights, (panels[0], block + 1))
            totals = ahead(scratch, (panel - panels[0]) * (end - first) * ROWS * LANES)
            columns, biases = min(LANES, out.shape[1] - panel * LANES), ahead(row(bias, ()), panel * LANES)
            writes_out = is_last and columns == LANES
            for index in range(first, end):
                source = target = ahead(totals, (index - first) * ROWS * LANES)
                source_row = target_row = LANES
                if block == 0 and rank:
                    left, up = row(low_rank, (index,)), row(lora_up, (panel, 0))
                    multiply(FLOAT32_TILE, left, up, rank, biases, 0, source, LANES, up)
                elif block == 0:
                    source, source_row = biases, 0
                if writes_out:
                    target, target_row = ahead(row(out, (index * ROWS,)), panel * LANES), out.strides[0] // 4
                left, share = row(tokens, (block, index)), ahead(upcoming, (index - first) * prefetch_share)
                if index >= whole_end:
                    multiply(tile.short, left, right, depth, source, source_row, target, target_row, upcoming)
                elif index == first and end - first < _TILES_THAT_FETCH_A_BLOCK:
                    multiply(tile.fetching_all, left, right, depth, source, source_row, target, target_row, upcoming)
                elif writes_out and streams:
                    multiply(tile.streaming, left, right, depth, source, source_row, target, target_row, share)
                else:
                    multiply(tile.prefetching, left, right, depth, source, source_row, target, target_row, share)
            if is_last and not writes_out:
                for token in range(first * ROWS, min(end * ROWS, count)):
                    own = ahead(totals, (token - first * ROWS) * LANES)
                    copy_row(own, columns, ahead(row(out, (token,)), panel * LANES))
