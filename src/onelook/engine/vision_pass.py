"""An image on its way through the vision tower."""

from collections.abc import Generator

from torch import Tensor

from onelook.checkpoint import AdapterKey
from onelook.model.qwen import Model
from onelook.prompt.images import Picture

_BYTES_BETWEEN_BLOCKS = 9
"""For each channel of each patch: the residual and the last update in float32, and a little for the rotary angles."""


class VisionPass:
    """Encodes one picture, a block at a time, for all prompts that show it. Afterwards it holds only the features."""

    def __init__(self, model: Model, picture: Picture, adapter: AdapterKey | None) -> None:
        assert model.vision is not None
        self._tower, self._adapter = model.vision, adapter
        self._picture: Picture | None = picture
        self._patches = picture.grid[0] * picture.grid[1]
        self._blocks: Generator[None, None, Tensor] | None = None
        self._blocks_left = len(self._tower.blocks)
        self.tokens = picture.tokens
        self.features: Tensor | None = None
        self.block_cost = self._tower.multiplications(self._patches) / model.multiplications / self._blocks_left
        """The work of one block, counted in tokens of the decoder."""

    @property
    def remaining_cost(self) -> float:
        return 0 if self.features is not None else self._blocks_left * self.block_cost

    @property
    def nbytes(self) -> int:
        """The most memory that it holds between steps from now on."""
        if self.features is not None:
            return self.features.nbytes
        assert self._picture is not None
        return self._picture.pixels.nbytes + self._patches * self._tower.config.hidden_size * _BYTES_BETWEEN_BLOCKS

    def run_block(self) -> None:
        """After a failure, the next call starts again from the first block."""
        blocks, self._blocks = self._blocks, None
        if blocks is None:
            assert self._picture is not None
            tower, picture = self._tower, self._picture
            blocks = tower.encode(picture.patches(tower.ops.device), picture.grid, self._adapter)
            self._blocks_left = len(tower.blocks)
        try:
            next(blocks)
        except StopIteration as finished:
            self.features, self._picture = finished.value, None
        else:
            self._blocks, self._blocks_left = blocks, self._blocks_left - 1

    def finish(self) -> Tensor:
        while self.features is None:
            self.run_block()
        return self.features
