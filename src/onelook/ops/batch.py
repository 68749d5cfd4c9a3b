"""The shape of one pass: a forest of token runs, laid out flat."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Indexes = NDArray[np.int64]
NO_SLOT = -1


class Run(NamedTuple):
    """Consecutive tokens of one branch. Runs lie end to end in the batch, each after its parent."""

    length: int
    source: int
    """The slot with the recurrent state and convolution tail before the run; `NO_SLOT` at the start of a prompt."""
    target: int
    """The slot that takes the state after the run; `NO_SLOT` if nothing continues. No other run writes to it,
    and only later runs read it."""
    context: Indexes
    """The key and value rows of every token from the start of the prompt to the end of the run."""
    output: bool
    """Whether the hidden state of the last token is wanted."""


@dataclass(frozen=True)
class Batch:
    """The runs of one pass. It has nothing to do with `onelook batch`, whose files are in the `batch` package."""

    runs: tuple[Run, ...]

    def layout[T](self, make: Callable[..., T], *arguments: Hashable) -> T:
        """`make(self, *arguments)`, computed once for all the layers of a pass."""
        key = make, arguments
        if key not in self._layouts:
            self._layouts[key] = make(self, *arguments)
        made: T = self._layouts[key]
        return made

    @cached_property
    def _layouts(self) -> dict[Hashable, Any]:
        return {}

    @cached_property
    def starts(self) -> Indexes:
        """Each run's first token, then the number of tokens."""
        return np.cumsum([0, *(run.length for run in self.runs)], dtype=np.int64)

    @cached_property
    def slots(self) -> Indexes:
        """`[runs, 2]`: source and target."""
        return np.array([(run.source, run.target) for run in self.runs], dtype=np.int64)

    @cached_property
    def rows(self) -> Indexes:
        """The row that takes each token's key and value."""
        return np.concatenate([run.context[-run.length :] for run in self.runs])

    @cached_property
    def contexts(self) -> Indexes:
        """All runs' contexts, end to end."""
        return np.concatenate([run.context for run in self.runs])

    @cached_property
    def context_starts(self) -> Indexes:
        return np.cumsum([0, *(len(run.context) for run in self.runs)], dtype=np.int64)

    @cached_property
    def outputs(self) -> Indexes:
        """The tokens whose hidden state is wanted."""
        return self.starts[1:][[run.output for run in self.runs]] - 1

    @cached_property
    def final(self) -> Batch:
        """The output tokens alone: all that the last layer has to attend from."""
        return Batch(tuple(run._replace(length=1) for run in self.runs if run.output))
