"""Small images and request bodies."""

import base64
import io
import random

import PIL.Image

PICK = {"type": "choice", "instructions": "Keep the changes", "criteria": {"save": "Click Save", "Cancel": None}}
RATE = {"type": "score", "instructions": "How risky is it?", "criteria": ["Safe", {"risk": "some"}, "Dangerous"]}
CHECK = {"type": "noul", "instructions": "Is a dialog open?"}


def picture(seed=0, size=(96, 64), kind="PNG"):
    """An image file of random blocks, different for each seed."""
    blocks = PIL.Image.frombytes("RGB", (6, 4), random.Random(seed).randbytes(72))
    file = io.BytesIO()
    blocks.resize(size, PIL.Image.Resampling.NEAREST).save(file, kind)
    return file.getvalue()


def b64(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{b64(data)}"


def body(state="Dialog: 'Save changes?'", questions=None, **more):
    return {"model": "jev-latest", "state": state, "questions": questions or {"pick": PICK}, **more}


def screenshot_body(seed=0, questions=None, size=(96, 64)):
    return body({"image": data_url(picture(seed, size))}, questions)


def probabilities(answers):
    """Every probability in a response's `answers`, in order."""
    rows = ([answer["noul"]] if "noul" in answer else answer["probabilities"].values() for answer in answers.values())
    return [value for row in rows for value in row]
