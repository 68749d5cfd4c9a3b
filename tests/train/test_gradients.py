"""The loss and every gradient, through the tree, against Transformers + PEFT question by question."""

from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.models import Model
from benchmarks.train import OurTrainer, PeftTrainer, largest_difference
from onelook.train import passes
from onelook.train.memory import saved_bytes
from support.checkpoints import write_checkpoint
from support.oracle import Oracle
from support.requests import choice, image_body

WORDS = st.sampled_from(["Save", "Save the file", "Save the file now", "Cancel", "Open " * 30])


@st.composite
def labelled_requests(draw):
    """Goals and options that begin alike, so that prompts part at every depth, or not at all."""
    line = {"state": draw(st.sampled_from([image_body()["state"], image_body(1, size=(320, 256))["state"], "A form"]))}
    line |= {"questions": {}, "expected": {}}
    for number in range(draw(st.integers(1, 4))):
        options = draw(st.lists(WORDS, min_size=2, max_size=4, unique=True))
        line["questions"][f"q{number}"] = choice(draw(WORDS), *options)
        right = st.lists(st.sampled_from(options), min_size=1, max_size=len(options) - 1, unique=True)
        line["expected"][f"q{number}"] = draw(right)
    return line


def labelled(body):
    return body | {"expected": dict.fromkeys(body["questions"], ("Cancel",))}


@cache
def our_trainer(folder, recomputed):
    """`recomputed` counts among the decoder's four layers and the tower's two blocks."""
    trainer = OurTrainer(Model("", folder / "base", folder / "adapter"), "float32", None, labelled(image_body()))
    trainer.memory.recomputed_layers = lambda _: recomputed
    return trainer


@cache
def peft_trainer(folder, adapter):
    return PeftTrainer(Oracle(folder / "base", folder / "adapter"), adapter)


def assert_as_peft(folder, line, recomputed):
    loss, ours = our_trainer(folder, recomputed).gradients(line)
    expected, theirs = peft_trainer(folder, "text" if isinstance(line["state"], str) else "multimodal").gradients(line)
    assert loss == pytest.approx(expected, rel=1e-4)
    assert largest_difference(ours, theirs) < 1e-4


@settings(max_examples=12)
@given(labelled_requests(), st.sampled_from([0, 2, 5, 6]))
def test_any_tree_gives_pefts_gradients(checkpoint, line, recomputed):
    assert_as_peft(checkpoint, line, recomputed)


def test_questions_that_take_several_passes_add_up(checkpoint, monkeypatch):
    monkeypatch.setattr(passes, "EXTRA_TOKENS", 100)
    line = labelled(image_body(questions=5))
    sizes = list(passes.micro_batches([prompt for prompt, _ in our_trainer(checkpoint, 0).samples(line)]))
    assert 1 < len(sizes) < 5
    assert_as_peft(checkpoint, line, 0)


def test_every_linear_layer_can_learn(tmp_path):
    """The DeltaNet's projections, the tower's attention and the output rows, some with a rank of their own."""
    targets = r"lm_head|.*\.(in_proj_\w+|out_proj|k_proj|qkv|attn\.proj)"
    folder = write_checkpoint(
        tmp_path, tie_word_embeddings=False, lora={"target_modules": targets, "rank_pattern": {"in_proj_z": 2}}
    )
    assert_as_peft(folder, labelled(image_body()), 6)


def saved_by_autograd(trainer, line):
    """The bytes that a forward pass leaves for the backward pass."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    prompts = [prompt for prompt, _ in trainer.samples(line)]
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        list(trainer.passes.logits(prompts, "multimodal"))
    [(_, size)] = passes.micro_batches(prompts)
    return size, sum(storage.nbytes() for storage in storages.values())


def test_the_estimate_covers_what_autograd_saves_and_recomputing_saves_most_of_it(checkpoint):
    line, trainer = labelled(image_body(questions=4, size=(768, 768))), our_trainer(checkpoint, 0)
    size, saved = saved_by_autograd(trainer, line)
    assert saved <= sum(saved_bytes(trainer.passes.model.config, size, torch.float32)) <= 1.6 * saved
    assert saved_by_autograd(our_trainer(checkpoint, 6), line)[1] < saved / 5
