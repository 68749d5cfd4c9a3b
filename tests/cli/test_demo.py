import json
import os
import re
import shlex
import tempfile

import pytest
from PIL import Image
from typer.testing import CliRunner

from onelook.cli.app import app
from onelook.demo.questions import TOPICS
from onelook.demo.screens import Screen


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def test_it_saves_a_screen_and_shows_the_answers_beside_the_truth(tmp_path):
    result, screen = run("demo", "--seed", 11, "--save", tmp_path / "shot.png"), Screen.random(11)
    assert Image.open(tmp_path / "shot.png").tobytes() == screen.draw().tobytes()
    for topic in TOPICS:
        assert re.search(
            rf"{re.escape(topic.wordings[0])} +{topic.truth(screen)} .*% +{topic.truth(screen)}", result.stdout
        )
    assert "7 of 7 right" in result.stdout
    assert "toy" in result.stderr


def test_wrong_answers_are_counted_as_wrong(tmp_path, checkpoint):
    model = ["--model", checkpoint / "base", "--adapter", checkpoint / "adapter"]
    assert re.search(r"\b[0-6] of 7 right", run("demo", "--seed", 11, "--save", tmp_path / "shot.png", *model).stdout)


@pytest.mark.skipif(os.name == "nt", reason="splits the command as a POSIX shell does")
def test_it_draws_a_fresh_screen_and_prints_a_command_that_works(tmp_path, monkeypatch):
    (folder := tmp_path / "a folder").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    output = run("demo").stdout
    (path,) = folder.glob("*/*.png")
    command = shlex.split(output.splitlines()[-1])
    arguments = command[command.index("decide") :]
    assert str(path) in arguments
    assert "--model" not in arguments
    assert json.loads(run(*arguments, "--model", "demo", "--json").stdout)["answers"]["q1"]["type"] == "noul"
