"""Work that is shared among threads."""

import threading

import pytest

from onelook.protocol.parallel import map_in_threads


def test_items_run_at_once_and_results_keep_their_order():
    together = threading.Barrier(3, timeout=30)

    def double(number):
        together.wait()
        return 2 * number

    assert map_in_threads(double, range(6), 3) == [0, 2, 4, 6, 8, 10]


def test_an_items_error_reaches_the_caller():
    with pytest.raises(IndexError):
        map_in_threads([0, 1].__getitem__, range(4), 2)


def test_a_caller_does_not_wait_for_threads_that_are_busy_with_anothers_items():
    step = threading.Barrier(3, timeout=30)
    other = threading.Thread(target=map_in_threads, args=(lambda _: (step.wait(), step.wait()), range(2), 2))
    other.start()
    step.wait()
    assert map_in_threads(str, range(3), 2) == ["0", "1", "2"]
    step.wait()
    other.join()
