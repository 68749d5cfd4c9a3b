"""Words: the 32 bits that one lane multiplies in one step. They, and their sums, travel as the bits of a float.

A word is one float32, two BF16 values, two int16 values or four bytes. `like` selects among the first three by its
type alone: it points to float32, to BF16 or, for a pair of integers, to int32. BF16 pairs need an instruction of their
own, and without it a word is one float32.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from onelook.ops.cpu.codegen import (
    CONTRACT,
    F32,
    FLOATS,
    I16,
    I32,
    ROUNDER,
    bits_of,
    constant,
    emit,
    in_registers,
    scalar_or_vector,
    shuffle,
    vector,
)
from onelook.ops.cpu.hardware import LANES, has

_SHORTS = ir.VectorType(I16, 2 * LANES)


class _BFloat16(ir.HalfType):  # type: ignore[misc]
    """LLVM's `bfloat`, which llvmlite does not name."""

    _instance_cache = None

    def __new__(cls) -> "_BFloat16":
        return object.__new__(cls)

    def __str__(self) -> str:
        return "bfloat"


def _bfloat16(like: Any) -> bool:
    return bool(like.dtype == types.int16) and has("avx512bf16")


def _int16(like: Any) -> bool:
    return bool(like.dtype == types.int32)


def _integer_word(builder: Any, *parts: Any) -> Any:
    """The low bits of each part's nearest integer, side by side."""
    width, pieces = 32 // len(parts), []
    for place, x in enumerate(parts):
        bits = bits_of(builder, builder.fadd(x, constant(x, ROUNDER), flags=CONTRACT))
        pieces.append(builder.shl(builder.and_(bits, constant(bits, 2**width - 1)), constant(bits, place * width)))
    return builder.bitcast(functools.reduce(builder.or_, pieces), parts[0].type)


def _short_products(builder: Any, *words: Any) -> Any:
    """In the form that LLVM turns into x86's multiply-and-add of 16-bit pairs."""
    both = builder.mul(*(builder.sext(builder.bitcast(x, _SHORTS), ir.VectorType(I32, 2 * LANES)) for x in words))
    return builder.add(*(shuffle(builder, both, both, range(half, 2 * LANES, 2)) for half in (0, 1)))


def _add_integer_products(builder: Any, total: Any, a: Any, b: Any) -> Any:
    return builder.bitcast(builder.add(bits_of(builder, total), _short_products(builder, a, b)), FLOATS)


def _add_bfloat16_products(builder: Any, total: Any, a: Any, b: Any) -> Any:
    floats, pairs = ir.VectorType(F32, 16), ir.VectorType(_BFloat16(), 32)
    signature = ir.FunctionType(floats, [floats, pairs, pairs])
    return in_registers(builder, "llvm.x86.avx512bf16.dpbf16ps.512", signature, 16, total, a, b)


@intrinsic
def integer_words(_typing: Any, first: Any, _second: Any) -> Any:
    """Words of the nearest integers to two numbers or vectors. Past 16 bits they wrap around."""
    return emit(scalar_or_vector(first), (scalar_or_vector(first),) * 2, _integer_word)


@intrinsic
def byte_words(_typing: Any, _a: Any, _b: Any, _c: Any, _d: Any) -> Any:
    """Words of the nearest integers to four vectors, signed or not."""
    return emit(vector, (vector,) * 4, _integer_word)


@intrinsic
def add_integer_products(_typing: Any, _total: Any, _a: Any, _b: Any) -> Any:
    """`total + a · b` in each lane, for words of two int16 and a total in int32."""
    return emit(vector, (vector, vector, vector), _add_integer_products)


@intrinsic
def integer_sums(_typing: Any, _total: Any) -> Any:
    """What `add_integer_products` has added up, as floats."""
    return emit(vector, (vector,), lambda builder, x: builder.sitofp(bits_of(builder, x), FLOATS))


@intrinsic
def in_integers(_typing: Any, like: Any) -> Any:
    return emit(types.boolean, (like,), lambda _builder, _like: ir.IntType(1)(_int16(like)))


@intrinsic
def values_per_word(_typing: Any, like: Any) -> Any:
    return emit(types.intp, (like,), lambda _builder, _like: cgutils.intp_t(1 + (_bfloat16(like) or _int16(like))))


@intrinsic
def word(_typing: Any, like: Any, first: Any, _second: Any) -> Any:
    """A word of two numbers or vectors, rounded to BF16 or int16; or the first alone where a word holds one."""

    def build(builder: Any, _pointer: Any, a: Any, b: Any) -> Any:
        if not _bfloat16(like):
            return _integer_word(builder, a, b) if _int16(like) else a
        low, high = (builder.add(x, constant(x, 0x8000)) for x in (bits_of(builder, a), bits_of(builder, b)))
        bits = builder.or_(builder.lshr(low, constant(low, 16)), builder.and_(high, constant(high, -0x10000)))
        return builder.bitcast(bits, a.type)

    kind = scalar_or_vector(first)
    return emit(kind, (like, kind, kind), build)


@intrinsic
def add_products(_typing: Any, like: Any, _total: Any, _a: Any, _b: Any) -> Any:
    """`total + a · b` in each lane, for vectors of words."""

    def build(builder: Any, _pointer: Any, total: Any, a: Any, b: Any) -> Any:
        if _int16(like):
            return _add_integer_products(builder, total, a, b)
        if _bfloat16(like):
            return _add_bfloat16_products(builder, total, a, b)
        return builder.fadd(total, builder.fmul(a, b, flags=CONTRACT), flags=CONTRACT)

    return emit(vector, (like, vector, vector, vector), build)


@intrinsic
def add_byte_products(_typing: Any, _total: Any, _unsigned: Any, _signed: Any) -> Any:
    """Adds the products of two bytes to each 16-bit half of `total`, which wraps around. Needs AVX2.

    The two products together must fit in int16.
    """

    def build(builder: Any, total: Any, *words: Any) -> Any:
        signature = ir.FunctionType(ir.VectorType(I16, 16), [ir.VectorType(ir.IntType(8), 32)] * 2)
        products = in_registers(builder, "llvm.x86.avx2.pmadd.ub.sw", signature, 8, *words)
        return builder.bitcast(builder.add(*(builder.bitcast(x, _SHORTS) for x in (total, products))), FLOATS)

    return emit(vector, (vector, vector, vector), build)


@intrinsic
def byte_sums(_typing: Any, _total: Any) -> Any:
    """The two halves that `add_byte_products` has added up, together and as floats."""

    def build(builder: Any, total: Any) -> Any:
        return builder.sitofp(_short_products(builder, total, ir.Constant(_SHORTS, [1] * 2 * LANES)), FLOATS)

    return emit(vector, (vector,), build)
