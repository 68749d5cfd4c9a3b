import random
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, pre_tokenizers

from onelook import RequestError
from onelook.checkpoint import open_checkpoint
from onelook.prompt import prompts as prompts_module
from onelook.prompt.prompts import Mark, Prompter
from onelook.prompt.recipes import NAMES, make_recipe
from onelook.prompt.recipes.cua import Cua
from onelook.prompt.recipes.recipe import Recipe
from onelook.prompt.text import QWEN2_WORDS, QWEN35_WORDS, TextTokenizer
from onelook.protocol.calibration import Calibration
from onelook.protocol.request import build_request
from support.requests import choice


@pytest.fixture(scope="module")
def prompter(checkpoint):
    opened = open_checkpoint(checkpoint / "base")
    return Prompter(opened.tokenizer(), opened.config, 32768)


def test_no_added_token_can_be_typed(prompter):
    added = prompter.tokenizer.get_added_tokens_decoder()
    typed = " ".join(token.content for token in added.values())
    assert {"<think>", "<|image_pad|>", "<tts_pad>"} <= set(typed.split())

    def controls(text):
        request = build_request(text, {"q": choice(text, text)}, {"app": text})
        (prompt,) = next(Recipe(Cua(prompter), Calibration()).plan(request, []))
        assert prompter.tokenizer.decode(prompt.ids.tolist(), skip_special_tokens=False).count(text) == 4
        return [token for token in prompt.ids if token in added]

    assert controls(typed) == controls("harmless")


def test_a_mark_changes_no_token(prompter):
    text = "Answer with a single letter."
    whole = prompter.encode(text)
    assert len(whole) < len(text) / 2
    for cut in range(len(text)):
        prompt = prompter.build([text[:cut], Mark.SHARED, text[cut:]], [])
        assert prompt.ids.tolist() == whole
        assert text[:cut].startswith(prompter.tokenizer.decode(whole[: prompt.shared[0]]))


FRAGMENTS = [
    "a",
    "Zed",
    "'s",
    "'",
    "7",
    "42",
    " ",
    "  ",
    "\n",
    "\n\n",
    "\r",
    "\t",
    ".",
    '"',
    "<",
    "\u0338",
    "\u0301",
    "é",
]
TEXTS = st.lists(st.sampled_from([*FRAGMENTS, "保", "नम", "\u00a0", "\u2028"]), max_size=6).map("".join)


@pytest.mark.parametrize("words", [QWEN2_WORDS, QWEN35_WORDS], ids=["Qwen2", "Qwen3.5"])
def test_text_is_cut_only_where_the_words_stay_the_same(prompter, words):
    text, split = TextTokenizer(prompter.tokenizer, words), pre_tokenizers.Split(Regex(words), "isolated")

    def words_of(part):
        return [word for word, _ in split.pre_tokenize_str(unicodedata.normalize("NFC", part))]

    @settings(max_examples=60)
    @given(st.lists(TEXTS, min_size=4, max_size=8).map("".join))
    def check(whole):
        for cut in range(1, len(whole)):
            if text.can_cut(whole[:cut], whole[cut:]):
                assert words_of(whole[:cut]) + words_of(whole[cut:]) == words_of(whole)

    check()


@pytest.mark.parametrize("model", ["Qwen's words", "demo"])
def test_parts_and_chunks_give_the_tokenizers_own_ids(prompter, model):
    if model == "demo":
        demo = open_checkpoint("demo")
        prompter = Prompter(demo.tokenizer(), demo.config, 32768)
    long = "".join(random.Random(0).choices(FRAGMENTS, k=9000))
    parts = [
        "Goal: Save\n\n",
        long,
        "\n\nOptions:\n",
        'A. Decision "Yes" -> select\n\n',
        "Answer with a single letter.",
    ]
    assert prompter.for_request().build(parts, []).ids.tolist() == prompter.tokenizer.encode("".join(parts)).ids


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that is tokenized."""
    lengths, encode = [], TextTokenizer.encode
    monkeypatch.setattr(TextTokenizer, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text))
    return lengths


@pytest.mark.parametrize("name", NAMES)
def test_shared_text_is_tokenized_once_and_held_once(prompter, tokenized, name):
    state, rubric = "Row 17 of the table\n" * 600, "Follow the rule.\n" * 600
    questions = {f"q{i}": choice(f"{rubric}Case {i % 2}", *(f"Tab {i}.{j}" for j in range(27))) for i in range(20)}
    recipe = make_recipe(name, prompter, None, Calibration())
    plan = recipe.plan(build_request(state, questions, orders=2), [])
    prompts = list(next(plan))
    if name == "cua":
        prompts += plan.send([np.zeros(len(prompt.labels)) for prompt in prompts])
    assert sum(tokenized) < 4 * len(state + rubric)
    held = {id(piece): len(piece) for prompt in prompts for piece in prompt.pieces}
    assert sum(held.values()) < sum(prompt.length for prompt in prompts) / 8


def test_equal_prompts_are_one_object_and_none_is_built_before_it_is_taken(prompter, tokenized):
    request = build_request("s", {f"q{number}": choice("Go", *map(str, range(27))) for number in range(50)})
    plan = Recipe(Cua(prompter), Calibration()).plan(request, [])
    tokenized.clear()
    first_round = next(plan)
    assert not tokenized
    prompts = list(first_round)
    assert (len(prompts), len(set(prompts))) == (100, 2)
    tokenized.clear()
    finals = plan.send([np.arange(len(prompt.labels)) for prompt in prompts])
    assert not tokenized
    assert len(set(finals)) == 1


@pytest.mark.parametrize("unit", ["word 1 ", "保", "x"])
def test_a_huge_text_is_refused_after_about_the_limits_worth_of_work(prompter, tokenized, unit):
    with pytest.raises(RequestError, match="over the limit of 32,768 tokens"):
        prompter.build([unit * 3_000_000], [])
    assert sum(tokenized) < 200_000


def test_texts_that_cannot_be_shared_are_limited_in_all(prompter, monkeypatch):
    monkeypatch.setattr(prompts_module, "MAX_TOKENIZED", 40_000)
    for_request = prompter.for_request()
    with pytest.raises(RequestError, match="40,000 tokens in all"):
        for number in range(20):
            for_request.build(["保" * 2000 + str(number)], [])
