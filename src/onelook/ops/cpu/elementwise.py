"""The work between matrix products, each in one sweep over its rows."""

import math

from numba import float32, prange

from onelook.ops.cpu.launch import Array, Pointer, Vector, inlined, kernel, routine
from onelook.ops.cpu.simd import LINE, WIDE, ahead, exp, get, load_wide, prefetch_far, put, row

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_AHEAD = 1024
"""How many values early a gate fetches its inputs, unless its caller knows better."""


@inlined
def sigmoid(x: float) -> float:
    result: float = float32(1) / (float32(1) + exp(-x))
    return result


@inlined
def silu(x: Vector) -> Vector:
    """This and `_gelu` take a number too."""
    return x / (exp(x * float32(-1)) + float32(1))


@inlined
def _gelu(x: Vector) -> Vector:
    return x / (exp(x * (x * x * float32(-0.044715 * _GELU_SLOPE) - float32(_GELU_SLOPE))) + float32(1))


@inlined
def inverse_norm(x: Pointer, size: int, divisor: int, eps: float) -> float:
    """`1 / sqrt(sum(x²) / divisor + eps)`"""
    squares = float32(0)
    for i in range(size):
        squares += get(x, i) * get(x, i)
    result: float = float32(1 / math.sqrt(squares / divisor + eps))
    return result


@inlined
def copy_row(x: Pointer, size: int, out: Pointer, factor: float = 1.0) -> None:
    for i in range(size):
        put(out, i, get(x, i) * float32(factor))


@kernel
def add_norm(residual: Array, update: Array, scale: Array, bias: Array, eps: float, out: Array) -> None:
    """An empty `update` adds nothing, and an empty `bias` means an RMS norm."""
    for token in prange(len(residual)):
        mean, factor = add_and_measure(residual, update, token, len(bias) > 0, eps)
        norm_row(row(residual, (token,)), 0, len(scale), mean, factor, scale, bias, row(out, (token,)))


@routine
def add_and_measure(residual: Array, update: Array, token: int, centres: bool, eps: float) -> tuple[float, float]:
    """Add a token's update, if there is one. Returns the mean that its norm subtracts, and the norm's factor."""
    x, change, size = row(residual, (token,)), row(update, (token,)), residual.shape[1]
    if len(update):
        for i in range(size):
            put(x, i, get(x, i) + get(change, i))
    total = squares = float32(0)
    if centres:
        for i in range(size):
            total += get(x, i)
    mean = total / float32(size)
    for i in range(size):
        squares += (get(x, i) - mean) * (get(x, i) - mean)
    return mean, float32(1 / math.sqrt(squares / size + eps))


@routine
def norm_row(
    x: Pointer, first: int, size: int, mean: float, factor: float, scale: Array, bias: Array, out: Pointer
) -> None:
    """Normalise `size` values, which are a token's channels from `first` on."""
    weights, biases = ahead(row(scale, ()), first), ahead(row(bias, ()), first)
    if len(bias):
        for i in range(size):
            put(out, i, (get(x, i) - mean) * factor * get(weights, i) + get(biases, i))
    else:
        for i in range(size):
            put(out, i, get(x, i) * factor * get(weights, i))


@kernel
def swiglu(x: Array, out: Array) -> None:
    for token in prange(len(x)):
        gates, size = row(x, (token,)), out.shape[1]
        swiglu_row(gates, ahead(gates, size), size, row(out, (token,)))


@routine
def swiglu_row(gates: Pointer, values: Pointer, size: int, out: Pointer, later: int = _AHEAD) -> None:
    """Meanwhile, it fetches the inputs that lie `later` values on. So does `gelu_row`."""
    for i in range(0, size & -WIDE, WIDE):
        _fetch_wide(gates, i + later)
        _fetch_wide(values, i + later)
        put(out, i, silu(load_wide(gates, i)) * load_wide(values, i))
    for i in range(size & -WIDE, size):
        put(out, i, silu(get(gates, i)) * get(values, i))


@kernel
def gelu(x: Array, out: Array) -> None:
    for token in prange(len(x)):
        gelu_row(row(x, (token,)), x.shape[1], row(out, (token,)))


@routine
def gelu_row(x: Pointer, size: int, out: Pointer, later: int = _AHEAD) -> None:
    for i in range(0, size & -WIDE, WIDE):
        _fetch_wide(x, i + later)
        put(out, i, _gelu(load_wide(x, i)))
    for i in range(size & -WIDE, size):
        put(out, i, _gelu(get(x, i)))


@inlined
def _fetch_wide(x: Pointer, start: int) -> None:
    for i in range(0, WIDE, LINE):
        prefetch_far(x, start + i)


@kernel
def gate(x: Array, gates: Array) -> None:
    for token in prange(len(x)):
        for head in range(x.shape[1]):
            values, logits = row(x, (token, head)), row(gates, (token, head))
            for i in range(x.shape[2]):
                put(values, i, get(values, i) * sigmoid(get(logits, i)))


@kernel
def rotate(x: Array, cos: Array, sin: Array, scale: Array, normalise: bool, eps: float, out: Array) -> None:
    size, pairs = x.shape[2], cos.shape[1]
    for token in prange(len(x)):
        c, s, weights = row(cos, (token,)), row(sin, (token,)), row(scale, ())
        for head in range(x.shape[1]):
            values, y = row(x, (token, head)), row(out, (token, head))
            factor = inverse_norm(values, size, size, eps) if normalise else float32(1)
            for i in range(pairs):
                first = get(values, i) * factor * get(weights, i)
                second = get(values, pairs + i) * factor * get(weights, pairs + i)
                put(y, i, first * get(c, i) - second * get(s, i))
                put(y, pairs + i, second * get(c, i) + first * get(s, i))
            for i in range(2 * pairs, size):
                put(y, i, get(values, i) * factor * get(weights, i))
