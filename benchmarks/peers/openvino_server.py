"""Answers choice questions on /v1/systemone with OpenVINO. It runs in OpenVINO's own environment.

OpenVINO has no such route, so its runtime is driven by hand and given onelook's savings. It keeps the system prompt's
state, runs vision and the shared prefix once, restores that state for each question, and projects only the last token.
"""

import argparse
import io
import json
import os
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import openvino as ov
import openvino.opset13 as ops
import torch
from numpy.typing import NDArray
from optimum.intel import OVModelForVisualCausalLM
from PIL import Image
from transformers import AutoTokenizer
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from benchmarks.cua_prompt import LETTERS, SYSTEM_PROMPT, is_screenshot, messages, screenshot_file, user_turn

Array = NDArray[Any]
PLACEHOLDER = "<|image_pad|>"


class Vision(NamedTuple):
    grid: torch.Tensor
    features: Array


class Decider:
    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.patches = Qwen2VLImageProcessorPil.from_pretrained(folder)
        uncached = settings | {"CACHE_DIR": ""}
        self.model = OVModelForVisualCausalLM.from_pretrained(folder, compile=False, ov_config=uncached)
        graph = self.model.language_model.model
        _project_only_the_last_token(graph)
        self.decoder = ov.Core().compile_model(graph, "CPU", settings).create_infer_request()
        self.system = self.tokenizer.encode(f"<|im_start|>system\n{SYSTEM_PROMPT}<|im_end|>\n<|im_start|>user\n")
        self._run(self.system, 0, None)
        self.after_system = self._save()

    def decide(self, body: dict[str, Any]) -> dict[str, Any]:
        state, questions = body["state"], body["questions"]
        vision = self._see(screenshot_file(state)) if is_screenshot(state) else None
        prompts = [self._token_ids(user_turn(state, question), vision) for question in questions.values()]
        saved, start = self.after_system, len(self.system)
        assert all(ids[:start] == self.system for ids in prompts)
        shared = len(os.path.commonprefix([ids[:-1] for ids in prompts]))  # noqa: RUF071, as these are no paths
        if len(prompts) > 1 and shared > start:
            self._restore(saved)
            self._run(prompts[0], start, vision, stop=shared)
            saved, start = self._save(), shared
        answers = {}
        for (name, question), ids in zip(questions.items(), prompts, strict=True):
            self._restore(saved)
            letters = self.tokenizer.convert_tokens_to_ids(list(LETTERS[: len(question["criteria"])]))
            shares = torch.tensor(self._run(ids, start, vision)[letters]).softmax(-1).tolist()
            answers[name] = {"probabilities": dict(zip(question["criteria"], shares, strict=True))}
        return {"answers": answers, "usage": {"input_tokens": sum(map(len, prompts))}}

    def _see(self, file: bytes) -> Vision:
        pixels = self.patches(images=[Image.open(io.BytesIO(file)).convert("RGB")], return_tensors="pt")
        grid = pixels["image_grid_thw"]
        return Vision(grid, self.model.get_vision_embeddings(pixels["pixel_values"], grid))

    def _token_ids(self, user_text: str, vision: Vision | None) -> list[int]:
        chat = messages(user_text, images=int(vision is not None))
        text = self.tokenizer.apply_chat_template(
            chat, tokenize=False, add_generation_prompt=True, enable_thinking=True
        )
        if vision:
            text = text.replace(PLACEHOLDER, PLACEHOLDER * len(vision.features), 1)
        return list(self.tokenizer.encode(text))

    def _run(self, ids: list[int], start: int, vision: Vision | None, stop: int | None = None) -> Array:
        """Continue the decoder's state over `ids[start:stop]`, and return the last token's logits."""
        row, stop = torch.tensor([ids]), stop or len(ids)
        embeddings, is_image = np.array(self.model.get_text_embeddings(row)), row == self.model.config.image_token_id
        if vision:
            embeddings[is_image.numpy()] = vision.features
        rope, _ = self.model.get_rope_index(row, is_image.int(), image_grid_thw=vision.grid if vision else None)
        positions = np.concatenate([np.arange(len(ids))[None, None], rope.numpy()])
        inputs = {
            "inputs_embeds": embeddings[:, start:stop],
            "position_ids": positions[..., start:stop],
            "attention_mask": np.ones((1, stop), int),
            "beam_idx": np.zeros(1, np.int32),
        }
        logits: Array = self.decoder.infer(inputs)["logits"][0, -1]
        return logits

    def _save(self) -> dict[str, Array]:
        return {state.name: state.state.data.copy() for state in self.decoder.query_state()}

    def _restore(self, saved: dict[str, Array]) -> None:
        for state in self.decoder.query_state():
            state.state = ov.Tensor(saved[state.name])


def _project_only_the_last_token(graph: ov.Model) -> None:
    head = graph.output("logits").get_node()
    while head.get_type_name() != "MatMul":
        head = head.input_value(0).get_node()
    head.input(0).replace_source_output(ops.gather(head.input_value(0), [-1], 1).output(0))
    graph.validate_nodes_and_infer_types()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precision", choices=["bf16", "f32"], required=True, help="of the activations")
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    args = parser.parse_args()
    settings = {
        "INFERENCE_PRECISION_HINT": args.precision,
        "KV_CACHE_PRECISION": args.precision,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": args.threads,
        "ENABLE_HYPER_THREADING": True,
    }
    decider = Decider(args.folder, settings)

    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            self.reply({"status": "ready"})

        def do_POST(self) -> None:
            self.reply(decider.decide(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

        def reply(self, content: object) -> None:
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

    HTTPServer((args.host, args.port), Handler).serve_forever()


if __name__ == "__main__":
    main()
