"""Quantizes rows of floats into the panels that a tile multiplies.

In int16 a row is scaled to a fixed Euclidean length. By Cauchy-Schwarz no sum of products can then pass 32 bits,
whatever the outliers. In int8 the row goes through a Hadamard transform, and its largest value sets the scale.

A word holds channels that are `LINE` apart, so that making one needs no shuffle. Both operands use the same order.
"""

import math

from numba import float32

from onelook.ops.cpu.elements import Element
from onelook.ops.cpu.hadamard import hadamard
from onelook.ops.cpu.launch import Pointer, Vector, inlined, routine
from onelook.ops.cpu.simd import (
    LINE,
    ahead,
    get,
    integer_words,
    lane_max,
    lane_sum,
    load_line,
    magnitude,
    maximum,
    prefetch,
    put,
    splat_line,
)
from onelook.ops.cpu.tile import Panel, write_starts
from onelook.ops.cpu.transpose import SIDE, transpose

INT16_LENGTH = 16000
"""Half of int16's range, because a Winograd step adds a value of one operand to a value of the other."""
GROUP_LENGTH = 178
"""The length of the 32 int8 values behind a 16-bit sum. Rounding adds less than 3 to it, and 181² fits in int16."""
_PAIR_LIMIT = 126
"""Two neighbouring int8 values may add up to 128 after rounding. More, times a byte, could saturate 16 bits."""
_TINY = 1e-18
"""The least scale, which keeps a row of zeros from dividing by zero."""


def words_for(element: Element, size: int) -> int:
    """The depth of a panel for rows of `size` values, which are padded with zeros to whole lines of words."""
    return -(-size // (element.per_word * LINE)) * LINE


_words_for = inlined(words_for)


def scratch_for(panel: Panel, size: int) -> int:
    """How many floats of scratch memory a panel needs while it is made."""
    words = words_for(panel.element, size)
    return words * panel.element.per_word + (panel.width + SIDE) * (words + LINE)


@routine
def pack_panel(
    panel: Panel,
    rows: Pointer,
    stride: int,
    count: int,
    size: int,
    factors: Pointer,
    length: float,
    scratch: Pointer,
    out: Pointer,
) -> None:
    """Quantize `count` rows, times a factor for each channel. Past them, the last row repeats."""
    for place in range(panel.width):
        quantize_row(panel, place, ahead(rows, min(place, count - 1) * stride), size, factors, length, scratch)
    finish_panel(panel, size, scratch, out)


@routine
def quantize_row(
    panel: Panel, place: int, x: Pointer, size: int, factors: Pointer, length: float, scratch: Pointer
) -> None:
    """Quantize the row that will have that place in the panel. It waits in `scratch` for `finish_panel`."""
    words = _words_for(panel.element, size)
    padded, values = words * panel.element.per_word, scratch
    out = ahead(scratch, padded + place * (words + LINE))
    for i in range(0, size - LINE + 1, LINE):
        prefetch(x, size + i)
        put(values, i, load_line(x, i) * load_line(factors, i))
    for i in range(size & -LINE, padded):
        put(values, i, get(x, i) * get(factors, i) if i < size else float32(0))
    if panel.element.per_word == 2:
        put(out, words, _quantize_int16(values, padded, length, out))
    else:
        put(out, words, _quantize_int8(panel, values, padded, out))


@inlined
def skip_row(panel: Panel, place: int, size: int, scratch: Pointer) -> None:
    """In place of `quantize_row`, for a row whose results nobody reads. Its scale is zero, and its words are stale."""
    words = _words_for(panel.element, size)
    put(scratch, words * panel.element.per_word + place * (words + LINE) + words, 0)


@routine
def finish_panel(panel: Panel, size: int, scratch: Pointer, out: Pointer) -> None:
    words = _words_for(panel.element, size)
    rows = ahead(scratch, words * panel.element.per_word)
    transpose(rows, words + LINE, -(-panel.width // SIDE) * SIDE, words + 1, out, panel.width)
    write_starts(panel, out, words)


@inlined
def _quantize_int16(x: Pointer, size: int, length: float, out: Pointer) -> float:
    low = high = splat_line(0)
    for i in range(0, size, 2 * LINE):
        low, high = low + load_line(x, i) * load_line(x, i), high + load_line(x, i + LINE) * load_line(x, i + LINE)
    scale: float = math.sqrt(lane_sum(low + high) + float32(_TINY**2)) / float32(length)
    steps = float32(1) / scale
    for i in range(0, size // 2, LINE):
        put(out, i, integer_words((load_line(x, 2 * i) * steps, load_line(x, 2 * i + LINE) * steps)))
    return scale


@inlined
def _quantize_int8(panel: Panel, x: Pointer, size: int, out: Pointer) -> float:
    hadamard(x, size)
    least: float = float32(_TINY)
    peaks = taint = splat_line(0)
    for i in range(0, size, 4 * LINE):
        a, b, c, d = _quarters(x, i)
        taint = taint + a * 0  # NaN if a value was not finite, which rounding must not hide.
        if panel.element.group:
            least = max(least, math.sqrt(max(lane_sum(a * a + b * b), lane_sum(c * c + d * d))) / float32(GROUP_LENGTH))
            peaks = maximum(peaks, maximum(magnitude(a) + magnitude(b), magnitude(c) + magnitude(d)))
        else:
            peaks = maximum(peaks, maximum(maximum(magnitude(a), magnitude(b)), maximum(magnitude(c), magnitude(d))))
    limit = float32(_PAIR_LIMIT if panel.element.group else 127)
    scale: float = max(least, lane_max(peaks) / limit) + lane_sum(taint)
    steps, offset = float32(1) / scale, 0 if panel.is_left else panel.element.offset
    for i in range(0, size, 4 * LINE):
        a, b, c, d = _quarters(x, i)
        scaled = a * steps + offset, b * steps + offset, c * steps + offset, d * steps + offset
        put(out, i // 4, integer_words(scaled))
    return scale


@inlined
def _quarters(x: Pointer, i: int) -> tuple[Vector, Vector, Vector, Vector]:
    return load_line(x, i), load_line(x, i + LINE), load_line(x, i + 2 * LINE), load_line(x, i + 3 * LINE)
