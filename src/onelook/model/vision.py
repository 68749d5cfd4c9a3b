"""The vision tower and its merger: patches in, one embedding for each image token out."""

import math
from collections.abc import Generator

import torch
from torch import Tensor
from torch.nn import functional

from onelook.checkpoint import AdapterKey, VisionConfig
from onelook.model.positions import frequencies, rotation
from onelook.model.weights import Weights
from onelook.ops.interface import Linear, Norm, Rotation


def _layer_norm(weights: Weights) -> Norm:
    return Norm(weights.floats("weight"), weights.floats("bias"), 1e-6)


def _linear(weights: Weights, name: str) -> Linear:
    return weights.linear(name, sensitive=True)


class Block:
    def __init__(self, weights: Weights, heads: int) -> None:
        self.ops, self.heads = weights.ops, heads
        self.attention_norm, self.mlp_norm = _layer_norm(weights.under("norm1")), _layer_norm(weights.under("norm2"))
        self.qkv, self.out = _linear(weights, "attn.qkv"), _linear(weights, "attn.proj")
        self.up, self.down = _linear(weights, "mlp.linear_fc1"), _linear(weights, "mlp.linear_fc2")

    def __call__(self, residual: Tensor, update: Tensor, angles: Rotation, adapter: AdapterKey | None) -> Tensor:
        """Adds the previous block's `update` to `residual`, and returns its own."""
        ops = self.ops
        x = ops.norm_linear(residual, update, self.attention_norm, self.qkv, adapter)
        queries, keys, values = x.unflatten(1, (3, self.heads, -1)).unbind(1)
        x = ops.attend_all(ops.rotate(queries, angles), ops.rotate(keys, angles), values)
        x = ops.norm_linear(residual, self.out(x.flatten(1), adapter), self.mlp_norm, self.up, adapter)
        return ops.gelu_linear(x, self.down, adapter)


class VisionTower:
    def __init__(self, weights: Weights, config: VisionConfig) -> None:
        self.ops, self.config = weights.ops, config
        # A still image is the same frame repeated, so the frames' weights add up to one product.
        patch_weight = weights.floats("patch_embed.proj.weight").sum(2).flatten(1)
        self.embed = self.ops.linear([patch_weight], weights.stored("patch_embed.proj.bias"), sensitive=True)
        side = math.isqrt(config.num_position_embeddings)
        self.places = weights.floats("pos_embed.weight").unflatten(0, (1, side, side)).permute(0, 3, 1, 2)
        self.frequencies = frequencies(config.rope_theta, config.hidden_size // config.num_heads // 4).to(
            self.ops.device
        )
        self.blocks = [Block(weights.under(f"blocks.{i}"), config.num_heads) for i in range(config.depth)]
        self.norm = _layer_norm(weights.under("merger.norm"))
        self.up, self.down = _linear(weights, "merger.linear_fc1"), _linear(weights, "merger.linear_fc2")

    def encode(
        self, patches: Tensor, grid: tuple[int, int], adapter: AdapterKey | None
    ) -> Generator[None, None, Tensor]:
        """Yields between blocks, so that other work can go in between. `grid` is the rows and columns of patches."""
        residual, angles = self._place(grid)
        update = self.embed(patches.to(self.ops.dtype))
        del patches
        for number, block in enumerate(self.blocks):
            if number:
                yield
            update = block(residual, update, angles, adapter)
        x = self.ops.add_norm(residual, update, self.norm)
        x = x.view(len(x) // self.config.spatial_merge_size**2, -1)
        # Features are cached, and a product's result may lie in a larger buffer that its backend wants back.
        return self.down(functional.gelu(self.up(x, adapter)), adapter).clone()

    def multiplications(self, patches: int) -> int:
        """Roughly how many multiplications an image takes: in the projections, the MLPs and attention."""
        width = self.config.hidden_size
        return self.config.depth * patches * width * (4 * width + 2 * self.config.intermediate_size + 2 * patches)

    def _place(self, grid: tuple[int, int]) -> tuple[Tensor, Rotation]:
        """Each patch's learned position embedding and rotary angles."""
        learned = functional.interpolate(self.places, grid, mode="bilinear", align_corners=True)[0].permute(1, 2, 0)
        axes = [torch.arange(size, device=self.ops.device) for size in grid]
        coordinates = self._merge_order(torch.stack(torch.meshgrid(axes, indexing="ij"), dim=-1))
        return self._merge_order(learned), rotation((coordinates[..., None] * self.frequencies).flatten(1))

    def _merge_order(self, x: Tensor) -> Tensor:
        """`[rows, columns, n]` to `[patches, n]`, with the patches of one image token together."""
        merge = self.config.spatial_merge_size
        squares: Tensor = x.unflatten(1, (-1, merge)).unflatten(0, (-1, merge))
        return squares.transpose(1, 2).flatten(0, 3).contiguous()
