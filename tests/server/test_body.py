import gc
import gzip
import json
import tempfile
import threading
import tracemalloc
import zlib

import pytest
from pytest import approx

from onelook.protocol.wire import parse_request
from onelook.server.listen import _Connection, _server
from onelook.server.plumbing.body import unpack, zstd
from onelook.server.plumbing.budget import Lease
from onelook.server.settings import ServerSettings
from support.bodies import CHECK, body, picture, probabilities, screenshot_body
from support.servers import PATIENCE, connect, head, serving, start_request, wait_until

LIMIT = 20_000
DOCUMENT = json.dumps(body()).encode()
COMPRESSORS = {"zstd": zstd.compress, "gzip": gzip.compress, "deflate": zlib.compress}
WITH_PART = json.dumps(body("@", assets={"@": {"part": "shot"}})).encode()


@pytest.fixture(scope="module")
def strict(engine):
    with serving(engine, max_body_bytes=LIMIT) as client:
        yield client


def post(server, content, **headers):
    return server.post("/v1/systemone", content=content, headers={k.replace("_", "-"): v for k, v in headers.items()})


def multipart(*parts):
    heads = (b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n' % part for part in parts)
    return b"".join(heads) + b"--b--\r\n"


def read_to_end(connection):
    with connection, connection.makefile("rb") as file:
        try:
            return file.read()
        except ConnectionResetError:
            return b""


@pytest.mark.parametrize("kind", ["application/json", "application/x-www-form-urlencoded", "text/plain", ";;;"])
def test_json_is_read_whatever_its_label(server, kind):
    assert post(server, DOCUMENT, content_type=kind).status_code == 200


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_compressed_body_must_be_whole(server, encoding):
    packed = COMPRESSORS[encoding](DOCUMENT)
    assert post(server, packed, content_encoding=encoding.upper()).status_code == 200
    for broken in (packed[:-3], packed + packed, DOCUMENT):
        assert encoding in post(server, broken, content_encoding=encoding).json()["detail"][0]["msg"]


def test_an_unknown_encoding_gets_415(server):
    assert post(server, DOCUMENT, content_encoding="br").status_code == 415


def test_the_limit_on_a_body_is_exact_with_or_without_a_length(strict):
    for wrap in (bytes, lambda data: iter([data[:100], data[100:]])):
        assert post(strict, wrap(DOCUMENT.ljust(LIMIT))).status_code == 200
        reply = post(strict, wrap(DOCUMENT.ljust(LIMIT + 1)))
        assert (reply.status_code, reply.json()["detail"]["error_type"]) == (413, "request_too_large")


def test_a_length_over_the_limit_is_refused_before_the_body_is_sent(strict):
    with connect(strict) as connection:
        connection.sendall(head(10**12, "Expect: 100-continue\r\n"))
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize("encoding", ["zstd", "gzip"])
def test_decompression_stops_at_the_limit(strict, encoding):
    bomb = COMPRESSORS[encoding](b" " * 16_000_000)
    tracemalloc.start()
    try:
        reply = post(strict, bomb, content_encoding=encoding)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert reply.status_code == 413
    assert "once decompressed" in reply.text
    assert peak < 8_000_000


def test_unfinished_uploads_share_a_bounded_memory_and_give_it_back(strict, monkeypatch):
    held, hold = [], Lease.hold
    monkeypatch.setattr(Lease, "hold", lambda lease, size: hold(lease, size) or held.append(size))
    connections = [connect(strict) for _ in range(8)]
    for connection in connections:
        connection.sendall(head(LIMIT) + b" " * (LIMIT - 1))
    wait_until(lambda: held.count(LIMIT - 1) >= 8)
    assert post(strict, b"{ broken }").status_code == 429
    for connection in connections:
        connection.close()
    wait_until(lambda: post(strict, DOCUMENT).status_code == 200)


@pytest.mark.parametrize(
    ("padding", "room"), [(" " * (LIMIT - 2000), 8), ([{}] * 2000, 2)], ids=["many bytes", "many values"]
)
def test_requests_that_wait_count_at_their_unpacked_size(strict, engine, brake, threads, padding, room):
    packed = gzip.compress(json.dumps(body(padding=padding)).encode())
    accepted = [threads.submit(post, strict, packed, content_encoding="gzip") for _ in range(room)]
    wait_until(lambda: engine.stats().waiting == room)
    refused = post(strict, packed, content_encoding="gzip")
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert strict.get("/health").status_code == 200
    brake.allow()
    assert [reply.result().status_code for reply in accepted] == [200] * room
    assert post(strict, packed, content_encoding="gzip").status_code == 200


def test_a_response_that_nobody_reads_holds_its_share_until_it_is_cut_off(engine, monkeypatch):
    events, end, abort = [], Lease.end, _Connection.connection_lost
    monkeypatch.setattr(Lease, "end", lambda lease: events.append("released") or end(lease))
    monkeypatch.setattr(
        _Connection, "connection_lost", lambda *arguments: events.append("cut off") or abort(*arguments)
    )
    # Only the connection's limit is short. The app's stays long, since a slow machine needs it for the upload.
    monkeypatch.setattr("onelook.server.listen._server", lambda app, _: _server(app, ServerSettings(upload_seconds=1)))
    with serving(engine) as server, start_request(server, body("a", {"q" * 16_000_000: CHECK})):
        wait_until(lambda: len(events) == 2)
        assert events == ["cut off", "released"]


def test_large_bodies_hold_up_no_small_one_and_are_not_parsed_once_their_clients_leave(server, submitted, monkeypatch):
    unpacked, parsing, ended, go_on, end = [], [], [], threading.Event(), Lease.end

    def parse(document, parts):
        if b"padding" in document:
            parsing.append(1)
            go_on.wait(PATIENCE)
        return parse_request(document, parts)

    monkeypatch.setattr("onelook.server.plumbing.service.unpack", lambda *given: unpacked.append(1) or unpack(*given))
    monkeypatch.setattr("onelook.server.routes.systemone.parse_request", parse)
    monkeypatch.setattr(Lease, "end", lambda lease: ended.append(end(lease)))
    large = body(padding=[0] * 6000)
    connections = [start_request(server, large) for _ in range(10)]
    wait_until(lambda: len(unpacked) == 10)
    assert post(server, DOCUMENT).status_code == 200
    for connection in connections:
        connection.close()
    wait_until(lambda: len(ended) >= 10 + 1)
    server.get("/health")  # A cancellation reaches the parser's queue only in the event loop's next turn.
    go_on.set()
    assert post(server, json.dumps(large)).status_code == 200
    assert (len(parsing), len(submitted)) == (2, 2), (
        "of the ten, one had begun to be parsed, and none reached the engine"
    )


def test_a_request_that_stalls_is_cut_off_while_others_are_served(engine):
    with serving(engine, upload_seconds=0.3) as server:
        silent, in_headers, in_body = (connect(server) for _ in range(3))
        in_headers.sendall(head(100)[:30])
        in_body.sendall(head(100) + b"{")
        assert post(server, DOCUMENT).status_code == 200
        assert read_to_end(in_body).startswith(b"HTTP/1.1 408")
        assert (read_to_end(in_headers), read_to_end(silent)) == (b"", b"")


def test_a_large_multipart_screenshot_never_touches_the_disk(server, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")
    files = {"request": (None, WITH_PART), "shot": ("shot.png", picture() + bytes(2**21))}
    answers = server.post("/v1/systemone", files=files).json()["answers"]
    expected = server.post("/v1/systemone", json=screenshot_body()).json()["answers"]
    assert probabilities(answers) == approx(probabilities(expected), abs=1e-5)


@pytest.mark.parametrize(
    ("content", "boundary", "message"),
    [
        (multipart((b"request", WITH_PART), (b"shot", picture()))[:-20], "b", "cut short"),
        (multipart((b"request", DOCUMENT)), "other", "malformed"),
        (multipart((b"request", DOCUMENT)), "", "malformed"),
        (multipart((b"request", DOCUMENT)), "b" * 500, "malformed"),
        (multipart((b"shot", picture())), "b", "named 'request'"),
        (multipart((b"request", DOCUMENT), (b"request", DOCUMENT)), "b", "a name of its own"),
        (multipart((b"request", DOCUMENT), (b"\xff", b"x")), "b", "no asset uses"),
        (multipart(*((b"%d" % index, b"x") for index in range(10))), "b", "limit of 8 images"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_broken_multipart_body_gets_422(server, content, boundary, message):
    reply = post(server, content, content_type=f"multipart/form-data; boundary={boundary}")
    assert reply.status_code == 422
    assert message in reply.json()["detail"][0]["msg"]


def test_a_refused_body_is_freed_without_waiting_for_the_garbage_collector(server):
    document = json.dumps(body("x" * 2_000_000, {"q": 1})).encode()
    gc.disable()
    tracemalloc.start()
    try:
        assert [post(server, iter([document])).status_code for _ in range(10)] == [422] * 10
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < 5 * len(document)
