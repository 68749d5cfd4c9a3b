"""Cua's prompt, written out apart from the engine's, and a tokenizer that makes it about 45 tokens long."""

from string import ascii_uppercase

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from onelook.demo.questions import TOPICS

SYSTEM = (
    "You are a one-pass computer-use decision model. You are shown the current state of a screen and a fixed, closed "
    "list of candidate (element, action) options, each given a single letter. Choose exactly one option: the single "
    "best next action to take. Answer with ONLY that option's letter -- no words, no punctuation, no explanation."
)
CONTEXT = (
    "\n\nApp: Cua Driver\nTask family: closed-candidate decision\n\nThe current screenshot is attached.\n\nOptions:"
)
CONTROLS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
    "<think>",
    "</think>",
]
# Each of these becomes one token: a stretch of fixed text, an option's letter, its label, or a word of the question.
PIECES = [
    r"\A(?:system\n[^\n]*|user\n|assistant\n)",
    CONTEXT.replace(".", r"\."),
    r'(?:" -> select)?\n[A-Z]\. Decision "',
    r'" -> select\n\nAnswer with a single letter\.',
    r'(?<=\. Decision ")[^"\n]+',
    r"Goal:| ?\w+",
]
CHAT_TEMPLATE = r"""{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.content is string %}
        {{- message.content }}
    {%- else %}
        {%- for part in message.content or [] %}
            {{- part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' }}
    {%- if enable_thinking is false %}
        {{- '\n</think>\n\n' }}
    {%- endif %}
{%- endif %}
"""


def user_text(goal: str, labels: list[str]) -> str:
    options = "".join(f'\n{ascii_uppercase[i]}. Decision "{label}" -> select' for i, label in enumerate(labels))
    return f"Goal: {goal}{CONTEXT}{options}\n\nAnswer with a single letter."


def prompt(goal: str, labels: list[str], image_tokens: int) -> str:
    image = f"<|vision_start|>{'<|image_pad|>' * image_tokens}<|vision_end|>"
    return (
        f"<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n{image}{user_text(goal, labels)}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n"
    )


def train_tokenizer() -> Tokenizer:
    """Byte-level BPE, so that any text can be encoded, merged until every piece of every known prompt is one token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex("|".join(PIECES)), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    texts = [f"system\n{SYSTEM}", "user\n", "assistant\n"]
    texts += [user_text(goal, list(topic.labels)) for topic in TOPICS for goal in topic.wordings]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    tokenizer.add_special_tokens(CONTROLS)
    return tokenizer
