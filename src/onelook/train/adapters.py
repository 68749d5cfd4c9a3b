"""The adapters that training starts from."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from onelook.checkpoint import Adapter, AdapterKey, Checkpoint
from onelook.checkpoint.inventory import is_visual, linear_modules, model_shapes
from onelook.protocol.errors import SetupError
from onelook.train.settings import ALPHA, RANK, Settings

DECODER_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
TOWER_TARGETS = ("linear_fc1", "linear_fc2")
"""A new adapter changes the modules that Cua-S1's do."""


class LoraWeights(NamedTuple):
    """Adds `scale · x Aᵀ Bᵀ` to a linear layer's output. The matrices are float32, whatever the model's precision."""

    a: Tensor
    b: Tensor
    scale: float


Adapters = Mapping[AdapterKey, Mapping[str, LoraWeights]]
"""Each adapter's LoRAs, by the module that they change."""


def starting_adapters(
    checkpoint: Checkpoint, trained: Collection[AdapterKey], settings: Settings, device: torch.device
) -> Adapters:
    """The checkpoint's adapters, and a new one for each kind of request in `trained` that has none.

    Only the matrices that are to be trained require gradients.
    """
    new = sorted(set(trained) - set(checkpoint.adapters))
    if not new and (settings.rank or settings.alpha):
        raise SetupError(
            f"--rank and --alpha describe a new adapter, but that of {checkpoint.name} is being continued: "
            "leave them out, or start anew with --adapter none"
        )
    adapters = {key: _copied(adapter, key) for key, adapter in checkpoint.adapters.items()}
    adapters |= {key: _new(checkpoint, key, settings) for key in new}
    for key, loras in adapters.items():
        for module, (a, b, scale) in loras.items():
            learns = key in trained and not (settings.freeze_vision and is_visual(module))
            loras[module] = LoraWeights(a.to(device).requires_grad_(learns), b.to(device).requires_grad_(learns), scale)
    if not parameters(adapters):
        raise SetupError("the adapter changes only the vision tower, so with --freeze-vision nothing would learn")
    return adapters


def parameters(adapters: Adapters) -> list[Tensor]:
    """The matrices that are trained, in an order that is the same on every start."""
    loras = (adapters[key][module] for key in sorted(adapters) for module in sorted(adapters[key]))
    return [matrix for lora in loras for matrix in (lora.a, lora.b) if matrix.requires_grad]


def _copied(adapter: Adapter, key: AdapterKey) -> dict[str, LoraWeights]:
    return {
        module: LoraWeights(lora.a.tensor().float().clone(), lora.b.tensor().float().clone(), lora.scale)
        for module, lora in adapter.modules.items()
        if key == "multimodal" or not is_visual(module)  # a lone adapter may have served both kinds of request
    }


def _new(checkpoint: Checkpoint, key: AdapterKey, settings: Settings) -> dict[str, LoraWeights]:
    """As PEFT starts one: A is uniform within ±1/√inputs and B is zero, so that no answer changes yet."""
    rank, generator = settings.rank or RANK, torch.Generator().manual_seed(settings.seed)
    targets = DECODER_TARGETS + (TOWER_TARGETS if key == "multimodal" and not settings.freeze_vision else ())
    loras = {}
    for module, (outputs, inputs) in linear_modules(model_shapes(checkpoint.config)).items():
        if module.rpartition(".")[2] in targets:
            a = torch.empty((rank, inputs), dtype=torch.float32).uniform_(-1, 1, generator=generator) / inputs**0.5
            loras[module] = LoraWeights(a, a.new_zeros((outputs, rank)), (settings.alpha or ALPHA) / rank)
    return loras
