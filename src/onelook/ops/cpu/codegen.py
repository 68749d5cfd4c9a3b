"""Numba's type for vectors, and the pieces of LLVM code that their intrinsics are made of."""

from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

F32, I32, I16, I8 = ir.FloatType(), ir.IntType(32), ir.IntType(16), ir.IntType(8)
CONTRACT = ("contract",)
"""Kernels let LLVM reorder arithmetic. An instruction with these flags of its own may only be fused."""
ROUNDER = 1.5 * 2**23
"""Adding it to a float32 leaves the nearest integer in the low bits."""


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int) -> None:
        super().__init__(f"vector{lanes}")
        self.floats = ir.VectorType(F32, lanes)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, kind.floats)


def emit(result: Any, arguments: tuple[Any, ...], build: Callable[..., Any]) -> Any:
    """What an intrinsic returns: its signature, and `build(builder, *values)` to generate its code."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        value = build(builder, *values)
        return context.get_dummy_value() if result == types.none else value

    return result(*arguments), generate


def scalar_or_vector(x: Any) -> Any:
    return x if isinstance(x, VectorType) else types.float32


def shaped_as(value: Any, element: Any) -> Any:
    """`element`, or a vector of them if `value` is one."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def bits_of(builder: Any, x: Any) -> Any:
    return builder.bitcast(x, shaped_as(x, I32))


def constant(value: Any, number: float) -> Any:
    """The number, in the type of `value`."""
    return ir.Constant(value.type, [number] * value.type.count if isinstance(value.type, ir.VectorType) else number)


def shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    order = list(lanes)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(order)), order))


def broadcast(builder: Any, x: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.Constant(ir.VectorType(x.type, lanes), None), x, I32(0))
    return shuffle(builder, first, first, [0] * lanes)


def pick(builder: Any, comparison: str, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


def read(builder: Any, pointer: Any, index: Any, kind: Any) -> Any:
    """A value of any type from `pointer + index`, which need not be aligned for it."""
    return builder.load(_address(builder, pointer, index, kind), align=2, typ=kind)


def write(builder: Any, pointer: Any, index: Any, value: Any) -> Any:
    return builder.store(value, _address(builder, pointer, index, value.type), align=2)


def _address(builder: Any, pointer: Any, index: Any, kind: Any) -> Any:
    offset = cgutils.intp_t(index) if isinstance(index, int) else index
    return builder.bitcast(builder.gep(pointer, [offset]), kind.as_pointer())


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call one of LLVM's own intrinsics."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def fetch(builder: Any, pointer: Any, index: Any, *, level: int = 1) -> None:
    """Start bringing `pointer + index` into that level of the cache. The address need not be valid."""
    for_reading, as_data = I32(0), I32(1)
    address = _address(builder, pointer, index, I8)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, I32(4 - level), as_data)
