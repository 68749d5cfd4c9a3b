"""One pass over as much of the tree as fits in it."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from onelook.checkpoint import AdapterKey
from onelook.engine.tree import Node, PrefixTree
from onelook.model.qwen import Model
from onelook.ops.batch import NO_SLOT, Batch, Run


class Bounds(NamedTuple):
    """The most that one pass takes on."""

    tokens: int
    slots: int
    """How many new recurrent states it may keep."""
    depth: int
    """How many runs may form a chain, in which each starts from the state of the one before."""


class Slice:
    """The first of the given nodes, parents before children, up to the bounds. The last may be cut short."""

    def __init__(self, nodes: Iterable[Node], bounds: Bounds) -> None:
        self.counts: dict[Node, int] = {}
        self.tokens = slots = 0
        depths: dict[Node | None, int] = {}
        for node in nodes:
            count = min(node.left, bounds.tokens - self.tokens)
            depths[node] = depths.get(node.parent, 0) + 1
            slots += _needs_state(node, count) and node.slot == NO_SLOT
            if not count or depths[node] > bounds.depth or slots > bounds.slots:
                break
            self.counts[node] = count
            self.tokens += count

    def run(
        self, model: Model, tree: PrefixTree, adapter: AdapterKey | None, progress: Callable[[float], None]
    ) -> None:
        """All or nothing: a pass writes only to fresh slots and rows, which the tree adopts once it has succeeded."""
        pools, counts = tree.pools, self.counts
        continued = [node for node, count in counts.items() if _needs_state(node, count)]
        pools.reserve(len(continued), self.tokens)
        targets = dict(zip(continued, pools.slots.take(len(continued)).tolist(), strict=True))
        fresh = {node: pools.rows.take(count) for node, count in counts.items()}
        try:
            rows = {node: np.concatenate([node.rows, fresh[node]]) for node in counts}
            runs = [
                Run(
                    length=count,
                    source=node.slot if node.done or not node.parent else targets.get(node.parent, node.parent.slot),
                    target=targets.get(node, NO_SLOT),
                    context=np.concatenate([rows.get(above, above.rows) for above in node.path()][::-1]),
                    output=node.wanted and count == node.left,
                )
                for node, count in counts.items()
            ]
            hidden = iter(self._forward(model, Batch(tuple(runs)), tree, adapter, progress))
            outputs = [next(hidden).clone() if run.output else None for run in runs]
        except BaseException:
            pools.slots.give(targets.values())
            pools.rows.give(np.concatenate(list(fresh.values())).tolist())
            raise
        for node, run, output in zip(counts, runs, outputs, strict=True):
            pools.slots.give([node.slot] if node.done else [])
            node.done, node.rows, node.slot, node.hidden = node.done + run.length, rows[node], run.target, output
            node.trim_images()
        tree.free_unneeded(counts)

    def _forward(
        self,
        model: Model,
        batch: Batch,
        tree: PrefixTree,
        adapter: AdapterKey | None,
        progress: Callable[[float], None],
    ) -> Tensor:
        spans = {node: slice(node.done, node.done + count) for node, count in self.counts.items()}
        ids = np.concatenate([node.ids[span] for node, span in spans.items()])
        positions = np.concatenate([node.positions[:, span] for node, span in spans.items()], axis=1)
        embeddings = model.embed(ids, self._features(batch))
        return model.forward(embeddings, positions, batch, tree.pools.state, adapter, progress)

    def _features(self, batch: Batch) -> Iterator[tuple[int, Tensor]]:
        """The parts of images that fall in this pass, each after the index of its first token in the batch."""
        for (node, count), offset in zip(self.counts.items(), batch.starts.tolist(), strict=False):
            first = node.start + node.done
            for start, image in node.images:
                if start < first + count:
                    yield offset + max(0, start - first), image.finish()[max(0, first - start) : first + count - start]


def _needs_state(node: Node, count: int) -> bool:
    """Whether the state after `count` more of its tokens is needed."""
    return count < node.left or node.marked or node.generated or bool(node.children)
