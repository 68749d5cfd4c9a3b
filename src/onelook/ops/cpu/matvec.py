"""The integer product of one token, as in decoding. It gives the same bits, and reads memory another way."""

from onelook.ops.cpu.elementwise import copy_row
from onelook.ops.cpu.hardware import LANES
from onelook.ops.cpu.launch import Array, Pointer, routine
from onelook.ops.cpu.simd import ahead, row
from onelook.ops.cpu.tile import FLOAT32_TILE, ROWS, WIDE_PANELS, Tile, multiply
from onelook.ops.cpu.work_queue import next_task

PREFERS_MATVEC = LANES < 32
"""A Zen 3 reads several streams faster than one that is prefetched. With AVX-512, on a Zen 5, one stream is enough."""


@routine
def matvec(
    tile: Tile,
    token: Array,
    weights: Array,
    words: int,
    bias: Array,
    low_rank: Array,
    lora_up: Array,
    places: Array,
    queue: Array,
    sums: Pointer,
    out: Array,
) -> None:
    """One thread's work, on the operands of `matmul`. A task is a few neighbouring panels."""
    while True:
        first = next_task(queue) * WIDE_PANELS
        if first >= len(weights):
            break
        end = min(first + WIDE_PANELS, len(weights))
        for panel in range(first, end):
            left, up = ahead(row(low_rank, (0,)), places[panel, 2] * ROWS), row(lora_up, (panel, 0))
            own, upcoming = ahead(sums, (panel - first) * LANES), row(lora_up, (panel + 1, 0))
            multiply(FLOAT32_TILE.single, left, up, places[panel, 3], row(bias, (panel,)), 0, own, 0, upcoming)
        for block in range(weights.shape[1]):
            left, depth = row(token, (block, 0)), min(tile.element.block, words - block * tile.element.block)
            if end - first == WIDE_PANELS:
                right, second = row(weights, (first, block)), row(weights, (first + 1, block))
                multiply(tile.wide, left, right, depth, sums, 0, sums, 0, second)
            else:
                for panel in range(first, end):
                    right, own = row(weights, (panel, block)), ahead(sums, (panel - first) * LANES)
                    multiply(tile.single, left, right, depth, own, 0, own, 0, right)
        for panel in range(first, end):
            copy_row(ahead(sums, (panel - first) * LANES), places[panel, 1], ahead(row(out, (0,)), places[panel, 0]))
