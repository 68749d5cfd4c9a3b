import contextlib
import io
import json
import re
import socket
import sys

import pytest
import typer
from pytest import approx
from typer.testing import CliRunner

import onelook
from onelook import Choice, Image, Noul, RequestError, Score, SetupError
from onelook.cli import progress
from onelook.cli.app import app
from onelook.cli.options import ModelOptions
from onelook.protocol.request import build_request
from support.bodies import CHECK, PICK, body, picture, probabilities, screenshot_body
from support.servers import Brake, serving, url


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ONELOOK_API_KEY", raising=False)
    (tmp_path / "shots").mkdir()
    (tmp_path / "shots/shot.png").write_bytes(picture())
    (tmp_path / "shots/step.json").write_text(json.dumps(body({"image": {"path": "shot.png"}})))
    (tmp_path / "shots/outside.json").write_text(json.dumps(body({"image": {"path": "../up.png"}})))
    (tmp_path / "up.png").write_bytes(picture())
    (tmp_path / "text.json").write_text(json.dumps(body()))
    (tmp_path / "broken.json").write_text(json.dumps(body(questions={"q": {"type": "score"}})))
    (tmp_path / "cut.png").write_bytes(picture()[:90])


@pytest.fixture
def loads(engine, monkeypatch):
    """Lends the shared engine in place of loading one, and lists each load's arguments."""
    calls = []
    monkeypatch.setattr(ModelOptions, "load", lambda _, **more: calls.append(more) or contextlib.nullcontext(engine))
    return calls


@pytest.fixture(scope="module")
def locked(engine):
    with serving(engine, api_key="k") as client:
        yield url(client)


def decide(*arguments, **more):
    return CliRunner().invoke(app, ["decide", *map(str, arguments)], catch_exceptions=False, **more)


def lines(result):
    return [probabilities(json.loads(line)["answers"]) for line in result.stdout.splitlines()]


def own(engine, state, questions, **settings):
    return approx(probabilities(engine.decide(state, questions, **settings).model_dump()["answers"]), abs=1e-5)


def test_json_is_one_line_a_request_and_all_else_goes_to_stderr(checkpoint, oracle):
    model = [
        "--model",
        checkpoint / "base",
        "--adapter",
        checkpoint / "adapter",
        "--dtype",
        "float32",
        "--device",
        "cpu",
    ]
    result = decide("shots/step.json", "-", "text.json", "--json", *model, input=json.dumps(body("typed")))
    expected = [
        list(oracle.probabilities(fields)["pick"].values()) for fields in (screenshot_body(), body("typed"), body())
    ]
    assert lines(result) == [approx(each, abs=1e-4) for each in expected]
    assert re.search("on cpu, .* in float32", result.stderr)


def test_without_arguments_the_request_comes_from_a_pipe(engine, loads):
    assert lines(decide("--json", input=json.dumps(body("piped")))) == [own(engine, "piped", {"q": PICK})]
    assert loads == [{"warm_up": False}]


def test_flags_need_no_json(engine, loads):
    shot, options = Image("shots/shot.png"), ["--option", "Save", "--option", "Cancel"]
    choices = {ask: Choice(instructions=ask, criteria=["Save", "Cancel"]) for ask in ("Keep it", "Leave")}
    result = decide("--image", "shots/shot.png", "--ask", "Keep it", "--ask", "Leave", *options, "--json")
    assert lines(result) == [own(engine, shot, choices)]
    assert lines(decide("--state", "s", "--ask", "Open?", "--json")) == [
        own(engine, "s", {"q": Noul(instructions="Open?")})
    ]
    result = decide("--state", "s", "--level", "low", "--level", "high", "--json")
    assert lines(result) == [own(engine, "s", {"q": Score(criteria=["low", "high"])})]


def test_a_screenshot_may_be_an_argument_a_pipe_or_in_an_allowed_folder(engine, loads):
    whole, part = (
        own(engine, Image(picture(), edges), {"q": Noul(instructions="?")}) for edges in (None, (0, 8, 64, 40))
    )
    assert lines(decide("shots/shot.png", "--ask", "?", "--json")) == [whole]
    assert lines(decide("-", "--ask", "?", "--region", "(0, 8, 64, 40)", "--json", input=picture())) == [part]
    assert lines(decide("shots/outside.json", "--allow-folder", ".", "--json")) == lines(
        decide("shots/step.json", "--json")
    )


def test_people_get_bars_under_each_files_name(loads):
    text = decide("text.json", "shots/step.json").stdout
    assert re.findall("== (.*)", text) == ["text.json", "shots/step.json"]
    assert len(re.findall(r"(?:save|Cancel) +[▏▎▍▌▋▊▉█]* +\d+\.\d%", text)) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["text.json", "broken.json"], "broken.json: questions.q.criteria: this field is required"),
        (["missing.json"], "missing.json: No such file"),
        (["shots/shot.png"], "give a question"),
        (["saved-by-chrome.jfif"], "give a question"),
        (["shots/shot.png", "--ask", "?", "--region", "0,0,640x400"], "--region takes left,top,right,bottom"),
        (["shots/shot.png", "--ask", "?", "--region", "0,0,9"], "a region is four numbers"),
        (["shots/shot.png", "--ask", "?", "--region", "0,0,900,900"], "shot.png: the region (0, 0, 900, 900) reaches"),
        (["--state", "s", "--ask", "?", "--region", "0,0,9,9"], "needs a screenshot"),
        (["shots/outside.json"], "--allow-folder"),
        ([], "standard input: the request is empty"),
        (["--image", "cut.png", "--ask", "?"], "cut.png: the image is damaged"),
        (["--image", "none.png", "--ask", "?"], "cannot read the image 'none.png'"),
        (["--ask", "?"], "or --state TEXT"),
        (["--state", "s"], "give a question"),
        (["--state", "\udcff", "--ask", "?"], "not valid Unicode"),
        (["--state", "s", "--option", "a", "--option", "a"], "'a' is given twice"),
        (["--state", "s", "--option", "a", "--level", "b"], "not both"),
        (["text.json", "--ask", "?"], "not both"),
        (["text.json", "--url", "localhost", "--model", "demo"], "the model options cannot apply"),
        (["text.json", "--url", "ftp://localhost"], "is not a server's address"),
    ],
)
def test_a_mistake_is_named_before_any_model_loads(loads, arguments, message):
    with pytest.raises(onelook.OnelookError, match=re.escape(message)):
        decide(*arguments)
    assert loads == []


def test_a_terminal_gets_a_progress_bar_while_it_waits(engine, monkeypatch):
    brake = Brake(monkeypatch)

    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if "Deciding" in text:
                brake.allow()
            return super().write(text)

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    assert list(progress.decide_with_progress(engine, build_request("slow", {"q": CHECK})).answers) == ["q"]
    assert "100%" in sys.stderr.getvalue()


@pytest.mark.parametrize("spell", ["{}", "{}/", "{}/v1", "{}/v1/systemone"])
def test_url_asks_a_running_server(engine, loads, locked, spell):
    address = spell.format(locked).removeprefix("http://")
    result = decide("shots/step.json", "--json", "--url", address, env={"ONELOOK_API_KEY": "k"})
    assert lines(result) == [own(engine, Image(picture()), {"q": PICK})]
    assert (result.stderr, loads) == (f"{engine.info.model} at {locked}\n", [])


def test_a_servers_refusals_become_the_errors_of_a_local_engine(locked):
    with pytest.raises(SetupError, match="needs its API key"):
        decide("text.json", "--url", locked)
    with pytest.raises(RequestError, match=r"^cut\.png: the image is damaged"):
        decide("--image", "cut.png", "--ask", "?", "--url", locked, "--api-key", "k")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(SetupError, match="is `onelook serve` running there"):
            decide("text.json", "--url", f"127.0.0.1:{unused.getsockname()[1]}")


def test_a_variable_sets_each_model_option_and_a_flag_overrides_it(monkeypatch):
    def load(**arguments):
        raise LookupError(arguments)

    monkeypatch.setattr(onelook, "load", load)
    values = {"model": "demo", "adapter": "none", "recipe": "cua", "calibration": "c.json", "device": "cpu"}
    values |= {"threads": 3, "reference": True, "max_pixels": 0, "max_prompt_tokens": 5, "max_request_tokens": 6}
    variables = {f"ONELOOK_{name.upper()}": str(value) for name, value in (values | {"dtype": "int8"}).items()}
    with pytest.raises(LookupError) as loading:
        decide("text.json", "--dtype", "float32", env=variables)
    assert loading.value.args[0] == values | {"dtype": "float32", "warm_up": False}


def test_every_command_with_a_model_reads_its_variable():
    for name, command in typer.main.get_command(app).commands.items():
        assert [each.envvar for each in command.params if each.name == "model"] == ["ONELOOK_MODEL"], name


def test_with_url_variables_are_unused_and_the_requests_settings_travel(engine, locked):
    flags = ["--option", "a", "--option", "b", "--region", "2,4,90,60", "--max-pixels", 4096, "--orders", 2, "--json"]
    result = decide("shots/shot.png", *flags, "--url", locked, env={"ONELOOK_MODEL": "other", "ONELOOK_API_KEY": "k j"})
    shot = Image("shots/shot.png", region=(2, 4, 90, 60))
    assert lines(result) == [own(engine, shot, {"q": Choice(criteria=["a", "b"])}, max_pixels=4096, orders=2)]
    assert json.loads(result.stdout)["x_images"] == [{"width": 64, "height": 32}]
