"""With the real tokenizer and processor settings, our inputs are the published ones to the byte."""

import hashlib
import json
import lzma

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from onelook import Image
from onelook.checkpoint import Preprocessing
from onelook.checkpoint.config import read_config
from onelook.engine.tree import positions_of
from onelook.prompt.images import ImageReader
from onelook.prompt.prompts import Control, Prompter
from onelook.prompt.recipes.cua import Cua
from onelook.prompt.recipes.recipe import Recipe
from onelook.protocol.calibration import Calibration
from onelook.protocol.wire import parse_request


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def digest(array):
    return hashlib.sha256(np.ascontiguousarray(array).tobytes()).hexdigest()


def types_control_tokens(question):
    return "<|im_" in json.dumps(question)


class Real:
    def __init__(self, data):
        self.data, config = data, read_config(data / "qwen3.5/4B")
        tokenizer = Tokenizer.from_str(lzma.decompress((data / "qwen3.5/tokenizer.json.xz").read_bytes()).decode())
        self.prompter = Prompter(tokenizer, config, 32768)
        self.recipe = Recipe(Cua(self.prompter), Calibration())
        self.reader = ImageReader(config.vision, Preprocessing(65536, 16777216, (0.5,) * 3, (0.5,) * 3), 0)

    def prompts(self, body):
        request = parse_request(body)
        pictures = [self.reader.read(attachment.image) for attachment in request.images]
        return dict(zip(request.questions, next(self.recipe.plan(request, pictures)), strict=True))

    def request(self, name):
        return read(self.data / f"requests/correctness/{name}.json")


@pytest.fixture(scope="module")
def real(shared_data):
    return Real(shared_data)


def test_token_ids_pixels_and_grids(real):
    for case in read(real.data / "published/multimodal-reference.json")["cases"]:
        prompt, inputs = real.prompts(real.request(case["name"]))[case["question"]], case["inputs"]
        ((start, picture),) = prompt.images
        both_frames = picture.patches(torch.device("cpu")).view(-1, 3, 1, 256).repeat(1, 1, 2, 1)
        assert start == 79
        assert digest(both_frames) == inputs["pixel_values"]["sha256"]
        assert digest(np.array([1, *picture.grid])) == inputs["image_grid_thw"]["sha256"]
        assert (digest(prompt.ids) == inputs["input_ids"]["sha256"]) == (case["name"] != "special-token")


def test_distinct_questions_and_their_positions(real):
    for name, case in read(real.data / "published/multimodal-distinct.excerpt.json").items():
        body, compared = real.request(name), 0
        for (key, prompt), published in zip(real.prompts(body).items(), case["inputs"], strict=True):
            if not types_control_tokens(body["questions"][key]):
                assert digest(prompt.ids) == published["input_ids_sha256"]
                if expected := case["position_ids_sha256"].get(str(len(prompt.ids))):
                    assert digest(positions_of(prompt)) == expected
                    compared += 1
        assert compared >= 2


def test_text_prompts(real):
    bodies = read(real.data / "requests/text_inputs.json")
    assert (
        real.prompts(bodies["fixture_positive"])["pick"].ids.tolist()
        == read(real.data / "cua-s1/cua_prompt_218.json")["ids"]
    )
    for name, count in read(real.data / "published/text-token-counts.excerpt.json").items():
        ours = sum(len(prompt.ids) for prompt in real.prompts(bodies[name]).values())
        assert (ours == count) == (name != "special_token_text")


def test_the_two_cases_with_typed_control_tokens_keep_them_as_text(real):
    bodies = real.request("special-token"), read(real.data / "requests/text_inputs.json")["special_token_text"]
    for body in bodies:
        (prompt,) = real.prompts(body).values()
        assert [prompt.ids.tolist().count(real.prompter.token(x)) for x in ("<|im_start|>", "<|im_end|>")] == [3, 2]
        assert real.prompter.tokenizer.decode(prompt.ids.tolist(), skip_special_tokens=False).count("<|im_end|>") == 3


def test_cua_splits_words_as_qwen2_does_and_others_as_the_file_says(real):
    for case in read(real.data / "qwen3.5/tokenizer_variants.json"):
        assert real.prompter.encode(case["text"]) == case["tokenizer_json"]
        if not case["text"].startswith("<"):
            assert real.recipe.wording.prompter.encode(case["text"]) == case["qwen2_class"]


def test_lattice_positions(real):
    folder, start, end = real.data / "lattice/vision", Control("<|im_start|>"), Control("<|im_end|>")
    ids, picture = read(folder / "input_ids.json"), real.reader.read(Image(folder / "golden_image.png"))
    parts = [start, "user\n", picture, "Describe this image.", end, "\n", start, "assistant\n"]
    prompt = real.prompter.build([*parts, Control("<think>"), "\n\n", Control("</think>"), "\n\n"], None)
    assert prompt.ids.tolist() == ids
    assert positions_of(prompt).tolist() == read(folder / "position_ids.json")["values"]
