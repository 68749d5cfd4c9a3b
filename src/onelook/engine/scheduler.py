"""Decides what the model does next. One step is a block of the vision tower or a pass of the decoder."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import torch

from onelook.checkpoint import AdapterKey
from onelook.engine.cache import Cache
from onelook.engine.encoding import Encoding
from onelook.engine.jobs import Job, Totals, timed
from onelook.engine.pools import Pools
from onelook.engine.slices import Bounds, Slice
from onelook.engine.tree import Node, PrefixTree, depth_first, keys_of, nodes_above
from onelook.model.qwen import Logits, Model
from onelook.prompt.images import Picture

PATIENCE = 4
"""Later, smaller jobs go ahead of a job until they add up to this many times its cost."""
SMALLEST_SLICE = 64


@dataclass(eq=False)
class Ticket:
    """A job's place in the tree and in the queue."""

    job: Job
    bounds: Bounds
    key: bytes
    """The same for a retry of the request."""
    leaves: list[Node] = field(default_factory=list)
    """Where this round's prompts end."""
    order: list[Node] = field(default_factory=list)
    """The same, in the order to compute them."""
    earlier: list[Node] = field(default_factory=list)
    """Those of past rounds, still held."""
    cost: float = 0
    deadline: float = 0
    started: bool = False
    alone: bool = False

    def pending(self) -> list[Node]:
        return [node for node in nodes_above(leaf for leaf in self.order if leaf.left) if node.left]


class Scheduler:
    """Not thread-safe: `Worker` calls it from one thread. Work is measured in tokens of the decoder."""

    def __init__(self, model: Model, pools: Pools, bounds: Bounds, cache_size: int) -> None:
        self.model, self.bounds = model, bounds
        self.tree = PrefixTree(pools)
        self.cache = Cache(self.tree, cache_size)
        self.totals = Totals()
        self.jobs: dict[Job, Ticket] = {}
        self._encodings: WeakValueDictionary[tuple[AdapterKey | None, bytes], Encoding] = WeakValueDictionary()
        self._work_done = self._generated_at = 0.0

    @property
    def cache_bytes(self) -> int:
        return self.cache.size

    def clear_cache(self) -> None:
        self.cache.clear()

    def admit(self, job: Job) -> None:
        digest = hashlib.sha256(repr(job.adapter).encode())
        for prompt in job.prompts:
            digest.update(keys_of(prompt).data)
        self.jobs[job] = ticket = Ticket(job, self.bounds, digest.digest())
        ticket.started = ticket.key in self.cache
        self._insert(ticket)
        job.tally.cached_tokens = sum(node.done for node in nodes_above(ticket.leaves))
        ticket.cost = _cost(ticket.pending())
        ticket.deadline = self._work_done + PATIENCE * ticket.cost

    def step(self) -> None:
        for ticket in [ticket for job, ticket in self.jobs.items() if job.future.done()]:
            self._leave(ticket, keep_marks=True, keep_all=ticket.job.token is None)
        group, nodes = self._next_group()
        try:
            if nodes:
                self._compute(group, nodes)
        except Exception as error:
            self._recover(group, error)
        self._answer([ticket for ticket in self.jobs.values() if not any(leaf.left for leaf in ticket.leaves)])

    def _insert(self, ticket: Ticket) -> None:
        job = ticket.job
        if job.token is not None:
            ticket.leaves = ticket.order = [self.tree.extend(ticket.leaves[0], job.token)]
        else:
            ticket.earlier, ticket.leaves = ticket.earlier + ticket.leaves, []
            for prompt in job.prompts:
                encodings = [self._encoding(picture, job.adapter) for _, picture in prompt.images]
                ticket.leaves.append(self.tree.insert(prompt, job.adapter, encodings))
            ticket.order = depth_first(ticket.leaves)
        job.tally.computed_tokens += sum(node.left for node in ticket.pending())

    def _encoding(self, picture: Picture, adapter: AdapterKey | None) -> Encoding:
        return self._encodings.setdefault((adapter, picture.digest), Encoding(self.model, picture, adapter))

    def _next_group(self) -> tuple[list[Ticket], list[Node]]:
        """The most urgent job, and those that fit whole in its pass, with the nodes that they wait for."""
        # A generation holds its states until it ends, so only the earliest run.
        parked = set([job for job in self.jobs if job.prompts[0].labels is None][self.bounds.slots :])
        queue = sorted((x for x in self.jobs.values() if x.job not in parked), key=lambda ticket: ticket.deadline)
        # Generations give way to prompts, but get a token after each slice's worth of other work.
        their_turn = self._work_done - self._generated_at >= self.bounds.tokens
        queue.sort(key=lambda ticket: (ticket.job.token is None) == their_turn)
        if not queue:
            return [], []
        leader, *others = queue
        group, nodes = [leader], dict.fromkeys(leader.pending())
        for ticket in [] if leader.alone or not nodes else others:
            if ticket.job.adapter == leader.job.adapter and not ticket.alone:
                joined = nodes | dict.fromkeys(ticket.pending())
                if _cost(list(joined)) > leader.bounds.tokens:
                    break
                group, nodes = [*group, ticket], joined
        return group, list(nodes)

    def _compute(self, group: list[Ticket], nodes: list[Node]) -> None:
        for ticket in group:
            ticket.started = True
        generating = [ticket for ticket in group if ticket.job.token is not None]
        encoding = next((x for node in nodes for _, x in node.images if x.features is None), None)
        if encoding and group[0] not in generating:
            with timed("vision", [t.job.tally for t in group if any(node.images for node in t.pending())]):
                encoding.advance()
            self.totals.images_encoded += encoding.features is not None
            self._work_done += encoding.step_cost
            self._reporter(group, {})(0)
            return
        if encoding:
            nodes = [node for ticket in generating for node in ticket.pending()]
        piece = Slice(nodes, group[0].bounds)
        with timed("decoder", [ticket.job.tally for ticket in group]):
            piece.run(self.model, self.tree, group[0].job.adapter, self._reporter(group, piece.counts))
        self.totals.passes += 1
        self.totals.tokens_computed += piece.tokens
        self._work_done += piece.tokens
        if generating:
            self._generated_at = self._work_done

    def _reporter(self, group: list[Ticket], counts: dict[Node, int]) -> Callable[[float], None]:
        """Tells each job how far it is, given how far the pass over `counts` is."""
        shares = []
        for ticket in group:
            nodes, total = ticket.pending(), max(ticket.cost, 1)
            shares.append((ticket.job, 1 - _cost(nodes) / total, sum(counts.get(node, 0) for node in nodes) / total))

        def report(fraction: float) -> None:
            for job, before, share in shares:
                job.report(before + share * fraction)

        return report

    def _recover(self, group: list[Ticket], error: Exception) -> None:
        """A failed step changed nothing. Find whose fault it was, and try what might cure it."""
        leader = group[0]
        if len(group) > 1:
            for ticket in group:
                ticket.alone = True
        elif _is_out_of_memory(error) and leader.bounds.tokens > SMALLEST_SLICE:
            self.cache.clear()
            leader.bounds = leader.bounds._replace(
                tokens=leader.bounds.tokens // 2, slots=leader.bounds.slots // 2 or 1
            )
        else:
            self._fail(leader, error)

    def _answer(self, tickets: list[Ticket]) -> None:
        """Give finished rounds their logits. Generations share one reading of the vocabulary."""
        generating = [ticket for ticket in tickets if ticket.job.prompts[0].labels is None]
        for group in filter(None, [*([ticket] for ticket in tickets if ticket not in generating), generating]):
            try:
                with timed("logits", [ticket.job.tally for ticket in group]):
                    logits = iter(self._project(group))
            except Exception as error:
                for ticket in group:
                    self._fail(ticket, error)
            else:
                for ticket in group:
                    self._reply(ticket, [next(logits) for _ in ticket.leaves])

    def _project(self, group: list[Ticket]) -> list[Logits]:
        hidden = torch.stack([leaf.hidden for ticket in group for leaf in ticket.leaves if leaf.hidden is not None])
        labels = [prompt.labels for ticket in group for prompt in ticket.job.prompts if prompt.labels is not None]
        self.totals.rows_projected += len(hidden)
        if not labels:
            return list(self.model.logits(hidden, None))
        columns = {token: column for column, token in enumerate({token for own in labels for token in own})}
        logits = self.model.logits(hidden, list(columns))
        return [row[[columns[token] for token in own]] for row, own in zip(logits, labels, strict=True)]

    def _reply(self, ticket: Ticket, logits: list[Logits]) -> None:
        try:
            finish = ticket.job.reply(logits)
        except Exception as error:
            self._fail(ticket, error)
            return
        if finish:
            self._leave(ticket, keep_marks=True)
            finish()
        else:
            self._insert(ticket)

    def _fail(self, ticket: Ticket, error: Exception) -> None:
        self._leave(ticket)
        ticket.job.fail(error)

    def _leave(self, ticket: Ticket, *, keep_marks: bool = False, keep_all: bool = False) -> None:
        """With `keep_all`, even half-finished work stays in the cache, for a retry to resume."""
        del self.jobs[ticket.job]
        leaves = ticket.earlier + ticket.leaves
        self.cache.drop(ticket.key)
        if keep_marks:
            self.cache.keep_marks(leaves, ticket.job.prompts[0].fixed)
        if keep_all and ticket.started:
            self.cache.keep(ticket.key, leaves)
        for leaf in leaves:
            self.tree.release(leaf)


def _cost(nodes: Sequence[Node]) -> float:
    return sum(node.left for node in nodes) + sum(x.cost for x in {x for node in nodes for _, x in node.images})


def _is_out_of_memory(error: Exception) -> bool:
    words = "can't allocate memory", "not enough memory", "out of memory"  # only CUDA has an error type for it
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words)
