"""Numba's type for vectors, and the pieces of LLVM code that their intrinsics are made of."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from onelook.ops.cpu.hardware import LANES

F32, I32, I16 = ir.FloatType(), ir.IntType(32), ir.IntType(16)
FLOATS = ir.VectorType(F32, LANES)
CONTRACT = ("contract",)  # an instruction with flags of its own is spared the reordering that kernels allow
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int) -> None:
        super().__init__(f"vector{lanes}")
        self.floats = ir.VectorType(F32, lanes)


vector, half_vector = VectorType(LANES), VectorType(LANES // 2)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, kind.floats)


def emit(result: Any, arguments: tuple[Any, ...], build: Callable[..., Any]) -> Any:
    """What an intrinsic returns: its signature, and `build(builder, *values)` to generate its code."""
    return result(*arguments), lambda _context, builder, _signature, values: build(builder, *values)


def shaped_as(value: Any, element: Any) -> Any:
    """`element`, or a vector of them if `value` is one."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def bits_of(builder: Any, x: Any) -> Any:
    return builder.bitcast(x, shaped_as(x, I32))


def constant(value: Any, number: float) -> Any:
    return ir.Constant(value.type, [number] * value.type.count if isinstance(value.type, ir.VectorType) else number)


def shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def pick(builder: Any, comparison: str, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


def scalar_or_vector(x: Any) -> Any:
    return vector if x == vector else types.float32


def in_registers(builder: Any, name: str, signature: Any, width: int, *vectors: Any) -> Any:
    """Apply one of the CPU's own instructions, which takes `width` lanes, to whole vectors."""
    instruction, parts = cgutils.get_or_insert_function(builder.module, signature, name), []
    for first in range(0, LANES, width):
        pieces = (shuffle(builder, x, x, range(first, first + width)) for x in vectors)
        result = builder.call(instruction, list(map(builder.bitcast, pieces, signature.args)))
        parts.append(builder.bitcast(result, ir.VectorType(F32, width)))
    while len(parts) > 1:
        parts = [shuffle(builder, a, b, range(2 * a.type.count)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]
