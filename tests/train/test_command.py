"""`onelook train`, from a file of labels to a folder that serves."""

import json
import random
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import onelook
from benchmarks.train import accuracy_on, write_screens
from onelook.checkpoint import open_checkpoint
from onelook.engine.options import LoadOptions
from onelook.measure.examples import read_examples
from onelook.model.vision import VisionTower
from onelook.protocol.errors import OnelookError
from onelook.train import memory, steps, training
from onelook.train.folder import UNFINISHED, OutFolder
from onelook.train.samples import SampleReader
from support.batches import run, write_lines
from support.checkpoints import write_adapter
from support.oracle import Oracle
from support.requests import ask, image_body, largest_error, probabilities, text_body

WEIGHTS = "adapter_model.safetensors"


def label(body):
    return body | {"expected": dict.fromkeys(body["questions"], "Cancel")}


def always_no(body):
    """Even a random model learns this in a few steps."""
    return {"state": body["state"], "questions": {"q": {"type": "noul", "instructions": "Open?"}}}


def easy_lines(bodies):
    return [always_no(body) | {"expected": {"q": False}} for body in bodies]


@pytest.fixture
def labels(tmp_path):
    return write_lines(tmp_path / "labels.jsonl", easy_lines(map(image_body, range(4))))


@pytest.fixture
def train(checkpoint, labels, tmp_path):
    """Runs the command on the small random model. Later flags override earlier ones."""

    def command(*flags, out="out", source=labels):
        model = "--model", checkpoint / "base", "--adapter", checkpoint / "adapter", "--dtype", "float32"
        return run("train", source, "--out", tmp_path / out, *model, "--epochs", 2, "--learning-rate", 1e-3, *flags)

    return command


def error_of(result):
    assert isinstance(result.exception, OnelookError), result.exception
    return str(result.exception)


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_demo_model_learns_a_question_that_it_gets_wrong(tmp_path):
    labels, out = write_screens(tmp_path, range(60)), tmp_path / "adapter"
    result = run("train", labels, "--out", out, "--model", "demo", "--learning-rate", 1e-3, "--freeze-vision")
    assert result.exit_code == 0, result.output
    assert "48 screens to train on, and 12 held out" in result.stderr
    assert accuracy_on(range(1000, 1040), None) < 0.5
    assert accuracy_on(range(1000, 1040), out) >= 0.9
    assert files_in(out).keys() == {"onelook.json", "adapter_config.json", WEIGHTS}


def test_it_continues_one_adapter_carries_the_other_over_and_loads_in_peft(train, checkpoint, engine, tmp_path):
    result = train()
    assert result.exit_code == 0, result.output
    oracle = Oracle(checkpoint / "base", tmp_path / "out")
    with onelook.load(adapter=tmp_path / "out", dtype="float32", warm_up=False) as trained:
        for body in image_body(), text_body():
            assert largest_error(ask(trained, body), oracle.probabilities(body)) < 1e-4
        assert largest_error(ask(trained, text_body()), probabilities(ask(engine, text_body()))) < 1e-6
        before, after = (
            [1 - ask(x, always_no(image_body(seed))).nouls["q"].noul for seed in range(4)] for x in (engine, trained)
        )
    # The figures that it prints are those of the held-out screenshot, as the engine answers it.
    printed = [torch.tensor(-float(loss)).exp().item() for loss in re.findall(r"log loss (\S+)", result.stdout)]
    kept = int(re.search(r"Kept epoch (\d)", result.stdout)[1])
    assert (printed[0], printed[kept]) in [pytest.approx(pair, abs=1e-3) for pair in zip(before, after, strict=True)]
    assert printed[kept] == max(printed) > printed[0]


def test_an_adapters_own_ranks_scales_and_image_settings_are_kept(train, checkpoint, tmp_path):
    odd = {"use_rslora": True, "rank_pattern": {"up_proj": 2}, "alpha_pattern": {"q_proj": 3}}
    for adapter in "text", "multimodal":
        write_adapter(checkpoint / "base", tmp_path / "odd" / adapter, adapter, **odd)
    settings = json.loads((checkpoint / "base/preprocessor_config.json").read_bytes()) | {"image_std": [0.3] * 3}
    (tmp_path / "odd/multimodal/preprocessor_config.json").write_text(json.dumps(settings))
    texts = write_lines(tmp_path / "texts.jsonl", easy_lines(map(text_body, "ABC")))
    assert train("--adapter", tmp_path / "odd", source=texts).exit_code == 0
    answers = []
    for name in "odd", "out":
        with onelook.load(adapter=tmp_path / name, dtype="float32", warm_up=False) as engine:
            answers.append(ask(engine, image_body()))
    assert largest_error(answers[0], probabilities(answers[1])) < 1e-6


def test_a_frozen_tower_keeps_its_weights_and_sees_each_screenshot_once(train, checkpoint, tmp_path, monkeypatch):
    encoded, encode = [], VisionTower.encode
    monkeypatch.setattr(VisionTower, "encode", lambda *args: encoded.append(1) or encode(*args))
    assert train("--freeze-vision").exit_code == 0
    assert len(encoded) == 4
    before, after = (
        load_file(folder / "multimodal" / WEIGHTS) for folder in (checkpoint / "adapter", tmp_path / "out")
    )
    assert all(torch.equal(before[name], after[name]) == ("visual" in name) for name in before)


def test_options_are_shuffled_anew_in_each_epoch_and_held_out_screens_are_never_trained_on(
    train, tmp_path, monkeypatch
):
    seen, add_gradients = [], steps.add_gradients
    monkeypatch.setattr(steps, "add_gradients", lambda *args: seen.append(args[1]) or add_gradients(*args))
    lines = [label(image_body(seed, questions)) for questions in (1, 2) for seed in range(2)]
    train("--epochs", 4, source=write_lines(tmp_path / "twice.jsonl", lines))
    assert [len(samples) for samples in seen] == [3] * 4, "both lines about one screenshot make one step"
    assert len({prompt.images[0][1].digest for samples in seen for prompt, _ in samples}) == 1
    assert len({samples[0].prompt.ids.tobytes() for samples in seen}) > 1


def test_a_shuffled_label_follows_its_option_into_any_round(checkpoint, tmp_path):
    opened = open_checkpoint(checkpoint / "base", checkpoint / "adapter")
    many = {"type": "choice", "criteria": [f"Tab {n}" for n in range(60)]}
    questions = {"many": many, "open": {"type": "noul", "instructions": "Open?"}, "unlabelled": many}
    line = {"state": "A form", "questions": questions, "expected": {"many": ["Tab 7", "Tab 41"], "open": False}}
    [example] = read_examples(write_lines(tmp_path / "many.jsonl", [line])).examples
    for seed in range(4):
        right = []
        for prompt, places in SampleReader(opened, LoadOptions()).samples(example, random.Random(seed)):
            shown = re.findall(r'Decision "(.*)"', opened.tokenizer().decode(prompt.ids.tolist()))
            right += [shown[place] for place in places]
        assert sorted(right) == ["No", "Tab 41", "Tab 7"]


def test_a_killed_run_resumes_to_the_same_bytes(train, labels, tmp_path, monkeypatch):
    write_lines(labels, [*easy_lines(map(image_body, range(4))), *(label(image_body(seed, 1)) for seed in range(4))])
    whole, taken, train_step = train(out="whole"), [], training.train_step

    def dying(*arguments):
        taken.append(1)
        if len(taken) == 5:  # in the middle of the second epoch
            raise SystemExit(137)
        return train_step(*arguments)

    monkeypatch.setattr(training, "SAVE_SECONDS", 0)
    monkeypatch.setattr(training, "train_step", dying)
    assert train().exit_code == 137
    left = files_in(tmp_path / "out")
    assert "differs in --seed" in error_of(train("--seed", 1))
    other = write_lines(tmp_path / "other.jsonl", easy_lines(map(image_body, range(1, 5))))
    assert "differs in the labelled data" in error_of(train(source=other))
    assert files_in(tmp_path / "out") == left

    resumed = train()
    assert len(taken) == 2 * 3 + 1, "only the step that was killed is repeated"
    assert resumed.stdout.splitlines()[:-1] == whole.stdout.splitlines()[:-1]
    assert files_in(tmp_path / "out") == files_in(tmp_path / "whole")


def test_it_writes_into_no_folder_but_its_own(train, checkpoint, tmp_path):
    before = files_in(shutil.copytree(checkpoint / "adapter", tmp_path / "theirs"))
    assert "is not empty" in error_of(train(out="theirs"))
    assert files_in(tmp_path / "theirs") == before
    assert "is not a folder" in error_of(train(out="labels.jsonl"))
    with OutFolder(tmp_path / "busy"):
        assert "another process" in error_of(train(out="busy"))
        assert (tmp_path / "busy" / UNFINISHED).is_dir()


@pytest.mark.parametrize(
    ("rate", "advice"), [(1e-30, "try --learning-rate 1e-29"), (1e30, "try --learning-rate 1e+29")]
)
def test_without_a_gain_it_writes_nothing_and_says_what_to_try(train, tmp_path, rate, advice):
    assert advice in error_of(train("--learning-rate", rate))
    assert not (tmp_path / "out").exists()


def test_every_fault_is_found_before_the_first_step(train, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "train_step", None)
    good = [label(text_body(f"Window {n}")) for n in range(3)]
    wrong_label = text_body("Other") | {"expected": {"q0": "Maybe"}}
    faults = error_of(train(source=write_lines(tmp_path / "a.jsonl", [*good, wrong_label, b"{"])))
    assert re.search(r"line 4.*Maybe.*\n.*line 5", faults)
    too_long = write_lines(tmp_path / "b.jsonl", [*good, label(text_body("word " * 2000))])
    assert re.search(r"line 4.*over the limit", error_of(train("--max-prompt-tokens", 1000, source=too_long)))
    assert "only one text state" in error_of(train(source=write_lines(tmp_path / "c.jsonl", good[:1])))
    assert not (tmp_path / "out").exists()


def test_it_recomputes_when_memory_is_short_and_refuses_what_cannot_fit(train, monkeypatch):
    plans = []
    monkeypatch.setattr(training, "MemoryPlan", lambda *args: plans.append(memory.MemoryPlan(*args)) or plans[-1])
    train("--epochs", 1, out="roomy")
    monkeypatch.setattr(memory, "available_memory", lambda: plans[0].needed - 1)
    assert "with activations recomputed" in train("--epochs", 1).stderr
    assert [plan.recomputes for plan in plans] == [False, True]
    assert plans[1].recomputed_layers(memory.PassSize(tokens=9, prompts=1, patches=0)) == 0, "a small pass has room"
    train("--epochs", 1, "--recompute", out="least")
    assert plans[2].needed < plans[1].needed <= 0.8 * plans[1].free
    monkeypatch.setattr(memory, "available_memory", lambda: plans[2].needed - 1)
    assert "lower --max-pixels" in error_of(train(out="tight"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--rank", 8], "--adapter none"),
        (["--dtype", "int8"], "float32 or bfloat16"),
        (["--hold-out", 20], "between 0 and 1"),
        (["--learning-rate", "nan"], "above 0"),
        (["--reference"], "does not apply"),
    ],
)
def test_a_flag_that_cannot_work_is_refused(train, flags, words):
    assert words in error_of(train(*flags))
