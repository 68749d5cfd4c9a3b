"""Keeps prefixes and image features after their requests have ended, in memory only."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

from onelook.engine.tree import NODE_BYTES, TOKEN_BYTES, Node, PrefixTree, nodes_above
from onelook.engine.vision_pass import VisionPass
from onelook.ops.batch import NO_SLOT


class Cache:
    """Holds nodes of the tree, as a request does. The least recently used go when it is over `capacity` bytes.

    A prefix that two entries share counts twice, so the real size is never above `size`.
    """

    def __init__(self, tree: PrefixTree, capacity: int) -> None:
        self.tree, self.capacity = tree, capacity
        self.size = 0
        self._entries: OrderedDict[Hashable, tuple[Sequence[Node], int]] = OrderedDict()
        self._pinned: set[Node] = set()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._entries

    def keep_marks(self, leaves: Sequence[Node], fixed: int) -> None:
        """Cache the state at each mark on the paths to these leaves.

        The one that ends the recipe's first `fixed` tokens is never evicted, and does not count towards `size`.
        """
        for node in nodes_above(leaves):
            if not node.marked or node.left or node in self._pinned:
                continue
            if node.end == fixed:
                self._pinned.add(node)
                self.tree.hold([node])
            else:
                self.keep(node, [node])

    def keep(self, key: Hashable, leaves: Sequence[Node]) -> None:
        """Keep everything that is computed above the leaves, finished or not, in place of the key's last entry."""
        self._add(key, leaves, self._bytes(leaves))

    def keep_features(self, image: VisionPass) -> None:
        """Keep a finished image alive, as its own entry's key, so that the scheduler finds it again."""
        self._add(image, (), image.nbytes + NODE_BYTES)

    def drop(self, key: Hashable) -> None:
        leaves, size = self._entries.pop(key, ((), 0))
        self.size -= size
        self.tree.release(leaves)

    def clear(self) -> None:
        for key in list(self._entries):
            self.drop(key)

    def _add(self, key: Hashable, leaves: Sequence[Node], size: int) -> None:
        if size > self.capacity:
            self.drop(key)
            return
        self.tree.hold(leaves)
        self.drop(key)
        while self.size + size > self.capacity:
            self.drop(next(iter(self._entries)))
        self._entries[key] = leaves, size
        self.size += size

    def _bytes(self, leaves: Sequence[Node]) -> int:
        state, pinned = self.tree.pools.state, set(nodes_above(self._pinned))
        nodes = [node for node in nodes_above(leaves) if node not in pinned]
        return sum(image.nbytes for image in {image for node in nodes for _, image in node.images}) + sum(
            (node.slot != NO_SLOT) * state.slot_bytes
            + len(node.rows) * state.row_bytes
            + (0 if node.hidden is None else node.hidden.nbytes)
            + len(node.keys) * TOKEN_BYTES
            + NODE_BYTES
            for node in nodes
        )
