"""Compile-time arguments for Numba kernels, as templates have in other languages."""

import functools
import hashlib
from typing import Any

import numba
from numba import types
from numba.core.imputils import lower_constant, lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import NativeValue, models, register_model, typeof_impl, unbox


class Static:
    """The base of frozen dataclasses that a kernel is compiled for, once for each value.

    Inside the kernel their attributes are constants, and an intrinsic finds the object in its argument type's `value`.
    """

    @functools.cached_property
    def type_name(self) -> str:
        """Equal values have equal names."""
        return type(self).__name__ + hashlib.sha256(repr(self).encode()).hexdigest()[:12]


class StaticType(types.Opaque):  # type: ignore[misc]
    def __init__(self, value: Static) -> None:
        super().__init__(value.type_name)
        self.value = value


register_model(StaticType)(models.OpaqueModel)
typeof_impl.register(Static)(lambda value, _context: StaticType(value))
unbox(StaticType)(lambda _type, _object, unboxing: NativeValue(unboxing.context.get_dummy_value()))
lower_constant(StaticType)(lambda context, _builder, _type, _value: context.get_dummy_value())


@infer_getattr
class _Attributes(AttributeTemplate):  # type: ignore[misc]
    key = StaticType

    def generic_resolve(self, static: StaticType, name: str) -> Any:
        return numba.typeof(getattr(static.value, name))


@lower_getattr_generic(StaticType)
def _attribute(context: Any, builder: Any, static: StaticType, _value: Any, name: str) -> Any:
    attribute = getattr(static.value, name)
    return context.get_constant_generic(builder, numba.typeof(attribute), attribute)
