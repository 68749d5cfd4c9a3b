"""The element types that a tile multiplies, each with the instruction that does it.

A *word* is the 32 bits that one lane takes in one step: one float32, two int16 or four int8. Words and their sums are
handled as vectors of int32, one register wide, whatever they hold.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from llvmlite import binding, ir

from onelook.ops.cpu.codegen import CONTRACT, F32, I8, I16, I32, bits_of, call, shaped_as, shuffle
from onelook.ops.cpu.hardware import has, has_arm_dot_product
from onelook.ops.cpu.static import Static


@dataclass(frozen=True)
class Element(Static):
    name: str
    per_word: int
    multiply_add: Callable[..., Any] = field(repr=False)
    """`(builder, sums, left, right)` generates `sums + left · right` for each lane's words."""
    offset: int = 0
    """What is added to the right operand's values, for an instruction that wants them unsigned."""
    group: int = 0
    """If the instruction's sums have only 16 bits, how many words they run for before they are widened."""
    block: int = 256
    """How many words of a projection share a scale. A block of weights has to fit in the first-level cache."""


def split(builder: Any, words: Any, kind: Any) -> Any:
    """The same bits as a vector of narrower integers."""
    return builder.bitcast(words, ir.VectorType(kind, words.type.count * 32 // kind.width))


def add_int16(builder: Any, a: Any, b: Any) -> Any:
    """Add each half of each word on its own."""
    return builder.bitcast(builder.add(split(builder, a, I16), split(builder, b, I16)), a.type)


def _float32(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    total, a, b = (builder.bitcast(x, shaped_as(x, F32)) for x in (sums, left, right))
    return bits_of(builder, builder.fadd(total, builder.fmul(a, b, flags=CONTRACT), flags=CONTRACT))


def _portable(kind: Any, builder: Any, sums: Any, left: Any, right: Any) -> Any:
    """Plain LLVM for any CPU. For int16, x86 has this very form as one instruction, `pmaddwd`."""
    per_word, count = 32 // kind.width, sums.type.count * 32 // kind.width
    products = builder.mul(*(builder.sext(split(builder, x, kind), ir.VectorType(I32, count)) for x in (left, right)))
    terms = (shuffle(builder, products, products, range(first, count, per_word)) for first in range(per_word))
    return builder.add(sums, functools.reduce(builder.add, terms))


def _vnni(instruction: str, builder: Any, sums: Any, left: Any, right: Any) -> Any:
    name = f"llvm.x86.avx512.{instruction}.{32 * sums.type.count}"
    return call(builder, name, sums.type, sums, right, left)


def _pmaddubsw(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    """Two products of bytes go into each half of a sum. The two together must fit in int16, or they saturate."""
    name = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}[sums.type.count]
    halves = split(builder, sums, I16)
    products = call(builder, f"llvm.x86.{name}", halves.type, split(builder, right, I8), split(builder, left, I8))
    return builder.bitcast(builder.add(halves, products), sums.type)


def _sdot(builder: Any, sums: Any, left: Any, right: Any) -> Any:
    """LLVM does not detect this instruction on ARM Linux and would refuse its intrinsic, so it is named outright."""
    binding.initialize_native_asmparser()  # Numba does not, and LLVM aborts on assembly text without it.
    signature, code = ir.FunctionType(sums.type, [sums.type] * 3), ".arch_extension dotprod\nsdot $0.4s, $2.16b, $3.16b"
    return builder.asm(signature, code, "=w,0,w,w", [sums, left, right], side_effect=False)


FLOAT32 = Element("float32", 1, _float32)
INT16_PORTABLE = Element("int16", 2, functools.partial(_portable, I16))
INT16_VNNI = Element("int16 (VNNI)", 2, functools.partial(_vnni, "vpdpwssd"))
INT8_PORTABLE = Element("int8", 4, functools.partial(_portable, I8))
INT8_VNNI = Element("int8 (VNNI)", 4, functools.partial(_vnni, "vpdpbusd"), offset=128)
INT8_X86 = Element("int8 (16-bit sums)", 4, _pmaddubsw, offset=128, group=16, block=64)
"""For x86 without VNNI. Values must be small for their sums to fit in 16 bits, and more scales limit the error."""
INT8_ARM = Element("int8 (dot product)", 4, _sdot)

_VNNI = has("avx512vnni") if has("avx512f") else has("avxvnni")
INT16_ELEMENTS = [*[INT16_VNNI] * _VNNI, INT16_PORTABLE]
"""Those that this CPU can run, the fastest first."""
INT8_ELEMENTS = [*[INT8_VNNI] * _VNNI, *[INT8_X86] * has("ssse3"), *[INT8_ARM] * has_arm_dot_product(), INT8_PORTABLE]
