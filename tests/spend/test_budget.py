import contextlib
import contextvars
import pickle
import time
from decimal import Decimal

import pytest

from eventbus import (
    CancellationToken,
    LlmCompletion,
    LlmGenerationResponseEvent,
    RunCancelled,
    ThreadPoolExecutor,
    agent_span,
    llm_span,
    record_event,
    span,
    tool_span,
)
from eventbus.listeners import Budget, BudgetExceeded, Price, RunStats
from tests.listeners.runs import USAGE, call_model, call_tool, hearing, record_by_hand


def test_a_runaway_sub_agent_that_swallows_errors_stops_at_the_parents_budget():
    def runaway():
        with agent_span("child"):
            for _ in range(18):
                with contextlib.suppress(Exception):
                    call_model()

    stats = RunStats(prices=False)
    with pytest.raises(BudgetExceeded) as caught, hearing(stats, Budget(tokens=330)), agent_span("parent"):
        call_model()
        with tool_span("delegate"), ThreadPoolExecutor(1) as pool:
            pool.submit(runaway).result()
        call_model()
    assert str(caught.value) == "the budget's tokens limit of 330 is reached: 330 spent"
    assert (stats.usage.total_tokens, stats.llm_calls.total, stats.llm_calls.refused) == (330, 3, 17)
    assert stats.calls_missing_usage == 0


@pytest.mark.parametrize(("limit", "call"), [("llm_calls", call_model), ("tool_calls", call_tool)])
def test_threads_cannot_overshoot_a_limit_on_calls(limit, call, eager_threads):
    def attempt(_):
        try:
            call()
        except BudgetExceeded:
            return 0
        return 1

    for _ in range(20):
        with hearing(Budget(**{limit: 20})), ThreadPoolExecutor(8) as pool:
            assert sum(pool.map(attempt, range(40))) == 20


def test_a_limit_on_one_kind_allows_others_until_it_trips():
    with hearing(budget := Budget(llm_calls=1)):
        call_model()
        call_tool()
        assert not budget.tripped
        with pytest.raises(BudgetExceeded):
            call_model()
        with pytest.raises(BudgetExceeded, match="llm_calls limit of 1 is reached: 1 spent"), span("anything"):
            pass
    assert budget.tripped
    assert (budget.spent.llm_calls.total, budget.spent.llm_calls.refused) == (1, 1)


def test_spent_tokens_refuse_tools_but_let_a_step_use_the_reply():
    with hearing(Budget(tokens=1)):
        call_model()
        with span("parse"):
            pass
        with pytest.raises(BudgetExceeded):
            call_tool()


def test_calls_in_flight_finish_and_are_counted():
    with hearing(budget := Budget(tokens=100)):
        in_flight = llm_span("m", "hi").start()
        call_model()
        with pytest.raises(BudgetExceeded):
            call_model()
        in_flight.add_chunk("still welcome")
        in_flight.set_result(LlmCompletion("done", USAGE))
        in_flight.end()
    assert budget.spent.usage.total_tokens == 220


def test_a_cost_limit():
    with pytest.raises(BudgetExceeded) as caught, hearing(Budget(cost=0.3, prices={"m": Price(1000, 0)})):
        for _ in range(4):
            call_model()
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.limit, error.allowed, error.spent) == ("cost", Decimal("0.3"), Decimal("0.3"))
    assert str(error) == "the budget's cost limit of $0.30 is reached: $0.30 spent"


def test_a_time_limit_stops_a_stream_but_never_an_end(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    with hearing(budget := Budget(seconds=5)), llm_span("m", "hi") as call:
        now[0] = 104.9
        call.add_chunk("in time")
        now[0] = 106.5
        with pytest.raises(BudgetExceeded, match=r"seconds limit of 5 is reached: 6\.5 spent"):
            call.add_chunk("late")
    assert budget.spent.llm_calls.succeeded == 1


def test_work_that_outlives_the_block_is_still_refused():
    with contextlib.suppress(BudgetExceeded), hearing(Budget(tool_calls=0)):
        inherited = contextvars.copy_context()
        call_tool()
    with pytest.raises(BudgetExceeded):
        inherited.run(call_model)
    call_tool()


def test_a_call_that_another_guard_refused_is_not_charged():
    token = CancellationToken()
    token.cancel()
    with hearing(budget := Budget(llm_calls=1)):
        with pytest.raises(RunCancelled), hearing(token):
            call_model()
        call_model()
    assert not budget.tripped


def test_events_recorded_by_hand_are_charged_and_refused():
    with hearing(budget := Budget(llm_calls=2)):
        record_by_hand()
        record_event(LlmGenerationResponseEvent(llm="m", completion="a call with no start"))
        with pytest.raises(BudgetExceeded):
            record_by_hand()
    assert budget.spent.llm_calls.total == 2


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ({}, "needs a limit"),
        ({"tokens": -1}, "tokens must be 0 or more"),
        ({"tokens": "10"}, "tokens must be an integer"),
        ({"llm_calls": 1.5}, "llm_calls must be an integer"),
        ({"seconds": float("nan")}, "seconds must be 0 or more"),
        ({"cost": "$5"}, "cost must be a number of US dollars"),
        ({"cost": 5, "prices": False}, "needs prices"),
    ],
)
def test_bad_limits_are_refused(limits, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Budget(**limits)


@pytest.mark.parametrize("limit", [{"tokens": 110}, {"cost": 0.1}, {"seconds": 5}], ids=str)
def test_a_call_under_way_that_asks_is_stopped_by_what_has_been_spent(limit, monkeypatch):
    now = [100.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    with hearing(budget := Budget(**limit, prices={"m": Price(1000, 0)})), llm_span("m", "hi") as call:
        call.check_guards()
        call_model()
        now[0] += 5
        assert not budget.tripped
        with pytest.raises(BudgetExceeded) as caught:
            call.check_guards()
    assert ([caught.value.limit], budget.tripped) == (list(limit), True)


def test_a_call_that_was_counted_may_go_on_though_the_next_is_refused():
    with hearing(budget := Budget(llm_calls=1, tool_calls=0)), llm_span("m", "hi") as call:
        call.check_guards()
        with pytest.raises(BudgetExceeded):
            call_model()
        call.check_guards()
    assert budget.spent.llm_calls.succeeded == 1
