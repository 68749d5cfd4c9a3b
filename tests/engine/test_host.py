"""The engine as a guest in somebody's process."""

import gc
import os
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import onelook
from onelook.checkpoint import Checkpoint
from onelook.engine import loading
from onelook.model.qwen import Model
from support.engines import PATIENCE, Gate, Pause
from support.requests import ask, image_body, largest_error, probabilities, text_body
from support.servers import wait_until

PRECISIONS = "float32", "bfloat16", "int16", "int8"
HOST = """
import os, sys, threading, time
import onelook

assert "torch" not in sys.modules
environment = dict(os.environ)
engine = onelook.load("demo", device="cpu", dtype="float32", warm_up=False)
questions = {"q": onelook.Noul(instructions="Is a dialog open?")}
engine.decide("Menu", questions)
assert not {"transformers", "peft"} & set(sys.modules)
print("changed:", sorted(set(os.environ.items()) ^ set(environment.items())), flush=True)

if hasattr(os, "fork"):
    if (child := os.fork()) == 0:
        for attempt in (lambda: engine.decide("Menu", questions), engine.clear_cache, lambda: onelook.load("demo")):
            try:
                attempt()
            except onelook.SetupError as error:
                print("fork:", "spawn" in str(error), flush=True)
        engine.close()
        sys.exit(0)
    assert os.waitpid(child, 0)[1] == 0


def outlive_the_main_thread():
    threading.main_thread().join()
    print("late:", len(engine.decide("Menu " * 300, questions).answers), flush=True)
    engine.generate("Count", max_tokens=2000)  # it is still running when Python exits


threading.Thread(target=outlive_the_main_thread).start()
"""


@pytest.fixture(scope="module")
def host():
    """The lines that one program prints which forks, and whose main thread ends early without closing its engine."""
    result = subprocess.run([sys.executable, "-c", HOST], capture_output=True, text=True, timeout=5 * PATIENCE)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout.splitlines()


def engine_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("onelook-")}


def test_python_exits_after_the_last_thread_has_its_answer(host):
    assert host[-1] == "late: 1"


def test_loading_sets_no_environment_variable(host):
    assert host[0] == "changed: []"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_fork_is_told_to_spawn(host):
    assert host[1:-1] == ["fork: True"] * 3


def test_loading_and_deciding_leave_the_hosts_settings_alone(load):
    def settings():
        with ThreadPoolExecutor(1) as new_thread:
            counts = torch.get_num_threads(), new_thread.submit(torch.get_num_threads).result()
        randomness = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        return counts, randomness, torch.is_grad_enabled(), torch.get_default_dtype(), np.geterr(), gc.isenabled()

    before, usual = settings(), load().info.threads
    narrow = load(threads=1)
    ask(narrow, image_body(size=(50, 170)))
    assert settings() == before
    assert (narrow.info.threads, load().info.threads) == (1, usual)


@pytest.mark.parametrize("options", [{"dtype": name} for name in PRECISIONS] + [{"reference": True}], ids=str)
def test_answers_do_not_depend_on_the_hosts_default_dtype_or_device(load, options):
    def answers():
        engine = load(**options)
        return ask(engine, image_body(size=(50, 170))), engine.generate("Hi", max_tokens=3).result().token_ids

    usual, tokens = answers()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            response, other_tokens = answers()
    finally:
        torch.set_default_dtype(torch.float32)
    assert largest_error(response, probabilities(usual)) < 1e-6
    assert other_tokens == tokens


@pytest.mark.parametrize("reference", [False, True])
def test_closing_after_an_interrupt_does_not_wait_for_the_rest_of_the_pass(load, reference):
    engine, pause = load(reference=reference), Pause()
    worker = engine._worker
    pause.start(engine, text_body()).cancel()
    closing = threading.Thread(target=engine.close)
    closing.start()
    wait_until(lambda: worker.admission.closed)
    pause.resume.set()
    closing.join()
    assert worker.runner.stats.passes == 0


def test_a_failed_load_leaves_nothing_running(load, monkeypatch):
    def broken(_):
        assert building.reached.wait(PATIENCE)
        raise onelook.CheckpointError("a broken tokenizer")

    before, building = engine_threads(), Gate(monkeypatch, loading, "select_ops")
    packing, close = Gate(monkeypatch, Model, "pack"), loading.Admission.close
    monkeypatch.setattr(Checkpoint, "tokenizer", broken)
    monkeypatch.setattr(loading.Admission, "close", lambda self: (close(self), building.open.set()))
    packing.open.set()
    with pytest.raises(onelook.CheckpointError, match="broken tokenizer"):
        load()
    assert engine_threads() <= before
    assert not packing.calls


def test_running_out_of_memory_while_loading_names_int8(load, monkeypatch):
    def cramped(_):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 47185920 bytes")

    monkeypatch.setattr(Model, "pack", cramped)
    with pytest.raises(onelook.SetupError, match=r"does not fit .* --dtype int8"):
        load()


@pytest.mark.parametrize("closed", [True, False])
def test_an_engine_that_is_closed_or_dropped_frees_its_model_and_threads(closed):
    before = engine_threads()
    engine, pause = onelook.load("demo", device="cpu", warm_up=False), Pause()
    model, future = weakref.ref(engine._worker.runner.model), pause.start(engine, text_body())
    future.add_done_callback(lambda _: pause.resume.set())
    if closed:
        engine.close()
    else:
        del engine
        pause.resume.set()
        assert future.result(PATIENCE).answers
    wait_until(lambda: engine_threads() <= before and model() is None)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows refuses to write to a mapped file")
@pytest.mark.parametrize("cut_short", [False, True])
def test_a_checkpoint_that_is_overwritten_in_use_gives_no_answer(checkpoint, tmp_path, cut_short):
    weights = next(shutil.copytree(checkpoint / "base", tmp_path / "base").glob("*.safetensors"))
    with onelook.load(weights.parent, recipe="stock", device="cpu", dtype="float32", warm_up=False) as engine:
        futures, pause = [], Pause()
        assert ask(engine, text_body()).answers and engine.failure is None
        if not cut_short:  # in the middle of a pass, where a shorter file would kill the process
            futures.append(pause.start(engine, text_body("Another")))
        with weights.open("r+b") as file:
            file.seek(-4096, os.SEEK_END)
            file.truncate() if cut_short else file.write(bytes(4096))
        pause.resume.set()
        for attempt in [*(future.result for future in futures), lambda: ask(engine, text_body())]:
            with pytest.raises(onelook.CheckpointError, match="changed while it was in use"):
                attempt()
        assert "changed" in engine.failure
