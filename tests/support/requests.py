"""Small requests, and how far two sets of answers are apart."""

import base64
import io

import numpy as np
from PIL import Image

from onelook.protocol.wire import parse_request


def noise(seed=0, size=(96, 64)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def encoded(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def choice(instructions, *options):
    return {"type": "choice", "instructions": instructions, "criteria": dict.fromkeys(options or ("Save", "Cancel"))}


def text_body(state="Dialog: keep the changes?", questions=2):
    return {
        "state": state,
        "questions": {f"q{i}": choice(f"Step {i}", "Save", "Cancel", f"Tab {i}") for i in range(questions)},
    }


def image_body(seed=0, questions=2, size=(96, 64)):
    return text_body(
        {"image": "data:image/png;base64," + base64.b64encode(encoded(noise(seed, size))).decode()}, questions
    )


def ask(engine, body):
    return engine.submit(parse_request(body)).result(timeout=600)


def probabilities(response):
    return {name: answer.probabilities for name, answer in response.answers.items()}


def largest_error(response, expected):
    ours = probabilities(response)
    return max(abs(ours[name][option] - p) for name, options in expected.items() for option, p in options.items())
