import threading
from concurrent.futures import Future
from itertools import count, islice

import pytest

from onelook.batch.lines import Line
from onelook.batch.window import answer_lines
from onelook.protocol.errors import ModelError, RequestError, SetupError


def finished(value):
    future = Future()
    future.set_exception(value) if isinstance(value, Exception) else future.set_result(value)
    return future


def test_results_keep_their_order_when_they_finish_in_reverse():
    futures = [Future() for _ in range(4)]
    all_started = threading.Barrier(4, lambda: [futures[n].set_result(n) for n in (3, 2, 1, 0)], timeout=60)

    def submit(number):
        all_started.wait()
        return futures[number]

    results = answer_lines((Line(n, n, n) for n in range(4)), submit, 4)
    assert [(line.index, result) for line, result in results] == [(n, n) for n in range(4)]


def test_it_reads_no_further_ahead_than_the_window_and_abandons_the_rest():
    numbers, pending = count(), []

    def submit(number):
        if number < 100:
            return finished(number)
        pending.append(future := Future())
        return future

    results = answer_lines((Line(n, n, n) for n in numbers), submit, 8)
    assert [result for _, result in islice(results, 100)] == list(range(100))
    assert next(numbers) == 107
    results.close()
    assert all(future.cancelled() for future in pending)


def test_only_a_lines_own_errors_are_results():
    outcomes = [RequestError("bad"), ModelError("failed"), "fine", SetupError("gone")]
    results = answer_lines((Line(n, n, n) for n in range(4)), lambda n: finished(outcomes[n]), 2)
    assert [result for _, result in islice(results, 3)] == outcomes[:3]
    with pytest.raises(SetupError):
        next(results)
