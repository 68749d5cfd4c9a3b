"""Large results share memory, but never while one can still be read."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from onelook.ops.cpu import buffers


@pytest.fixture(autouse=True)
def all_are_large(monkeypatch):
    monkeypatch.setattr(buffers, "LARGE_FLOATS", 1)
    monkeypatch.setattr(buffers, "_own", buffers._ThreadMemory())


def test_a_view_keeps_the_memory_from_being_used_again():
    first = buffers.tensor(4, 8).fill_(1)
    address, view = first.data_ptr(), first.split(2, dim=1)[1].numpy()
    del first
    second = buffers.tensor(4, 8).fill_(2)
    assert (view == 1).all()
    del view
    assert buffers.tensor(2, 8, dtype=torch.bfloat16).data_ptr() == address != second.data_ptr()


def test_so_does_a_slice_of_an_array():
    view = buffers.array(4, 8)[1:, 2:]
    view.fill(1)
    buffers.array(4, 8).fill(2)
    assert (view == 1).all()


def test_results_take_the_lowest_gap_that_fits_and_never_overlap():
    random, held, highest = np.random.default_rng(0), {}, 0
    for number in range(500):
        held[number] = buffers.array(int(random.integers(1, 100)))
        held[number].fill(number)
        assert held[number].ctypes.data % 64 == 0
        highest = max(highest, held[number].ctypes.data)
        if len(held) > 5:
            del held[random.choice(list(held))]
        assert all((array == own).all() for own, array in held.items())
    assert highest - buffers._own.arena.memory.ctypes.data < 10 * 4 * 100


def test_a_result_that_does_not_fit_has_memory_of_its_own(monkeypatch):
    monkeypatch.setattr(buffers, "ARENA_FLOATS", 64)
    inside, outside = buffers.array(40), buffers.array(40)
    assert [np.shares_memory(x, buffers._own.arena.memory) for x in (inside, outside)] == [True, False]


def test_the_memory_goes_with_its_thread():
    with ThreadPoolExecutor(1) as thread:
        memory = thread.submit(lambda: weakref.ref(buffers._own.arena.memory)).result()
        assert memory() is not None
    assert memory() is None
