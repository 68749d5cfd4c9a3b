"""Timeouts, `decide_async`, and futures that behave as the standard library's do."""

import asyncio
import threading
from concurrent.futures import Future, wait

import pytest

import onelook
from onelook import Image, Noul
from onelook.engine.distinct import DistinctTokens
from onelook.model.qwen import Model
from onelook.protocol import decider
from support.engines import PATIENCE, Gate, Pause, held, queue
from support.requests import noise, text_body
from support.servers import wait_until

QUESTIONS = {"q": Noul(instructions="Is it open?")}
LONG = "7" * 2000


def test_decide_async_answers_as_decide_does(engine):
    async def both():
        return await asyncio.gather(*(engine.decide_async(state, QUESTIONS) for state in ("Menu", Image(noise()))))

    for response, state in zip(asyncio.run(both()), ("Menu", Image(noise())), strict=True):
        assert response.answers["q"].noul == pytest.approx(engine.decide(state, QUESTIONS).answers["q"].noul, abs=1e-5)
    with pytest.raises(onelook.RequestError, match="not a PNG"):
        asyncio.run(engine.decide_async(Image(b"not a picture"), QUESTIONS))


def test_max_pixels_lowers_the_limit_for_one_request(engine):
    image = Image(noise(size=(256, 256)))
    small, full = engine.decide(image, QUESTIONS, max_pixels=128 * 128), engine.decide(image, QUESTIONS)
    assert [(seen.width, seen.height) for seen in small.x_images + full.x_images] == [(128, 128), (256, 256)]


@pytest.mark.parametrize("way", ["timeout", "async timeout", "cancelled task"])
def test_giving_up_stops_the_work_after_the_pass_under_way(load, monkeypatch, way):
    async def cancel():
        task = asyncio.create_task(engine.decide_async(LONG, QUESTIONS))
        await asyncio.to_thread(gate.reached.wait, PATIENCE)
        task.cancel()
        await task

    engine = load(slice_tokens=64)
    gate = Gate(monkeypatch, Model, "forward")
    with pytest.raises(asyncio.CancelledError if way == "cancelled task" else TimeoutError):
        if way == "timeout":
            engine.decide(LONG, QUESTIONS, timeout=0.05)
        else:
            asyncio.run(cancel() if way == "cancelled task" else engine.decide_async(LONG, QUESTIONS, timeout=0.05))
    assert engine.stats().waiting == 0
    gate.open.set()
    held(engine)
    assert engine.stats().tokens_computed <= 64


@pytest.mark.parametrize("stage", [(decider, "build_request"), (DistinctTokens, "add"), (Model, "forward")])
def test_the_event_loop_runs_on_in_every_stage(engine, monkeypatch, stage):
    async def main():
        task = asyncio.create_task(engine.decide_async("Menu", QUESTIONS))
        await asyncio.to_thread(gate.reached.wait, PATIENCE)
        assert not task.done()
        gate.open.set()
        return await task

    gate = Gate(monkeypatch, *stage)
    assert asyncio.run(main()).answers


@pytest.mark.parametrize("timeout", [-1, float("nan"), "3", True])
def test_a_timeout_that_is_no_duration_is_refused(engine, timeout):
    with pytest.raises(onelook.RequestError, match="timeout: must be a number of seconds"):
        engine.decide("Menu", QUESTIONS, timeout=timeout)


def test_an_endless_timeout_is_none(engine):
    assert engine.decide("Menu", QUESTIONS, timeout=float("inf")).answers


def test_wait_sees_a_cancelled_request(engine):
    pause = Pause()
    future = pause.start(engine, text_body())
    assert future.cancel() and future.cancel()
    assert wait([future], timeout=0).done == {future}
    pause.resume.set()


def test_done_callbacks_may_use_the_engine_all_at_once(load):
    def ask_again(outcome):
        def callback(_):
            together.wait(PATIENCE)
            outcome.set_result(asyncio.run(engine.decide_async("Again", QUESTIONS, timeout=PATIENCE)))

        return callback

    engine, pause, outcomes, together = load(), Pause(), [Future() for _ in range(8)], threading.Barrier(8)
    pause.start(engine, text_body())
    for outcome in outcomes:
        queue(engine, text_body()).add_done_callback(ask_again(outcome))
    pause.resume.set()
    assert all(outcome.result(PATIENCE).answers for outcome in outcomes)


def test_a_progress_callback_that_waits_for_the_engine_gets_an_error(engine):
    def ask_again(_):
        with pytest.raises(onelook.OnelookError, match="cannot wait") as refusal:
            engine.decide("Again", QUESTIONS)
        refusals.append(refusal)

    refusals = []
    assert queue(engine, text_body(), ask_again).result(PATIENCE).answers
    assert refusals


def test_clearing_the_cache_while_the_engine_closes_raises_our_own_error(load):
    def clear():
        with pytest.raises(onelook.OnelookError, match="closed"):
            engine.clear_cache()
        outcome.set_result(True)

    engine, pause, outcome = load(), Pause(), Future()
    pause.start(engine, text_body()).add_done_callback(lambda _: pause.resume.set())
    inbox = engine._worker._inbox
    engine._worker.stop_soon()  # the model's thread will stop before it reads the next message
    threading.Thread(target=clear).start()
    wait_until(lambda: inbox.qsize() == 2)
    engine.close()
    assert outcome.result(PATIENCE)
