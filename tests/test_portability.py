"""What Macs and Windows lack, taken away on any system."""

import os
import subprocess
import sys

WITHOUT_LINUX = """
import os, sys

# psutil's Linux module needs `resource`, which its other modules do not.
import psutil
sys.modules.update(dict.fromkeys(["resource", "triton", "fla", "fcntl", "transformers", "peft"]))
for name in ("sched_getaffinity", "sched_setaffinity"):
    if hasattr(os, name):
        delattr(os, name)
os.process_cpu_count = os.cpu_count  # as `os` itself has it where there is no affinity

import torch

torch.backends.mkldnn.is_available = lambda: False
torch.backends.mkldnn.enabled = False
torch.ops.mkldnn = torch.ops.onednn = object()
"""

FROM_SEVERAL_THREADS = """
from concurrent.futures import ThreadPoolExecutor

import numba
import onelook
import onelook.server.app, onelook.server.listen
from onelook.cli.app import app
from onelook.demo.questions import TOPICS
from onelook.demo.screens import Screen
from onelook.protocol.questions import parse_question

questions = {topic.name: parse_question(topic.question()) for topic in TOPICS}

def wrong_answers(seed):
    screen = Screen.random(seed)
    answers = engines[seed % 2].decide(onelook.Image(screen.draw()), questions).answers
    return sum(topic.likeliest(answers[topic.name])[0] != topic.truth(screen) for topic in TOPICS)

# One engine does its work on one thread, so it takes two to launch kernels at once.
with ThreadPoolExecutor(6) as pool:
    engines = list(pool.map(lambda _: onelook.load("demo", device="cpu", threads=2), range(2)))
    print("wrong:", sum(pool.map(wrong_answers, range(48))))
print("layer:", numba.threading_layer())
app(["demo", "--seed", "1", "--save", "shot.png", "--device", "cpu"])
"""


def test_it_answers_from_several_threads_without_what_only_linux_has(tmp_path):
    """Numba's `workqueue` pool, the one that Macs get, aborts on concurrent calls. cp1252 is a Windows pipe's."""
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_LINUX + FROM_SEVERAL_THREADS],
        cwd=tmp_path,
        env=os.environ | {"NUMBA_THREADING_LAYER": "workqueue", "PYTHONIOENCODING": "cp1252"},
        capture_output=True,
        encoding="cp1252",
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines()[:2] == ["wrong: 0", "layer: workqueue"]
    assert "7 of 7 right" in result.stdout
