"""The scheduling policy, which decides whose turn it is. Work is measured in tokens of the decoder."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from onelook.engine.jobs import Job
from onelook.engine.slices import Bounds
from onelook.engine.tree import Node, nodes_above
from onelook.prompt.prompts import Prompt

PATIENCE = 4
"""The oldest request gets a slice whenever this many slices of work have gone ahead of it."""
GENERATION_TOKENS = 131_072
"""Later generations wait while the earlier ones have this many tokens in the KV cache, which is 4 GiB on the 4B."""


@dataclass(eq=False)
class Ticket:
    """A job's place in the prefix tree and in the queue."""

    job: Job[Any]
    bounds: Bounds
    """The limits on a pass that it leads: the engine's, or smaller ones after this job ran out of memory."""
    retry_key: object
    """The cache's key for its unfinished work. A retry of the request by the same tenant has the same key."""
    uninserted: Iterator[Prompt] | None = None
    """This round's prompts that are not in the tree yet."""
    leaves: list[Node] = field(default_factory=list)
    """Where this round's prompts end."""
    order: list[Node] = field(default_factory=list)
    """The same leaves, in the order in which to compute them."""
    earlier_leaves: list[Node] = field(default_factory=list)
    """The leaves of earlier rounds, which it holds until it ends."""
    runnable: bool = False
    """False while its prompts are being inserted, and while its plan works on their logits."""
    first_cost: float = 0
    """The work of its first round, against which progress is reported."""
    remaining_cost: float = 0
    """The work left after the last step that it took part in. Other jobs may have computed some of it since."""
    short: bool = False
    """Whether this round fits in one slice."""
    started: bool = False
    marks: set[Node] = field(default_factory=set)
    """The nodes above its leaves that keep their state for as long as it holds them."""
    alone: bool = False
    """Set after a shared pass has failed. From then on it shares no pass, so that the fault can be told apart."""

    @property
    def decoding(self) -> bool:
        """Whether it is a generation past its prompt, which needs one token at a time."""
        return self.job.next_token is not None

    @property
    def urgency(self) -> tuple[bool, float]:
        """A sort key, smallest first. A started request holds memory, so only one of half its size interrupts it.

        Short requests count only by the power of two of their work. So those of about one size go in the order of their
        arrival, and one that is a few tokens longer is not passed over again and again.
        """
        work = self.remaining_cost / (2 if self.started else 1)
        return not self.short, int(work).bit_length() if self.short else work

    def pending(self) -> list[Node]:
        """The nodes that it waits for, parents first."""
        return [node for node in nodes_above(leaf for leaf in self.order if leaf.left) if node.left]


class Priorities:
    """Short requests go first, then the one with the least work left. The oldest and the generations never starve."""

    def __init__(self, bounds: Bounds) -> None:
        self._bounds = bounds
        self._ahead_of_oldest = 0.0
        """The work that has gone ahead of the oldest request, and has not been made up to it yet."""
        self._ahead_though_overdue = 0.0
        """Short requests go ahead even when it is the oldest's turn, until they add up to one more slice."""
        self._since_decoding = 0.0
        """The work that has been done since the generations last got a token."""

    def rank(self, tickets: Sequence[Ticket]) -> list[Ticket]:
        """Given all tickets in the order of their arrival, those that may run now, the most urgent first."""
        decoding, prefilling = self._runnable(tickets)
        oldest = prefilling[0] if prefilling else None
        prefilling.sort(key=lambda ticket: ticket.urgency)
        if oldest and self._overdue and (not prefilling[0].short or self._ahead_though_overdue >= self._bounds.tokens):
            prefilling.sort(key=lambda ticket: ticket is not oldest)
        # Generations give way to prompts, but get a token after each slice's worth of other work.
        return decoding + prefilling if self._since_decoding >= self._bounds.tokens else prefilling + decoding

    def record(self, tickets: Sequence[Ticket], group: Sequence[Ticket], work: float) -> None:
        """Account for a step that was done for a group among these tickets."""
        self._since_decoding = 0 if any(ticket.decoding for ticket in group) else self._since_decoding + work
        _, prefilling = self._runnable(tickets)
        if not prefilling:
            self._ahead_of_oldest = self._ahead_though_overdue = 0
        elif prefilling[0] in group:
            self._ahead_of_oldest, self._ahead_though_overdue = max(0, self._ahead_of_oldest - PATIENCE * work), 0
        else:
            self._ahead_though_overdue += work * self._overdue
            self._ahead_of_oldest += work

    def _runnable(self, tickets: Sequence[Ticket]) -> tuple[list[Ticket], list[Ticket]]:
        """The tickets that may run now, in two lists: those that decode a token, and those that prefill prompts."""
        # A generation holds its states until it ends, so only the earliest run: as many as fit in a pass and in memory.
        generations = [ticket for ticket in tickets if ticket.job.generates]
        totals = accumulate(sum(leaf.end for leaf in ticket.leaves) for ticket in generations)
        fitting = sum(total <= GENERATION_TOKENS for total in totals)
        parked = set(generations[max(1, min(fitting, self._bounds.slots)) :])
        runnable = [ticket for ticket in tickets if ticket.runnable and ticket not in parked]
        return [x for x in runnable if x.decoding], [x for x in runnable if not x.decoding]

    @property
    def _overdue(self) -> bool:
        return self._ahead_of_oldest >= PATIENCE * self._bounds.tokens


def cost_of(nodes: Sequence[Node]) -> float:
    """The work that these nodes still need, in tokens of the decoder, with that of encoding their images."""
    images = {image for node in nodes for _, image in node.images}
    return sum(node.left for node in nodes) + sum(image.remaining_cost for image in images)
