"""Whole requests through the CUDA ops and graphs: on a GPU if there is one, and otherwise under the interpreter."""

import numpy as np
import pytest
import torch

import onelook
from onelook.checkpoint import open_checkpoint
from onelook.engine import loading
from onelook.measure.gate import check_gate
from onelook.model import graphs
from onelook.model.qwen import Model
from onelook.model.sizes import op_sizes
from onelook.ops.batch import NO_SLOT, Batch, Run
from onelook.ops.check import close, faults
from onelook.ops.reference import ReferenceOps
from support.checkpoints import write_checkpoint
from support.cuda import (  # noqa: F401
    DEVICE,
    DTYPES,
    INTERPRETED,
    Tape,
    cuda_ops,
    imitate_a_gpu,
    interpreter_only,
    noting_variants,
    pytestmark,
)
from support.oracle import Oracle
from support.requests import ask, image_body, probabilities, text_body

DTYPE = DTYPES[0]
TOLERANCE = 1e-4 if INTERPRETED else 3e-2


@pytest.fixture(scope="module", autouse=True)
def few_buckets():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "TOKEN_BUCKETS", (16, 128))
        patch.setattr(graphs, "IMAGE_BUCKETS", (16,))
        patch.setattr(graphs, "MAX_RUNS", 4)
        imitate_a_gpu(patch)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One layer of each kind, and few heads: the interpreter's time goes by the number of programs."""
    return write_checkpoint(
        tmp_path_factory.mktemp("slim"),
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=2,
        num_key_value_heads=1,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
    )


class Graphs:
    """Counts the captures and replays of some ops."""

    def __init__(self, ops, record=Tape):
        self.record, self.captures, self.replays = record if INTERPRETED else ops.recorder(), 0, 0
        ops.recorder = lambda: self

    def __call__(self, work):
        self.captures += 1
        replay = self.record(work)

        def counted():
            self.replays += 1
            replay()

        return counted


@pytest.fixture(scope="module")
def served(folder):
    ops = cuda_ops(DTYPE)
    counts = Graphs(ops)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "select_ops", lambda *_, **__: ops)
        engine = onelook.load(folder / "base", adapter=folder / "adapter", slice_tokens=120, max_pixels=160 * 128)
    with engine:
        yield engine, counts


def assert_as_oracle(folder, body, response, dtype=DTYPE):
    def listed(answers):
        return {name: list(options.values()) for name, options in answers.items()}

    precisions = ["float32"] if dtype == torch.float32 else ["float32", "bfloat16"]
    oracles = [listed(Oracle(folder / "base", folder / "adapter", dtype).probabilities(body)) for dtype in precisions]
    verdict = check_gate(listed(probabilities(response)), *oracles)
    assert verdict.passed, verdict


def test_requests_equal_the_oracle_with_no_new_capture_or_compilation(served, folder):
    engine, counts = served
    assert counts.captures == 3 * 2 + 2, "each adapter and the base model at two sizes, and two towers"
    checked, used, before = set(), set(), counts.replays
    with noting_variants(checked):
        sizes = op_sizes(open_checkpoint(folder / "base").config)._replace(long_run=70, patches=140)
        assert not list(faults(cuda_ops(DTYPE), ReferenceOps(DEVICE, torch.float32), sizes))
    for body in (image_body(questions=2), text_body(questions=1)):
        with noting_variants(used):
            response = ask(engine, body)
        assert_as_oracle(folder, body, response)
    assert counts.captures == 8
    assert counts.replays - before == engine.stats().passes + engine.stats().images_encoded
    assert used <= checked, "the start-up check must run every kernel that a request does"


@interpreter_only
def test_bfloat16_holds_the_gate(folder, monkeypatch):
    imitate_a_gpu(monkeypatch)
    monkeypatch.setattr(loading, "select_ops", lambda *_, **__: cuda_ops(torch.bfloat16))
    body = image_body(questions=2, size=(160, 128))
    with onelook.load(folder / "base", adapter=folder / "adapter", warm_up=False) as engine:
        assert_as_oracle(folder, body, ask(engine, body), torch.bfloat16)


def test_a_cached_screenshot_serves_a_new_question(served, folder):
    engine, _ = served
    ask(engine, image_body(questions=1))
    body, images = image_body(questions=1), engine.stats().images_encoded
    body["questions"]["q0"]["instructions"] = "Close it"
    response = ask(engine, body)
    assert engine.stats().images_encoded == images
    assert_as_oracle(folder, body, response)


def test_generation_takes_the_base_models_graphs(served, folder):
    engine, counts = served
    before = counts.replays
    ours = "".join(engine.generate("Save the file", raw=True, max_tokens=3))
    assert counts.replays == before + 3
    with onelook.load(folder / "base", device="cpu", dtype="float32", reference=True) as plain:
        assert ours == "".join(plain.generate("Save the file", raw=True, max_tokens=3)) or not INTERPRETED


def graphed(folder, record=Tape, plain=()):
    """The base model, with its smallest graphs only."""
    ops = cuda_ops(DTYPE)
    counts = Graphs(ops, record)
    for op in plain:
        ops.use_plain(op)
    model = graphs.GraphedModel(open_checkpoint(folder / "base"), ops)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "TOKEN_BUCKETS", (16,))
        model.pack()
    counts.replays = 0
    return model, counts


def passes(model, lengths):
    """A prefix with no output, then, after the pools have moved, a branch of each length."""
    state, kept = model.new_state(), []

    def run(*runs):
        batch = Batch(runs)
        ids = np.arange(batch.starts[-1])
        kept.append((state.slots, state.rows))  # so that the grown pools lie elsewhere
        state.reserve(len(kept), 5 + len(ids))
        return model.forward(model.embed(ids, []), np.tile(ids, (3, 1)), batch, state, None, lambda _: None)

    assert not len(run(Run(5, NO_SLOT, 0, np.arange(5), output=False)))
    rows = np.split(5 + np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    return run(*(Run(len(own), 0, NO_SLOT, np.r_[:5, own], output=True) for own in rows))


def features(model, grid):
    patches = torch.randn((grid[0] * grid[1], 768), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    steps = model.vision.encode(patches, grid, None)
    with pytest.raises(StopIteration) as finished:
        while True:
            next(steps)
    return finished.value.value


@pytest.fixture(scope="module")
def plain(folder):
    return Model(open_checkpoint(folder / "base"), ReferenceOps(DEVICE, torch.float32))


@pytest.fixture(scope="module")
def small(folder):
    return graphed(folder)


@pytest.mark.parametrize(
    ("lengths", "replays"),
    [([1], 2), ([9, 1, 4, 2], 2), ([17], 1), ([1] * 5, 1)],
    ids=["mostly padding", "full", "too many tokens", "too many runs"],
)
def test_padding_changes_no_hidden_state(small, plain, lengths, replays):
    model, counts = small
    before = counts.replays
    model._passes._embeddings.fill_(torch.nan)
    assert close(passes(model, lengths), passes(plain, lengths), TOLERANCE)
    assert counts.replays - before == replays


@pytest.mark.parametrize(("grid", "replays"), [((8, 8), 1), ((2, 6), 1), ((6, 12), 0)])
def test_padding_changes_no_image_feature(small, plain, grid, replays):
    model, counts = small
    features(model, (2, 2))
    for buffer in model.vision._inputs:
        buffer.fill_(torch.nan)
    before = counts.replays
    assert close(features(model, grid), features(plain, grid), TOLERANCE)
    assert counts.replays - before == replays


def test_images_of_one_size_share_their_places_and_no_other_size_does(small, plain):
    for grid in (2, 6), (2, 6), (6, 2):
        assert close(features(small[0], grid), features(plain, grid), TOLERANCE)


@pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
@pytest.mark.parametrize("lengths", [[9, 2], [40, 2]], ids=["graph", "no graph"])
def test_a_pass_does_not_wait_for_the_gpu(small, lengths):
    torch.cuda.set_sync_debug_mode("error")
    try:
        hidden = passes(small[0], lengths)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert hidden.isfinite().all()


@pytest.mark.skipif(INTERPRETED, reason="needs a GPU")
def test_the_default_device_takes_every_kernel_and_graph(folder):
    body = image_body(questions=3)
    with onelook.load(folder / "base", adapter=folder / "adapter") as engine:
        assert engine.info.device.startswith("cuda")
        assert (engine.info.kernels, engine.info.graphs) == ("Triton", ("decoder", "vision tower"))
        assert not engine.info.fallbacks
        assert_as_oracle(folder, body, ask(engine, body))


def test_a_result_outlives_the_next_replay(small):
    model, _ = small
    results = passes(model, [2]), features(model, (2, 2))
    copies = [result.clone() for result in results]
    passes(model, [3]), features(model, (2, 4))
    assert all(map(torch.equal, results, copies, strict=True))


def losing_a_launch(work):
    tape = Tape(work)
    del tape.launches[-1]
    return tape


def refusing(work):
    raise RuntimeError("operation not permitted when stream is capturing")


@interpreter_only
@pytest.mark.parametrize(("record", "reason"), [(losing_a_launch, "gave other numbers"), (refusing, "not permitted")])
def test_a_faulty_graph_is_not_used(folder, plain, caplog, record, reason):
    model, counts = graphed(folder, record)
    assert not model.graphs
    assert len(model.fallbacks) == 2
    assert all("without CUDA graphs" in fallback and reason in fallback for fallback in model.fallbacks)
    assert model.fallbacks[0] in caplog.text
    assert close(passes(model, [3]), passes(plain, [3]), TOLERANCE)
    assert not counts.replays


@pytest.mark.parametrize(("ops", "replays"), [(["delta_net", "attend_all"], 0), (["attend"], 1), (["rotate"], 3)])
def test_a_plain_op_stays_out_of_graphs_if_it_cannot_take_padding(folder, plain, ops, replays):
    model, counts = graphed(folder, plain=ops)
    assert close(passes(model, [3, 2]), passes(plain, [3, 2]), TOLERANCE)
    assert close(features(model, (2, 4)), features(plain, (2, 4)), TOLERANCE)
    assert counts.replays == replays
    assert model.graphs == {0: (), 1: ("vision tower",), 3: ("decoder", "vision tower")}[replays]
    assert len(model.graphs) + len(model.fallbacks) == 2
