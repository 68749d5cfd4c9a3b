"""Where each token is, and the rotary angles that follow from it."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from onelook.checkpoint import TextConfig
from onelook.ops.batch import Indexes
from onelook.ops.interface import Rotation


def prompt_positions(length: int, images: Iterable[tuple[int, int, int]]) -> Indexes:
    """`[3, length]`: time, row and column, given each image's first token and its rows and columns of tokens.

    Text counts up on all three axes. After an image it continues from the largest position, not from the token count.
    """
    positions = np.tile(np.arange(length, dtype=np.int64), (3, 1))
    for start, rows, columns in images:
        end = start + rows * columns
        positions[:, start:end] = positions[0, start] + np.indices((1, rows, columns)).reshape(3, -1)
        positions[:, end:] -= rows * columns - max(rows, columns)
    return positions


def frequencies(theta: float, pairs: int) -> Tensor:
    result: Tensor = 1.0 / theta ** (torch.arange(pairs, dtype=torch.float32) / pairs)
    return result


def rotation(angles: Tensor) -> Rotation:
    return Rotation(angles.cos(), angles.sin())


class InterleavedRope:
    """M-RoPE: channel pairs take turns among time, row and column until the row's and column's sections are used up."""

    def __init__(self, config: TextConfig, device: torch.device) -> None:
        pairs = config.rotary_dim // 2
        axes = [pair % 3 if pair < 3 * config.mrope_section[pair % 3] else 0 for pair in range(pairs)]
        self.axes = torch.tensor(axes, device=device)
        self.frequencies = frequencies(config.rope_theta, pairs).to(device)

    def __call__(self, positions: Tensor) -> Rotation:
        return rotation(positions[self.axes].T.contiguous() * self.frequencies)
