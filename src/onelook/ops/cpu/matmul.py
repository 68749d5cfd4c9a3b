"""The kernels of an integer matrix product: packing the weights, and the loops around a tile.

Tokens are the left operand and weights the right. The depth is cut into blocks, each with its own scales. A token's
result is the same sequence of operations wherever it stands, and whichever thread computes it.
"""

from numba import prange

from onelook.ops.cpu.elementwise import copy_row
from onelook.ops.cpu.hardware import LANES
from onelook.ops.cpu.launch import Array, Pointer, inlined, kernel, routine
from onelook.ops.cpu.matvec import matvec
from onelook.ops.cpu.quantize import INT16_LENGTH, pack_panel
from onelook.ops.cpu.simd import LINE, ahead, get, prefetch, prefetch_far, put, row
from onelook.ops.cpu.tile import FLOAT32_TILE, ROWS, Tile, multiply
from onelook.ops.cpu.work_queue import next_task, next_tasks

TILES_AT_A_TIME, PANELS_AT_A_TIME = 24, 8
"""A block of these tiles of tokens stays in the second-level cache while these panels go by, and so do their sums."""
SCRATCH_SIZE = TILES_AT_A_TIME * ROWS * PANELS_AT_A_TIME * LANES
"""How many floats a thread of `matmul` needs for those sums."""
PANELS_A_THREAD = 48
"""These panels stay in the last-level cache while all tokens go by."""
STREAMED_BYTES = 8 << 20
"""A larger result would leave the cache before it is read."""
_TILES_THAT_FETCH_A_BLOCK = 6
"""An ordinary tile prefetches about a sixth of the next block of weights. With fewer tiles, the first fetches all."""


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
    channels = tile.element.block * tile.element.per_word
    for thread in prange(len(scratch)):
        while True:
            panel = next_task(queue)
            if panel >= len(out):
                break
            rows, stride = row(weight, (panel * LANES,)), weight.strides[0] // weight.itemsize
            count, memory = len(weight) - panel * LANES, row(scratch, (thread,))
            for block in range(out.shape[1]):
                start, target = block * channels, row(out, (panel, block))
                size, own = min(channels, len(factors) - start), ahead(row(factors, ()), start)
                pack_panel(tile.right, ahead(rows, start), stride, count, size, own, INT16_LENGTH, memory, target)


@kernel
def matmul(
    tile: Tile,
    tokens: Array,
    weights: Array,
    words: int,
    bias: Array,
    low_rank: Array,
    lora_up: Array,
    places: Array,
    count: int,
    prefers_matvec: bool,
    queue: Array,
    scratch: Array,
    out: Array,
) -> None:
    """`out = bias + low_rank @ lora_up + tokens @ weights`, for `count` tokens with a depth of `words`.

    `out` has rows for whole tiles. `bias`, `lora_up` and `places` have a row for each panel of weights. A row of
    `places` is the panel's first column in `out`, its number of columns, its first rank in `low_rank` and its number of
    ranks.

    A task is one panel of weights and one share of the tokens. A thread takes a few tasks at once, and takes the next
    ones early, so as to prefetch their first panel.
    """
    tiles, panels, threads = tokens.shape[1], len(weights), len(scratch)
    shares = max(-(-tiles // TILES_AT_A_TIME), min(tiles // 4, -(-4 * threads // panels)))
    aligned = (out.ctypes.data % (4 * LINE)) + out.strides[0] % (4 * LINE) == 0
    streams, tasks = aligned and len(out) * out.strides[0] > STREAMED_BYTES, panels * shares
    for thread in prange(threads):
        operands, totals = (tokens, weights, words, bias, low_rank, lora_up, places), row(scratch, (thread,))
        if count == 1 and prefers_matvec:
            matvec(tile, *operands, queue, totals, out)
            continue
        task, end = next_tasks(queue, tasks, PANELS_AT_A_TIME, threads)
        while task < end:
            panel, group_end, share = _place(task, panels, shares, threads)
            # One tile has nothing to keep in the cache, and reads memory faster a whole panel at a time.
            own_panels = panel, min(group_end, panel + (1 if tiles == 1 else end - task))
            own_tiles = share * tiles // shares, (share + 1) * tiles // shares
            task += own_panels[1] - panel
            if task == end:
                task, end = next_tasks(queue, tasks, PANELS_AT_A_TIME, threads)
            upcoming = _place(min(task, tasks - 1), panels, shares, threads)[0]
            _product(tile, *operands, own_panels, own_tiles, count, upcoming, totals, streams, out)


@inlined
def _place(task: int, panels: int, shares: int, threads: int) -> tuple[int, int, int]:
    """Returns the panel that a task multiplies, the end of that panel's group, and the task's share of the tokens.

    Tasks are ordered by group of panels, then by share, then by panel, so a group is read from memory only once.
    """
    group = PANELS_A_THREAD * threads
    first = task // (group * shares) * group
    end = min(first + group, panels)
    share, offset = divmod(task - first * shares, end - first)
    return first + offset, end, share


@inlined
def _fetch_small_operands(bias: Array, lora_up: Array, places: Array, panel: int) -> None:
    """In decoding, the weights push these out of every cache between one token and the next."""
    prefetch(row(places, (panel,)), 2 * places.shape[1])
    for i in range(0, LANES, LINE):
        prefetch(row(bias, (panel,)), i)
    for i in range(0, lora_up.shape[1] * LANES, LINE):
        prefetch_far(row(lora_up, (panel, 0)), i)


@routine
def _product(
    tile: Tile,
    tokens: Array,
    weights: Array,
    words: int,
    bias: Array,
    low_rank: Array,
    lora_up: Array,
    places: Array,
    panels: tuple[int, int],
    tiles: tuple[int, int],
    count: int,
    next_panel: int,
    scratch: Pointer,
    streams: bool,
    out: Array,
) -> None:
    """The results of a range of panels and a range of tiles. They are summed in `scratch` until the last block."""
    (first, end), blocks = tiles, weights.shape[1]
    last_tokens = count - (end - 1) * ROWS
    whole_end = end - (last_tokens <= ROWS // 2)
    prefetch_share = -(-weights.shape[2] // (max(1, whole_end - first) * LINE)) * LINE
    for block in range(blocks):
        depth, is_last = min(tile.element.block, words - block * tile.element.block), block == blocks - 1
        for panel in range(panels[0], panels[1]):
            later, later_block = panel + 1, block
            if later == panels[1]:
                later, later_block = (next_panel, 0) if is_last else (panels[0], block + 1)
            if later_block == 0:
                _fetch_small_operands(bias, lora_up, places, later)
            right, upcoming = row(weights, (panel, block)), row(weights, (later, later_block))
            column, columns, first_rank, rank = places[panel, 0], places[panel, 1], places[panel, 2], places[panel, 3]
            totals, biases = ahead(scratch, (panel - panels[0]) * (end - first) * ROWS * LANES), row(bias, (panel,))
            writes_out = is_last and columns == LANES
            for index in range(first, end):
                source = target = ahead(totals, (index - first) * ROWS * LANES)
                source_row = target_row = LANES
                if block == 0 and rank:
                    left, up = ahead(row(low_rank, (index,)), first_rank * ROWS), row(lora_up, (panel, 0))
                    multiply(FLOAT32_TILE, left, up, rank, biases, 0, source, LANES, up)
                elif block == 0:
                    source, source_row = biases, 0
                if writes_out:
                    target, target_row = ahead(row(out, (index * ROWS,)), column), out.strides[0] // 4
                left, share = row(tokens, (block, index)), ahead(upcoming, (index - first) * prefetch_share)
                if index >= whole_end and last_tokens == 1:
                    multiply(tile.single, left, right, depth, source, source_row, target, target_row, upcoming)
                elif index >= whole_end:
                    multiply(tile.short, left, right, depth, source, source_row, target, target_row, upcoming)
                elif index == first and end - first < _TILES_THAT_FETCH_A_BLOCK:
                    multiply(tile.fetching_all, left, right, depth, source, source_row, target, target_row, upcoming)
                elif writes_out and streams and column % LINE == 0:
                    multiply(tile.streaming, left, right, depth, source, source_row, target, target_row, share)
                else:
                    multiply(tile.prefetching, left, right, depth, source, source_row, target, target_row, share)
            if is_last and not writes_out:
                for token in range(first * ROWS, min(end * ROWS, count)):
                    own = ahead(totals, (token - first * ROWS) * LANES)
                    copy_row(own, columns, ahead(row(out, (token,)), column))
