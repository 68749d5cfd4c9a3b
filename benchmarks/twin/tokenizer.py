"""A tokenizer with Qwen3.5's pipeline, control tokens and chat format, and a vocabulary trained on the spot."""

import itertools
import json
import string
from collections.abc import Iterable
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPECIAL = ["endoftext", "im_start", "im_end", "vision_start", "vision_end", "vision_pad", "image_pad", "video_pad"]
NOT_SPECIAL = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
ONLY_IN_CONFIG = ["<|audio_start|>", "<tts_pad>"]
_SPACE = "Ġ"  # as byte-level BPE writes it

CHAT_TEMPLATE = r"""
{%- for message in messages %}
    {%- if message.role not in ['system', 'user', 'assistant'] %}
        {{- raise_exception('Unknown role.') }}
    {%- elif message.role == 'system' and not loop.first %}
        {{- raise_exception('The system message must come first.') }}
    {%- endif %}
    {%- set body %}
        {%- if message.content is string %}
            {{- message.content }}
        {%- else %}
            {%- for part in message.content or [] %}
                {{- part.text if 'text' in part else '<|vision_start|><|image_pad|><|vision_end|>' }}
            {%- endfor %}
        {%- endif %}
    {%- endset %}
    {{- '<|im_start|>' ~ message.role ~ '\n' ~ body | trim ~ '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' ~ ('\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}
""".strip()


def write_tokenizer(base: Path, corpus: Iterable[str], size: int = 0) -> dict[str, int]:
    """Train byte-level BPE until each word of the corpus is one token, as common words are in Qwen's vocabulary.

    Made-up words then fill the vocabulary to `size`, so that it takes as long to load as a real one of that size.
    Returns the ids of the added tokens.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(WORDS), "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=4096, initial_alphabet=to_bytes.alphabet(), show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    if size:
        tokenizer.model = _filled(tokenizer, size)
    tokenizer.add_tokens([AddedToken(f"<|{name}|>", special=True, normalized=False) for name in SPECIAL])
    tokenizer.add_tokens([AddedToken(token, special=False, normalized=False) for token in NOT_SPECIAL])
    tokenizer.save(str(base / "tokenizer.json"), pretty=not size)
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in ONLY_IN_CONFIG])
    added = dict(sorted(tokenizer.get_added_tokens_decoder().items()))
    settings = {
        "tokenizer_class": "Qwen2Tokenizer",
        "added_tokens_decoder": {number: token.__getstate__() for number, token in added.items()},
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "unk_token": None,
    }
    write_json(base / "tokenizer_config.json", settings)
    (base / "chat_template.jinja").write_text(CHAT_TEMPLATE, encoding="utf-8")
    return {token.content: number for number, token in added.items()}


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2), encoding="utf-8")


def _filled(tokenizer: Tokenizer, size: int) -> models.BPE:
    """The new merges rank last, so the corpus's words are split as before."""
    trained = json.loads(tokenizer.to_str())["model"]
    vocabulary, merges = trained["vocab"], [tuple(pair) for pair in trained["merges"]]
    spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1))
    words = (_SPACE + "".join(letters) for letters in itertools.chain.from_iterable(spellings))
    for word in itertools.islice((word for word in words if word not in vocabulary), size - len(vocabulary)):
        vocabulary[word] = len(vocabulary)
        merges.append((word[:-1], word[-1]))
    return models.BPE(vocabulary, merges)
