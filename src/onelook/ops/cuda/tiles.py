"""How kernels divide their work. Nothing here depends on a batch's size, so no new batch compiles anything."""

from typing import NamedTuple

_VALUES_A_PROGRAM = 4096
"""About how many values one Triton program of an elementwise kernel takes."""


class Tuning(NamedTuple):
    key_block: int
    """How many keys the decoder's attention takes at a time."""
    scan_stages: int
    scan_warps: int


def tuning_for(capability: tuple[int, int]) -> Tuning:
    """The A100 and H100 give a block at least 163 KiB of shared memory; other cards may give only 99."""
    roomy = capability in ((8, 0), (9, 0))
    # fla-core reports a race on Blackwell, before Triton 3.8, in recurrent products with more than two warps.
    return Tuning(64 if roomy else 32, 2 if roomy else 1, 2 if capability[0] == 10 else 4)


def block(size: int) -> int:
    """The power of two that covers `size`, and at least the 16 that Triton's matmul needs."""
    return max(16, 1 << (size - 1).bit_length())


def rows_for(width: int) -> int:
    """How many rows of this width one program takes."""
    return max(1, _VALUES_A_PROGRAM // width)
