import json
import re
import signal
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from onelook import SetupError
from onelook.cli.app import app
from onelook.cli.options import ModelOptions
from support.bodies import body
from support.servers import PATIENCE, head, wait_until


@pytest.fixture
def load_arguments(monkeypatch):
    """What `serve` with these flags would load the model with."""

    def stop(options, say, **more):
        raise SetupError({name: value for name, value in more.items() if value is not None})

    def run(*flags):
        with pytest.raises(SetupError) as caught:
            CliRunner().invoke(app, ["serve", "--port", "0", *flags], catch_exceptions=False)
        return caught.value.args[0]

    monkeypatch.setattr(ModelOptions, "load", stop)
    monkeypatch.setattr("onelook.cli.serve.start_log", lambda _: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.delenv("ONELOOK_API_KEY", raising=False)
    return run


def test_flags_reach_the_engine(load_arguments):
    assert load_arguments() == {"max_waiting": 64}
    flags = ["--cache-size", "1.5GiB", "--max-waiting", "3", "--slice-tokens", "99"]
    assert load_arguments(*flags) == {"cache_size": 3 * 2**29, "max_waiting": 3, "slice_tokens": 99}
    assert load_arguments("--cache-size", "0")["cache_size"] == 0


@pytest.mark.parametrize("size", ["512", "-1MB", "lots", "1XB"])
def test_a_size_needs_a_unit(size):
    result = CliRunner().invoke(app, ["serve", "--cache-size", size])
    assert (result.exit_code, "is not a size" in " ".join(result.stderr.replace("│", " ").split())) == (2, True)


def test_a_taken_port_is_reported_before_the_model_loads(load_arguments):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen on 127.0.0.1" in load_arguments("--port", str(taken.getsockname()[1]))


def refuses(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) != 0


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM that a process can handle")
def test_the_command_reports_its_speed_and_finishes_accepted_work_on_sigterm(checkpoint, monkeypatch):
    monkeypatch.setenv("ONELOOK_API_KEY", "from-the-environment")
    command = [sys.executable, "-c", "from onelook.cli.app import main; main()", "serve", "--port", "0"]
    command += [
        "--model",
        checkpoint / "base",
        "--adapter",
        checkpoint / "adapter",
        "--device",
        "cpu",
        "--dtype",
        "float32",
    ]
    document, said = json.dumps(body()).encode(), ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as server:
        try:
            while "Ready on" not in said and (line := server.stderr.readline()):
                said += line
            assert re.search(r"on cpu.*Measured [\d,]+ tokens a second.*Ready on", said, re.DOTALL), said
            address = "127.0.0.1", int(re.search(r"http://127\.0\.0\.1:(\d+)", said)[1])
            with socket.create_connection(address, PATIENCE) as client, client.makefile("rb") as reply:
                client.sendall(
                    head(len(document), "Authorization: Bearer from-the-environment\r\nExpect: 100-continue\r\n")
                )
                assert reply.readline().startswith(b"HTTP/1.1 100")
                server.send_signal(signal.SIGTERM)
                wait_until(lambda: refuses(address))
                client.sendall(document)
                assert re.match(rb"\s*HTTP/1.1 200.*\"answers\"", reply.read(), re.DOTALL)
            assert server.wait(PATIENCE) == 0
            assert re.fullmatch(r"\S+ req_\w+ POST /v1/systemone 200 .*\n", server.stderr.read())
        finally:
            server.kill()
