import subprocess
import sys
from pathlib import Path

import onelook
from onelook import Image, Noul
from onelook.demo.screens import Screen

ROOT = Path(__file__).parents[2]


def test_the_training_script_writes_a_model_like_the_embedded_one(tmp_path):
    steps = ["--seeing-steps", "1", "--answering-steps", "1"]
    subprocess.run([sys.executable, ROOT / "training/train.py", tmp_path, *steps], check=True)
    embedded = ROOT / "src/onelook/demo/model"
    for name in ("chat_template.jinja", "onelook.json", "preprocessor_config.json"):
        assert (tmp_path / name).read_text() == (embedded / name).read_text()
    with onelook.load(tmp_path, warm_up=False) as engine:
        response = engine.decide(Image(Screen.random(0).draw()), {"q": Noul(instructions="Is a dialog open?")})
    assert response.usage.input_tokens == 41
