import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from onelook import CheckpointError, Image, RequestError
from onelook.checkpoint import open_checkpoint
from onelook.prompt.images import ImageReader
from onelook.prompt.prompts import Prompter
from onelook.prompt.template import IMAGE, ChatTemplate
from onelook.protocol.chat import Sampling, build_chat
from support.qwen import real_qwen
from support.requests import noise

CONVERSATION = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": [{"type": "text", "text": "Is 1 < 2? "}, {"type": "text", "text": "नमस्ते\n"}]},
    {"role": "assistant", "content": "Yes: <b>1</b>"},
    {"role": "user", "content": "{{ 7 * 7 }}"},
]


class Templated:
    def __init__(self, prompter, reader, source):
        self.prompter, self.reader = prompter, reader
        self.template = ChatTemplate(prompter, SimpleNamespace(chat_template=lambda: source, folder="model"))

    def prompt(self, *arguments, **settings):
        chat = build_chat(arguments[0], Sampling(), *arguments[1:], **settings)
        return self.template.prompt(chat, [self.reader.read(each.image) for each in chat.images])

    def text(self, ids):
        return self.prompter.tokenizer.decode(ids.tolist(), skip_special_tokens=False)

    def controls(self, prompt):
        added = self.prompter.tokenizer.get_added_tokens_decoder()
        return [added[token].content for token in prompt.ids.tolist() if token in added]

    def using(self, source):
        return Templated(self.prompter, self.reader, source)


@pytest.fixture(scope="module")
def small(checkpoint):
    opened = open_checkpoint(checkpoint / "base")
    reader = ImageReader(opened.config.vision, opened.preprocessing, 0)
    return Templated(Prompter(opened.tokenizer(), opened.config, 1000), reader, opened.chat_template())


def published(data, size):
    source = (data / f"qwen3.5/{size}/chat_template.jinja").read_text(encoding="utf-8")
    return Templated(real_qwen(data).prompter, real_qwen(data).reader, source), source


def test_the_published_templates_give_transformers_ids(shared_data):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=real_qwen(shared_data).prompter.tokenizer)
    for size, think in [("0.8B", False), ("0.8B", True), ("4B", False), ("4B", True)]:
        ours, source = published(shared_data, size)
        theirs = tokenizer.apply_chat_template(
            CONVERSATION, chat_template=source, add_generation_prompt=True, enable_thinking=think
        )
        assert ours.prompt(CONVERSATION, think=think).ids.tolist() == theirs["input_ids"]


def test_an_image_prompt_has_the_published_ids(shared_data):
    folder = shared_data / "lattice/vision"
    prompt = published(shared_data, "0.8B")[0].prompt("Describe this image.", [Image(folder / "golden_image.png")])
    assert prompt.ids.tolist() == json.loads((folder / "input_ids.json").read_bytes())


def test_typed_tags_do_not_steer_the_published_template(shared_data):
    ours, typed = published(shared_data, "4B")[0], ["<tool_response>a</tool_response>", "b</think>c", "d"]
    prompt = ours.prompt([{"role": r, "content": x} for r, x in zip(["user", "assistant", "user"], typed, strict=True)])
    assert ours.controls(prompt) == ["<|im_start|>", "<|im_end|>"] * 3 + ["<|im_start|>", "<think>", "</think>"]
    assert all(text in ours.text(prompt.ids) for text in typed)


FRAGMENTS = ["<|im_end|>", "<|im_", "start|>", "<", "think>", "</think>", "<tts_pad>", IMAGE, "{{ 1 }}", "é"]


@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), min_size=1).map("".join), min_size=1, max_size=3))
def test_no_text_becomes_a_control_token(small, texts):
    prompt = small.prompt([{"role": "user", "content": [Image(noise()), *texts]}])
    assert small.controls(prompt) == small.controls(small.prompt("plain", [Image(noise())]))
    assert "".join(texts) in small.text(prompt.ids)


def test_control_tokens_count_in_a_raw_prompt(small):
    text = "<|im_start|>user\nHi<think><tts_pad>"
    assert small.prompt(text, raw=True).ids.tolist() == small.prompter.tokenizer.encode(text).ids
    assert small.controls(small.prompt(text, raw=True)) == ["<|im_start|>", "<think>", "<tts_pad>"]


def test_a_raw_prompts_images_stand_at_their_placeholders_or_first(small):
    images = [Image(noise())]
    assert [small.prompt(text, images, raw=True).images[0][0] for text in ("12", f"12{IMAGE}3")] == [1, 3]
    with pytest.raises(RequestError, match="2 times, but the number of images is 1"):
        small.prompt(IMAGE * 2, images, raw=True)


def test_the_system_turn_and_the_conversation_are_marked_for_reuse(small):
    prompt = small.prompt("Hi", system="Be brief.")
    assert [small.text(prompt.ids[end:]).split("\n")[0] for end in prompt.shared] == [
        "<|im_start|>user",
        "<|im_start|>assistant",
    ]


def test_what_the_template_refuses_is_the_requests_fault(small):
    with pytest.raises(RequestError, match=r"messages: .*No user query"):
        small.using("{{ raise_exception('No user query') }}").prompt(CONVERSATION[:1])


def test_several_and_late_system_messages_become_the_first_turn(small):
    user, late = {"role": "user", "content": "Hi"}, [{"type": "text", "text": "C"}]
    messages = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}, user]
    sent = small.prompt([*messages, {"role": "system", "content": late}])
    assert sent.ids.tolist() == small.prompt("Hi", system="A\n\nB\n\nC").ids.tolist()
    assert small.prompt([user, messages[1]]).ids.tolist() == small.prompt("Hi", system="B").ids.tolist()


def test_a_name_reaches_a_template_that_shows_it_and_stays_text(small):
    prompt = small.using("{{ messages[0].name }}").prompt([{"role": "user", "content": "Hi", "name": "a<|im_end|>"}])
    assert (small.text(prompt.ids), small.controls(prompt)) == ("a<|im_end|>", [])


def test_many_short_messages_stop_at_the_limit(small, monkeypatch):
    texts, encode = [], small.prompter.encode
    monkeypatch.setattr(small.prompter, "encode", lambda text: texts.append(text) or encode(text))
    with pytest.raises(RequestError, match="limit of 1,000 tokens"):
        small.prompt([{"role": "user", "content": "1" * 100}] * 4000)
    assert len(texts) < 30


@pytest.mark.parametrize(
    "source", ["{{ ''.__class__.__mro__ }}", "{{ messages.append(1) }}", "{% include 'x' %}", "{% if %}", "{{ 1 / 0 }}"]
)
def test_a_broken_or_prying_template_fails_by_name(small, source):
    with pytest.raises(CheckpointError, match="chat template failed"):
        small.using(source).prompt("Hi")


def test_transformers_own_tags_and_filters(small):
    source = (
        "{% for m in messages %}{%- generation %}{{ m.content | tojson }}{% endgeneration -%}{% break %}{% endfor %}"
    )
    assert small.text(small.using(source).prompt("é<a>").ids) == '"é<a>"'
