"""The tile generator: the one inner loop of every matrix product that is ours.

A tile keeps the sums of `rows` by `lanes` results in registers. Each step broadcasts a word of each left row, and
multiplies it by a vector of the right operand's words. Both operands come as *panels*, which `quantize` makes:

    [words, width]   a line for each word of the depth, with that word of every row
    [1, width]       each row's float32 scale                         (integers only)
    [starts, width]  what the row's sums start from, in place of zero (integers only)

A *word* is 32 bits: one float32, two int16 or four int8. A *turn* is one iteration of the loop: a few steps.
A direct step (`D`) takes one word. Winograd's step (`W`) takes two with one multiply and two additions:

    (a₀ + b₁)(a₁ + b₀) = a₀b₀ + a₁b₁ + a₀a₁ + b₀b₁

The last two terms belong to one operand each, so the starts cancel them. Sums wrap around on the way and end on the
same integers as direct steps give. This gains on a CPU that has vector adders beside its multipliers.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from onelook.ops.cpu import hardware
from onelook.ops.cpu.codegen import CONTRACT, F32, I32, broadcast, constant, emit, fetch, read, shuffle, write
from onelook.ops.cpu.elements import (
    FLOAT32,
    INT8_ELEMENTS,
    INT16_ELEMENTS,
    INT16_PORTABLE,
    INT16_VNNI,
    Element,
    add_int16,
)
from onelook.ops.cpu.hardware import LANES, REGISTER
from onelook.ops.cpu.simd import LINE
from onelook.ops.cpu.static import Static

ROWS = 8 if LANES == 32 else 6
"""With `LANES`, this fills 16 of AVX-512's 32 registers with sums, 12 of AVX2's 16 and 24 of NEON's 32."""
WIDE_PANELS = 4

_LEFT_LINES_AHEAD = 32
"""A whole tile that prefetches also fetches its left panels this many cache lines early."""
_INTS, _FLOATS = ir.VectorType(I32, REGISTER), ir.VectorType(F32, REGISTER)
_POINTER, _INDEX = types.CPointer(types.float32), cgutils.intp_t


@dataclass(frozen=True)
class Panel(Static):
    """The layout of one of a tile's operands."""

    element: Element
    width: int
    steps: str
    is_left: bool

    @property
    def has_starts(self) -> bool:
        return "W" in self.steps or (self.is_left and self.element.offset > 0)


@dataclass(frozen=True)
class Tile(Static):
    element: Element
    steps: str = "DD" if LANES == 32 else "D"
    """One turn of the loop, such as `DW`. Words left over take direct steps. With AVX2, a longer turn would spill."""
    rows: int = ROWS
    """How many of the left panel's `ROWS` rows are computed."""
    lanes: int = LANES
    panels: int = 1
    """How many evenly spaced right panels are multiplied at once. Their results lie side by side."""
    prefetch: int = 0
    """How many cache lines of the upcoming right panel each turn asks for."""
    fetches_all: bool = False
    """Whether that is all of it, for the very next tile. Otherwise it goes only as far as the second-level cache."""
    left_stride: int = 0
    """If it is not zero, the left operand is no panel but plain rows of floats, this far apart."""
    bypasses_cache: bool = False
    """Whether results go straight to memory, which needs every row of the target to start a cache line."""

    @cached_property
    def left(self) -> Panel:
        return Panel(self.element, ROWS, self.steps, is_left=True)

    @cached_property
    def right(self) -> Panel:
        return Panel(self.element, self.lanes, self.steps, is_left=False)

    @cached_property
    def prefetching(self) -> Tile:
        """For a right panel that many tiles use, so that each has to fetch only a share of the next."""
        return replace(self, prefetch=1)

    @cached_property
    def streaming(self) -> Tile:
        """For results that are too large to stay in the cache. Writing past it saves reading each line first."""
        return replace(self.prefetching, bypasses_cache=True)

    @cached_property
    def fetching_all(self) -> Tile:
        """For a right panel that few tiles use, as in decoding, when the time goes to reading memory."""
        return replace(self, prefetch=_turn(self.steps) * self.lanes // LINE, fetches_all=True)

    @cached_property
    def short(self) -> Tile:
        """For a last tile that is at most half full. In decoding it is the only one, so it does all the fetching."""
        return replace(self.fetching_all, rows=ROWS // 2)

    @cached_property
    def single(self) -> Tile:
        """For a last tile with one token. The fewer instructions a turn has, the more reads of memory overlap."""
        return replace(self.fetching_all, rows=1)

    @cached_property
    def wide(self) -> Tile:
        """For one token and several panels, which the CPU prefetches by itself as that many streams."""
        return replace(self, rows=1, panels=WIDE_PANELS)

    def __str__(self) -> str:
        return f"{self.element.name} {self.rows}x{self.lanes} tiles" + " with Winograd steps" * ("W" in self.steps)


_HAS_SPARE_ADDERS = INT16_ELEMENTS[0] == INT16_VNNI and hardware.NAME.startswith("znver")
FLOAT32_TILE = Tile(FLOAT32)
INT16_TILE = Tile(INT16_VNNI, "DW") if _HAS_SPARE_ADDERS else Tile(INT16_ELEMENTS[0])
INT8_TILE = Tile(INT8_ELEMENTS[0])


def _turn(steps: str) -> int:
    """How many words one turn of the loop takes."""
    return len(steps) + steps.count("W")


def panel_size(panel: Panel, words: int) -> int:
    """How many 32-bit values an integer panel of that depth takes."""
    starts = words // (panel.element.group or words)
    if not panel.is_left and not panel.has_starts:  # A left panel keeps the line, for what `transpose` spills.
        starts = 0
    return (words + 1 + starts) * panel.width


@intrinsic
def multiply(
    _typing: Any,
    tile: Any,
    _left: Any,
    _right: Any,
    _words: Any,
    _source: Any,
    _source_stride: Any,
    _target: Any,
    _target_stride: Any,
    _upcoming: Any,
) -> Any:
    """`target = source + left @ right` in float32, with each integer panel's scales applied.

    The strides are the distances between rows. `upcoming` is what a tile that prefetches starts to fetch, or the second
    right panel of a tile that has several.
    """

    def build(builder: Any, _tile: Any, left: Any, right: Any, words: Any, *rest: Any) -> None:
        *results, upcoming = rest
        code = _TileCode(tile.value, builder, left, right, words, upcoming)
        code.finish(code.in_groups() if tile.value.element.group else code.at_once(), *results)

    index = types.intp
    return emit(types.none, (tile, _POINTER, _POINTER, index, _POINTER, index, _POINTER, index, _POINTER), build)


class _TileCode:
    """Writes the LLVM code of one tile. Its sums are variables, one for each row and register."""

    def __init__(self, tile: Tile, builder: Any, left: Any, right: Any, words: Any, upcoming: Any) -> None:
        self.tile, self.builder = tile, builder
        self.left, self.right, self.words, self.upcoming = left, right, words, upcoming
        self.columns = range(0, tile.panels * tile.lanes, REGISTER)
        self.cells = [(row, column) for row in range(tile.rows) for column in self.columns]

    def at_once(self) -> dict[tuple[int, int], Any]:
        sums = self._started(_INDEX(0))
        turns = self.builder.udiv(self.words, _INDEX(_turn(self.tile.steps)))
        done = self.builder.mul(turns, _INDEX(_turn(self.tile.steps)))
        if self.tile.fetches_all:  # The words left over, the scales and the starts, which a tile needs first of all.
            rest = self.builder.gep(self.upcoming, [self.builder.mul(done, _INDEX(self.tile.lanes))])
            for place in range(0, (_turn(self.tile.steps) + 1) * self.tile.lanes, LINE):
                fetch(self.builder, rest, place)
        self._turns(sums, _INDEX(0), turns)
        with cgutils.for_range(self.builder, self.words, start=done) as loop:
            _compiler_barrier(self.builder)
            self._steps(sums, loop.index, "D")
        return sums

    def in_groups(self) -> dict[tuple[int, int], Any]:
        """For 16-bit sums, whose halves join a 32-bit total after each group of words."""
        builder, size = self.builder, self.tile.element.group
        totals = {cell: cgutils.alloca_once_value(builder, _INTS(None)) for cell in self.cells}
        with cgutils.for_range(builder, builder.udiv(self.words, _INDEX(size))) as loop:
            sums = self._started(loop.index)
            self._turns(sums, builder.mul(loop.index, _INDEX(size)), _INDEX(size // _turn(self.tile.steps)))
            for cell, total in totals.items():
                halves = builder.load(sums[cell])
                ones = constant(halves, 0x00010001)
                builder.store(INT16_PORTABLE.multiply_add(builder, builder.load(total), halves, ones), total)
        return totals

    def finish(
        self, sums: dict[tuple[int, int], Any], source: Any, source_row: Any, target: Any, target_row: Any
    ) -> None:
        builder, scaled = self.builder, self.tile.element != FLOAT32
        left, right = self._lines(self.words)
        scales = {column: self._read_right(right, 0, column, _FLOATS) for column in self.columns if scaled}
        for row, column in self.cells:
            part = builder.load(sums[row, column])
            if scaled:
                scale = builder.fmul(scales[column], self._broadcast(left, row, F32), flags=CONTRACT)
                part = builder.fmul(builder.sitofp(part, _FLOATS), scale, flags=CONTRACT)
            old = read(builder, builder.gep(source, [builder.mul(source_row, _INDEX(row))]), column, _FLOATS)
            new = builder.fadd(old, builder.bitcast(part, _FLOATS), flags=CONTRACT)
            store = write(builder, builder.gep(target, [builder.mul(target_row, _INDEX(row))]), column, new)
            if self.tile.bypasses_cache:
                store.align = 4 * REGISTER
                store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    def _started(self, group: Any) -> dict[tuple[int, int], Any]:
        builder, sums = self.builder, {}
        left, right = self._lines(builder.add(builder.add(self.words, _INDEX(1)), group))
        for row, column in self.cells:
            start = self._broadcast(left, row) if self.tile.left.has_starts else _INTS(None)
            if self.tile.right.has_starts:
                start = builder.add(start, self._read_right(right, 0, column))
            sums[row, column] = cgutils.alloca_once_value(builder, start)
        return sums

    def _turns(self, sums: dict[tuple[int, int], Any], first: Any, count: Any) -> None:
        builder, tile, turn = self.builder, self.tile, _turn(self.tile.steps)
        with cgutils.for_range(builder, count) as loop:
            word = builder.add(first, builder.mul(loop.index, _INDEX(turn)))
            if tile.prefetch:
                turns = builder.add(builder.udiv(first, _INDEX(turn)), loop.index)
                upcoming = builder.gep(self.upcoming, [builder.mul(turns, _INDEX(tile.prefetch * LINE))])
                for line in range(tile.prefetch):
                    fetch(builder, upcoming, line * LINE, level=1 if tile.fetches_all else 2)
            if tile.prefetch and tile.rows == ROWS:
                for place in range(0, turn * ROWS, LINE):
                    fetch(builder, self._lines(word)[0], _LEFT_LINES_AHEAD * LINE + place)
            self._steps(sums, word, tile.steps)

    def _steps(self, sums: dict[tuple[int, int], Any], word: Any, steps: str) -> None:
        builder, (left, right), stride = self.builder, self._lines(word), self.tile.left_stride
        for step, words in _words_of(steps):
            vectors = {c: [self._read_right(right, i, c) for i in words] for c in self.columns}
            for row in range(self.tile.rows):
                places = (i + row * stride if stride else i * ROWS + row for i in words)
                a = [self._broadcast(left, place) for place in places]
                for column, b in vectors.items():
                    factors = (add_int16(builder, a[0], b[1]), add_int16(builder, a[1], b[0])) if step == "W" else a + b
                    total = sums[row, column]
                    builder.store(self.tile.element.multiply_add(builder, builder.load(total), *factors), total)

    def _lines(self, line: Any) -> tuple[Any, Any]:
        """Pointers to that line of the left and of the right panel."""
        widths = 1 if self.tile.left_stride else ROWS, self.tile.lanes
        left, right = (self.builder.mul(line, _INDEX(width)) for width in widths)
        return self.builder.gep(self.left, [left]), self.builder.gep(self.right, [right])

    def _read_right(self, right: Any, line: int, column: int, kind: Any = _INTS) -> Any:
        """A register of the right operand, that many lines after `right`. Columns run on from panel to panel."""
        builder, (panel, lane) = self.builder, divmod(column, self.tile.lanes)
        if panel:
            spacing = builder.sub(*(builder.ptrtoint(pointer, _INDEX) for pointer in (self.upcoming, self.right)))
            right = builder.gep(right, [builder.mul(builder.ashr(spacing, _INDEX(2)), _INDEX(panel))])
        return read(builder, right, line * self.tile.lanes + lane, kind)

    def _broadcast(self, pointer: Any, index: int, kind: Any = I32) -> Any:
        return broadcast(self.builder, read(self.builder, pointer, index, kind), REGISTER)


def _words_of(steps: str) -> list[tuple[str, range]]:
    """Each step of a turn, with the words that it takes."""
    return [(step, range(_turn(steps[:i]), _turn(steps[: i + 1]))) for i, step in enumerate(steps)]


def _compiler_barrier(builder: Any) -> None:
    """An empty statement with an unknown effect. LLVM cannot hoist loads across it into registers that sums need."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


@intrinsic
def write_starts(_typing: Any, panel: Any, _data: Any, _words: Any) -> Any:
    """Add the lines that its sums start from to an integer panel whose words are in place.

    A start is minus what the tile will add beyond the true sum: the products within one operand that Winograd's steps
    leave, or the left values times the offset that makes the right ones unsigned.
    """
    layout: Panel = panel.value
    element, turn = layout.element, _turn(layout.steps)

    def build(builder: Any, _panel: Any, data: Any, words: Any) -> None:
        def line(index: Any) -> Any:
            return builder.gep(data, [builder.mul(index, _INDEX(layout.width))])

        size, columns = _INDEX(element.group) if element.group else words, range(0, layout.width, REGISTER)
        offsets = _INTS([element.offset * 0x01010101] * REGISTER)
        with cgutils.for_range(builder, builder.udiv(words, size)) as group:
            sums = {column: cgutils.alloca_once_value(builder, _INTS(None)) for column in columns}
            with cgutils.for_range(builder, builder.udiv(size, _INDEX(turn))) as loop:
                here = line(builder.add(builder.mul(group.index, size), builder.mul(loop.index, _INDEX(turn))))
                for step, taken in _words_of(layout.steps):
                    for column, total in sums.items():
                        own = [read(builder, here, i * layout.width + column, _INTS) for i in taken]
                        if step == "W" or element.offset:
                            factors = own if step == "W" else [*own, offsets]
                            builder.store(element.multiply_add(builder, builder.load(total), *factors), total)
            starts = line(builder.add(builder.add(words, _INDEX(1)), group.index))
            for column, total in sums.items():
                inverted = builder.not_(builder.load(total))
                negated = add_int16(builder, inverted, constant(inverted, 0x00010001))
                negated = negated if element.group else builder.neg(builder.load(total))
                kept = range(min(REGISTER, layout.width - column))
                write(builder, starts, column, shuffle(builder, negated, negated, kept))

    return emit(types.none, (panel, _POINTER, types.intp), build if layout.has_starts else lambda *_: None)
