"""A live server on a loopback port, and control over the model behind it."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx2

import onelook
from onelook.model.qwen import Model
from onelook.server.app import create_app
from onelook.server.listen import open_port, running, url_of
from onelook.server.settings import ServerSettings

PATIENCE = 60  # seconds after which a test gives up; none is meant to come near it


def load(checkpoint, **options):
    return onelook.load(checkpoint / "base", adapter=checkpoint / "adapter", device="cpu", dtype="float32", **options)


@contextmanager
def serving(engine, api_key=None, **settings):
    """Yields a client whose `base_url` is a new server on this engine."""
    settings = ServerSettings(**({"api_keys": (api_key,)} if api_key else {}) | settings)
    with (
        open_port("127.0.0.1", 0, settings) as listener,
        running(create_app(engine, settings), listener, settings),
        httpx2.Client(base_url=url_of(listener), timeout=PATIENCE, trust_env=False) as client,
    ):
        yield client


def url(client):
    return str(client.base_url).rstrip("/")


def connect(client):
    address = urlsplit(url(client))
    return socket.create_connection((address.hostname, address.port), timeout=PATIENCE)


def head(length, more=""):
    return f"POST /v1/systemone HTTP/1.1\r\nHost: localhost\r\n{more}Content-Length: {length}\r\n\r\n".encode()


def start_request(client, body):
    """Send a request and return its socket, whose closing is a client that gives up."""
    connection, document = connect(client), json.dumps(body).encode()
    connection.sendall(head(len(document)) + document)
    return connection


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


class Brake:
    """Holds each pass of the decoder at its start, until the test lets it go."""

    def __init__(self, monkeypatch):
        self.reached = 0
        self._allowed = 0
        self._changed = threading.Condition()
        forward = Model.forward

        def held(*arguments, **keywords):
            with self._changed:
                self.reached += 1
                self._changed.wait_for(lambda: self.reached <= self._allowed, PATIENCE)
            return forward(*arguments, **keywords)

        monkeypatch.setattr(Model, "forward", held)

    def allow(self, passes=float("inf")):
        with self._changed:
            self._allowed += passes
            self._changed.notify_all()

    def wait_for_pass(self, number=1):
        wait_until(lambda: self.reached >= number)
