from contextlib import ExitStack

import pytest

import onelook


@pytest.fixture
def load(checkpoint):
    """Loads engines on the small checkpoint, and closes them after the test."""
    with ExitStack() as engines:

        def load(**options):
            defaults = {"adapter": checkpoint / "adapter", "device": "cpu", "dtype": "float32"}
            return engines.enter_context(onelook.load(checkpoint / "base", **defaults | options))

        yield load
