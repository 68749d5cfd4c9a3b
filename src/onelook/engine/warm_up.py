"""Runs every kernel once, so that the first request pays for no compilation."""

import numpy as np

from onelook.checkpoint import AdapterKey
from onelook.model.qwen import Model
from onelook.ops.batch import NO_SLOT, Batch, Run

_TOKENS = 128
"""Enough to reach the usual kernels. With a few tokens a CPU takes others, and quantizes no block of keys."""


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
