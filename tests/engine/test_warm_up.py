"""The warm-up takes the memory that the first request would have to wait for."""

import pytest

import onelook
from onelook.model.state import State
from onelook.ops.cpu.backend import CpuOps


@pytest.mark.parametrize("warm_up", [True, False])
def test_the_first_slots_and_rows_are_written_and_no_others(checkpoint, monkeypatch, warm_up):
    reserve, states, touched = State.reserve, [], []

    def marking(state, slots, rows):
        reserve(state, slots, rows)
        states.append(state)
        for pool in *state.slots, *state.rows:
            pool[:, 0] = pool[:, -1] = 1

    monkeypatch.setattr(State, "reserve", marking)
    monkeypatch.setattr(CpuOps, "touch", lambda _, size: touched.append(size))
    with onelook.load(checkpoint / "base", device="cpu", dtype="int16", warm_up=warm_up):
        for pool in *states[-1].slots, *states[-1].rows:
            assert (pool[:, 0] == (0 if warm_up else 1)).all()
            assert (pool[:, -1] == 1).all()
    assert bool(touched) == warm_up
