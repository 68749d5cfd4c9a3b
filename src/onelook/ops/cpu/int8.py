"""Which int8 products this CPU has."""

from typing import TypeAlias

from onelook.ops.cpu.int8_avx2 import Avx2Matrix
from onelook.ops.cpu.int8_vnni import VnniMatrix

Int8Kind: TypeAlias = type[VnniMatrix] | type[Avx2Matrix]


def fastest_int8() -> Int8Kind | None:
    """None where neither would give right sums."""
    return VnniMatrix if VnniMatrix.is_exact() else Avx2Matrix if Avx2Matrix.is_exact() else None
