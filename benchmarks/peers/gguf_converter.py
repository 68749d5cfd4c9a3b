"""Writes one GGUF file with llama.cpp's own converter, a tensor at a time, with the adapter merged in.

`llama_cpp.converted` runs it in a process that can import the converter from llama.cpp's source.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import gguf
from conversion.base import LazyTorchTensor
from conversion.qwen import Qwen3_5TextModel
from conversion.qwen3vl import Qwen3VLVisionModel
from safetensors.torch import load_file
from transformers import AutoTokenizer

from benchmarks.cua_prompt import USER_TURN_TEMPLATE, messages


def decoder(base: Path, kind: Any, out: Path, *, joined: bool) -> Any:
    """llama.cpp is faster with two pairs of projections `joined`, and ik_llama.cpp can only load them apart."""
    Qwen3_5TextModel.no_mtp = True
    model = Qwen3_5TextModel(base, kind, out)
    if not joined:
        model._SHARED_INPUT_MERGES = ()
    # The converter would recognise the tokenizer by a hash of its vocabulary, and a twin's vocabulary is its own.
    model.set_vocab, model.get_vocab_base_pre = model._set_vocab_gpt2, lambda _: "qwen35"
    chat = AutoTokenizer.from_pretrained(base).apply_chat_template(
        messages("@USER@", images=0), tokenize=False, add_generation_prompt=True, enable_thinking=True
    )
    head, tail = ("{{ " + json.dumps(text) + " }}" for text in chat.split("@USER@"))
    model.gguf_writer.add_string("tokenizer.chat_template.systemone", head + USER_TURN_TEMPLATE + tail)
    model.gguf_writer.add_decision_type(gguf.DecisionType.OPENJEV)  # a softmax over the letters' logits
    return model


def merge_adapter(model: Any, adapter: Path, *, vision: bool) -> None:
    def plain(name: str) -> str:
        return re.sub(r".*?(?=layers\.|visual\.)", "", name, count=1)

    settings = json.loads((adapter / "adapter_config.json").read_bytes())
    lora, scale = load_file(adapter / "adapter_model.safetensors"), settings["lora_alpha"] / settings["r"]
    names = {plain(name): name for name in model.model_tensors}
    for key in lora:
        if ".lora_A." in key and ("visual." in key) == vision:
            name = names[plain(key).replace(".lora_A", "")]
            a, b = (LazyTorchTensor.from_eager(lora[key.replace("lora_A", x)].float()) for x in ("lora_A", "lora_B"))
            load = model.model_tensors[name]
            model.model_tensors[name] = lambda load=load, a=a, b=b * scale: load().float() + b @ a


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["decoder", "ik-decoder", "vision"])
    parser.add_argument("kind", choices=["bf16", "q8_0"])
    parser.add_argument("out", type=Path)
    parser.add_argument("base", type=Path)
    parser.add_argument("adapter", type=Path, nargs="?")
    args = parser.parse_args()
    kind = gguf.LlamaFileType[f"MOSTLY_{args.kind.upper()}"]
    if args.part == "vision":
        model = Qwen3VLVisionModel(args.base, kind, args.out)
    else:
        model = decoder(args.base, kind, args.out, joined=args.part == "decoder")
    if args.adapter:
        merge_adapter(model, args.adapter, vision=args.part == "vision")
    model.write()


if __name__ == "__main__":
    main()
