"""Any forest, cut into any slices, equals each prompt run alone."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from onelook import Image
from onelook.checkpoint import open_checkpoint
from onelook.engine.jobs import Job, Opened
from onelook.engine.plain import PlainRunner
from onelook.engine.pools import Pools
from onelook.engine.scheduler import Scheduler
from onelook.engine.slices import Bounds
from onelook.model.qwen import Model
from onelook.ops.reference import ReferenceOps
from onelook.ops.selection import cpu_ops
from onelook.prompt.images import ImageReader
from onelook.prompt.prompts import Prompt
from support.requests import noise

LABELS = tuple(range(40, 48))


class World:
    def __init__(self, folder):
        checkpoint = open_checkpoint(folder / "base", folder / "adapter")
        self.plain = PlainRunner(Model(checkpoint, ReferenceOps(torch.device("cpu"), torch.float32)), 4096)
        self.tuned = Model(checkpoint, cpu_ops("float32", reference=False))
        reader = ImageReader(checkpoint.config.vision, checkpoint.preprocessing, 64 * 64)
        self.pictures = {name: reader.read(Image(noise(ord(name), (64, 64)))) for name in "XY"}
        self.known = {}

    def prompt(self, text, shared=()):
        """A small letter is a token, and a capital an image."""
        ids, images = [], []
        for letter in text:
            images += [(len(ids), self.pictures[letter])] if letter.isupper() else []
            ids += [1] * self.pictures[letter].tokens if letter.isupper() else [ord(letter)]
        return Prompt(np.array(ids), LABELS, tuple(images), shared=tuple(shared))

    def alone(self, text):
        if text not in self.known:
            job = start(self.plain, [self.prompt(text)])
            step(self.plain)
            (self.known[text],) = job.future.result(0)
        return self.known[text]

    def scheduler(self, bounds, cache_size=0):
        pools = Pools(self.tuned.new_state())
        return Scheduler(self.tuned, pools, bounds, cache_size)


def start(runner, prompts):
    pictures = list({picture: None for prompt in prompts for _, picture in prompt.images})
    job = Job(None, lambda _: Opened("multimodal", pictures, None))
    job.open()
    job.prompts, job.digest = prompts, repr([prompt.ids for prompt in prompts]).encode()
    runner.admit(job)
    return job


def step(runner):
    """One turn of the model's loop, for jobs whose result is their logits."""
    if (chosen := runner.schedule()) is not None:
        runner.run(chosen, lambda: None)
    for job, read_logits in runner.finish():
        job.finish(read_logits())
        runner.remove(job)


@pytest.fixture(scope="module")
def world(checkpoint):
    return World(checkpoint)


# Few, short pieces make duplicates, prefixes of other prompts and runs of one to three tokens common.
texts = st.lists(st.sampled_from(["a", "b", "ab", "abc", "Xa", "Ya"]), min_size=1, max_size=4).map("".join)
prompts = st.tuples(texts, st.lists(st.integers(1, 8), max_size=2))
arrivals = st.tuples(st.lists(prompts, min_size=1, max_size=5), st.integers(0, 4), st.booleans())
bounds = st.builds(Bounds, st.integers(1, 30), st.integers(1, 6), st.integers(1, 6))


@settings(max_examples=120)
@given(st.lists(arrivals, min_size=1, max_size=4), bounds, st.sampled_from([0, 50_000, 10**8]))
def test_a_forest_equals_each_prompt_alone(world, arrivals, bounds, cache_size):
    scheduler, jobs = world.scheduler(bounds, cache_size), []
    for asked, steps, abandoned in arrivals:
        job = start(scheduler, [world.prompt(*prompt) for prompt in asked])
        for _ in range(steps):
            step(scheduler)
        if abandoned and job.future.cancel():
            scheduler.remove(job)
            job = start(scheduler, job.prompts)
        jobs.append((asked, job))
    for _ in range(1000):
        if scheduler.has_work:
            step(scheduler)
    for asked, job in jobs:
        np.testing.assert_allclose(job.future.result(0), [world.alone(text) for text, _ in asked], atol=1e-4)
    scheduler.clear_cache()
    assert (scheduler.tree.pools.slots.used, scheduler.tree.pools.rows.used) == (0, 0)


@given(st.lists(texts, min_size=1, max_size=8), bounds)
@settings(max_examples=30)
def test_each_distinct_token_is_computed_once(world, texts, bounds):
    scheduler = world.scheduler(bounds)
    start(scheduler, [world.prompt(text) for text in texts])
    while scheduler.has_work:
        step(scheduler)
    prefixes = {text[: n + 1] for text in texts for n in range(len(text))}
    assert scheduler.stats.tokens_computed == sum(len(world.prompt(prefix[-1]).ids) for prefix in prefixes)


def test_a_deep_and_wide_tree_holds_few_states_and_rows(world):
    scheduler = world.scheduler(Bounds(tokens=64, slots=4, depth=8))
    comb = ["a" * depth + branch + "z" * 20 for depth in range(60, 0, -1) for branch in ("bc", "bd")]
    start(scheduler, [world.prompt(text) for text in comb])
    while scheduler.has_work:
        step(scheduler)
    assert scheduler.tree.pools.slots.peak <= 8
    assert scheduler.tree.pools.rows.peak <= 200
