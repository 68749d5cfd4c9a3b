import json
import subprocess
import sys
from itertools import count

import pytest

from onelook.client import Client
from onelook.protocol.errors import SetupError
from onelook.protocol.wire import parse_request
from support.batches import read_lines, read_rows, run, screen_line, text_lines, write_lines, write_shot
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
    assert f"already has {done} of 150 answers" in run(*command).stderr
    assert run("batch", source, tmp_path / "whole", *flags(checkpoint)).exit_code == 0
    resumed, whole = read_lines(out), read_lines(tmp_path / "whole")
    assert [record["id"] for record in resumed] == [f"r{n}" for n in range(150)]
    assert probabilities(resumed) == pytest.approx(probabilities(whole), abs=1e-4)


def test_only_the_same_weights_and_settings_resume_wherever_they_run(tmp_path, checkpoint, address):
    source, out = write_lines(tmp_path / "in", text_lines(3)), tmp_path / "out"
    assert run("batch", source, out, "--url", address).exit_code == 0
    first = write_lines(out, out.read_bytes().splitlines()[:1]).read_bytes()
    retrained = write_checkpoint(tmp_path / "retrained", seed=99)
    for other, cause in (
        (flags(checkpoint, adapter=retrained), "another model"),
        ([*flags(checkpoint), "--max-pixels", 4096], "another --max-pixels"),
    ):
        assert cause in str(run("batch", source, out, *other).exception)
        assert out.read_bytes() == first
    assert run("batch", source, out, *flags(checkpoint)).exit_code == 0
    assert len(read_lines(out)) == 3


def test_a_server_that_comes_back_with_another_model_adds_no_answer(tmp_path, address, monkeypatch):
    health, looks = Client.health, count()
    monkeypatch.setattr("onelook.batches.identity._SHORTEST_RESTART", 0)
    monkeypatch.setattr(Client, "health", lambda self: health(self) if next(looks) < 4 else {"x_fingerprint": "new"})
    command = ["batch", write_lines(tmp_path / "in", text_lines(5)), tmp_path / "out", "--url", address]
    assert "changed during the run" in str(run(*command).exception)
    assert [record["id"] for record in read_lines(tmp_path / "out")] == ["r0", "r1"]


def test_a_log_gets_progress_and_time_left(tmp_path, address, monkeypatch):
    monkeypatch.setattr("onelook.cli.batch_progress._LOG_SECONDS", 0)
    result = run("batch", write_lines(tmp_path / "in", text_lines(2)), tmp_path / "out", "--url", address)
    assert "Answering 2 of 2" in result.stderr
    assert "0:00:00 left" in result.stderr
    assert not result.stdout


def test_the_input_is_never_the_output(tmp_path):
    source = write_lines(tmp_path / "in", text_lines(1))
    assert "not written by onelook batch" in str(run("batch", source, source).exception)
    assert json.loads(source.read_bytes()) == text_lines(1)[0]


def test_asked_questions_are_named_by_their_words_so_labels_never_pass_to_another(tmp_path, address):
    shots, sheet = [write_shot(tmp_path / f"{n}.png", n) for n in range(2)], tmp_path / "out.csv"
    assert run("batch", *shots, sheet, "--ask", "Is it dark?", "--url", address).exit_code == 0
    assert (
        run("batch", tmp_path, sheet, "--ask", "Save it", "--option", "A", "--option", "B", "--url", address).exit_code
        == 0
    )
    rows = read_rows(sheet)
    assert [row["file"] for row in rows] == ["0.png", "1.png"]
    assert all(row["is_it_dark"] in ("yes", "no") and row["save_it"] in ("A", "B") for row in rows)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["0.png", "1.png", "--ask", "Dark?"], "the last name is the output's"),
        ([".", "out.csv"], "--questions FILE.json or --ask"),
        ([".", "out.xlsx", "--ask", "Dark?"], "workbook"),
        (["empty", "out.csv", "--ask", "Dark?"], "holds no images"),
        (["missing", "out.csv", "--ask", "Dark?"], "missing does not exist"),
        ([".", "missing/out.csv", "--ask", "Dark?"], "the folder missing does not exist"),
        ([".", "empty", "--ask", "Dark?"], "empty is a folder"),
        (["in", "out.csv", "--ask", "Dark?"], "has its own questions"),
        ([".", "out.csv", "--ask", "Dark?", "--questions", "in"], "not both"),
    ],
)
def test_a_slip_on_the_command_line_is_named_before_a_model_loads(tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("onelook.load", None)
    write_shot(tmp_path / "0.png", 0), write_shot(tmp_path / "1.png", 1), write_lines(tmp_path / "in", text_lines(1))
    (tmp_path / "empty").mkdir()
    error = run("batch", *arguments).exception
    assert isinstance(error, SetupError) and cause in str(error)
