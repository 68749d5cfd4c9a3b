"""Work that the first request would otherwise pay for: compiling the kernels, and the first use of memory."""

import numpy as np

from onelook.checkpoint import AdapterKey
from onelook.model.qwen import Model
from onelook.model.state import State
from onelook.ops.batch import NO_SLOT, Batch, Run

_TOKENS = 128
"""Enough to reach the usual kernels. With a few tokens a CPU takes others, and quantizes no block of keys."""
_USUAL_SLOTS, _USUAL_ROWS, _USUAL_PATCHES = 6, 1536, 4000
"""What a screenshot of 1280x800 with a handful of questions needs."""
_WIDTHS_OF_RESULTS = 9
"""The float32 results that a block of the vision tower holds at once are about this many times as wide as the tower."""


def warm(model: Model, adapter: AdapterKey | None) -> None:
    if tower := model.vision:
        config = tower.config
        side = 2 * config.spatial_merge_size
        patches = tower.places.new_zeros((side * side, config.in_channels * config.patch_size**2))
        for _ in tower.encode(patches, (side, side), adapter):
            pass
    tokens, state = np.arange(_TOKENS), model.new_state()
    state.reserve(1, _TOKENS)
    batch = Batch((Run(_TOKENS, NO_SLOT, 0, tokens, output=True),))
    hidden = model.forward(model.embed(tokens, []), np.tile(tokens, (3, 1)), batch, state, adapter, lambda _: None)
    model.logits(hidden, [0])


def touch_memory(model: Model, state: State) -> None:
    """Write to the memory that a usual request takes on a CPU. A fresh gigabyte can cost a virtual machine 2 s."""
    for pools, count in (state.slots, _USUAL_SLOTS), (state.rows, _USUAL_ROWS):
        for pool in pools:
            pool[:, :count].zero_()
    if tower := model.vision:
        model.ops.touch(4 * _USUAL_PATCHES * _WIDTHS_OF_RESULTS * tower.config.hidden_size)
