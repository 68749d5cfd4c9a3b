from contextlib import contextmanager

import pytest

import onelook
from onelook.server.app import create_app
from onelook.server.listen import open_port, running, url_of
from onelook.server.settings import ServerSettings


@pytest.fixture(scope="session")
def demo_engine():
    with onelook.load("demo", device="cpu", threads=1) as engine:
        yield engine


@contextmanager
def serving(engine, settings):
    with open_port("127.0.0.1", 0, settings) as listener, running(create_app(engine, settings), listener, settings):
        yield url_of(listener)


@pytest.fixture(scope="session")
def demo_url(demo_engine):
    with serving(demo_engine, ServerSettings()) as url:
        yield url


@pytest.fixture
def locked_url(demo_engine):
    """A server whose key is "sesame"."""
    with serving(demo_engine, ServerSettings(api_keys=("sesame",))) as url:
        yield url
