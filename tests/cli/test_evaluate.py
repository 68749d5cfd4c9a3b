import json
from pathlib import Path

import PIL.Image
import pytest

import onelook
from onelook.protocol.errors import SetupError
from support.batches import QUESTIONS, read_rows, run, screen_line, text_lines, write_lines, write_rows
from support.servers import serving, url

DEMO = ("--model", "demo", "--device", "cpu", "--dtype", "float32")


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """Six screens with true labels, but for the theme on the fourth line; then a line with an impossible label."""
    folder = tmp_path_factory.mktemp("labelled")
    lines = [screen_line(folder, seed) for seed in range(6)]
    lines[3]["expected"]["theme"] = {"Light": "Dark", "Dark": "Light"}[lines[3]["expected"]["theme"]]
    lines[3]["id"] = "\x1b[2J\x9b"
    return write_lines(folder / "in.jsonl", [*lines, lines[0] | {"expected": {"theme": "Blue"}}])


@pytest.fixture(scope="module")
def answers(labelled):
    assert run("batch", labelled, labelled.with_name("out.jsonl"), *DEMO).exit_code == 0
    return labelled.with_name("out.jsonl")


def test_it_finds_the_planted_mistake_with_a_model_or_from_batch_output(labelled, answers):
    for source in (DEMO, ("--answers", answers)):
        result = run("eval", labelled, "--json", *source)
        report = json.loads(result.stdout)
        assert (report["accuracy"]["right"], report["accuracy"]["count"], report["failed_lines"]) == (17, 18, 1)
        assert [(each["line"], each["question"]) for each in report["mistakes"]] == [(4, "theme")]
        assert "line 7: expected.theme: 'Blue' is not" in result.stderr
        assert "1 of 7 lines failed" in str(result.exception)


def test_the_report_and_the_plot(labelled, answers, tmp_path):
    text = run("eval", labelled, "--answers", answers, "--plot", tmp_path / "plot.png").stdout
    assert "94.4% (74.2% to 99.0%): 17 of 18" in text
    assert all(heading in text for heading in ("confidence >= threshold", "Reliability", "Most confident mistakes"))
    assert text.replace("\n", "").isprintable()
    assert len(PIL.Image.open(tmp_path / "plot.png").getcolors(2**16)) > 100


def test_unfinished_answers_are_not_scored(labelled, answers, tmp_path):
    part = write_lines(tmp_path / "part", answers.read_bytes().splitlines()[:2])
    assert "no answer to line 3" in str(run("eval", labelled, "--answers", part).exception)


def test_what_cannot_work_is_refused_before_a_model_loads(labelled, tmp_path):
    unlabelled = write_lines(tmp_path / "in", text_lines(2))
    plots = [labelled, "--plot", "plot.txt"], [labelled, "--plot", tmp_path / "no/a.png"]
    for arguments in ([unlabelled], *plots, [labelled, "--target", 98], [labelled, "--against", tmp_path / "no"]):
        result = run("eval", *arguments, *DEMO)
        assert isinstance(result.exception, SetupError)
        assert not result.stderr


def test_from_a_folder_to_a_calibrated_server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("shots").mkdir()
    Path("questions.json").write_text(json.dumps(QUESTIONS))
    truths = [screen_line(Path("shots"), seed)["expected"] for seed in range(20)]
    for truth in truths[::4]:  # the demo model is sure of itself, so these make it overconfident
        truth["dialog"] = {"Yes": "No", "No": "Yes"}[truth["dialog"]]
    assert run("batch", "shots/", "answers.csv", "--questions", "questions.json", *DEMO).exit_code == 0
    rows = zip(read_rows(Path("answers.csv")), truths, strict=True)
    write_rows(Path("answers.csv"), [row | {f"{q}_expected": truth[q] for q in truth} for row, truth in rows])

    report = run("eval", "answers.csv", "--target", 0.98).stdout
    assert "55 of 60" in report and "theme: too few labels (20); about 149" in report
    assert "theme: probability >= 0.99 covers 100.0%" in run("eval", "answers.csv", "--target", 0.8).stdout
    assert [run("eval", "answers.csv", "--min-accuracy", least).exit_code for least in (0.9, 0.95)] == [0, 1]
    assert "cannot apply" in str(run("eval", "answers.csv", "--dtype", "int8").exception)

    assert "Log loss" in run("calibrate", "answers.csv", "--out", "calibration.json").stdout
    assert list(json.loads(Path("calibration.json").read_text())["temperatures"]) == ["noul"]
    with onelook.load("demo", device="cpu", dtype="float32", calibration="calibration.json", warm_up=False) as engine:
        with serving(engine) as client:
            assert (
                run("batch", "shots/", "served.csv", "--questions", "questions.json", "--url", url(client)).exit_code
                == 0
            )
        assert onelook.batch(engine, "shots", "served.csv", questions=QUESTIONS).reused == 20
    assert all(0.6 < float(row["dialog_probability"]) < 0.99 for row in read_rows(Path("served.csv")))

    def shift(*arguments):
        return json.loads(run("eval", *arguments, "--json").stdout)["comparison"]["largest_shift"]

    assert shift("served.csv", "--against", "answers.csv") > 0.01
    assert shift("answers.csv", "--calibration", "calibration.json", "--against", "served.csv") < 1e-3
    assert shift("served.csv", "--calibration", "calibration.json", "--against", "served.csv") < 1e-9
    assert "0 of 60 answers differ" in run("eval", "served.csv.jsonl", "--against", "answers.csv").stdout
