"""A short request waits for one slice, and long ones still finish."""

from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onelook.engine.priority import PATIENCE, Priorities, Ticket
from onelook.engine.slices import Bounds
from support.engines import Pause, queue
from support.requests import ask, text_body

SLICE = 100


class Queue:
    """`Priorities` over requests that are only their costs."""

    def __init__(self, *costs):
        self.bounds = Bounds(SLICE, 8, 8)
        self.priorities, self.tickets = Priorities(self.bounds), []
        for cost in costs:
            self.add(cost)

    def add(self, cost):
        job = SimpleNamespace(generates=False, next_token=None)
        self.tickets.append(Ticket(job, self.bounds, None, runnable=True, remaining_cost=cost, short=cost <= SLICE))
        return self.tickets[-1]

    def step(self):
        leader = self.priorities.rank(self.tickets)[0]
        work = min(SLICE, leader.remaining_cost)
        self.priorities.record(self.tickets, [leader], work)
        leader.remaining_cost, leader.started = leader.remaining_cost - work, True
        self.tickets = [ticket for ticket in self.tickets if ticket.remaining_cost]
        return leader, work


def test_short_requests_of_about_one_size_go_in_order_and_a_much_smaller_one_first():
    waiting = Queue(90, 70, 80, 10)
    first, second, third, smallest = waiting.tickets
    assert [waiting.step()[0] for _ in range(4)] == [smallest, first, second, third]


@settings(max_examples=30)
@given(st.lists(st.integers(SLICE + 1, 10 * SLICE), min_size=3, max_size=6), st.integers(1, SLICE))
def test_a_request_that_fits_in_a_slice_waits_for_no_long_one_whenever_it_comes(costs, cost):
    for steps in range(sum(costs) // SLICE):
        waiting = Queue(*costs)
        for _ in range(steps):
            waiting.step()
        short = waiting.add(cost)
        assert waiting.step()[0] is short


@pytest.mark.parametrize("cost", [1, SLICE, 3 * SLICE])
def test_a_long_request_finishes_under_an_endless_stream_of_shorter_ones(cost):
    waiting, work = Queue(), 0
    long = waiting.add(10 * SLICE)
    while long.remaining_cost:
        if len(waiting.tickets) < 3:
            waiting.add(cost)
        work += waiting.step()[1]
        assert work <= (PATIENCE + 2) * 10 * SLICE


def test_ever_smaller_arrivals_leave_few_requests_half_done():
    waiting = Queue()
    for slices in range(256, 128, -2):
        waiting.add(slices * SLICE)
        waiting.step()
    assert sum(ticket.started for ticket in waiting.tickets) <= 3


@pytest.mark.parametrize("number", [0, 11])
def test_a_short_request_behind_twelve_long_ones_waits_for_the_pass_under_way(load, number):
    engine, first, pause, passes = load(slice_tokens=128, cache_size=0), Pause(), Pause(0.3), []
    short = text_body("OK", 1)
    ask(engine, short)  # its system prompt is now cached
    first.start(engine, text_body("0", 1))
    long = [queue(engine, text_body(f"{i:02}" + "7" * 800, 1), pause if i == number else None) for i in range(12)]
    first.resume.set()
    assert pause.reached.wait(60)
    before = engine.stats().passes
    future = queue(engine, short, lambda fraction: fraction < 1 and passes.append(engine.stats().passes))
    pause.resume.set()
    assert all(each.result(60).answers for each in [future, *long])
    assert set(passes) == {before + 1}
