import socket

import pytest

from onelook import SetupError
from onelook.server.listen import open_port
from onelook.server.settings import ServerSettings
from support.bodies import body
from support.servers import connect, head, serving, url


@pytest.fixture(scope="module")
def locked(engine):
    with serving(engine, api_keys=("other", "s3cret")) as client:
        yield client


def status(server, **headers):
    return server.post("/v1/systemone", json=body(), headers=headers).status_code


def test_the_key_is_a_bearer_token(locked):
    assert status(locked, authorization="Bearer s3cret") == status(locked, authorization="bearer  s3cret") == 200
    for wrong in ("", "Bearer", "Bearer s3cre", "Bearer s3crets", "Basic s3cret", "s3cret", b"Bearer \xff"):
        assert status(locked, authorization=wrong) == 401


def test_only_health_and_the_pages_need_no_key(locked):
    described = locked.get("/openapi.json").json()
    assert described["security"] == [{"key": []}]
    for path, methods in described["paths"].items():
        for method in methods:
            assert locked.request(method, path).status_code == (200 if path == "/health" else 401), path
    assert [locked.get(path).status_code for path in ("/", "/docs", "/static/style.css")] == [200] * 3


def test_a_stranger_is_refused_before_sending_a_body(locked):
    with connect(locked) as connection:
        connection.sendall(head(1000))
        assert connection.recv(100).startswith(b"HTTP/1.1 401")


@pytest.mark.parametrize("origin", ["https://page.example", "null", "http://127.0.0.1:1", "http://localhost"])
def test_a_page_from_another_origin_cannot_use_the_server(server, submitted, origin):
    assert status(server, origin=origin) == 403
    preflight = server.options("/v1/systemone", headers={"origin": origin, "access-control-request-method": "POST"})
    assert "access-control-allow-origin" not in preflight.headers
    assert submitted == []


def test_the_servers_own_page_can(server):
    assert status(server, origin=url(server)) == 200
    for host in ("localhost:9000", "[::1]:8000", "APP.localhost"):
        assert status(server, host=host, origin=f"http://{host}") == 200


@pytest.mark.parametrize(
    "host", ["page.example:8000", "localhost.page.example", "127.0.0.1.page.example", "a@localhost"]
)
def test_a_page_cannot_point_its_own_domain_at_the_server(server, host):
    assert status(server, host=host, origin=f"http://{host}") == 403
    assert server.get("/metrics", headers={"host": host}).status_code == 403


def test_any_host_name_works_with_a_key_or_for_programs_after_opting_out(locked, engine):
    assert status(locked, host="models.example", origin="https://models.example", authorization="Bearer s3cret") == 200
    with serving(engine, no_auth=True) as opted_out:
        assert status(opted_out, host="models.example") == 200
        assert status(opted_out, host="page.example", origin="http://page.example") == 403


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::"])
def test_listening_for_other_machines_needs_a_key_or_an_opt_out(host, monkeypatch):
    def create_server(address, **_):
        raise PermissionError(13, "a test listens on loopback only")

    monkeypatch.setattr(socket, "create_server", create_server)
    with pytest.raises(SetupError, match="set --api-key"):
        open_port(host, 0, ServerSettings())
    for settings in (ServerSettings(api_keys=("k",)), ServerSettings(no_auth=True)):
        with pytest.raises(SetupError, match="cannot listen"):
            open_port(host, 0, settings)


@pytest.mark.parametrize(
    "settings",
    [{"api_keys": ("k", "")}, {"api_keys": ("clé",)}, {"api_keys": "word"}, {"api_keys": ("k",), "no_auth": True}],
)
def test_a_key_that_cannot_work_is_refused(settings):
    with pytest.raises(SetupError, match="API key"):
        ServerSettings(**settings)
