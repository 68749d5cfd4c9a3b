"""Which GPU and backend are picked, with made-up cards."""

import sys

import pytest
import torch

from onelook.ops import selection
from onelook.ops.check import Sizes, disagreement
from onelook.ops.reference import ReferenceOps
from onelook.protocol.errors import SetupError

GIB = 2**30


@pytest.fixture
def select(monkeypatch):
    """Picks for 4 Gi parameters among cards of (free GiB or an error, capability). Notes where kernels are tried."""

    def pick(*cards, device="auto", dtype="auto", reference=False, broken=()):
        def free(name):
            room, _ = cards[torch.device(name).index]
            if isinstance(room, Exception):
                raise room
            return room * GIB, 80 * GIB

        def kernels(device, dtype, *_):
            pick.kernels.append(str(device))
            return ReferenceOps(device, dtype)

        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "mem_get_info", free)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: cards[device.index or 0][1])
        monkeypatch.setattr(torch.cuda, "set_device", pick.current.append)
        monkeypatch.setattr(selection, "checked_kernels", kernels)
        monkeypatch.setattr(selection, "disagreement", lambda ops: "gate failed" if str(ops.device) in broken else None)
        options = {"threads": torch.get_num_threads(), "reference": reference, "parameters": 4 * GIB, "sizes": Sizes()}
        ops = selection.select_ops(device, dtype, **options)
        return str(ops.device), ops.dtype

    pick.kernels, pick.current = [], []
    return pick


def test_auto_takes_the_emptiest_gpu_with_room(select, caplog):
    cards = (8.5, (9, 0)), (12, (8, 9)), (RuntimeError("busy or unavailable"), (9, 0)), (20, (8, 0))
    assert select(*cards) == ("cuda:3", torch.bfloat16)
    assert (select.kernels, select.current) == (["cuda:3"], [3])
    assert "cuda:0, which has 8.5 GiB free of the 9.2 needed" in caplog.text
    assert "cuda:2: RuntimeError: busy or unavailable" in caplog.text


def test_a_card_without_bfloat16_needs_room_for_float32(select):
    assert select((15, (7, 5)))[0] == "cpu"
    assert select((30, (7, 0))) == ("cuda:0", torch.float32)
    assert not select.kernels


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"reference": True}])
def test_float32_and_the_reference_take_no_kernels(select, options):
    assert select((40, (9, 0)), **options)[0] == "cuda:0"
    assert not select.kernels


def test_a_gpu_that_fails_its_check_is_passed_over_unless_it_was_named(select, caplog):
    cards = (40, (9, 0)), (20, (9, 0))
    assert select(*cards, broken=["cuda:0"])[0] == "cuda:1"
    assert "not using cuda:0" in caplog.text
    with pytest.raises(SetupError, match=r"cuda:0 failed its check .*gate failed"):
        select(*cards, device="cuda:0", broken=["cuda:0"])


def test_without_triton_the_plain_ops_run(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "onelook.ops.cuda.backend", None)
    assert type(selection.checked_kernels(torch.device("cpu"), torch.bfloat16, Sizes(), (9, 0))) is ReferenceOps
    assert "install the cuda extra" in caplog.text


def test_the_check_names_a_wrong_op():
    ops = ReferenceOps(torch.device("cpu"), torch.float32)
    assert disagreement(ops) is None
    ops.gate = lambda x, gate: x * gate.tanh()
    assert disagreement(ops) == "gate gave other numbers"
