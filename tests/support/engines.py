"""Control over an engine's threads, and a view of its memory."""

import threading

from onelook.protocol.wire import parse_request

PATIENCE = 60  # seconds after which a test gives up; none is meant to come near it


def queue(engine, body, progress=None, **options):
    """Submit a request, and return its future once it waits for the model."""
    future = engine.submit(parse_request(body), progress, **options)
    future.accepted.result(PATIENCE)
    return future


def held(engine):
    """The slots and rows that are out of the pools, once the model's thread has read all earlier messages."""
    pools = engine._worker.runner.tree.pools
    return engine._worker.call(lambda: (pools.slots.used, pools.rows.used)).result(PATIENCE)


class Pause:
    """A progress callback that stops the model's thread once it is past a fraction."""

    def __init__(self, after=0.0):
        self.after, self.reached, self.resume = after, threading.Event(), threading.Event()

    def __call__(self, fraction):
        if fraction > self.after:
            self.reached.set()
            assert self.resume.wait(PATIENCE)

    def start(self, engine, body, **options):
        future = queue(engine, body, self, **options)
        assert self.reached.wait(PATIENCE)
        return future


class Gate:
    """Holds each call of a method at its start until `open` is set. `calls` has their arguments."""

    def __init__(self, monkeypatch, owner, name, when=lambda *_: True):
        self.calls, self.reached, self.open = [], threading.Event(), threading.Event()
        real = getattr(owner, name)

        def held_up(*arguments, **keywords):
            if when(*arguments):
                self.calls.append(arguments)
                self.reached.set()
                assert self.open.wait(PATIENCE)
            return real(*arguments, **keywords)

        monkeypatch.setattr(owner, name, held_up)
