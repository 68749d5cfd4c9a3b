import json
import sys

import pytest
from typer.testing import CliRunner

from onelook import Image, RequestError
from onelook.checkpoint import open_checkpoint
from onelook.cli.app import app
from onelook.cli.generate import _show
from onelook.prompt.sampling import Sampler
from onelook.protocol.chat import Sampling
from support.generations import dictate
from support.requests import noise


@pytest.fixture
def generate(checkpoint):
    model = ["--model", str(checkpoint / "base"), "--device", "cpu", "--dtype", "float32"]
    return lambda *arguments, input=None: CliRunner().invoke(
        app, ["generate", *model, *arguments], input=input, catch_exceptions=False
    )


def test_json_holds_what_the_engine_generates(generate, engine, tmp_path):
    noise().save(tmp_path / "shot.png")
    flags = "--max-tokens 6 --temperature 0.8 --top-p 0.9 --seed 2 --system Brief --think --json".split()  # noqa: SIM905
    printed = json.loads(generate("What?", "--image", str(tmp_path / "shot.png"), *flags).stdout)
    settings = {"max_tokens": 6, "temperature": 0.8, "top_p": 0.9, "seed": 2, "system": "Brief", "think": True}
    expected = engine.generate("What?", images=[Image(noise())], **settings).result()
    assert (printed["text"], printed["token_ids"]) == (expected.text, expected.token_ids)
    assert printed["usage"]["input_tokens"] == expected.usage.input_tokens


def test_each_sampling_flag_reaches_the_sampler(generate, monkeypatch):
    used, start = [], Sampler.__init__
    monkeypatch.setattr(Sampler, "__init__", lambda self, *given: used.append(given[0]) or start(self, *given))
    chosen = {"top_k": 7, "min_p": 0.1, "presence_penalty": 0.2, "frequency_penalty": -0.3, "repetition_penalty": 1.4}
    generate("Hi", "--max-tokens=1", *(f"--{name.replace('_', '-')}={value}" for name, value in chosen.items()))
    assert used == [Sampling(max_tokens=1, **chosen)]


def test_a_raw_prompt_from_standard_input_as_windows_saves_it(generate):
    printed = generate("-", "--raw", "--max-tokens", "1", "--json", input="1\r\n<|im_end|>".encode("utf-8-sig")).stdout
    assert json.loads(printed)["usage"]["input_tokens"] == 3
    with pytest.raises(RequestError, match="not UTF-8"):
        generate("-", input="Hi".encode("utf-16"))


def test_a_pipe_gets_the_text_alone(generate, checkpoint, monkeypatch):
    dictate(monkeypatch, open_checkpoint(checkpoint / "base").tokenizer().encode("é\x1b[2J. Next").ids)
    result = generate("Hi", "--stop", ".")
    assert result.stdout_bytes == "é\x1b[2J\n".encode()
    assert "7 tokens from base" in result.stderr


def test_a_terminal_gets_no_control_characters(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    _show(["a\n\t👩\u200d💻", "\x1b[2J\r\x9b"])
    assert capsys.readouterr().out == "a\n\t👩\u200d💻\\x1b[2J\\r\\x9b\n"
