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
from numba.extending import intrinsic, models, overload, register_model

from onelook.ops.cpu.hardware import has

LANES = 32 if has("avx512f") else 16
"""Floats in a vector: two of x86's registers. Eight vectors and their operands fit with AVX-512, and six elsewhere."""

_F32, _I32, _I16 = ir.FloatType(), ir.IntType(32), ir.IntType(16)
_FLOATS = ir.VectorType(_F32, LANES)
_CONTRACT = ("contract",)  # an instruction with flags of its own is spared the reordering that kernels allow
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int) -> None:
        super().__init__(f"vector{lanes}")
        self.floats = ir.VectorType(_F32, lanes)


vector, half_vector = _VectorType(LANES), _VectorType(LANES // 2)


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, kind.floats)


def _emit(result: Any, arguments: tuple[Any, ...], build: Callable[..., Any]) -> Any:
    """What an intrinsic returns: its signature, and `build(builder, *values)` to generate its code."""
    return result(*arguments), lambda _context, builder, _signature, values: build(builder, *values)


def _like(value: Any, element: Any) -> Any:
    """`element`, or a vector of them if `value` is one."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def _constant(value: Any, number: float) -> Any:
    return ir.Constant(value.type, [number] * value.type.count if isinstance(value.type, ir.VectorType) else number)


def _shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(lanes)), list(lanes)))


def _pick(builder: Any, comparison: str, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


def _scalar_or_vector(x: Any) -> Any:
    return vector if x == vector else types.float32


def _read(builder: Any, pointer: Any, index: Any, stored: Any, element: Any) -> Any:
    value = builder.load(builder.bitcast(builder.gep(pointer, [index]), stored.as_pointer()), align=2, typ=stored)
    if element == _F32:
        return value
    bits = builder.zext(value, _like(value, _I32))
    return builder.bitcast(builder.shl(bits, _constant(bits, 16)), _like(value, _F32))


def _bfloat16_bits(builder: Any, value: Any) -> Any:
    """Round to the nearest BF16, ties to even, in the low half of each 32-bit word."""
    bits = builder.bitcast(value, _like(value, _I32))
    sixteen = _constant(bits, 16)
    half = builder.add(builder.and_(builder.lshr(bits, sixteen), _constant(bits, 1)), _constant(bits, 0x7FFF))
    return builder.lshr(builder.add(bits, half), sixteen)


def _element(pointer: Any) -> Any:
    return _F32 if pointer.dtype == types.float32 else _I16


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
    return _emit(pointer, (pointer, types.intp), lambda builder, p, count: builder.gep(p, [count]))


@intrinsic
def get(_typing: Any, pointer: Any, _index: Any) -> Any:
    """One element, as float32."""
    element = _element(pointer)
    return _emit(types.float32, (pointer, types.intp), lambda builder, p, i: _read(builder, p, i, element, element))


@intrinsic
def load(_typing: Any, pointer: Any, _index: Any) -> Any:
    """`LANES` elements, as a vector."""
    element = _element(pointer)
    stored = ir.VectorType(element, LANES)
    return _emit(vector, (pointer, types.intp), lambda builder, p, i: _read(builder, p, i, stored, element))


@intrinsic
def load_half(_typing: Any, pointer: Any, _index: Any) -> Any:
    """Half a vector, for work that needs twice as many sums in the registers."""
    element = _element(pointer)
    stored = ir.VectorType(element, LANES // 2)
    return _emit(half_vector, (pointer, types.intp), lambda builder, p, i: _read(builder, p, i, stored, element))


@intrinsic
def half_zeros(_typing: Any) -> Any:
    return _emit(half_vector, (), lambda _builder: ir.Constant(half_vector.floats, None))


@intrinsic
def lane_sum(_typing: Any, x: Any) -> Any:
    def build(builder: Any, x: Any) -> Any:
        while (count := x.type.count) > 1:
            x = builder.fadd(*(_shuffle(builder, x, x, range(i, i + count // 2)) for i in (0, count // 2)))
        return builder.extract_element(x, _I32(0))

    return _emit(types.float32, (x,), build)


@intrinsic
def put(_typing: Any, pointer: Any, _index: Any, x: Any) -> Any:
    """Store a number or a vector, rounded to the pointer's precision."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        p, index, value = values
        if _element(pointer) == _I16:
            value = builder.trunc(_bfloat16_bits(builder, value), _like(value, _I16))
        builder.store(value, builder.bitcast(builder.gep(p, [index]), value.type.as_pointer()), align=2)
        return context.get_dummy_value()

    return types.none(pointer, types.intp, _scalar_or_vector(x)), generate


@intrinsic
def prefetch(_typing: Any, pointer: Any, _index: Any) -> Any:
    """Start bringing an element into the cache. It need not exist."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        address = builder.bitcast(builder.gep(values[0], [values[1]]), cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [address, _I32(0), _I32(3), _I32(1)])  # to read, in every level, as data
        return context.get_dummy_value()

    return types.none(pointer, types.intp), generate


@intrinsic
def splat(_typing: Any, _x: Any) -> Any:
    """A vector with the number in every lane."""

    def build(builder: Any, x: Any) -> Any:
        first = builder.insert_element(ir.Constant(_FLOATS, None), x, _I32(0))
        return _shuffle(builder, first, first, [0] * LANES)

    return _emit(vector, (types.float32,), build)


def _lanewise(build: Callable[..., Any]) -> Any:
    return intrinsic(lambda _typing, a, _b: _emit(a, (a, a), build))


def _give_vectors(symbol: Callable[..., Any], instruction: str) -> None:
    compute = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=_CONTRACT))
    overload(symbol)(lambda a, b: (lambda a, b: compute(a, b)) if a == b and isinstance(a, _VectorType) else None)


_give_vectors(operator.add, "fadd")
_give_vectors(operator.sub, "fsub")
_give_vectors(operator.mul, "fmul")
larger = _lanewise(lambda builder, a, b: _pick(builder, ">", a, b))
smaller = _lanewise(lambda builder, a, b: _pick(builder, "<", a, b))


@intrinsic
def exp(_typing: Any, x: Any) -> Any:
    """`e ** x` without a call, so that loops vectorise. It is held within e⁻⁶⁰ and e⁸⁰, clear of slow subnormals."""

    def build(builder: Any, x: Any) -> Any:
        x = _pick(builder, "<", _pick(builder, ">", x, _constant(x, -60.0)), _constant(x, 80.0))
        power = builder.fmul(x, _constant(x, math.log2(math.e)), flags=_CONTRACT)
        rounder = _constant(x, _ROUNDER)
        shifted = builder.fadd(power, rounder, flags=_CONTRACT)
        fraction = builder.fsub(power, builder.fsub(shifted, rounder, flags=_CONTRACT), flags=_CONTRACT)
        series = _constant(x, math.log(2) ** 6 / math.factorial(6))
        for n in reversed(range(6)):
            term = _constant(x, math.log(2) ** n / math.factorial(n))
            series = builder.fadd(builder.fmul(series, fraction, flags=_CONTRACT), term, flags=_CONTRACT)
        whole, bits = (builder.bitcast(value, _like(x, _I32)) for value in (shifted, series))
        return builder.bitcast(builder.add(bits, builder.shl(whole, _constant(whole, 23))), x.type)

    return _emit(_scalar_or_vector(x), (_scalar_or_vector(x),), build)


@intrinsic
def hadamard(_typing: Any, _x: Any) -> Any:
    """The unscaled Walsh-Hadamard transform across a vector's lanes."""

    def build(builder: Any, x: Any) -> Any:
        for stride in (1 << bit for bit in range(LANES.bit_length() - 1)):
            signs = ir.Constant(_FLOATS, [-1.0 if lane & stride else 1.0 for lane in range(LANES)])
            partners = _shuffle(builder, x, x, [lane ^ stride for lane in range(LANES)])
            x = builder.fadd(builder.fmul(x, signs, flags=_CONTRACT), partners, flags=_CONTRACT)
        return x

    return _emit(vector, (vector,), build)


# A word is the 32 bits that one lane multiplies in one step: two BF16 values where the CPU has an instruction for
# that, and otherwise one float32. `like` is any pointer to the activations, and only selects the precision.


def _paired(like: Any) -> bool:
    return bool(like.dtype == types.int16) and has("avx512bf16")


@intrinsic
def values_per_word(_typing: Any, like: Any) -> Any:
    return _emit(types.intp, (like,), lambda _builder, _like: cgutils.intp_t(2 if _paired(like) else 1))


@intrinsic
def word(_typing: Any, like: Any, first: Any, _second: Any) -> Any:
    """A word of two numbers or vectors, cut to BF16; or the first alone where a word holds one."""

    def build(builder: Any, _pointer: Any, a: Any, b: Any) -> Any:
        if not _paired(like):
            return a
        low, high = (builder.bitcast(x, _like(x, _I32)) for x in (a, b))
        bits = builder.or_(builder.lshr(low, _constant(low, 16)), builder.and_(high, _constant(high, -0x10000)))
        return builder.bitcast(bits, a.type)

    kind = _scalar_or_vector(first)
    return _emit(kind, (like, kind, kind), build)


@intrinsic
def rounded(_typing: Any, like: Any, _x: Any) -> Any:
    """The nearest vector that `word` keeps whole."""

    def build(builder: Any, _pointer: Any, x: Any) -> Any:
        if not _paired(like):
            return x
        bits = builder.bitcast(x, _like(x, _I32))
        return builder.bitcast(
            builder.and_(builder.add(bits, _constant(bits, 0x8000)), _constant(bits, -0x10000)), x.type
        )

    return _emit(vector, (like, vector), build)


@intrinsic
def add_products(_typing: Any, like: Any, _total: Any, _a: Any, _b: Any) -> Any:
    """`total + a · b` in each lane, for vectors of words."""

    def build(builder: Any, _pointer: Any, total: Any, a: Any, b: Any) -> Any:
        if not _paired(like):
            return builder.fadd(total, builder.fmul(a, b, flags=_CONTRACT), flags=_CONTRACT)
        floats, pairs = ir.VectorType(_F32, 16), ir.VectorType(_BFloat16(), 32)
        signature = ir.FunctionType(floats, [floats, pairs, pairs])
        instruction = cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.avx512bf16.dpbf16ps.512")
        halves = []
        for lanes in (range(16), range(16, 32)):
            part, *factors = (_shuffle(builder, x, x, lanes) for x in (total, a, b))
            halves.append(builder.call(instruction, [part, *(builder.bitcast(x, pairs) for x in factors)]))
        return _shuffle(builder, halves[0], halves[1], range(32))

    return _emit(vector, (like, vector, vector, vector), build)


# Integer words hold two int16, and their sums one int32. Both travel in vectors as the bits of a float.

_INTEGERS, _SHORTS = ir.VectorType(_I32, LANES), ir.VectorType(_I16, 2 * LANES)


@intrinsic
def integer_words(_typing: Any, _first: Any, _second: Any) -> Any:
    """Words of the nearest integers to two vectors, which must fit in int16."""

    def build(builder: Any, *halves: Any) -> Any:
        rounded = (builder.fadd(x, _constant(x, _ROUNDER), flags=_CONTRACT) for x in halves)
        low, high = (builder.bitcast(x, _INTEGERS) for x in rounded)
        bits = builder.or_(builder.and_(low, _constant(low, 0xFFFF)), builder.shl(high, _constant(high, 16)))
        return builder.bitcast(bits, _FLOATS)

    return _emit(vector, (vector, vector), build)


@intrinsic
def add_integer_products(_typing: Any, _total: Any, _a: Any, _b: Any) -> Any:
    """`total + a · b` in each lane, in the form that LLVM turns into x86's multiply-and-add of words."""

    def build(builder: Any, total: Any, *words: Any) -> Any:
        both = builder.mul(*(builder.sext(builder.bitcast(x, _SHORTS), ir.VectorType(_I32, 2 * LANES)) for x in words))
        sums = builder.add(*(_shuffle(builder, both, both, range(half, 2 * LANES, 2)) for half in (0, 1)))
        return builder.bitcast(builder.add(builder.bitcast(total, _INTEGERS), sums), _FLOATS)

    return _emit(vector, (vector, vector, vector), build)


@intrinsic
def integer_sums(_typing: Any, _total: Any) -> Any:
    """What `add_integer_products` has added up, as floats."""
    return _emit(vector, (vector,), lambda builder, x: builder.sitofp(builder.bitcast(x, _INTEGERS), _FLOATS))


class _BFloat16(ir.HalfType):  # type: ignore[misc]
    """LLVM's `bfloat`, which llvmlite does not name."""

    _instance_cache = None

    def __new__(cls) -> "_BFloat16":
        return object.__new__(cls)

    def __str__(self) -> str:
        return "bfloat"
