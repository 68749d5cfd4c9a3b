"""The work between matrix products, each in one sweep over its rows."""

import math

from numba import float32, prange

from onelook.ops.cpu.launch import Array, Pointer, inlined, kernel, routine
from onelook.ops.cpu.simd import exp, get, put, row

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


@inlined
def sigmoid(x: float) -> float:
    result: float = float32(1) / (float32(1) + exp(-x))
    return result


@inlined
def inverse_norm(x: Pointer, size: int, divisor: int, eps: float) -> float:
    """`1 / sqrt(sum(x²) / divisor + eps)`"""
    squares = float32(0)
    for i in range(size):
        squares += get(x, i) * get(x, i)
    result: float = float32(1 / math.sqrt(squares / divisor + eps))
    return result


@inlined
def copy_row(x: Pointer, size: int, out: Pointer) -> None:
    for i in range(size):
        put(out, i, get(x, i))


@kernel
def add_norm(residual: Array, update: Array, scale: Array, bias: Array, eps: float, out: Array) -> None:
    """An empty `update` adds nothing."""
    for token in prange(len(residual)):
        x, change = row(residual, (token,)), row(update, (token,))
        add_norm_row(x, change, len(update) > 0, scale, bias, eps, row(out, (token,)))


@routine
def add_norm_row(x: Pointer, update: Pointer, adds: bool, scale: Array, bias: Array, eps: float, out: Pointer) -> None:
    """An empty `bias` means an RMS norm."""
    size, weights = len(scale), row(scale, ())
    if adds:
        for i in range(size):
            put(x, i, get(x, i) + get(update, i))
    if len(bias):
        _layer_norm(x, weights, row(bias, ()), size, eps, out)
    else:
        factor = inverse_norm(x, size, size, eps)
        for i in range(size):
            put(out, i, get(x, i) * factor * get(weights, i))


@inlined
def _layer_norm(x: Pointer, scale: Pointer, bias: Pointer, size: int, eps: float, out: Pointer) -> None:
    total = squares = float32(0)
    for i in range(size):
        total += get(x, i)
    mean = total / float32(size)
    for i in range(size):
        squares += (get(x, i) - mean) * (get(x, i) - mean)
    factor = float32(1 / math.sqrt(squares / size + eps))
    for i in range(size):
        put(out, i, (get(x, i) - mean) * factor * get(scale, i) + get(bias, i))


@kernel
def swiglu(x: Array, out: Array) -> None:
    for token in prange(len(x)):
        swiglu_row(row(x, (token,)), out.shape[1], row(out, (token,)))


@routine
def swiglu_row(x: Pointer, size: int, out: Pointer) -> None:
    for i in range(size):
        put(out, i, get(x, i) * sigmoid(get(x, i)) * get(x, size + i))


@kernel
def gelu(x: Array, out: Array) -> None:
    for token in prange(len(x)):
        gelu_row(row(x, (token,)), x.shape[1], row(out, (token,)))


@routine
def gelu_row(x: Pointer, size: int, out: Pointer) -> None:
    for i in range(size):
        value = get(x, i)
        put(out, i, value * sigmoid(float32(_GELU_SLOPE) * (value + float32(0.044715) * value * value * value)))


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
