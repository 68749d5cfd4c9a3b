"""Pointers, vectors and BF16 for Numba kernels.

Numba has no BF16, and cannot be told to keep accumulators in registers. These intrinsics add both in LLVM's portable
vector types. A BF16 tensor reaches a kernel as `int16`; loads widen it and stores round it, so one kernel serves both
precisions. Vectors take `+`, `-`, `*` and `/`, with another vector or with a number on the right.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from onelook.ops.cpu.codegen import (
    CONTRACT,
    F32,
    I16,
    ROUNDER,
    VectorType,
    bits_of,
    broadcast,
    constant,
    emit,
    fetch,
    pick,
    read,
    scalar_or_vector,
    shaped_as,
    shuffle,
    write,
)
from onelook.ops.cpu.hardware import LANES

LINE = 16
"""How many floats a cache line holds. Quantizing works on vectors of this width, whatever the CPU."""
WIDE = 2 * LANES
"""A long chain of dependent steps, such as `exp`, keeps the CPU busy only if this many floats take it together."""


@intrinsic
def row(_typing: Any, array: Any, index: Any) -> Any:
    """A pointer to `array[(*index, 0)]`. The array must be one of the kernel's arguments, which keeps it alive."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, values[1]), index, strict=True)
        indexes = [context.cast(builder, value, kind, types.intp) for value, kind in given]
        data = context.make_array(array)(context, builder, values[0])
        return cgutils.get_item_pointer(context, builder, array, data, [*indexes, cgutils.intp_t(0)])

    return types.CPointer(array.dtype)(array, index), generate


@intrinsic
def ahead(_typing: Any, pointer: Any, _count: Any) -> Any:
    """The pointer, `count` elements on."""
    return emit(pointer, (pointer, types.intp), lambda builder, p, count: builder.gep(p, [count]))


def _loader(result: Any) -> Any:
    """An intrinsic that reads a float32, or a vector of them, from float32 or BF16 memory."""
    floats = result.floats if isinstance(result, VectorType) else F32

    def widen(builder: Any, pointer: Any, index: Any) -> Any:
        value = read(builder, pointer, index, I16 if floats == F32 else ir.VectorType(I16, floats.count))
        bits = builder.zext(value, shaped_as(value, ir.IntType(32)))
        return builder.bitcast(builder.shl(bits, constant(bits, 16)), floats)

    def typed(_typing: Any, pointer: Any, _index: Any) -> Any:
        build = functools.partial(read, kind=floats) if pointer.dtype == types.float32 else widen
        return emit(result, (pointer, types.intp), build)

    return intrinsic(typed)


def _splatter(lanes: int) -> Any:
    """An intrinsic that makes a vector with one number in every lane."""
    build = functools.partial(broadcast, lanes=lanes)
    return intrinsic(lambda _typing, _x: emit(VectorType(lanes), (types.float32,), build))


get = _loader(types.float32)
load, splat = _loader(VectorType(LANES)), _splatter(LANES)
load_half, splat_half = _loader(VectorType(LANES // 2)), _splatter(LANES // 2)
load_wide = _loader(VectorType(WIDE))
load_line, splat_line = _loader(VectorType(LINE)), _splatter(LINE)


@intrinsic
def put(_typing: Any, pointer: Any, _index: Any, x: Any) -> Any:
    """Store a number or a vector. BF16 memory takes the nearest value, with ties to even."""

    def build(builder: Any, target: Any, index: Any, value: Any) -> None:
        if pointer.dtype != types.float32:
            bits = bits_of(builder, value)
            sixteen = constant(bits, 16)
            half = builder.add(builder.and_(builder.lshr(bits, sixteen), constant(bits, 1)), constant(bits, 0x7FFF))
            value = builder.trunc(builder.lshr(builder.add(bits, half), sixteen), shaped_as(value, I16))
        write(builder, target, index, value)

    return emit(types.none, (pointer, types.intp, scalar_or_vector(x)), build)


@intrinsic
def prefetch(_typing: Any, pointer: Any, _index: Any) -> Any:
    """Start bringing an element into the cache. It need not exist."""
    return emit(types.none, (pointer, types.intp), fetch)


@intrinsic
def prefetch_far(_typing: Any, pointer: Any, _index: Any) -> Any:
    """As `prefetch`, but only as far as the second-level cache, for an element that is not needed soon."""
    return emit(types.none, (pointer, types.intp), functools.partial(fetch, level=2))


def _across_lanes(combine: Callable[..., Any]) -> Any:
    def build(builder: Any, x: Any) -> Any:
        while (count := x.type.count) > 1:
            x = combine(builder, *(shuffle(builder, x, x, range(i, i + count // 2)) for i in (0, count // 2)))
        return builder.extract_element(x, cgutils.int32_t(0))

    return intrinsic(lambda _typing, x: emit(types.float32, (x,), build))


lane_sum = _across_lanes(lambda builder, a, b: builder.fadd(a, b))
lane_max = _across_lanes(lambda builder, a, b: pick(builder, ">", a, b))


def _lanewise(combine: Callable[..., Any]) -> Any:
    def build(builder: Any, a: Any, b: Any) -> Any:
        return combine(builder, a, b if a.type == b.type else broadcast(builder, b, a.type.count))

    return intrinsic(lambda _typing, a, b: emit(a, (a, scalar_or_vector(b)), build))


def _give_vectors(symbol: Callable[..., Any], instruction: str) -> None:
    compute = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=CONTRACT))
    overload(symbol)(lambda a, b: (lambda a, b: compute(a, b)) if isinstance(a, VectorType) else None)


_give_vectors(operator.add, "fadd")
_give_vectors(operator.sub, "fsub")
_give_vectors(operator.mul, "fmul")
_give_vectors(operator.truediv, "fdiv")
maximum = _lanewise(lambda builder, a, b: pick(builder, ">", a, b))
minimum = _lanewise(lambda builder, a, b: pick(builder, "<", a, b))


@intrinsic
def magnitude(_typing: Any, x: Any) -> Any:
    def build(builder: Any, value: Any) -> Any:
        bits = bits_of(builder, value)
        return builder.bitcast(builder.and_(bits, constant(bits, 0x7FFFFFFF)), value.type)

    return emit(x, (x,), build)


@intrinsic
def nearest(_typing: Any, x: Any) -> Any:
    """The nearest integers, for values below 2²²."""

    def build(builder: Any, value: Any) -> Any:
        rounder = constant(value, ROUNDER)
        return builder.fsub(builder.fadd(value, rounder, flags=CONTRACT), rounder, flags=CONTRACT)

    return emit(x, (x,), build)


@intrinsic
def integer_words(_typing: Any, parts: Any) -> Any:
    """Round a tuple of two or four vectors to integers, and put each lane's side by side in 32 bits."""

    def build(builder: Any, packed: Any) -> Any:
        width, pieces = 32 // len(parts), []
        for place, x in enumerate(cgutils.unpack_tuple(builder, packed)):
            bits = bits_of(builder, builder.fadd(x, constant(x, ROUNDER), flags=CONTRACT))
            pieces.append(builder.shl(builder.and_(bits, constant(bits, 2**width - 1)), constant(bits, place * width)))
        return builder.bitcast(functools.reduce(builder.or_, pieces), parts[0].floats)

    return emit(parts[0], (parts,), build)


def _power_of_two(builder: Any, x: Any, degree: int) -> Any:
    """A polynomial in place of a call, so that loops vectorise. It stays above 2⁻⁸⁶, clear of slow subnormals."""
    x = pick(builder, ">", x, constant(x, -86.0))
    shifted = builder.fadd(x, constant(x, ROUNDER), flags=CONTRACT)
    fraction = builder.fsub(x, builder.fsub(shifted, constant(x, ROUNDER), flags=CONTRACT), flags=CONTRACT)
    fit = np.polynomial.Chebyshev.interpolate(np.exp2, degree, (-0.5, 0.5)).convert(kind=np.polynomial.Polynomial)
    series, *terms = (constant(x, float(coefficient)) for coefficient in reversed(fit.coef))
    for term in terms:
        series = builder.fadd(builder.fmul(series, fraction, flags=CONTRACT), term, flags=CONTRACT)
    whole, bits = bits_of(builder, shifted), bits_of(builder, series)
    return builder.bitcast(builder.add(bits, builder.shl(whole, constant(whole, 23))), x.type)


@intrinsic
def exp(_typing: Any, x: Any) -> Any:
    """`e ** x` for a number or a vector, held below e⁸⁰."""

    def build(builder: Any, value: Any) -> Any:
        value = pick(builder, "<", value, constant(value, 80.0))
        return _power_of_two(builder, builder.fmul(value, constant(value, math.log2(math.e)), flags=CONTRACT), 6)

    return emit(scalar_or_vector(x), (scalar_or_vector(x),), build)


@intrinsic
def exp2(_typing: Any, x: Any) -> Any:
    """`2 ** x` for a vector below 127."""
    return emit(x, (x,), lambda builder, value: _power_of_two(builder, value, 6))


@intrinsic
def rough_exp2(_typing: Any, x: Any) -> Any:
    """`exp2` within about 0.0001 of its value, for a result that will be rounded to 14 bits."""
    return emit(x, (x,), lambda builder, value: _power_of_two(builder, value, 3))
