"""A linear layer with a LoRA, at the cost of one narrow product more than without."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from onelook.ops.plain_linear import FoldedLinear


class CudaLinear(FoldedLinear):
    """cuBLAS reads and writes rows that have gaps between them, so the folded product's input needs no copy."""

    def of_written(self, write: Callable[[Tensor], object], tokens: int, adapter: str | None) -> Tensor:
        """The layer's output for the input that `write` stores in the `[tokens, inputs]` tensor that it is given."""
        wide = self.weight.new_empty((tokens, self.inputs + self.spare))
        x, low_rank = wide[:, : self.inputs], wide[:, self.inputs :]
        write(x)
        if adapter not in self.downs:
            return self.base(x)
        torch.mm(x, self.downs[adapter].T, out=low_rank)
        return functional.linear(wide, self.weight, self.bias)

    def base(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight[:, : self.inputs], self.bias)
