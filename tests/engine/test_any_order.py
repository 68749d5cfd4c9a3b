"""Submit, cancel, evict, fail and close in any order: every future ends, rightly, and the pools come back empty."""

import threading
from concurrent.futures import wait
from functools import cache

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

import onelook
from onelook import Image
from onelook.engine.scheduler import Scheduler
from onelook.model.qwen import Model
from onelook.model.vision import Block
from onelook.protocol.chat import Sampling, build_chat
from onelook.protocol.request import build_request
from support.engines import PATIENCE, held
from support.requests import choice, largest_error, noise, probabilities

FIRST, SECOND = Image(noise(1, (64, 64))), Image(noise(2, (64, 64)))
ONE, TWO = {"a": choice("Save")}, {"a": choice("Save"), "b": choice("Save all")}
REQUESTS = {
    "text": build_request("Menu", TWO),
    "image": build_request(FIRST, ONE),
    "follow-up": build_request(FIRST, TWO),
    "two images": build_request([SECOND, FIRST], ONE),
    "two rounds": build_request(SECOND, {"a": choice("Pick", *map(str, range(27)))}),
    "damaged": build_request([FIRST, Image(b"\x89PNG\r\n\x1a\nno more")], ONE),
    "chat": build_chat("Hi", Sampling(max_tokens=3)),
    "image chat": build_chat("Hi", Sampling(max_tokens=3), [FIRST]),
}


def submit(engine, name, **options):
    return (engine.submit_chat if "chat" in name else engine.submit)(REQUESTS[name], **options)


class Controls:
    """The model's thread takes a step only when it is allowed one, and the next steps can be made to fail."""

    def __init__(self, monkeypatch):
        self.reset(allowed=float("inf"))
        self._changed = threading.Condition()
        self._wrap(monkeypatch, Scheduler, "run", before=self._wait_for_leave)
        self._wrap(monkeypatch, Model, "forward", after=self._fail)
        self._wrap(monkeypatch, Block, "__call__", after=self._fail)

    def reset(self, allowed):
        self.allowed, self.faults, self.stopped = allowed, [], False

    def allow(self, steps):
        with self._changed:
            self.allowed, self.stopped = steps, False
            self._changed.notify_all()

    def settle(self, engine):
        """Wait until the model's thread is held up, or has nothing left to do."""
        with self._changed:
            while engine.stats().waiting and not self.stopped:
                self._changed.wait(0.001)

    def _wait_for_leave(self):
        with self._changed:
            while not self.allowed:
                self.stopped = True
                self._changed.notify_all()
                assert self._changed.wait(PATIENCE)
            self.allowed -= 1

    def _fail(self):
        if self.faults:
            raise self.faults.pop()

    @staticmethod
    def _wrap(monkeypatch, owner, name, before=lambda: None, after=lambda: None):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: (before(), real(*arguments), after())[1])


def test_any_order_of_events(load, monkeypatch):
    plain = load(reference=True, warm_up=False)
    alone = cache(lambda name: submit(plain, name).result(PATIENCE))
    for name in REQUESTS.keys() - {"damaged"}:
        alone(name)
    controls = Controls(monkeypatch)

    class Events(RuleBasedStateMachine):
        engine = None

        @initialize(cache_size=st.sampled_from([0, 150_000, 10**8]), slice_tokens=st.sampled_from([60, 2048]))
        def start(self, cache_size, slice_tokens):
            controls.reset(allowed=0)
            self.engine = load(cache_size=cache_size, slice_tokens=slice_tokens, warm_up=False)
            self.futures, self.faults, self.closed = [], 0, False

        @rule(name=st.sampled_from(sorted(REQUESTS)), tenant=st.sampled_from("ab"), prepared=st.booleans())
        def submit(self, name, tenant, prepared):
            if self.closed:
                with pytest.raises(onelook.OnelookError, match="closed"):
                    submit(self.engine, name)
                return
            self.futures.append((name, future := submit(self.engine, name, tenant=tenant)))
            wait([future.accepted] if prepared else [], PATIENCE)

        @precondition(lambda self: not self.closed)
        @rule(steps=st.integers(1, 6))
        def run(self, steps):
            controls.allow(steps)
            controls.settle(self.engine)

        @precondition(lambda self: self.futures)
        @rule(number=st.integers(0, 9))
        def cancel(self, number):
            self.futures[-1 - number % len(self.futures)][1].cancel()

        @precondition(lambda self: not self.closed)
        @rule()
        def evict(self):
            self.engine._worker.call(self.engine._worker.runner.clear_cache)

        @rule(kind=st.sampled_from([RuntimeError, MemoryError]))
        def fail_a_step(self, kind):
            controls.faults.append(kind("injected"))
            self.faults += 1

        @precondition(lambda self: len(self.futures) > 3 and not self.closed)
        @rule()
        def close(self):
            self.closed = True
            closing = threading.Thread(target=self.engine.close)
            closing.start()
            assert not wait([future for _, future in self.futures], PATIENCE).not_done
            controls.allow(float("inf"))
            closing.join(PATIENCE)
            assert not closing.is_alive()

        def teardown(self):
            controls.allow(float("inf"))
            if self.engine is None:
                return
            with self.engine:
                assert not wait([future for _, future in self.futures], PATIENCE).not_done
                self.check_answers()
                if not self.closed:
                    self.check_nothing_is_left()

        def check_answers(self):
            failed = 0
            for name, future in self.futures:
                if future.cancelled() or (self.closed and "closed" in str(future.exception())):
                    continue
                if name == "damaged":
                    assert isinstance(future.exception(), onelook.RequestError)
                elif future.exception():
                    assert "injected" in str(future.exception())
                    failed += 1
                elif "chat" in name:
                    assert future.result().token_ids == alone(name).token_ids
                else:
                    assert largest_error(future.result(), probabilities(alone(name))) < 1e-4
            assert failed <= self.faults

        def check_nothing_is_left(self):
            self.engine.clear_cache()
            stats, runner = self.engine.stats(), self.engine._worker.runner
            assert (stats.waiting, stats.waiting_bytes, stats.cache_bytes) == (0, 0, 0)
            fixed = runner.cache._pinned  # the system prompt's state, once for each adapter
            assert held(self.engine) == (len(fixed), sum(node.end for node in fixed))
            assert len(fixed) <= 2 and not runner._images

    # The threads' timing differs from run to run, so a failing sequence is shown as it is, and not shrunk.
    run_state_machine_as_test(
        Events, settings=settings(max_examples=25, stateful_step_count=25, phases=[Phase.generate])
    )
