"""Runs jobs on the prefix tree, a step at a time. A step is a block of the vision tower or a pass of the decoder."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from onelook.checkpoint import AdapterKey
from onelook.engine.cache import Cache
from onelook.engine.jobs import Job, ModelStats, ReadLogits, timed
from onelook.engine.pools import Pools
from onelook.engine.priority import Priorities, Ticket, cost_of
from onelook.engine.slices import Bounds, Slice
from onelook.engine.tree import Node, PrefixTree, depth_first, nodes_above
from onelook.engine.vision_pass import VisionPass
from onelook.model.qwen import Model
from onelook.ops.transfers import download
from onelook.prompt.images import Picture

SMALLEST_SLICE = 64
"""Running out of memory halves a request's slice, down to this many tokens. After that the request fails."""
PROMPTS_AT_A_TIME = 64
"""A request may have thousands of prompts. Others get a step after this many have gone into the tree."""


class VisionStep(NamedTuple):
    """The next block of the vision tower. The group is empty if the image's prompts are still being built."""

    group: list[Ticket]
    image: VisionPass


class DecoderStep(NamedTuple):
    """One pass of the decoder, and the tickets that share it."""

    group: list[Ticket]
    slice: Slice


class Scheduler:
    """The `worker.Runner` that shares and caches work. That protocol says what each public method promises."""

    def __init__(self, model: Model, pools: Pools, bounds: Bounds, cache_size: int) -> None:
        self.model, self.bounds = model, bounds
        self.tree = PrefixTree(pools)
        self.cache = Cache(self.tree, cache_size)
        self.stats = ModelStats()
        self._priorities = Priorities(bounds)
        self._tickets: dict[Job[Any], Ticket] = {}
        self._images: WeakValueDictionary[tuple[str, AdapterKey | None, bytes], VisionPass] = WeakValueDictionary()
        """Every image that the tree, the cache or `_prefetched` holds, by tenant, adapter and digest."""
        self._prefetched: dict[Job[Any], list[VisionPass]] = {}

    @property
    def cache_bytes(self) -> int:
        return self.cache.size

    @property
    def has_work(self) -> bool:
        return any(ticket.runnable or ticket.uninserted for ticket in self._tickets.values()) or bool(self._early())

    def clear_cache(self) -> None:
        self.cache.clear()

    def prefetch(self, job: Job[Any], picture: Picture) -> None:
        if job not in self._tickets:
            self._prefetched.setdefault(job, []).append(self._image(job, picture))

    def admit(self, job: Job[Any]) -> None:
        if job not in self._tickets:
            key = job.tenant, job.adapter, job.digest, *(picture.digest for picture in job.pictures)
            self._tickets[job] = Ticket(job, self.bounds, key, started=key in self.cache)
        ticket = self._tickets[job]
        if job.next_token is not None:
            ticket.leaves = ticket.order = [self.tree.extend(ticket.leaves[0], job.next_token)]
            ticket.runnable = True
            job.stats.computed_tokens += 1
        else:
            ticket.earlier_leaves, ticket.leaves = ticket.earlier_leaves + ticket.leaves, []
            ticket.uninserted = iter(job.prompts)
            self._insert_some(ticket)

    def remove(self, job: Job[Any]) -> None:
        self._prefetched.pop(job, None)
        if (ticket := self._tickets.pop(job, None)) is None:
            return
        leaves = ticket.earlier_leaves + ticket.leaves
        if job.future.cancelled() and ticket.started and not ticket.decoding:
            self.cache.keep_marks(leaves, job.prompts[0].fixed)
            self.cache.keep(ticket.retry_key, leaves)  # half-finished work too, for a retry to resume
        else:
            self.cache.drop(ticket.retry_key)
        self.tree.release(leaves)

    def schedule(self) -> VisionStep | DecoderStep | None:
        if inserting := [ticket for ticket in self._tickets.values() if ticket.uninserted]:
            self._insert_some(min(inserting, key=lambda ticket: len(ticket.job.prompts) - len(ticket.leaves)))
        queue = self._priorities.rank(list(self._tickets.values()))
        if not queue:
            return VisionStep([], image) if (image := self._early()) else None
        group, nodes = _fill_pass(queue)
        image = next((image for node in nodes for _, image in node.images if image.features is None), None)
        if image and not group[0].decoding:
            return VisionStep(group, image)
        if image:  # it is the generations' turn, and they do not wait for an image
            group = [ticket for ticket in group if ticket.decoding]
            nodes = [node for ticket in group for node in ticket.pending()]
        return DecoderStep(group, Slice(nodes, group[0].bounds)) if nodes else None

    def run(self, step: VisionStep | DecoderStep, between_layers: Callable[[], None]) -> None:
        for ticket in step.group:
            ticket.started = True
        try:
            work = self._run_vision(*step) if isinstance(step, VisionStep) else self._run_decoder(*step, between_layers)
        except Exception as error:
            self._recover(step.group, error)
            return
        self._priorities.record(list(self._tickets.values()), step.group, work)
        for ticket in step.group:
            ticket.remaining_cost = cost_of(ticket.pending())

    def finish(self) -> list[tuple[Job[Any], ReadLogits]]:
        done = [x for x in self._tickets.values() if x.runnable and not any(leaf.left for leaf in reversed(x.order))]
        generations = [ticket for ticket in done if ticket.job.generates]  # they share one reading of the vocabulary
        finished = []
        for group in filter(None, [*([ticket] for ticket in done if not ticket.job.generates), generations]):
            for ticket in group:
                ticket.runnable = False
            try:
                with timed("logits", [ticket.job for ticket in group]):
                    finished += self._project(group)
                for ticket in group:
                    if not ticket.decoding:
                        self.cache.keep_marks(ticket.leaves, ticket.job.prompts[0].fixed)
            except Exception as error:
                for ticket in group:
                    ticket.job.fail(error)
        return finished

    def _image(self, job: Job[Any], picture: Picture) -> VisionPass:
        key = job.tenant, job.adapter, picture.digest
        if (image := self._images.get(key)) is None:
            image = self._images[key] = VisionPass(self.model, picture, job.adapter)
        elif image.features is not None:
            self.cache.keep_features(image)  # it is now the most recently used
        return image

    def _early(self) -> VisionPass | None:
        """An image to encode while there is nothing else to do."""
        return next((image for own in self._prefetched.values() for image in own if image.features is None), None)

    def _insert_some(self, ticket: Ticket) -> None:
        job = ticket.job
        assert ticket.uninserted
        try:
            images = {picture: self._image(job, picture) for picture in job.pictures}
            for prompt in islice(ticket.uninserted, PROMPTS_AT_A_TIME):
                shown = [images[picture] for _, picture in prompt.images]
                if len(ticket.marks) >= self.bounds.slots:  # a state for each of 400 questions would take 20 GB
                    prompt = replace(prompt, shared=())
                leaf = self.tree.insert(prompt, job.adapter, shown, tenant=job.tenant, continued=job.generates)
                ticket.leaves.append(leaf)
                ticket.marks.update(node for node in leaf.path() if node.marked)
        except Exception as error:
            ticket.uninserted = None
            job.fail(error)
            return
        self._prefetched.pop(job, None)
        if len(ticket.leaves) < len(job.prompts):
            return
        ticket.uninserted, ticket.order, ticket.runnable = None, depth_first(ticket.leaves), True
        pending = ticket.pending()
        ticket.remaining_cost = cost_of(pending)
        ticket.short = ticket.remaining_cost <= self.bounds.tokens
        job.stats.computed_tokens += sum(node.left for node in pending)
        if not ticket.earlier_leaves:
            ticket.first_cost = ticket.remaining_cost
            job.stats.cached_tokens = sum(node.done for node in nodes_above(ticket.leaves))

    def _run_vision(self, group: list[Ticket], image: VisionPass) -> float:
        waiting = [ticket.job for ticket in group if any(node.images for node in ticket.pending())]
        with timed("vision", waiting or [job for job, own in self._prefetched.items() if image in own]):
            image.run_block()
        if image.features is not None:
            self.stats.images_encoded += 1
            self.cache.keep_features(image)
        _reporter(group, {})(0)
        return image.block_cost

    def _run_decoder(self, group: list[Ticket], piece: Slice, between_layers: Callable[[], None]) -> float:
        report = _reporter(group, piece.counts)

        def progress(fraction: float) -> None:
            between_layers()
            report(fraction)

        with timed("decoder", [ticket.job for ticket in group]):
            piece.run(self.model, self.tree, group[0].job.adapter, progress)
        self.stats.passes += 1
        self.stats.tokens_computed += piece.tokens
        return piece.tokens

    def _recover(self, group: list[Ticket], error: Exception) -> None:
        """A failed step changed nothing. Find whose fault it was, and try what might cure it."""
        if not group:  # the image is tried again when its prompts have come
            self._prefetched.clear()
        elif len(group) > 1:
            for ticket in group:
                ticket.alone = True
        elif is_out_of_memory(error) and (bounds := group[0].bounds).tokens > SMALLEST_SLICE:
            self.cache.clear()
            group[0].bounds = bounds._replace(tokens=bounds.tokens // 2, slots=bounds.slots // 2 or 1)
        else:
            group[0].job.fail(error)

    def _project(self, group: list[Ticket]) -> list[tuple[Job[Any], ReadLogits]]:
        """Turn the leaves' hidden states into logits. The group is any number of generations, or one decision."""
        job = group[0].job
        hidden = torch.stack([leaf.hidden for ticket in group for leaf in ticket.leaves if leaf.hidden is not None])
        self.stats.rows_projected += len(hidden)
        if job.generates:
            rows = self.model.logits(hidden, None, job.adapter)
            return [(ticket.job, [row].copy) for ticket, row in zip(group, rows, strict=True)]
        labels = [prompt.labels or () for prompt in job.prompts]
        columns = {token: column for column, token in enumerate({token for own in labels for token in own})}
        read = download(self.model.logits_on_device(hidden, list(columns), job.adapter))
        picks = [[columns[token] for token in own] for own in labels]
        return [(job, lambda: [row[own] for row, own in zip(read(), picks, strict=True)])]


def _fill_pass(queue: list[Ticket]) -> tuple[list[Ticket], list[Node]]:
    """The most urgent ticket, and those after it that fit whole in its pass, with the nodes that they wait for."""
    leader, *others = queue
    group, nodes = [leader], dict.fromkeys(leader.pending())
    for ticket in [] if leader.alone or not nodes else others:
        if ticket.job.adapter == leader.job.adapter and not ticket.alone:
            joined = nodes | dict.fromkeys(ticket.pending())
            if cost_of(list(joined)) > leader.bounds.tokens:
                break
            group, nodes = [*group, ticket], joined
    return group, list(nodes)


def _reporter(group: list[Ticket], counts: dict[Node, int]) -> Callable[[float], None]:
    """Returns a function that tells each job how far it is, given how far the pass over `counts` is."""
    shares = []
    for ticket in group:
        nodes, total = ticket.pending(), max(ticket.first_cost, 1)
        shares.append((ticket.job, 1 - cost_of(nodes) / total, sum(counts.get(node, 0) for node in nodes) / total))

    def report(fraction: float) -> None:
        for job, before, share in shares:
            job.report(before + share * fraction)

    return report


def is_out_of_memory(error: Exception) -> bool:
    words = "can't allocate memory", "not enough memory", "out of memory"  # only CUDA has an error type for it
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words)
