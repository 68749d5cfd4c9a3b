import threading
from concurrent.futures import Future
from itertools import count

import pytest

from onelook.batches.window import answer_in_order
from onelook.protocol.errors import ModelError, RequestError, SetupError


def finished(value):
    future = Future()
    future.set_exception(value) if isinstance(value, Exception) else future.set_result(value)
    return future


def test_results_keep_their_order_when_they_finish_in_reverse():
    futures, received = [Future() for _ in range(4)], {}

    def submit(number):
        if number == 3:
            threading.Thread(target=lambda: [futures[n].set_result(n) for n in (3, 2, 1, 0)]).start()
        return futures[number]

    answer_in_order(((n, n) for n in range(4)), submit, received.__setitem__, 4)
    assert list(received.items()) == [(n, n) for n in range(4)]


def test_an_interrupt_keeps_what_finished_behind_a_slow_request_and_cancels_the_rest():
    class Interrupted(Future):
        def result(self):
            raise KeyboardInterrupt

    futures, received, numbers = [finished(0), Interrupted(), finished(2), Future(), finished(4)], {}, count()
    with pytest.raises(KeyboardInterrupt):
        answer_in_order(((n, n) for n in numbers), futures.__getitem__, received.__setitem__, 4)
    assert received == {0: 0, 2: 2, 4: 4}
    assert next(numbers) == 5
    assert futures[1].cancelled() and futures[3].cancelled()


def test_only_a_requests_own_errors_are_results():
    outcomes, received = [RequestError("bad"), ModelError("failed"), "fine", SetupError("gone")], {}
    with pytest.raises(SetupError):
        answer_in_order(((n, n) for n in range(4)), lambda n: finished(outcomes[n]), received.__setitem__, 2)
    assert list(received.values()) == outcomes[:3]
