"""The published models against published results. Each test skips unless `onelook pull` has cached its model."""

import json

import pytest

import onelook
from onelook.checkpoint import published
from onelook.checkpoint.hub_cache import CachedRepository
from onelook.measure.gate import check_gate
from onelook.protocol.wire import parse_request

# Most of the published answers were computed in BF16, on GPUs, and their float32 answers are not known.
BFLOAT16_ERROR = 0.05


def read(path):
    return json.loads(path.read_bytes())


def cached(name, commit=None):
    """The snapshot's folder, found without the network."""
    repository, commit = CachedRepository.named(name), commit or published.pinned(name).commit
    if not (repository.snapshot(commit).is_dir() and repository.is_whole(commit)):
        pytest.skip(f"the weights are not cached: onelook pull --model {name}@{commit}")
    return repository.snapshot(commit)


def largest_difference(engine, cases):
    """`cases` pairs each body with its questions' published probabilities. No clear choice may change."""
    ours, theirs = {}, {}
    for number, (body, expected) in enumerate(cases):
        answers = engine.submit(parse_request(body)).result().answers
        for name, probabilities in expected.items():
            if "<|im_" not in json.dumps(body["questions"][name]):  # typed control tokens stay text here, on purpose
                ours[number, name], theirs[number, name] = list(answers[name].probabilities.values()), probabilities
    verdict = check_gate(ours, theirs)
    assert not verdict.flips
    return verdict.error


def listed(response):
    return {name: list(answer["probabilities"].values()) for name, answer in response["answers"].items()}


@pytest.fixture(scope="class")
def cua(shared_data):
    """Scoped to its class, so that the two models are never in memory together."""
    base, adapter = cached(published.CUA_BASE), cached(published.CUA_ADAPTER)
    with onelook.load(base, adapter=adapter, dtype="float32") as engine:
        yield engine


class TestCuaS1:
    def test_a_text_state_in_float32(self, cua, shared_data):
        case = read(shared_data / "published/gui360-text-fp32.excerpt.json")
        options = {
            str(number): {name: option[name] for name in ("role", "label", "action", "entity_id")}
            for number, option in enumerate(case["options"])
        }
        body = {
            "state": case["ax_tree"],
            "questions": {"q": {"type": "choice", "instructions": case["goal"], "criteria": list(options)}},
            "x_cua": {"app": case["app"], "task_family": case["family"], "options": {"q": options}},
        }
        assert largest_difference(cua, [(body, {"q": case["probs"]})]) <= 1e-4

    def test_text_responses(self, cua, shared_data):
        cases = read(shared_data / "published/text-responses.excerpt.json")
        assert largest_difference(cua, [(x["request"], listed(x["response"])) for x in cases]) <= BFLOAT16_ERROR

    def test_screenshots(self, cua, shared_data):
        single = read(shared_data / "published/multimodal-reference.json")["cases"]
        distinct = read(shared_data / "published/multimodal-distinct.excerpt.json")
        expected = [(case["name"], {case["question"]: case["probabilities"]}) for case in single]
        expected += [(name, listed(case["response"])) for name, case in distinct.items()]
        cases = [(read(shared_data / f"requests/correctness/{name}.json"), answers) for name, answers in expected]
        assert largest_difference(cua, cases) <= BFLOAT16_ERROR


@pytest.fixture(scope="class")
def qwen(shared_data):
    model = read(shared_data / "lattice/e2e_parity_reference.json")["model"]
    with onelook.load(cached(model["repo_id"], model["revision"]), dtype="float32") as engine:
        yield engine


class TestQwen:
    def test_greedy_text(self, qwen, shared_data):
        for case in read(shared_data / "lattice/e2e_parity_reference.json")["prompts"]:
            expected = case["references"][-1]["generated_ids"]
            assert qwen.generate(case["prompt"], raw=True, max_tokens=len(expected)).result().token_ids == expected

    def test_greedy_text_about_an_image(self, qwen, shared_data):
        folder = shared_data / "lattice/vision"
        expected, images = (
            read(folder / "greedy_tokens.json")["token_ids"],
            [onelook.Image(folder / "golden_image.png")],
        )
        generation = qwen.generate(read(folder / "manifest.json")["prompt"], images=images, max_tokens=len(expected))
        assert generation.result().token_ids == expected
