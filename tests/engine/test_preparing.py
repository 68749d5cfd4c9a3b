"""Decoding images and building prompts: off the model's thread, cancellable, and within a budget."""

import gc
import threading
import weakref
from concurrent.futures import wait

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onelook
from onelook import Choice, Image
from onelook.engine import preparing, scheduler
from onelook.engine.distinct import DistinctTokens
from onelook.engine.tree import PrefixTree
from onelook.prompt.images import Picture
from onelook.protocol.request import build_request
from onelook.protocol.wire import parse_request
from support.engines import PATIENCE, Gate, Pause, held, queue
from support.requests import ask, choice, image_body, largest_error, noise, probabilities, text_body
from support.servers import wait_until


def is_long(_, ids):
    return len(ids) > 1000


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=6), max_size=8))
def test_distinct_tokens_are_the_distinct_prefixes(prompts):
    distinct = DistinctTokens()
    for ids in prompts:
        distinct.add(np.array(ids))
    assert distinct.count == len({tuple(ids[: n + 1]) for ids in prompts for n in range(len(ids))})


def test_preparing_counts_as_waiting_and_stops_when_cancelled(load, monkeypatch):
    engine, gate = load(max_waiting=1), Gate(monkeypatch, DistinctTokens, "add", is_long)
    future = engine.submit(parse_request(text_body("7" * 1000, questions=50)))
    assert gate.reached.wait(PATIENCE)
    assert (engine.stats().waiting, engine.stats().preparing) == (1, 1)
    with pytest.raises(onelook.OverloadedError):
        ask(engine, text_body())
    assert future.cancel()
    assert ask(engine, text_body()).answers
    gate.open.set()
    engine.close()  # waits for the threads
    assert len(gate.calls) == 1


def test_costly_requests_never_hold_up_an_ordinary_one(load, monkeypatch):
    def is_second_long_prompt(distinct, ids):
        return distinct.count > 1000 and threading.current_thread().name == "onelook-prompts"

    engine, gate = load(), Gate(monkeypatch, DistinctTokens, "add", is_second_long_prompt)
    monkeypatch.setattr(preparing, "TURN_SECONDS", -1)
    costly = [engine.submit(parse_request(text_body("7" * 1000, questions=50))) for _ in range(8)]
    assert gate.reached.wait(PATIENCE)
    wait_until(lambda: engine._worker._preparer._long_prompts._queue.qsize() == 7)
    monkeypatch.setattr(preparing, "TURN_SECONDS", PATIENCE)
    assert ask(engine, text_body()).answers
    assert all(future.cancel() for future in costly)
    gate.open.set()


def test_no_round_is_built_on_the_models_thread_or_the_callers(load, monkeypatch):
    threads, real = set(), DistinctTokens.add
    monkeypatch.setattr(DistinctTokens, "add", lambda *given: threads.add(threading.current_thread()) or real(*given))
    engine = load()
    engine.decide("Menu", {"q": Choice(criteria=[*map(str, range(27))])})
    assert engine.stats().rows_projected == 3
    assert {thread.name for thread in threads} <= {"onelook-prepare", "onelook-prompts"}


def test_the_model_goes_on_while_a_request_waits_for_its_logits(load, monkeypatch):
    """As on a GPU, which is still computing when the model's thread has queued a pass."""
    engine, downloads, arrived = load(), [], threading.Event()
    expected = ask(engine, text_body("first"))

    def late_at_first(tensor):
        downloads.append(tensor)
        return tensor.numpy if downloads[1:] else lambda: arrived.wait(PATIENCE) and tensor.numpy()

    monkeypatch.setattr(scheduler, "download", late_at_first)
    first = engine.submit(parse_request(text_body("first")))
    wait_until(lambda: downloads)
    assert ask(engine, text_body("second")).answers
    assert not first.done()
    arrived.set()
    assert largest_error(first.result(), probabilities(expected)) < 1e-5


def test_large_images_are_decoded_one_at_a_time_and_small_ones_pass_them(load, monkeypatch):
    monkeypatch.setattr(preparing, "QUICK_PIXELS", 96 * 64)
    engine, gate = load(), Gate(monkeypatch, Picture, "decode", lambda picture: picture.source_pixels > 96 * 64)
    large = [engine.submit(parse_request(image_body(seed, size=(128, 128)))) for seed in range(4)]
    assert gate.reached.wait(PATIENCE)
    assert ask(engine, image_body()).answers
    assert len(gate.calls) == 1
    assert large[3].cancel()
    gate.open.set()
    assert all(future.result(PATIENCE).answers for future in large[:3])


def test_prompts_are_built_while_the_image_is_decoded(load, monkeypatch):
    engine, decoding, building = load(), Gate(monkeypatch, Picture, "decode"), Gate(monkeypatch, DistinctTokens, "add")
    future = engine.submit(parse_request(image_body()))
    assert decoding.reached.wait(PATIENCE) and building.reached.wait(PATIENCE)
    decoding.open.set()
    wait_until(lambda: engine.stats().images_encoded == 1)  # the vision tower does not wait for the prompts
    building.open.set()
    assert future.result(PATIENCE).x_seconds["vision"] > 0
    assert engine.stats().images_encoded == 1


def test_the_queue_is_bounded_in_bytes_and_keeps_room_for_small_requests(load):
    engine, pause = load(max_waiting_bytes=2_000_000), Pause()
    pause.start(engine, text_body())
    accepted = []
    with pytest.raises(onelook.OverloadedError):
        for seed in range(20):
            accepted.append(queue(engine, image_body(seed, size=(256, 256))))
    assert 2 <= len(accepted) <= 2_000_000 // (2 * 3 * 256 * 256)  # each holds its file and its pixels
    accepted.append(queue(engine, text_body()))
    assert engine.stats().waiting_bytes <= 2_000_000
    pause.resume.set()
    assert all(future.result(PATIENCE).answers for future in accepted)
    wait_until(lambda: engine.stats().waiting_bytes == 0)


def test_a_request_alone_is_never_too_large_for_the_queue(load):
    assert ask(load(max_waiting_bytes=1), image_body()).answers


@pytest.mark.parametrize("ending", ["answered", "cancelled", "refused"])
def test_a_future_that_is_kept_does_not_keep_its_images(load, monkeypatch, ending):
    engine, pause, pictures, real = load(cache_size=0, max_prompt_tokens=900), Pause(), [], Picture.decode
    monkeypatch.setattr(Picture, "decode", lambda picture: pictures.append(weakref.ref(picture)) or real(picture))
    building = Gate(monkeypatch, DistinctTokens, "add", lambda *_: pause.reached.is_set())
    questions = {"a": choice("Pick"), "b": choice("7" * (1000 if ending == "refused" else 1))}
    pause.start(engine, text_body())
    gc.disable()  # a collection may be hours away
    try:
        future = engine.submit(build_request(Image(noise()), questions))
        wait_until(lambda: pictures)
        building.open.set()
        wait([future.accepted])
        if ending == "cancelled":
            future.cancel()
        pause.resume.set()
        wait([future])
        wait_until(lambda: pictures[0]() is None)
    finally:
        gc.enable()


@pytest.mark.parametrize("prompts_before", [0, 70])
def test_a_failure_to_admit_one_request_spares_the_others(load, oracle, monkeypatch, prompts_before):
    engine, pause, real, calls = load(cache_size=0), Pause(), PrefixTree.insert, iter(range(prompts_before))

    def faulty(*arguments, tenant, **keywords):
        if tenant == "unlucky" and next(calls, None) is None:
            raise MemoryError
        return real(*arguments, tenant=tenant, **keywords)

    ask(engine, text_body())
    before = held(engine)
    monkeypatch.setattr(PrefixTree, "insert", faulty)
    first = pause.start(engine, text_body())
    bad, last = queue(engine, text_body(questions=80), tenant="unlucky"), queue(engine, text_body())
    pause.resume.set()
    assert isinstance(bad.exception(PATIENCE), onelook.ModelError)
    assert max(largest_error(x.result(PATIENCE), oracle.probabilities(text_body())) for x in (first, last)) < 1e-4
    assert held(engine) == before
