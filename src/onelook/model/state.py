"""The decoder's state after a prefix: slots of recurrent state, and rows of the KV cache."""

import torch
from torch import Tensor

from onelook.checkpoint import TextConfig
from onelook.ops.interface import DeltaState, KeyValues, Ops


class State:
    """The pools of slots and rows for all layers. A slot or row is uninitialized until a pass writes it."""

    def __init__(self, config: TextConfig, ops: Ops) -> None:
        attention_layers = config.layer_types.count("full_attention")
        delta_layers = len(config.layer_types) - attention_layers
        memory = config.linear_num_value_heads, config.linear_key_head_dim, config.linear_value_head_dim
        channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + memory[0] * memory[2]
        conv_tail = config.linear_conv_kernel_dim - 1, channels
        row_shape = attention_layers, 0, config.num_key_value_heads, config.head_dim
        self.slots = (
            torch.empty((delta_layers, 0, *memory), device=ops.device, dtype=torch.float32),
            torch.empty((delta_layers, 0, *conv_tail), device=ops.device, dtype=torch.float32),
        )
        self.rows = tuple(torch.empty(row_shape, device=ops.device, dtype=ops.dtype) for _ in range(2))
        self.slot_bytes, self.row_bytes = _entry_bytes(self.slots), _entry_bytes(self.rows)

    def reserve(self, slots: int, rows: int) -> None:
        """Make room for at least this many, keeping what is there."""
        self.slots = _grown(self.slots[0], slots), _grown(self.slots[1], slots)
        self.rows = tuple(_grown(pool, rows) for pool in self.rows)

    def delta(self, layer: int) -> DeltaState:
        return DeltaState(*(pool[layer] for pool in self.slots))

    def key_values(self, layer: int) -> KeyValues:
        return KeyValues(*(pool[layer] for pool in self.rows))


def _entry_bytes(pools: tuple[Tensor, ...]) -> int:
    return sum(len(pool) * pool.shape[2:].numel() * pool.element_size() for pool in pools)


def _grown(pool: Tensor, count: int) -> Tensor:
    layers, capacity, *entry = pool.shape
    if count <= capacity:
        return pool
    grown = pool.new_empty((layers, max(count, capacity * 3 // 2), *entry))
    grown[:, :capacity] = pool
    return grown
