"""Matrix-vector products in float32, for a few tokens. They take as long as reading the weights does."""

from numba import prange

from onelook.ops.cpu.hardware import LANES
from onelook.ops.cpu.launch import Array, Pointer, Vector, inlined, kernel, routine
from onelook.ops.cpu.simd import get, lane_sum, load_half, prefetch, row, splat_half

ROWS = 3
_STEP = LANES // 2
_AHEAD = 512
"""How far ahead to prefetch, since the CPU's own prefetching stops at the end of each page."""

type Three = tuple[Vector, Vector, Vector]
type Rows = tuple[Pointer, Pointer, Pointer]


@kernel
def gemv(x: Array, weight: Array, out: Array) -> None:
    """`x @ weight.T`. Reads each row of the weight once, where it is mapped, for all tokens."""
    apart, last = -(-len(weight) // ROWS), len(weight) - 1  # Three long streams are read faster than one.
    for index in prange(apart):
        first = int(index)
        second, third = min(first + apart, last), min(first + 2 * apart, last)
        rows = row(weight, (first,)), row(weight, (second,)), row(weight, (third,))
        if len(x) == 1:
            _one_token(x, rows, out[:, first::apart])
        else:
            for token in range(0, len(x), 4):
                _four_tokens(x[token:], rows, out[token:, first::apart])


@routine
def _one_token(x: Array, rows: Rows, out: Array) -> None:
    values, size = row(x, (0,)), x.shape[1]
    sums = splat_half(0), splat_half(0), splat_half(0)
    for i in range(0, size - _STEP + 1, _STEP):
        sums = _add(sums, _weights(rows, i), load_half(values, i))
    _finish(sums, x, 0, rows, out)


@routine
def _four_tokens(x: Array, rows: Rows, out: Array) -> None:
    """If fewer than four tokens are left, the last one repeats."""
    size, last = x.shape[1], len(x) - 1
    x0, x1, x2, x3 = row(x, (0,)), row(x, (min(1, last),)), row(x, (min(2, last),)), row(x, (min(3, last),))
    s0 = s1 = s2 = s3 = splat_half(0), splat_half(0), splat_half(0)
    for i in range(0, size - _STEP + 1, _STEP):
        weights = _weights(rows, i)
        s0, s1 = _add(s0, weights, load_half(x0, i)), _add(s1, weights, load_half(x1, i))
        s2, s3 = _add(s2, weights, load_half(x2, i)), _add(s3, weights, load_half(x3, i))
    _finish(s0, x, 0, rows, out)
    _finish(s1, x, min(1, last), rows, out)
    _finish(s2, x, min(2, last), rows, out)
    _finish(s3, x, min(3, last), rows, out)


@inlined
def _weights(rows: Rows, i: int) -> Three:
    for weights in rows:
        prefetch(weights, i + _AHEAD)
    return load_half(rows[0], i), load_half(rows[1], i), load_half(rows[2], i)


@inlined
def _add(sums: Three, weights: Three, x: Vector) -> Three:
    return sums[0] + weights[0] * x, sums[1] + weights[1] * x, sums[2] + weights[2] * x


@inlined
def _finish(sums: Three, x: Array, token: int, rows: Rows, out: Array) -> None:
    totals, size = (lane_sum(sums[0]), lane_sum(sums[1]), lane_sum(sums[2])), x.shape[1]
    for output in range(out.shape[1]):
        total = totals[output]
        for i in range(size - size % _STEP, size):
            total += get(row(x, (token,)), i) * get(rows[output], i)
        out[token, output] = total
