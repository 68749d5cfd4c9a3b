"""The prefix tree: every prompt in flight or in the cache, with each shared token stored and computed once.

Recurrent state cannot be rolled back. So a prompt can branch off anywhere among tokens that are still to be computed,
but among computed ones only where their state was kept. These hold between any two calls:

1. A node is in the tree exactly as long as somebody holds it or one of its descendants.
2. Its computed tokens are its first `done`, and a child has computed tokens only if all of its parent's are computed.
3. Its `slot`, if it has one, is the recurrent state after its computed tokens. It has one while it is partly computed,
   while a child that has not begun needs it, and for as long as it lives if it is marked or generated.
4. Its `rows` are its computed tokens' places in the KV cache. They are freed when no descendant can attend to them
   any more, after which only its `hidden` can be reused.
5. Every slot and row that is out of the pools belongs to exactly one node.
6. Two tenants' prompts share no node beyond the recipe's fixed prefix, because their keys differ right after it.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from onelook.checkpoint import AdapterKey
from onelook.engine.pools import Pools
from onelook.engine.vision_pass import VisionPass
from onelook.model.positions import prompt_positions
from onelook.ops.batch import NO_SLOT, Indexes
from onelook.prompt.prompts import Prompt, common_length

NODE_BYTES, TOKEN_BYTES = 2048, 48
"""The tree's own memory for each node and each token, which shows beside the state of a small model."""
_NONE = np.empty(0, dtype=np.int64)


def _keys_of(ids: Indexes, prompt: Prompt, tenant: str) -> Indexes:
    """What prompts are matched by: the token ids, with digests mixed in that tell images and tenants apart."""
    keys = ids.copy()
    for start, picture in prompt.images:  # The sign bit is set, so that an image's keys can equal no token's id.
        keys[start : start + picture.tokens] = np.resize(
            np.frombuffer(picture.digest, np.int64) | -(2**63), picture.tokens
        )
    salt = hashlib.sha256(tenant.encode(errors="surrogatepass")).digest()
    keys[prompt.fixed : prompt.fixed + 1] ^= np.frombuffer(salt, np.int64, count=1)
    return keys


def positions_of(prompt: Prompt, generated: int = 0) -> Indexes:
    """The rotary positions of the prompt's tokens, and of that many more after them."""
    grids = [(start, *picture.token_grid) for start, picture in prompt.images]
    return prompt_positions(prompt.length + generated, grids)


@dataclass(eq=False, repr=False)
class Node:
    """A run of tokens, of which the first `done` are computed."""

    parent: Node | None
    start: int
    """The index of its first token in the prompt."""
    ids: Indexes
    keys: Indexes
    """What its tokens are matched by: see `_keys_of`. They are not the keys of attention."""
    positions: Indexes
    images: list[tuple[int, VisionPass]] = field(default_factory=list)
    """The images among its uncomputed tokens, each paired with the index of its first token in the prompt."""
    children: dict[int, list[Node]] = field(default_factory=dict)
    """Its children, by their first key. Several share a key if one was computed past the point where they part."""
    done: int = 0
    rows: Indexes = field(default_factory=lambda: _NONE)
    slot: int = NO_SLOT
    """The state after the computed tokens, for as long as something needs it."""
    hidden: Tensor | None = None
    """The last token's hidden state, if `wanted`."""
    wanted: bool = False
    """Whether a prompt ends here, so that the last token's hidden state is needed."""
    marked: bool = False
    """Whether a recipe's mark ends here, so that its state is kept for as long as the node lives."""
    generated: bool = False
    """Whether it holds a generation's own tokens, which grow and which no prompt shares."""
    holders: int = 0
    """How many jobs and cache entries hold this very node."""

    @property
    def end(self) -> int:
        return self.start + len(self.keys)

    @property
    def left(self) -> int:
        """How many of its tokens are still to be computed."""
        return len(self.keys) - self.done

    def path(self) -> Iterator[Node]:
        """This node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def offspring(self) -> Iterator[Node]:
        return (child for siblings in self.children.values() for child in siblings)

    def trim_images(self) -> None:
        first = self.start + self.done
        self.images = [(at, x) for at, x in self.images if max(at, first) < min(at + x.tokens, self.end)]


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
    """The leaves in depth-first order, small subtrees first, so that at most log₂(leaves) parents hold a state."""
    nodes = nodes_above(leaves)
    sizes: Counter[Node | None] = Counter(leaves)
    for node in reversed(nodes):
        sizes[node.parent] += sizes[node]
    children: defaultdict[Node | None, list[Node]] = defaultdict(list)
    for node in sorted(nodes, key=lambda node: sizes[node]):
        children[node.parent].append(node)
    ranks: dict[Node, int] = {}
    unvisited = children[nodes[0].parent][::-1]
    while unvisited:
        node = unvisited.pop()
        ranks[node] = len(ranks)
        unvisited += children[node][::-1]
    return sorted(leaves, key=lambda leaf: ranks[leaf])


class PrefixTree:
    """The tree has a root for each adapter, since the same tokens give other states under another adapter."""

    def __init__(self, pools: Pools) -> None:
        self.pools = pools
        self._roots: dict[AdapterKey | None, Node] = {}

    def insert(
        self,
        prompt: Prompt,
        adapter: AdapterKey | None,
        images: Sequence[VisionPass],
        *,
        tenant: str = "",
        continued: bool = False,
    ) -> Node:
        """Hold and return the node where the prompt ends. A `continued` prompt keeps its state there, for `extend`."""
        ids = prompt.ids
        keys = _keys_of(ids, prompt, tenant)
        root = self._roots.setdefault(adapter, Node(None, 0, _NONE, _NONE, _NONE))
        depth, node = max(self._entries(root, keys, continued), key=lambda entry: entry[0])
        node = self._cut(node, depth)
        if depth < len(keys):
            own = ids[depth:].copy(), keys[depth:].copy(), positions_of(prompt)[:, depth:].copy()
            placed = [(start, image) for (start, _), image in zip(prompt.images, images, strict=True)]
            node = _attach(Node(node, depth, *own, placed))
        node.wanted = True
        self.hold([node])
        for mark in (prompt.fixed, *prompt.shared, len(keys) if continued else 0):
            self._mark(node, mark)
        return node

    def extend(self, leaf: Node, token: int) -> Node:
        """Add a token to a continued prompt. The hold moves to the node that is returned."""
        ids, position = np.array([token], dtype=np.int64), np.full((3, 1), leaf.positions[:, -1].max() + 1)
        if not leaf.generated:
            leaf.holders -= 1
            return _attach(Node(leaf, leaf.end, ids, ids, position, wanted=True, generated=True, holders=1))
        leaf.ids = leaf.keys = np.append(leaf.ids, ids)
        leaf.positions, leaf.hidden = np.append(leaf.positions, position, axis=1), None
        return leaf

    def hold(self, leaves: Iterable[Node]) -> None:
        for leaf in leaves:
            leaf.holders += 1

    def release(self, leaves: Sequence[Node]) -> None:
        for leaf in leaves:
            leaf.holders -= 1
        self.free_unneeded(leaves)

    def free_unneeded(self, leaves: Iterable[Node]) -> None:
        """Among these nodes and their ancestors, free the nodes, slots and rows that nothing needs any more."""
        for node in reversed(nodes_above(leaves)):
            if not node.holders and not node.children:
                _detach(node)
            elif node.left or node.generated or (node.marked and node.slot != NO_SLOT):
                continue
            if all(child.done for child in node.offspring()):
                self.pools.slots.give([node.slot] if node.slot != NO_SLOT else [])
                node.slot = NO_SLOT
                if not any(child.left or len(child.rows) for child in node.offspring()):
                    self.pools.rows.give(node.rows.tolist())
                    node.rows = _NONE

    def _entries(self, root: Node, keys: Indexes, continued: bool) -> Iterator[tuple[int, Node]]:
        """Each place where a prompt with these keys could join the tree: its depth, and the node that it lies in."""
        yield 0, root
        matched = [root]
        while matched:
            parent = matched.pop()
            for node in parent.children.get(int(keys[parent.end]), []):
                shared = 0 if node.generated else common_length(node.keys, keys[node.start :])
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
        """Keep the state at this depth above the leaf, unless it has been computed and dropped already."""
        for node in leaf.path():
            if node.start < depth <= node.end:
                computed = node.start + node.done
                if depth > computed or (depth == computed and node.slot != NO_SLOT):
                    self._cut(node, depth).marked = True
                return

    def _cut(self, node: Node, depth: int) -> Node:
        """Split a node at this depth, and return the upper part. `node` becomes the lower, and keeps its holders."""
        if depth == node.end:
            return node
        count = depth - node.start
        _detach(node)
        first = node.ids[:count].copy(), node.keys[:count].copy(), node.positions[:, :count].copy()
        upper = Node(node.parent, node.start, *first, node.images, done=node.done, rows=node.rows, slot=node.slot)
        node.ids, node.keys, node.positions = node.ids[count:], node.keys[count:], node.positions[:, count:]
        node.parent, node.start = upper, depth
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
