"""Hold a model folder, in whatever form it was saved, to the reference's answers."""

import base64
import io

import pytest
from PIL import Image

import onelook
from onelook.protocol.errors import RequestError
from onelook.protocol.wire import parse_request


def screenshot():
    file = io.BytesIO()
    Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), 20).save(file, "PNG")
    return {"image": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()}


QUESTIONS = {"q": {"type": "choice", "instructions": "Save the file", "criteria": dict.fromkeys("abcde")}}
BODIES = {
    "text": {"state": "button Save", "questions": QUESTIONS},
    "multimodal": {"state": screenshot(), "questions": QUESTIONS},
}


def assert_answers(oracle, model, adapter=None, only=None):
    """With `only`, a request of the other modality must be refused."""
    with onelook.load(model, adapter=adapter, recipe="cua", device="cpu", dtype="float32", warm_up=False) as engine:
        for modality, body in BODIES.items():
            if only in (None, modality):
                answer = engine.submit(parse_request(body)).result().answers["q"]
                assert answer.probabilities == pytest.approx(oracle.probabilities(body)["q"], abs=1e-4)
            else:
                with pytest.raises(RequestError, match=r"text-only|was made for"):
                    engine.submit(parse_request(body)).result()
