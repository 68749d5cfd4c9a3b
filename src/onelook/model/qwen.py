"""The whole model: embeddings, vision tower, decoder and output rows."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from onelook.checkpoint import AdapterKey, Checkpoint
from onelook.model.decoder import Decoder
from onelook.model.state import State
from onelook.model.vision import VisionTower
from onelook.model.weights import Weights
from onelook.ops.batch import Batch, Indexes
from onelook.ops.interface import Lora, Ops
from onelook.ops.transfers import upload

Logits = NDArray[np.float32]


class Model:
    def __init__(self, checkpoint: Checkpoint, ops: Ops, weights: Weights | None = None) -> None:
        """Training passes its own `weights`, whose linear layers can learn."""
        weights, config = weights or Weights(checkpoint, ops), checkpoint.config
        self.ops, self.config = ops, config
        self.table = weights.stored("embed_tokens.weight")
        self.head = self.table if config.tie_word_embeddings else weights.stored("lm_head.weight")
        self.decoder = Decoder(weights, config.text)
        self.multiplications = sum(view.shape[0] * view.shape[1] for _, views in weights.linears for view in views)
        """Roughly how many multiplications the decoder spends on one token."""
        self.vision = VisionTower(weights.under("visual"), config.vision) if config.vision else None
        self._weights = weights
        self._head_loras = {
            key: Lora(*(x.to(ops.device) for x in lora)) for key, (lora,) in weights.loras("lm_head").items() if lora
        }

    def pack(self) -> None:
        """Rearrange the weights for faster products: worth it for anything beyond one short request."""
        self._weights.pack()

    def new_state(self) -> State:
        return State(self.config.text, self.ops)

    def embed(self, ids: Indexes, images: Iterable[tuple[int, Tensor]]) -> Tensor:
        """Float32 embeddings, with image features laid over the tokens from each given index on."""
        embeddings = self.table[upload(ids, self.ops.device)].float()
        for start, features in images:
            embeddings[start : start + len(features)] = features
        return embeddings

    def forward(
        self,
        embeddings: Tensor,
        positions: Indexes,
        batch: Batch,
        state: State,
        adapter: AdapterKey | None,
        progress: Callable[[float], None],
    ) -> Tensor:
        """Run one pass of the decoder, and return the float32 hidden state of each of the batch's output tokens."""
        return self.decoder(embeddings, upload(positions, self.ops.device), batch, state, adapter, progress)

    def logits(self, hidden: Tensor, tokens: Sequence[int] | None, adapter: AdapterKey | None = None) -> Logits:
        """Float32 logits of the given tokens, or of the whole vocabulary, for each hidden state."""
        return self.logits_on_device(hidden, tokens, adapter).cpu().numpy()

    def logits_on_device(self, hidden: Tensor, tokens: Sequence[int] | None, adapter: AdapterKey | None) -> Tensor:
        rows = slice(None) if tokens is None else upload(tokens, self.ops.device)
        logits = self.ops.logits(hidden, self.head[rows])
        if adapter in self._head_loras:
            down, up = self._head_loras[adapter]
            logits += hidden @ down.T @ up[rows].T
        return logits
