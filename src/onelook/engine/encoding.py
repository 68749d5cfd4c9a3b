"""An image on its way through the vision tower."""

from collections.abc import Generator

from torch import Tensor

from onelook.checkpoint import AdapterKey
from onelook.model.qwen import Model
from onelook.prompt.images import Picture


class Encoding:
    """Shared by all prompts that show the picture, and dropped when their image tokens have been computed."""

    def __init__(self, model: Model, picture: Picture, adapter: AdapterKey | None) -> None:
        assert model.vision is not None
        self.tower, self.picture, self.adapter = model.vision, picture, adapter
        self.features: Tensor | None = None
        self._patches = picture.grid[0] * picture.grid[1]
        self.step_cost = self.tower.multiplications(self._patches) / model.multiplications / len(self.tower.blocks)
        """In tokens of the decoder."""
        self._steps: Generator[None, None, Tensor] | None = None
        self._left = len(self.tower.blocks)

    @property
    def cost(self) -> float:
        """Of what remains."""
        return 0 if self.features is not None else self._left * self.step_cost

    @property
    def nbytes(self) -> int:
        """The most that it holds between steps."""
        return self.picture.pixels.nbytes + self._patches * self.tower.config.hidden_size * 9

    def advance(self) -> None:
        """Run one block. After a failure, the next call starts over."""
        steps, self._steps = self._steps, None
        if steps is None:
            steps = self.tower.encode(self.picture.patches(self.tower.ops.device), self.picture.grid, self.adapter)
            self._left = len(self.tower.blocks)
        try:
            next(steps)
        except StopIteration as finished:
            self.features = finished.value
        else:
            self._steps, self._left = steps, self._left - 1

    def finish(self) -> Tensor:
        while self.features is None:
            self.advance()
        return self.features
