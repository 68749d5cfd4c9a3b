"""Starts a server on a free loopback port, and times requests to it. onelook and its peers share this one client."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil

from benchmarks.timing import timed

HOST = "127.0.0.1"
ONELOOK = (sys.executable, "-c", "from onelook.cli.app import main; main()")
"""The `onelook` command of this Python environment."""
DECISIONS = "/v1/systemone"


@dataclass(frozen=True)
class Reply:
    status: int
    seconds: float
    body: bytes

    def json(self) -> Any:
        return json.loads(self.body)


class Connection(HTTPConnection):
    def call(self, path: str, body: bytes | None = None) -> Reply:
        """A POST if there is a body, and otherwise a GET."""

        def exchange() -> tuple[int, bytes]:
            self.request("GET" if body is None else "POST", path, body, {"Content-Type": "application/json"})
            response = self.getresponse()
            return response.status, response.read()

        seconds, (status, content) = timed(exchange)
        return Reply(status, seconds, content)

    def ask(self, body: bytes, path: str = DECISIONS) -> Reply:
        """Post a request that must succeed."""
        reply = self.call(path, body)
        if reply.status != 200:
            sys.exit(f"the server answered {path} with status {reply.status}: {reply.body.decode()}")
        return reply


@dataclass(frozen=True)
class Server:
    port: int
    process: psutil.Process

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def connect(self) -> closing[Connection]:
        return closing(Connection(HOST, self.port))

    def ask(self, body: bytes, path: str = DECISIONS) -> Reply:
        with self.connect() as connection:
            return connection.ask(body, path)

    def is_ready(self) -> bool:
        with suppress(OSError), self.connect() as connection:
            return connection.call("/health").status == 200
        return False

    def peak_bytes(self) -> int | None:
        """The most resident memory that the process has held. Only Linux tells it of another process."""
        status = Path(f"/proc/{self.process.pid}/status")
        return int(status.read_bytes().partition(b"VmHWM:")[2].split()[0]) * 1024 if status.exists() else None


@contextmanager
def launch(command: Sequence[object], variables: Mapping[str, str] | None = None) -> Iterator[Server]:
    """Run a server that takes `--host` and `--port`, from when its `/health` answers until the block ends."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    words = [str(word) for word in (*command, "--host", HOST, "--port", port)]
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(words, stdout=log, stderr=log, env=os.environ | dict(variables or {})) as process,
    ):
        try:
            server = Server(port, psutil.Process(process.pid))
            while not server.is_ready():
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{log.read().decode(errors='replace')}\nthis server did not start: {' '.join(words)}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()


@contextmanager
def serve(*flags: object) -> Iterator[Server]:
    """`onelook serve` with these flags."""
    with launch([*ONELOOK, "serve", *flags]) as server:
        yield server
