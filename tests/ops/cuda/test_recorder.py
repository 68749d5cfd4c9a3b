"""The calls that `Recorder` makes, against mocks with the signatures of `torch.cuda`."""

from unittest.mock import Mock, create_autospec

import torch

from onelook.ops.cuda.recorder import Recorder


def test_work_is_warmed_then_captured_and_a_replay_waits_only_for_the_one_before(monkeypatch):
    calls, event = Mock(), torch.cuda.Event
    for name in ("graph_pool_handle", "Stream", "CUDAGraph", "graph", "stream"):
        monkeypatch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name)))
    events = [create_autospec(event, instance=True) for _ in range(3)]
    monkeypatch.setattr(torch.cuda, "Event", Mock(side_effect=events))
    graph, capture = torch.cuda.CUDAGraph.return_value, torch.cuda.graph.return_value
    capture.__enter__.side_effect, graph.replay.side_effect = lambda: calls.begin(), lambda: calls.replay()
    for number, mock in enumerate(events):
        mock.record.side_effect = lambda number=number: calls.record(number)
        mock.synchronize.side_effect = lambda number=number: calls.wait(number)

    replay = Recorder()(calls.work)
    replay(), replay()
    assert [" ".join(map(str, [name, *args])) for name, args, _ in calls.mock_calls] == [
        *("work", "begin", "work"),
        *("replay", "record 1", "wait 0"),
        *("replay", "record 2", "wait 1"),
    ]
