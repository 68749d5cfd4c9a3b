"""Counts the tokens of a request that the model would have to compute if nothing were cached."""

import hashlib

from onelook.ops.batch import Indexes
from onelook.prompt.prompts import common_length

_ROOT = -1


class DistinctTokens:
    """A trie of token ids, so that thousands of prompts which repeat one long state take no more memory than one."""

    def __init__(self) -> None:
        self.count = 0
        self._branches: list[Indexes] = []
        self._children: dict[tuple[int, int, int], int] = {}
        """Maps a parent branch's index, a depth and a token to the index of the branch that starts there."""
        self._hash = hashlib.sha256()

    @property
    def digest(self) -> bytes:
        """A hash that is equal for the same prompts in the same order."""
        return self._hash.digest()

    def add(self, ids: Indexes) -> None:
        parent, depth = _ROOT, 0
        while depth < len(ids):
            child = self._children.setdefault((parent, depth, int(ids[depth])), len(self._branches))
            if child == len(self._branches):
                self._branches.append(ids[depth:].copy())
                break
            parent, depth = child, depth + common_length(self._branches[child], ids[depth:])
        self.count += len(ids) - depth
        self._hash.update(f"{parent} {depth} {len(ids)} ".encode() + ids[depth:].tobytes())
