import json
import subprocess
import sys

import pytest

from onelook.cli.client import Client
from onelook.protocol.errors import SetupError
from onelook.protocol.wire import parse_request
from support.batches import read_lines, run, screen_line, text_lines, write_lines
from support.checkpoints import write_checkpoint
from support.servers import serving, url, wait_until


def flags(checkpoint, adapter=None):
    adapter = (adapter or checkpoint) / "adapter"
    return ["--model", checkpoint / "base", "--adapter", adapter, "--device", "cpu", "--dtype", "float32"]


def probabilities(records):
    return [p for record in records for answer in record["answers"].values() for p in _shares(answer)]


def _shares(answer):
    return [answer["noul"]] if "noul" in answer else answer["probabilities"].values()


@pytest.fixture(scope="module")
def address(engine):
    with serving(engine) as client:
        yield url(client)


@pytest.mark.parametrize("where", ["local", "server"])
def test_each_line_gets_its_own_answer_or_error_in_order(tmp_path, checkpoint, engine, address, where):
    good = [screen_line(tmp_path, 1, (96, 64)), *text_lines(2), screen_line(tmp_path, 2, (96, 64))]
    (tmp_path / "text.png").write_text("not a picture")
    unreadable = good[0] | {"id": {"any": "json"}, "state": {"image": {"path": "text.png"}}}
    source, out = write_lines(tmp_path / "in", [good[0], b"{", *good[1:], unreadable]), tmp_path / "out"
    command = ["batch", source, out, *(flags(checkpoint) if where == "local" else ["--url", address])]
    assert "2 of 6 lines failed" in str(run(*command).exception)
    records = read_lines(out)
    assert [record["id"] for record in records] == [1, None, "r0", "r1", 2, {"any": "json"}]
    assert [record["error"]["line"] for record in records if "error" in record] == [2, 6]
    alone = [engine.submit(parse_request(line, folder=tmp_path)).result().model_dump() for line in good]
    assert probabilities(r for r in records if "error" not in r) == pytest.approx(probabilities(alone), abs=1e-4)
    assert "2 of 6 lines failed" in str(run(*command).exception)
    assert read_lines(out) == records


def test_lines_share_passes_and_screenshots(tmp_path, checkpoint, engine, monkeypatch):
    monkeypatch.setattr("onelook.load", lambda **_: engine)
    monkeypatch.setattr(engine, "close", lambda: None)
    line = screen_line(tmp_path, 3, (96, 64))
    lines = [line | {"questions": {"q": {"type": "noul", "instructions": f"Is it {n}?"}}} for n in range(40)]
    before = engine.stats()
    assert run("batch", write_lines(tmp_path / "in", lines), tmp_path / "out", *flags(checkpoint)).exit_code == 0
    assert engine.stats().images_encoded - before.images_encoded == 1
    assert engine.stats().passes - before.passes < 40


def test_a_killed_run_resumes_to_the_answers_of_a_whole_one(tmp_path, checkpoint):
    source, out = write_lines(tmp_path / "in", text_lines(150)), tmp_path / "out"
    command = ["batch", source, out, *flags(checkpoint)]
    with subprocess.Popen([sys.executable, "-c", "from onelook.cli.app import main; main()", *command]) as process:
        wait_until(lambda: process.poll() is not None or (out.exists() and out.stat().st_size > 2000))
        process.kill()
    done = out.read_bytes().count(b"\n")
    assert 0 < done < 150
    assert f"already has {done} of 150 lines" in run(*command).stderr
    assert run("batch", source, tmp_path / "whole", *flags(checkpoint)).exit_code == 0
    resumed, whole = read_lines(out), read_lines(tmp_path / "whole")
    assert [record["id"] for record in resumed] == [f"r{n}" for n in range(150)]
    assert probabilities(resumed) == pytest.approx(probabilities(whole), abs=1e-4)


def test_only_the_same_weights_and_settings_resume_wherever_they_run(tmp_path, checkpoint, address):
    source, out = write_lines(tmp_path / "in", text_lines(3)), tmp_path / "out"
    assert run("batch", source, out, "--url", address).exit_code == 0
    first = write_lines(out, out.read_bytes().splitlines()[:1]).read_bytes()
    retrained = write_checkpoint(tmp_path / "retrained", seed=99)
    for other in (flags(checkpoint, adapter=retrained), [*flags(checkpoint), "--max-pixels", 4096]):
        assert "another model" in str(run("batch", source, out, *other).exception)
        assert out.read_bytes() == first
    assert run("batch", source, out, *flags(checkpoint)).exit_code == 0
    assert len(read_lines(out)) == 3


def test_a_lost_request_is_sent_again_and_a_lost_server_stops_the_run(tmp_path, address, monkeypatch):
    decide, lost = Client.decide, {"window 1": 2, "window 3": 99}

    def flaky(client, request):
        if lost.get(request.state):
            lost[request.state] -= 1
            raise SetupError("no answer")
        return decide(client, request)

    monkeypatch.setattr(Client, "decide", flaky)
    monkeypatch.setattr("onelook.cli.many.RETRY_SECONDS", (0, 0))
    command = ["batch", write_lines(tmp_path / "in", text_lines(5)), tmp_path / "out", "--url", address]
    assert isinstance(run(*command).exception, SetupError)
    assert len(read_lines(tmp_path / "out")) == 3
    lost.clear()
    assert run(*command).exit_code == 0
    assert [record["id"] for record in read_lines(tmp_path / "out") if "answers" in record] == [
        f"r{n}" for n in range(5)
    ]


def test_a_log_gets_progress_and_time_left(tmp_path, address, monkeypatch):
    monkeypatch.setattr("onelook.cli.many._LOG_SECONDS", 0)
    result = run("batch", write_lines(tmp_path / "in", text_lines(2)), tmp_path / "out", "--url", address)
    assert "Answering 2 of 2" in result.stderr
    assert "0:00:00 left" in result.stderr
    assert not result.stdout


def test_the_input_is_never_the_output(tmp_path):
    source = write_lines(tmp_path / "in", text_lines(1))
    assert "not written by onelook batch" in str(run("batch", source, source).exception)
    assert json.loads(source.read_bytes()) == text_lines(1)[0]
