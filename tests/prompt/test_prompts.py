import pytest

from onelook.checkpoint import open_checkpoint
from onelook.prompt.prompts import Mark, Prompter
from onelook.prompt.recipes.cua import Cua
from onelook.prompt.recipes.recipe import Recipe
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
