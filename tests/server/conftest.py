from concurrent.futures import ThreadPoolExecutor

import pytest

from support.servers import Brake, serving


@pytest.fixture(scope="session")
def server(engine):
    """A client of a server with the default settings."""
    with serving(engine) as client:
        yield client


@pytest.fixture
def brake(monkeypatch, threads):
    brake = Brake(monkeypatch)
    yield brake
    brake.allow()


@pytest.fixture
def threads():
    with ThreadPoolExecutor(32) as pool:
        yield pool


@pytest.fixture
def submitted(engine, monkeypatch):
    """The requests that reach the engine."""
    requests, submit = [], engine.submit
    monkeypatch.setattr(engine, "submit", lambda request, **more: requests.append(request) or submit(request, **more))
    return requests
