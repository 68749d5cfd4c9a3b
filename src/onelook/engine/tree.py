"""The prefix tree: every prompt in flight or in the cache, with each shared token stored and computed once.

Recurrent state cannot be rolled back. So a prompt can branch off anywhere among tokens that are still to be computed,
but among computed ones only where their state was kept.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from onelook.checkpoint import AdapterKey
from onelook.engine.encoding import Encoding
from onelook.engine.pools import Pools
from onelook.model.positions import prompt_positions
from onelook.ops.batch import NO_SLOT, Indexes
from onelook.prompt.prompts import Prompt, common_length

_NONE = np.empty(0, dtype=np.int64)


def keys_of(prompt: Prompt) -> Indexes:
    """The token ids, with negative numbers from each image's digest in place of its placeholders."""
    keys = prompt.ids.copy()
    for start, picture in prompt.images:
        keys[start : start + picture.tokens] = np.resize(
            np.frombuffer(picture.digest, np.int64) | -(2**63), picture.tokens
        )
    return keys


def positions_of(prompt: Prompt) -> Indexes:
    return prompt_positions(len(prompt.ids), [(start, *picture.token_grid) for start, picture in prompt.images])


@dataclass(eq=False, repr=False)
class Node:
    """A run of tokens, of which the first `done` are computed."""

    parent: "Node | None"
    start: int
    keys: Indexes
    positions: Indexes
    images: list[tuple[int, Encoding]] = field(default_factory=list)
    """Those among the tokens still to be computed, each after its first token's index in the prompt."""
    children: dict[int, list["Node"]] = field(default_factory=dict)
    """By first key. Several can share one, if an earlier child was computed past the point where they part."""
    done: int = 0
    rows: Indexes = field(default_factory=lambda: _NONE)
    slot: int = NO_SLOT
    """The state after the computed tokens, for as long as something needs it."""
    hidden: Tensor | None = None
    """The last token's hidden state, if `wanted`."""
    wanted: bool = False
    marked: bool = False
    """Its state is kept for as long as the node lives."""
    private: bool = False
    """A generation's own tokens: they grow, and no prompt shares them."""
    holders: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.keys)

    @property
    def left(self) -> int:
        return len(self.keys) - self.done

    def path(self) -> Iterator["Node"]:
        """This node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def offspring(self) -> Iterator["Node"]:
        return (child for siblings in self.children.values() for child in siblings)

    def trim_images(self) -> None:
        first = self.start + self.done
        self.images = [(at, x) for at, x in self.images if max(at, first) < min(at + x.picture.tokens, self.end)]


def nodes_above(leaves: Iterable[Node]) -> list[Node]:
    """The leaves and their ancestors, once each: parents first, and otherwise in the leaves' order."""
    found: dict[Node, None] = {}
    for leaf in leaves:
        fresh = []
        for node in leaf.path():
            if node in found:
                break
            fresh.append(node)
        found.update(dict.fromkeys(reversed(fresh)))
    return list(found)


def depth_first(leaves: Sequence[Node]) -> list[Node]:
    """Small subtrees before large ones, so that at most log₂(leaves) parents wait with their state at any time."""
    sizes = Counter(node for leaf in leaves for node in leaf.path())
    ranks = {node: (size, number) for number, (node, size) in enumerate(sizes.items())}
    return sorted(leaves, key=lambda leaf: [ranks[node] for node in leaf.path()][::-1])


class PrefixTree:
    """A node lives for as long as somebody holds it or one of its descendants."""

    def __init__(self, pools: Pools) -> None:
        self.pools = pools
        self._roots: dict[AdapterKey | None, Node] = {}

    def insert(self, prompt: Prompt, adapter: AdapterKey | None, encodings: Sequence[Encoding]) -> Node:
        """Hold and return the node where the prompt ends."""
        keys, continued = keys_of(prompt), prompt.labels is None
        root = self._roots.setdefault(adapter, Node(None, 0, _NONE, _NONE))
        depth, node = max(self._entries(root, keys, continued), key=lambda entry: entry[0])
        node = self._cut(node, depth)
        if depth < len(keys):
            images = [(start, encoding) for (start, _), encoding in zip(prompt.images, encodings, strict=True)]
            node = _attach(Node(node, depth, keys[depth:].copy(), positions_of(prompt)[:, depth:].copy(), images))
        node.wanted = True
        self.hold(node)
        for mark in (prompt.fixed, *prompt.shared, len(keys) if continued else 0):
            self._mark(node, mark)
        return node

    def extend(self, leaf: Node, token: int) -> Node:
        """Add a token to a continued prompt. The hold moves to the node that is returned."""
        key, position = np.array([token], dtype=np.int64), np.full((3, 1), leaf.positions[:, -1].max() + 1)
        if not leaf.private:
            return _attach(Node(leaf, leaf.end, key, position, wanted=True, private=True, holders=1))
        leaf.keys, leaf.positions = np.append(leaf.keys, key), np.append(leaf.positions, position, axis=1)
        leaf.hidden = None
        return leaf

    def hold(self, leaf: Node) -> None:
        for node in leaf.path():
            node.holders += 1

    def release(self, leaf: Node) -> None:
        for node in leaf.path():
            node.holders -= 1
        self.tidy(leaf)

    def tidy(self, leaf: Node) -> None:
        """Free what nothing needs any more, from a node upwards."""
        for node in leaf.path():
            if not node.holders:
                _detach(node)
            elif node.left or node.private or (node.marked and node.slot != NO_SLOT):
                continue
            if all(child.done for child in node.offspring()):
                self.pools.slots.give([node.slot] if node.slot != NO_SLOT else [])
                node.slot = NO_SLOT
                if not any(child.left or len(child.rows) for child in node.offspring()):
                    self.pools.rows.give(node.rows.tolist())
                    node.rows = _NONE

    def _entries(self, root: Node, keys: Indexes, continued: bool) -> Iterator[tuple[int, Node]]:
        """Each depth, with the node that it lies in, from which these keys could go on."""
        yield 0, root
        matched = [root]
        while matched:
            parent = matched.pop()
            for node in parent.children.get(int(keys[parent.end]), []):
                shared = 0 if node.private else common_length(node.keys, keys[node.start :])
                depth, has_state = node.start + shared, shared == node.done and node.slot != NO_SLOT
                if shared > node.done:
                    yield depth, node
                elif depth < len(keys):
                    yield from [(depth, node)] if has_state else []
                elif depth == node.end and node.hidden is not None and (has_state or not continued):
                    yield depth, node
                if shared == len(node.keys) and depth < len(keys):
                    matched.append(node)

    def _mark(self, leaf: Node, depth: int) -> None:
        for node in leaf.path():
            if node.start < depth <= node.end:
                computed = node.start + node.done
                if depth > computed or (depth == computed and node.slot != NO_SLOT):
                    self._cut(node, depth).marked = True
                return

    def _cut(self, node: Node, depth: int) -> Node:
        """The node that ends at this depth. Below a cut, `node` stays the object that its holders know."""
        if depth == node.end:
            return node
        count = depth - node.start
        _detach(node)
        upper = Node(node.parent, node.start, node.keys[:count].copy(), node.positions[:, :count].copy(), node.images)
        upper.done, upper.rows, upper.slot, upper.holders = node.done, node.rows, node.slot, node.holders
        node.parent, node.start, node.keys, node.positions = upper, depth, node.keys[count:], node.positions[:, count:]
        node.done, node.rows, node.slot = 0, _NONE, NO_SLOT
        _attach(node)
        return _attach(upper)


def _attach(node: Node) -> Node:
    assert node.parent is not None
    node.parent.children.setdefault(int(node.keys[0]), []).append(node)
    node.trim_images()
    return node


def _detach(node: Node) -> None:
    assert node.parent is not None
    key = int(node.keys[0])
    node.parent.children[key].remove(node)
    if not node.parent.children[key]:
        del node.parent.children[key]
