"""The manual's Python and shell examples run as typed, with the demo model standing in for Cua-S1.

A page's blocks run from top to bottom in one folder, which starts with the files of the `files` fixture. Its Python
blocks share their names, and a demo server stands wherever it says port 8000. A comment on the line before a block
changes what happens to it:

    <!-- not run: REASON -->   it is not run, but its Python must compile and its `onelook` flags must exist
    <!-- file: NAME -->        it is written to that file
"""

import json
import os
import re
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

import onelook
from onelook.demo.questions import TOPICS
from onelook.demo.screens import Screen
from support import markdown
from support.shell import check_flags, run_shell

ROOT = Path(__file__).parents[2]
PAGES = [path.relative_to(ROOT).as_posix() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))]
SERVER = re.compile(r"(?:http://)?(?:127\.0\.0\.1|localhost):8000")
COMMAND = re.compile(r"(?:^|[|&;] *)(?:\w+=\S* +)*(?:python -m )?onelook +([^|&;<>\n]+)", re.MULTILINE)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    questions = {topic.name: topic.question() for topic in TOPICS if topic.name in ("next", "dialog")}
    steps, labelled = [], []
    for seed, name in enumerate(["shot.png", "screen.png", "before.png", "after.png"]):
        (screen := Screen.random(seed)).draw().save(folder / name)
        steps.append({"id": name, "state": {"image": {"path": name}}, "questions": questions})
        labelled.append(steps[-1] | {"expected": {"next": TOPICS[0].truth(screen), "dialog": screen.dialog}})
    for name, lines in {"step.json": steps[:1], "steps.jsonl": steps, "labelled.jsonl": labelled}.items():
        (folder / name).write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return folder


@pytest.fixture
def folder(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))


@pytest.fixture
def demo_by_default(demo_url, monkeypatch):
    load, connect = onelook.load, onelook.connect
    variables = {"ONELOOK_MODEL": "demo", "TYPESAFE_BASE_URL": demo_url, "OPENAI_BASE_URL": f"{demo_url}/v1"}
    for name, value in (variables | {"TYPESAFE_API_KEY": "unused", "OPENAI_API_KEY": "unused"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("onelook.engine.generation.DEFAULT_MAX_TOKENS", 8)  # the demo model never ends a text itself
    with ExitStack() as engines:

        def load_demo(model=None, **options):
            name = "demo" if model in (None, "cua-s1") else model
            return engines.enter_context(load(name, **{"threads": 1} | options))

        monkeypatch.setattr(onelook, "load", load_demo)
        monkeypatch.setattr(onelook, "connect", lambda url=demo_url, *more, **named: connect(url, *more, **named))
        yield


@pytest.mark.skipif(os.name == "nt" or not shutil.which("bash"), reason="the shell examples are written for Bash")
@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, folder, demo_by_default, demo_url, tmp_path):
    namespace = {"__name__": "__main__"}
    for block in markdown.blocks((ROOT / page).read_text("utf-8")):
        code, runs = SERVER.sub(demo_url, block.code), not block.note.startswith("not run:")
        if block.note.startswith("file:"):
            Path(block.note.removeprefix("file:").strip()).write_text(code, "utf-8")
            continue
        if runs and block.language in ("python", "sh"):
            hosts = set(re.findall(r"https?://[^/\s\"']+", re.sub(r"(?m)^(pip|git) .*", "", code))) - {demo_url}
            assert not hosts, f"{page}:{block.line} names another server, so it must be marked `not run`"
        if block.language == "python":
            compiled = compile("\n" * (block.line - 1) + code, ROOT / page, "exec")
            if runs:
                exec(compiled, namespace)
        elif block.language == "sh":
            for arguments in COMMAND.findall(code.replace("\\\n", " ")):
                check_flags(shlex.split(arguments, comments=True))
            if runs:
                finished = run_shell(code, tmp_path)
                if finished.returncode:
                    pytest.fail(f"{page}:{block.line} failed:\n{finished.stderr}", pytrace=False)
        else:
            assert block.language not in ("bash", "shell", "py"), f"{page}:{block.line} must say `sh` or `python`"


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in [*PAGES, *(path.name for path in ROOT.glob("C*.md"))]:
        for link in markdown.links((ROOT / page).read_text("utf-8")):
            name, _, anchor = link.partition("#")
            target = (ROOT / page).parent / name if name else ROOT / page
            if not target.exists() or (anchor and anchor not in markdown.anchors(target.read_text("utf-8"))):
                broken.append(f"{page}: {link}")
    assert not broken, "\n".join(broken)
