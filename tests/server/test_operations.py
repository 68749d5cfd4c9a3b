import dataclasses
import logging
import re

import httpx2
import pytest
from fastapi import FastAPI
from prometheus_client.parser import text_string_to_metric_families

from onelook.server.app import attach_engine, create_app
from onelook.server.listen import open_port, running, url_of
from onelook.server.settings import ServerSettings
from onelook.server.speed import describe_speed
from support.bodies import CHECK, body, screenshot_body
from support.servers import load, serving, wait_until


def metrics(server):
    families = text_string_to_metric_families(server.get("/metrics").text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_health_answers_while_the_model_is_busy(server, engine, brake, threads):
    busy = threads.submit(server.post, "/v1/systemone", json=body())
    brake.wait_for_pass()
    health = server.get("/health").json()
    assert (
        health.items()
        >= {"status": "ready", "model": engine.info.model, "x_fingerprint": engine.info.fingerprint}.items()
    )
    assert metrics(server)["onelook_waiting_requests",] == 1
    assert not busy.done()
    brake.allow()
    assert busy.result().status_code == 200


def test_while_the_model_loads_the_pages_are_served_and_everything_else_says_to_wait(engine):
    settings, app = ServerSettings(), create_app(None)
    with (
        open_port("127.0.0.1", 0, settings) as listener,
        running(app, listener, settings),
        httpx2.Client(base_url=url_of(listener), trust_env=False) as client,
    ):
        assert [client.get(path).status_code for path in ("/", "/static/main.js", "/docs")] == [200] * 3
        for reply in (client.get("/health"), client.get("/v1/models"), client.post("/v1/systemone", json=body())):
            assert (reply.status_code, reply.json()["status"], reply.headers["retry-after"]) == (503, "loading", "5")
        for path in ("/decide", "/v1/decisions", "/v1/chat/completions"):
            assert client.post(path, json={}).status_code == 503
        attach_engine(app, engine)
        assert client.get("/health").json()["status"] == "ready"
        assert client.post("/v1/systemone", json=body()).status_code == 200


def test_a_models_notice_shows_wherever_its_name_does(server, engine, monkeypatch):
    monkeypatch.setattr(engine, "info", dataclasses.replace(engine.info, notice="Only a toy."))
    assert server.get("/health").json()["x_notice"] == "Only a toy."
    models = server.get("/v1/models").json()["models"]
    assert [model["name"] for model in models] == list(engine.info.names)
    assert all("Only a toy." in model["description"] for model in models)


def test_health_and_metrics_say_which_kernels_graphs_and_fallbacks_are_in_use(server, engine, monkeypatch):
    in_use = {"kernels": "triton", "graphs": ("decoder", "vision"), "fallbacks": ("attention: it failed its check",)}
    monkeypatch.setattr(engine, "info", dataclasses.replace(engine.info, **in_use))
    health = server.get("/health").json()
    assert [health[f"x_{name}"] for name in in_use] == ["triton", ["decoder", "vision"], [*in_use["fallbacks"]]]
    found = metrics(server)
    assert found["onelook_fallbacks",] == 1
    assert found["onelook_engine_info", "cpu", "float32", "decoder,vision", "triton", engine.info.model] == 1


def test_a_calibration_changes_the_answers_and_only_a_key_shows_it(checkpoint, engine, server, tmp_path):
    (tmp_path / "calibration.json").write_text('{"temperatures": {"noul": 2}}')
    key, fields = {"authorization": "Bearer k"}, body(questions={"q": CHECK})
    with load(checkpoint, calibration=tmp_path / "calibration.json") as own, serving(own, api_keys=("k",)) as locked:
        public, private = locked.get("/health").json(), locked.get("/health", headers=key).json()
        yes = [
            s.post("/v1/systemone", json=fields, headers=key).json()["answers"]["q"]["noul"] for s in (server, locked)
        ]
    assert yes[1] / (1 - yes[1]) == pytest.approx((yes[0] / (1 - yes[0])) ** 0.5, rel=1e-4)
    assert ("x_calibration" in public, private["x_calibration"]["temperatures"]) == (False, {"noul": 2})
    assert public["x_model_fingerprint"] == engine.info.model_fingerprint
    assert public["x_fingerprint"] != engine.info.fingerprint


def test_health_fails_once_the_engine_can_no_longer_answer(server, engine, monkeypatch):
    monkeypatch.setattr(type(engine), "failure", "the weights were overwritten")
    for reply in (server.get("/health"), server.post("/v1/systemone", json=body())):
        assert (reply.status_code, reply.json()["status"]) == (503, "failed")
        assert reply.json()["detail"]["message"] == "the weights were overwritten"


def test_every_response_has_its_own_id_and_timings(server):
    replies = [server.post("/v1/systemone", json=screenshot_body(900)), server.post("/v1/systemone"), server.get("/no")]
    assert [reply.status_code for reply in replies] == [200, 422, 404]
    assert len({reply.headers["x-typesafe-request-id"] for reply in replies}) == 3
    stages = {name: float(ms) for name, ms in re.findall(r"([\w-]+);dur=([\d.]+)", replies[0].headers["server-timing"])}
    assert stages.keys() >= {"upload", "accept", "wait", "engine-vision", "engine-decoder"}
    assert max(stages, key=stages.get) == "total"
    assert replies[2].json()["detail"]["error_type"] == "not_found_error"


def test_metrics_count_requests_and_tokens(engine):
    with serving(engine) as server:
        before = metrics(server)
        usage = server.post("/v1/systemone", json=body("new", {"a": CHECK, "b": CHECK})).json()["usage"]
        server.post("/v1/systemone")
        server.get("/the/clients/own/words")
        after = metrics(server)
    assert {key[1:]: value for key, value in after.items() if key[0] == "onelook_requests_total"} == {
        ("/metrics", "200"): 1,
        ("/v1/systemone", "200"): 1,
        ("/v1/systemone", "422"): 1,
        ("-", "404"): 1,
    }
    assert after["onelook_request_seconds_count", "/v1/systemone"] == 1
    assert (after["onelook_questions_total",], after["onelook_input_tokens_total",]) == (2, usage["input_tokens"])
    computed = ("onelook_computed_tokens_total",)
    assert after[computed] - before[computed] == usage["x_computed_tokens"]


def test_the_log_has_one_line_a_request_and_none_of_its_content(server, engine, caplog, monkeypatch):
    def fail(request, tenant):
        raise ValueError(request.state)

    caplog.set_level(logging.INFO, "onelook")
    replies = [
        server.post(
            "/v1/systemone?SECRET", json=body("SECRET", {"SECRET": CHECK}), headers={"authorization": "SECRET"}
        ),
        server.post("/v1/systemone", json=body("SECRET", {"SECRET": {"type": "SECRET"}})),
        server.request("SECRET", "/SECRET%0Aforged"),
    ]
    monkeypatch.setattr(engine, "submit", fail)
    replies.append(server.post("/v1/systemone", json=body("SECRET")))
    ids = [reply.headers["x-request-id"] for reply in replies]
    wait_until(lambda: ids[-1] in caplog.text)
    assert [caplog.text.count(id) for id in ids] == [1] * 4
    assert re.search(rf"{ids[0]} POST /v1/systemone 200 [\d.]+ ms questions=1 images=0 input_tokens=\d+", caplog.text)
    assert "ValueError" in caplog.text
    assert "SECRET" not in caplog.text
    assert (replies[-1].status_code, replies[-1].json()["detail"]["error_type"]) == (500, "api_error")


@pytest.mark.parametrize("page", ["/", "/docs"])
def test_a_page_loads_only_files_of_this_server(server, page):
    reply = server.get(page)
    assert "default-src 'none'; script-src 'self';" in reply.headers["content-security-policy"]
    files = re.findall(r'<(?:script|link)\b[^>]*\b(?:src|href)="(?!data:)([^"]+)"', reply.text)
    assert any(file.endswith(".js") for file in files)
    for file in files:
        address = reply.url.join(file)
        assert address.netloc == reply.url.netloc
        assert server.get(address).status_code == 200


def test_static_files_stay_inside_their_folder(server):
    assert server.get("/static/%2e%2e/app.py").status_code == 404


@pytest.mark.parametrize("path", ["/v1/systemone", "/decide", "/v1/decisions"])
def test_the_description_is_whole_and_its_examples_work(server, path):
    reply = server.get("/openapi.json")
    described = reply.json()
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', reply.text)) <= set(described["components"]["schemas"])
    schema = described["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert server.post(path, json=schema["examples"][0]).status_code == 200


def test_the_app_works_under_a_path_prefix(engine):
    settings, outer = ServerSettings(api_keys=("k",)), FastAPI()
    outer.mount("/agents", create_app(engine, settings))
    with (
        open_port("127.0.0.1", 0, settings) as listener,
        running(outer, listener, settings),
        httpx2.Client(base_url=f"{url_of(listener)}/agents", trust_env=False) as client,
    ):
        assert [client.get(path).status_code for path in ("/health", "/docs", "/v1/models")] == [200, 200, 401]
        assert client.post("/v1/systemone", json=body(), headers={"authorization": "Bearer k"}).status_code == 200


def test_only_a_slow_machine_is_told_to_raise_the_clients_timeout():
    assert "timeout" not in describe_speed(5000)
    assert "about 15.0 s" in describe_speed(100)
    assert "TypeSafeClient(timeout=60)" in describe_speed(100)
