"""Qwen3.5's real tokenizer, processor settings and chat templates, without weights."""

import functools
import lzma
from types import SimpleNamespace

from tokenizers import Tokenizer

from onelook.checkpoint import Preprocessing
from onelook.checkpoint.config import read_config
from onelook.prompt.images import ImageReader
from onelook.prompt.prompts import Prompter


@functools.cache
def real_qwen(data):
    config = read_config(data / "qwen3.5/4B")
    tokenizer = Tokenizer.from_str(lzma.decompress((data / "qwen3.5/tokenizer.json.xz").read_bytes()).decode())
    reader = ImageReader(config.vision, Preprocessing(65536, 16777216, (0.5,) * 3, (0.5,) * 3), 0)
    return SimpleNamespace(prompter=Prompter(tokenizer, config, 32768), reader=reader)
