"""`onelook.connect`, against a live server and, for failures that it cannot be made to have, a scripted one."""

import asyncio
import gc
import json
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from pytest import approx

import onelook
from onelook import Image, ModelError, OnelookError, OverloadedError, RequestError, SetupError
from support.bodies import CHECK, PICK, picture, probabilities
from support.servers import Brake, serving, url, wait_until

ANSWER = 200, {"model": "m", "answers": {"q": {"type": "noul", "noul": 0.25}}, "usage": {"input_tokens": 1}}
DROP = None, None


@pytest.fixture(scope="module")
def address(engine):
    with serving(engine) as http:
        yield url(http)


@contextmanager
def scripted(*replies):
    """Yields a server's address, and the headers of each request that it has received."""
    script, received = iter(replies), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            received.append(self.headers)
            status, body = next(script)
            if status:
                self.send_response(status)
                self.send_header("retry-after", "3")
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", received
        server.shutdown()


@pytest.fixture
def pauses(monkeypatch):
    """The client's pauses between attempts, which take no time."""
    taken = []

    async def sleep(seconds):
        taken.append(seconds)

    monkeypatch.setattr("onelook.client.sleep", sleep)
    return taken


def test_both_forms_answer_as_the_engine_does(engine, address):
    arguments = {"shot": Image(picture(), region=(0, 0, 90, 60)), "note": "é"}, {"a": PICK, "b": CHECK}
    settings = {"max_pixels": 4096, "orders": 2, "cua": {"app": "Mail"}}
    expected = engine.decide(*arguments, **settings)
    with onelook.connect(address) as client:
        twice = [asyncio.run(client.decide_async(*arguments, **settings)) for _ in range(2)]  # in two event loops
        for response in (client.decide(*arguments, **settings), *twice):
            assert response.x_images == expected.x_images
            got, wanted = (probabilities(each.model_dump()["answers"]) for each in (response, expected))
            assert got == approx(wanted, abs=1e-5)
        with pytest.raises(RequestError, match=r"^state\.before: the image is damaged"):
            client.decide({"before": Image(picture()[:90]), "note": ""}, {"q": CHECK})


@pytest.mark.parametrize("how", ["timeout", "cancel", "close"])
def test_giving_up_stops_the_servers_work(engine, address, monkeypatch, how):
    brake, submit, submitted = Brake(monkeypatch), engine.submit, []
    monkeypatch.setattr(engine, "submit", lambda *a, **k: submitted.append(submit(*a, **k)) or submitted[-1])

    async def give_up(client):
        async with asyncio.timeout(None) as limit:
            asking = asyncio.create_task(client.decide_async(f"given up by {how}", {"q": CHECK}))
            await asyncio.to_thread(brake.wait_for_pass)
            {"timeout": lambda: limit.reschedule(0), "cancel": asking.cancel, "close": client.close}[how]()
            await asking

    try:
        with onelook.connect(address) as client:
            with pytest.raises({"timeout": TimeoutError, "cancel": asyncio.CancelledError, "close": OnelookError}[how]):
                asyncio.run(give_up(client))
            wait_until(submitted[0].cancelled)
    finally:
        brake.allow()


def test_a_busy_or_restarting_server_is_asked_again(pauses):
    with scripted((503, {}), (429, {}), DROP, (502, ""), ANSWER) as (at, received), onelook.connect(at) as client:
        assert client.decide("s", {"q": CHECK}).nouls["q"].noul == 0.25
    assert (pauses, len({headers["x-session-id"] for headers in received})) == ([3, 3, 0, 0.5], 1)


@pytest.mark.parametrize(
    ("replies", "error", "message"),
    [
        ([(401, {})], SetupError, "refused the API key"),
        ([(429, {})], OverloadedError, "try again in 3 s"),
        ([(500, {"detail": {"message": "out of memory"}})], ModelError, "out of memory"),
        ([(200, {"other": 1})], SetupError, "did not answer as a System One server"),
        ([(502, "")] * 5, SetupError, "status 502"),
    ],
)
def test_it_gives_up_after_exactly_these_replies(pauses, monkeypatch, replies, error, message):
    monkeypatch.setenv("ONELOOK_API_KEY", "first second")
    with (
        scripted(*replies) as (at, received),
        onelook.connect(at, patience=2) as client,
        pytest.raises(error, match=message),
    ):
        client.decide("s", {"q": CHECK})
    assert [headers["authorization"] for headers in received] == ["Bearer first"] * len(replies)


def test_a_closed_client_says_so_and_a_dropped_one_leaves_no_thread(address):
    with onelook.connect(address) as client:
        pass
    with pytest.raises(OnelookError, match="closed"):
        client.decide("s", {"q": CHECK})
    before = set(threading.enumerate())
    onelook.connect(address).decide("s", {"q": CHECK})
    wait_until(lambda: gc.collect() >= 0 and not any("client" in t.name for t in set(threading.enumerate()) - before))


def test_it_imports_no_pytorch(address):
    code = f"""import sys, onelook, PIL.Image
onelook.connect({address!r}).decide(PIL.Image.new("RGB", (64, 64)), {{"q": onelook.Noul(instructions="?")}})
assert not {{"torch", "numba"}} & set(sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr == ""
