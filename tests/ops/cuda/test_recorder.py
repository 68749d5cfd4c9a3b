"""Graphs are checked before they are trusted: captured by CUDA if there is a GPU, and otherwise by its stand-in."""

import pytest
import torch

from onelook.ops.cuda.recorder import Recorder, Trial, record_checked
from support.cuda import DEVICE, INTERPRETED, Tape, pytestmark  # noqa: F401


class Scaling:
    """Multiplies the first values of a buffer by a factor, as a pass does its work on a bucket of tokens."""

    def __init__(self, reads_length_on_host=False):
        self.inputs, self.outputs = torch.zeros((2, 16, 1), device=DEVICE)
        self.reads_length_on_host = reads_length_on_host

    def trial(self, factor, bucket, filled):
        def work():
            self.outputs[:bucket] = self.inputs[:bucket] * factor + filled * self.reads_length_on_host

        self.inputs[:filled] = filled
        return Trial(work, [self.outputs.zero_()[:filled]])

    def record(self):
        return record_checked(Tape if INTERPRETED else Recorder(), [2, 3], [8, 16], self.trial)


def test_graphs_replay_in_any_order_on_what_the_buffers_hold_then():
    scaling = Scaling()
    replays = scaling.record()
    for value, (factor, bucket) in enumerate([(3, 8), (2, 16), (3, 16), (2, 8), (3, 8)], start=1):
        scaling.inputs.fill_(value)
        scaling.outputs.zero_()
        replays[factor, bucket]()
        assert scaling.outputs.flatten().tolist() == [value * factor] * bucket + [0] * (16 - bucket)


def test_a_graph_that_baked_in_a_length_from_the_host_is_refused():
    with pytest.raises(RuntimeError, match="gave other numbers than the uncaptured pass"):
        Scaling(reads_length_on_host=True).record()
