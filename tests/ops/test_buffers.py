"""Large results share memory, but never while one can still be read."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from onelook.ops.cpu import buffers


@pytest.fixture(autouse=True)
def all_are_large(monkeypatch):
    monkeypatch.setattr(buffers, "LARGE_FLOATS", 1)
    monkeypatch.setattr(buffers, "_spares", buffers._Spares())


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


def test_the_smallest_spare_that_fits_is_taken():
    both = [buffers.tensor(rows, 8) for rows in (4, 2)]
    addresses = [x.data_ptr() for x in both]
    del both
    small, large = buffers.tensor(1, 8), buffers.tensor(3, 8)
    assert [large.data_ptr(), small.data_ptr()] == addresses


def test_spares_go_with_their_thread():
    def spare():
        buffers.array(4, 8)
        return weakref.ref(buffers._spares.blocks[0])

    with ThreadPoolExecutor(1) as thread:
        block = thread.submit(spare).result()
        assert block() is not None
    assert block() is None
