"""What enters the decoder, against what enters Transformers'."""

import torch

from onelook import Image
from onelook.checkpoint import open_checkpoint
from onelook.engine.tree import positions_of
from onelook.engine.vision_pass import VisionPass
from onelook.model.qwen import Model
from onelook.ops.cpu.backend import CpuOps
from onelook.prompt.images import ImageReader
from onelook.prompt.prompts import Control, Prompter
from support.requests import noise


def test_embeddings_and_positions_with_two_images(checkpoint, oracle):
    images, given = [noise(1, (170, 70)), noise(2, (64, 200))], {}
    decoder = oracle.model("multimodal").get_base_model().model.language_model
    with decoder.register_forward_pre_hook(lambda _, __, named: given.update(named), with_kwargs=True):
        image = "<|vision_start|><|image_pad|><|vision_end|>"
        oracle.logits(oracle.encode_prompt(f"<|im_start|>Before{image}between{image}after", images))

    opened = open_checkpoint(checkpoint / "base", checkpoint / "adapter")
    model, reader = Model(opened, CpuOps("float32")), ImageReader(opened.config.vision, opened.preprocessing, 0)
    first, second = (reader.read(Image(image)) for image in images)
    parts = [Control("<|im_start|>"), "Before", first, "between", second, "after"]
    prompt = Prompter(opened.tokenizer(), opened.config, 1000).build(parts, [])
    features = [(start, VisionPass(model, picture, "multimodal").finish()) for start, picture in prompt.images]

    torch.testing.assert_close(model.embed(prompt.ids, features), given["inputs_embeds"][0], atol=1e-4, rtol=1e-4)
    assert positions_of(prompt).tolist() == given["position_ids"][-3:, 0].tolist()
