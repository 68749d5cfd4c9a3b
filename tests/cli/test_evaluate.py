import json

import PIL.Image
import pytest

from onelook.protocol.errors import SetupError
from support.batches import run, screen_line, text_lines, write_lines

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
    assert "stops before line 3" in str(run("eval", labelled, "--answers", part).exception)


def test_what_cannot_work_is_refused_before_a_model_loads(labelled, tmp_path):
    unlabelled = write_lines(tmp_path / "in", text_lines(2))
    for arguments in ([unlabelled], [labelled, "--plot", "plot.txt"], [labelled, "--plot", tmp_path / "no/a.png"]):
        result = run("eval", *arguments, *DEMO)
        assert isinstance(result.exception, SetupError)
        assert not result.stderr
