"""The start-up check replaces a kernel that is wrong, and only that one."""

import pytest
import torch

from onelook.ops import check
from onelook.ops.check import Sizes, disagreement
from onelook.ops.selection import checked_kernels
from support.cuda import CAPABILITY, DEVICE, DTYPES, attention, delta, elementwise, pytestmark  # noqa: F401

SMALL = Sizes(32, 32, 1, 1, 16, 4, 1, 1, 16, 16, 4, 1, 16)


def one_wrong_token(kernel):
    def broken(*args):
        out = kernel(*args)
        out[-1] *= 1.2
        return out

    return broken


def wrong_after_five_blocks(kernel):
    """As a kernel is whose pipeline reuses a buffer too early."""

    def broken(*args):
        out = kernel(*args)
        out[5 * 64 :] *= 1.2
        return out

    return broken


def keeping_no_state(kernel):
    def broken(qkvz, ba, weights, state, *rest):
        before = state.recurrent.clone()
        out = kernel(qkvz, ba, weights, state, *rest)
        state.recurrent.copy_(before)
        return out

    return broken


def failing(_):
    def broken(*_):
        raise RuntimeError("out of resource: shared memory\nReduce the block sizes")

    return broken


@pytest.mark.parametrize(
    ("module", "op", "fault", "words"),
    [
        (attention, "attend", one_wrong_token, "gave other numbers"),
        (attention, "attend_all", wrong_after_five_blocks, "gave other numbers"),
        (delta, "delta_net", wrong_after_five_blocks, "gave other numbers"),
        (delta, "delta_net", keeping_no_state, "gave other numbers"),
        (elementwise, "rotate", failing, "failed with RuntimeError: out of resource: shared memory\n"),
    ],
    ids=["one wrong token", "late patches", "late tokens", "state not kept", "error"],
)
def test_a_faulty_kernel_gives_way_to_its_plain_op(monkeypatch, caplog, module, op, fault, words):
    monkeypatch.setattr(check, "CASES", {name: check.CASES[name] for name in (op, "swiglu")})
    monkeypatch.setattr(module, op, fault(getattr(module, op)))
    ops = checked_kernels(DEVICE, DTYPES[0], SMALL, CAPABILITY)
    assert ops.plain == {op}
    assert f"runs the plain {op}, which is slower: the kernel {words}" in caplog.text
    assert [fallback.split()[0] for fallback in ops.describe().fallbacks] == [op]
    assert disagreement(ops) is None


def test_nan_is_never_close():
    assert not check.close(torch.tensor([[1.0], [torch.nan]]), torch.ones(2, 1), 1.0)
