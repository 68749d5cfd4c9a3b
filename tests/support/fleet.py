"""`onelook serve` as a process, and agents that use it through the official SDK."""

import io
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
from typesafe_sdk import Image, TypeSafeClient

from onelook.demo.questions import TOPICS
from onelook.demo.screens import Screen

ONELOOK = [sys.executable, "-c", "from onelook.cli.app import main; main()"]


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return found


@contextmanager
def started(command, log, ready):
    """Yields the process and the match of `ready` in its output. SIGTERM ends it."""
    log = Path(log)
    with log.open("w") as file, subprocess.Popen(list(map(str, command)), stdout=file, stderr=file) as process:
        try:
            wait_for(lambda: process.poll() is not None or re.search(ready, log.read_text()))
            assert process.poll() is None, log.read_text()
            yield process, re.search(ready, log.read_text())
        finally:
            process.terminate()


def replicas():
    """The processes of the application `onelook`. The namespace shows no other cluster's."""
    found = psutil.process_iter(["cmdline"])
    return [p for p in found if " ".join(p.info["cmdline"] or ()).startswith("ray::ServeReplica:onelook:")]


def screenshot(seed):
    file = io.BytesIO()
    Screen.random(seed).draw().save(file, "PNG", compress_level=1)
    return file.getvalue()


def agent(url, key="unused", **options):
    return TypeSafeClient(api_key=key, base_url=url, timeout=120, **options)


def ask(client, png, topic=TOPICS[2]):
    return client.system_one(state=Image(png), questions={"q": topic.question()})
