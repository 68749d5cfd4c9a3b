import json
import os
import re
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

from onelook import SetupError
from onelook.cli.app import app
from onelook.cli.options import ModelOptions
from onelook.server.listen import open_port
from onelook.server.settings import ServerSettings
from support.bodies import body
from support.servers import PATIENCE, head, wait_until


@pytest.fixture
def started(monkeypatch):
    """The address, the settings and the load options that `serve` arrives at with these flags and variables."""

    def run(*flags, **variables):
        result = CliRunner().invoke(app, ["serve", *flags], env=variables, catch_exceptions=False)
        assert result.exit_code == 0, result.stderr
        return seen.pop()

    def serve(load, host, port, settings, say):
        seen.append(SimpleNamespace(host=host, port=port, settings=settings, options=load()))

    seen = []
    monkeypatch.setattr(ModelOptions, "load", lambda _, say, **more: {k: v for k, v in more.items() if v is not None})
    monkeypatch.setattr("onelook.server.standalone.serve", serve)
    monkeypatch.setattr("onelook.cli.serve.start_log", lambda _: None)
    monkeypatch.delenv("ONELOOK_API_KEY", raising=False)
    return run


def test_flags_reach_the_engine(started):
    assert started().options == {"max_waiting": 64}
    flags = ["--cache-size", "1.5GiB", "--max-waiting", "3", "--slice-tokens", "99", "--max-waiting-bytes", "1MB"]
    expected = {"cache_size": 3 * 2**29, "max_waiting": 3, "slice_tokens": 99, "max_waiting_bytes": 10**6}
    assert started(*flags).options == expected
    assert started("--cache-size", "0").options["cache_size"] == 0


def test_every_option_has_a_variable_of_its_name():
    options = typer.main.get_command(app).commands["serve"].params
    assert len(options) > 25
    assert [option.envvar for option in options] == [f"ONELOOK_{option.name.upper()}" for option in options]


def test_variables_set_the_server_and_flags_win(started):
    variables = {"HOST": "0.0.0.0", "PORT": "81", "NO_AUTH": "true", "CACHE_SIZE": "1GB", "LOG_LEVEL": "WARNING"}
    found = started("--port", "82", **{f"ONELOOK_{name}": value for name, value in variables.items()})
    assert (found.host, found.port, found.options["cache_size"]) == ("0.0.0.0", 82, 10**9)
    assert found.settings == ServerSettings(no_auth=True, log_level="warning")
    assert [started(ONELOOK_PORT=port).port for port in ("81", "tcp://10.0.0.7:80")] == [81, 8000]


def test_several_keys_come_from_repeated_flags_or_from_one_variable(started):
    assert started("--api-key", "a", "--api-key", "b\n").settings.api_keys == ("a", "b")
    assert started(ONELOOK_API_KEY=" a  b,c\nd\n").settings.api_keys == ("a", "b,c", "d")


@pytest.mark.parametrize("size", ["512", "-1MB", "lots", "1XB"])
def test_a_size_needs_a_unit(size):
    result = CliRunner().invoke(app, ["serve", "--cache-size", size])
    assert (result.exit_code, "is not a size" in " ".join(result.stderr.replace("│", " ").split())) == (2, True)


def test_a_taken_port_is_reported_in_plain_words():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SetupError, match="another program is using"):
        open_port(*taken.getsockname(), ServerSettings())


def test_json_logs_hold_a_failure_to_start_too():
    command = [sys.executable, "-m", "onelook", "serve", "--host", "0.0.0.0", "--log-format", "json"]
    ended = subprocess.run(command, capture_output=True, env=os.environ | {"ONELOOK_API_KEY": ""})
    entry = json.loads(ended.stderr)
    assert (ended.returncode, entry["level"], "set --api-key" in entry["message"]) == (1, "error", True)


def refuses(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) != 0


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM that a process can handle")
def test_the_command_reports_its_speed_and_finishes_accepted_work_on_sigterm(checkpoint, monkeypatch):
    monkeypatch.setenv("ONELOOK_API_KEY", "another from-the-environment")
    monkeypatch.setenv("ONELOOK_LOG_FORMAT", "json")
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
                said += json.loads(line)["message"]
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
            logged = json.loads(server.stderr.read())
            assert logged.items() >= {"level": "info", "route": "/v1/systemone", "status": 200, "questions": 1}.items()
        finally:
            server.kill()
