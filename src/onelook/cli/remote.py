"""`--url`: asking a running server in place of a local model."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from onelook.cli.options import ModelOptions, flag_name
from onelook.cli.terminal import say
from onelook.protocol.errors import SetupError

if TYPE_CHECKING:
    from onelook.client import Client


@contextmanager
def connect(options: ModelOptions, url: str, api_key: str | None) -> Iterator[tuple[Client, dict[str, Any]]]:
    """A client and its server's health. It says on stderr which model answers."""
    from onelook.client import Client

    refuse_model_options(options)
    with Client(url, api_key) as client:
        health = client.health()
        say(f"{health.get('model')} at {client.url}" + (f"\n{health['x_notice']}" if "x_notice" in health else ""))
        yield client, health


def refuse_model_options(options: ModelOptions) -> None:
    if options.given:
        flags = ", ".join(map(flag_name, sorted(options.given)))
        raise SetupError(f"with --url the server's own model answers, so the model options cannot apply: {flags}")
