"""Float32 products of a few tokens, which take as long as reading the weights does."""

from numba import float32, prange

from onelook.ops.cpu.launch import Array, Pointer, inlined, kernel, routine
from onelook.ops.cpu.simd import get, row


@kernel
def dots(x: Array, weight: Array, out: Array) -> None:
    """`x @ weight.T`. Reads each row of the weight once, where it is mapped, for all tokens."""
    for pair in prange((len(weight) + 1) // 2):
        first = 2 * int(pair)
        second = min(first + 1, len(weight) - 1)
        if len(x) == 1:
            out[0, first] = _dot(row(x, (0,)), row(weight, (first,)), weight.shape[1])
            out[0, second] = _dot(row(x, (0,)), row(weight, (second,)), weight.shape[1])
        else:
            for token in range(0, len(x), 4):
                _four_by_two(x, token, weight, first, second, out)


@inlined
def _dot(a: Pointer, b: Pointer, size: int) -> float:
    total: float = float32(0)
    for i in range(size):
        total += get(a, i) * get(b, i)
    return total


@routine
def _four_by_two(x: Array, token: int, weight: Array, first: int, second: int, out: Array) -> None:
    """Four tokens share the loads of two rows. Past the last token, it repeats."""
    t0, t1, t2, t3 = token, min(token + 1, len(x) - 1), min(token + 2, len(x) - 1), min(token + 3, len(x) - 1)
    x0, x1, x2, x3 = row(x, (t0,)), row(x, (t1,)), row(x, (t2,)), row(x, (t3,))
    rows = row(weight, (first,)), row(weight, (second,))
    a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = float32(0)
    for i in range(weight.shape[1]):
        a, b = get(rows[0], i), get(rows[1], i)
        a0, a1, a2, a3 = a0 + a * get(x0, i), a1 + a * get(x1, i), a2 + a * get(x2, i), a3 + a * get(x3, i)
        b0, b1, b2, b3 = b0 + b * get(x0, i), b1 + b * get(x1, i), b2 + b * get(x2, i), b3 + b * get(x3, i)
    out[t0, first], out[t1, first], out[t2, first], out[t3, first] = a0, a1, a2, a3
    out[t0, second], out[t1, second], out[t2, second], out[t3, second] = b0, b1, b2, b3
