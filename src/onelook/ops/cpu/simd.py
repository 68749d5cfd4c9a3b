"""Pointers, vectors and BF16 for Numba kernels.

Numba has no BF16, and cannot be told to keep accumulators in registers. These intrinsics add both in LLVM's portable
vector types. A BF16 tensor reaches a kernel as `int16`; loads widen it and stores round it, so one kernel serves both
precisions.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload

from onelook.ops.cpu.codegen import (
    CONTRACT,
    F32,
    FLOATS,
    I16,
    I32,
    ROUNDER,
    VectorType,
    bits_of,
    constant,
    emit,
    half_vector,
    pick,
    scalar_or_vector,
    shaped_as,
    shuffle,
    vector,
)
from onelook.ops.cpu.hardware import LANES


def _read(builder: Any, pointer: Any, index: Any, stored: Any, element: Any) -> Any:
    value = builder.load(builder.bitcast(builder.gep(pointer, [index]), stored.as_pointer()), align=2, typ=stored)
    if element == F32:
        return value
    bits = builder.zext(value, shaped_as(value, I32))
    return builder.bitcast(builder.shl(bits, constant(bits, 16)), shaped_as(value, F32))


def _bfloat16_bits(builder: Any, value: Any) -> Any:
    """Round to the nearest BF16, ties to even, in the low half of each 32-bit word."""
    bits = bits_of(builder, value)
    sixteen = constant(bits, 16)
    half = builder.add(builder.and_(builder.lshr(bits, sixteen), constant(bits, 1)), constant(bits, 0x7FFF))
    return builder.lshr(builder.add(bits, half), sixteen)


def _element(pointer: Any) -> Any:
    return F32 if pointer.dtype == types.float32 else I16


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


@intrinsic
def get(_typing: Any, pointer: Any, _index: Any) -> Any:
    """One element, as float32."""
    element = _element(pointer)
    return emit(types.float32, (pointer, types.intp), lambda builder, p, i: _read(builder, p, i, element, element))


@intrinsic
def load(_typing: Any, pointer: Any, _index: Any) -> Any:
    """`LANES` elements, as a vector."""
    element = _element(pointer)
    stored = ir.VectorType(element, LANES)
    return emit(vector, (pointer, types.intp), lambda builder, p, i: _read(builder, p, i, stored, element))


@intrinsic
def load_half(_typing: Any, pointer: Any, _index: Any) -> Any:
    """Half a vector, for work that needs twice as many sums in the registers."""
    element = _element(pointer)
    stored = ir.VectorType(element, LANES // 2)
    return emit(half_vector, (pointer, types.intp), lambda builder, p, i: _read(builder, p, i, stored, element))


@intrinsic
def half_zeros(_typing: Any) -> Any:
    return emit(half_vector, (), lambda _builder: ir.Constant(half_vector.floats, None))


def _across_lanes(combine: Callable[..., Any]) -> Any:
    def build(builder: Any, x: Any) -> Any:
        while (count := x.type.count) > 1:
            x = combine(builder, *(shuffle(builder, x, x, range(i, i + count // 2)) for i in (0, count // 2)))
        return builder.extract_element(x, I32(0))

    return intrinsic(lambda _typing, x: emit(types.float32, (x,), build))


lane_sum = _across_lanes(lambda builder, a, b: builder.fadd(a, b))
lane_peak = _across_lanes(lambda builder, a, b: pick(builder, ">", a, b))


@intrinsic
def put(_typing: Any, pointer: Any, _index: Any, x: Any) -> Any:
    """Store a number or a vector, rounded to the pointer's precision."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        p, index, value = values
        if _element(pointer) == I16:
            value = builder.trunc(_bfloat16_bits(builder, value), shaped_as(value, I16))
        builder.store(value, builder.bitcast(builder.gep(p, [index]), value.type.as_pointer()), align=2)
        return context.get_dummy_value()

    return types.none(pointer, types.intp, scalar_or_vector(x)), generate


@intrinsic
def prefetch(_typing: Any, pointer: Any, _index: Any) -> Any:
    """Start bringing an element into the cache. It need not exist."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        address = builder.bitcast(builder.gep(values[0], [values[1]]), cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [address, I32(0), I32(3), I32(1)])  # to read, in every level, as data
        return context.get_dummy_value()

    return types.none(pointer, types.intp), generate


@intrinsic
def forget_loads(_typing: Any) -> Any:
    """Stops the compiler from carrying what is in memory round a loop in registers, which the sums need."""

    def generate(context: Any, builder: Any, _signature: Any, _values: Any) -> Any:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
        return context.get_dummy_value()

    return types.none(), generate


@intrinsic
def splat(_typing: Any, _x: Any) -> Any:
    """A vector with the number in every lane."""

    def build(builder: Any, x: Any) -> Any:
        first = builder.insert_element(ir.Constant(FLOATS, None), x, I32(0))
        return shuffle(builder, first, first, [0] * LANES)

    return emit(vector, (types.float32,), build)


def _lanewise(build: Callable[..., Any]) -> Any:
    return intrinsic(lambda _typing, a, _b: emit(a, (a, a), build))


def _give_vectors(symbol: Callable[..., Any], instruction: str) -> None:
    compute = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=CONTRACT))
    overload(symbol)(lambda a, b: (lambda a, b: compute(a, b)) if a == b and isinstance(a, VectorType) else None)


_give_vectors(operator.add, "fadd")
_give_vectors(operator.sub, "fsub")
_give_vectors(operator.mul, "fmul")
larger = _lanewise(lambda builder, a, b: pick(builder, ">", a, b))
smaller = _lanewise(lambda builder, a, b: pick(builder, "<", a, b))


@intrinsic
def magnitude(_typing: Any, _x: Any) -> Any:
    def build(builder: Any, x: Any) -> Any:
        bits = bits_of(builder, x)
        return builder.bitcast(builder.and_(bits, constant(bits, 0x7FFFFFFF)), FLOATS)

    return emit(vector, (vector,), build)


@intrinsic
def nearest(_typing: Any, _x: Any) -> Any:
    """The nearest integers, for values below 2²²."""

    def build(builder: Any, x: Any) -> Any:
        return builder.fsub(builder.fadd(x, constant(x, ROUNDER), flags=CONTRACT), constant(x, ROUNDER), flags=CONTRACT)

    return emit(vector, (vector,), build)


def _power_of_two(builder: Any, x: Any, degree: int) -> Any:
    """Without a call, so that loops vectorise. It is held above 2⁻⁸⁶, clear of slow subnormals."""
    x = pick(builder, ">", x, constant(x, -86.0))
    shifted = builder.fadd(x, constant(x, ROUNDER), flags=CONTRACT)
    fraction = builder.fsub(x, builder.fsub(shifted, constant(x, ROUNDER), flags=CONTRACT), flags=CONTRACT)
    series = constant(x, math.log(2) ** degree / math.factorial(degree))
    for n in reversed(range(degree)):
        term = constant(x, math.log(2) ** n / math.factorial(n))
        series = builder.fadd(builder.fmul(series, fraction, flags=CONTRACT), term, flags=CONTRACT)
    whole, bits = bits_of(builder, shifted), bits_of(builder, series)
    return builder.bitcast(builder.add(bits, builder.shl(whole, constant(whole, 23))), x.type)


@intrinsic
def exp(_typing: Any, _x: Any) -> Any:
    """`e ** x`, held below e⁸⁰."""

    def build(builder: Any, x: Any) -> Any:
        x = pick(builder, "<", x, constant(x, 80.0))
        return _power_of_two(builder, builder.fmul(x, constant(x, math.log2(math.e)), flags=CONTRACT), 6)

    return emit(types.float32, (types.float32,), build)


@intrinsic
def exp2(_typing: Any, _x: Any) -> Any:
    """`2 ** x` for a vector below 127."""
    return emit(vector, (vector,), lambda builder, x: _power_of_two(builder, x, 6))


@intrinsic
def rough_exp2(_typing: Any, _x: Any) -> Any:
    """`exp2` within 0.00006, for a result that will be rounded to 16 bits."""
    return emit(vector, (vector,), lambda builder, x: _power_of_two(builder, x, 4))


@intrinsic
def hadamard(_typing: Any, _x: Any) -> Any:
    """The unscaled Walsh-Hadamard transform across a vector's lanes."""

    def build(builder: Any, x: Any) -> Any:
        for stride in (1 << bit for bit in range(LANES.bit_length() - 1)):
            signs = ir.Constant(FLOATS, [-1.0 if lane & stride else 1.0 for lane in range(LANES)])
            partners = shuffle(builder, x, x, [lane ^ stride for lane in range(LANES)])
            x = builder.fadd(builder.fmul(x, signs, flags=CONTRACT), partners, flags=CONTRACT)
        return x

    return emit(vector, (vector,), build)
