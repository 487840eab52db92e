"""The guards for the usual accidents, on every framework, with the real library."""

import asyncio
import re

import pytest

import eventbus as bus
from eventbus.adapters import ToolAnswer
from eventbus.listeners import ToolDenied, ToolPolicy
from tests.adapters import test_scenarios
from tests.adapters.driver import ANSWER, CITY, WEATHER, lookup
from tests.adapters.run import Run
from tests.adapters.test_scenarios import for_drivers, lookup_that

pytestmark = pytest.mark.timeout(300)
driver = test_scenarios.driver
REASON = "not on a Sunday"


@pytest.fixture(autouse=True)
def observed(driver, ledger):
    """The model calls the tool once, and then answers."""
    ledger.script = lambda request: driver.answer(ANSWER) if CITY in request.text else driver.call_lookup(CITY)
    with bus.instrument(libraries=[driver.adapter]):
        yield


@pytest.fixture
def ran():
    return []


@pytest.fixture
def tool(ran):
    return lookup_that(lambda: ran.append(True))


class Recorded(ToolAnswer):
    _stands_in = True


def standing_in(result=None, error=None):
    def answer(event):
        recorded = Recorded()
        recorded._result, recorded._error = result, error
        raise recorded

    return bus.GenericEventListener(bus.ToolExecutionStartEvent, answer)


def assert_finished(run):
    assert set(run.outcomes(bus.AgentExecutionFinishedEvent)) <= {"ok"}
    run.assert_each_span_ended_once()


@for_drivers("tools")
def test_a_denied_tool_does_not_run_and_the_model_is_told(driver, ledger, tool, ran):
    with Run().listening(ToolPolicy(deny="look*")) as run:
        assert driver.tell(ledger.url, lookup=tool) == ANSWER

    assert not ran
    assert "was denied: a policy does not allow it" in ledger.requests[-1].text
    [end] = run.lookups(bus.ToolExecutionResultEvent)
    assert (end.refused, end.stopped_by) == (True, "tool_policy")
    assert_finished(run)


@for_drivers("tools")
def test_the_denial_of_a_traced_tool_inside_the_frameworks_is_told_too(driver, ledger, ran):
    inner = bus.traced(lambda: ran.append(True), kind="tool", name="erase")
    with Run().listening(ToolPolicy(deny="erase")) as run:
        assert driver.tell(ledger.url, lookup=lookup_that(inner)) == ANSWER

    assert not ran
    assert "was denied: a policy does not allow it" in ledger.requests[-1].text
    assert_finished(run)


@for_drivers("tools")
@pytest.mark.parametrize(
    "rule", [{"allow": "other"}, {"confirm": {"lookup": lambda request: False}}], ids=["now", "asked"]
)
def test_a_denial_can_stop_the_run(driver, ledger, tool, ran, rule):
    with Run().listening(ToolPolicy(**rule, on_denial="stop")) as run, pytest.raises(ToolDenied):
        driver.tell(ledger.url, lookup=tool)

    assert (ran, ledger.calls) == ([], 1)
    assert {end.stopped_by for end in run.of(bus.AgentExecutionFinishedEvent)} <= {"tool_policy"}
    run.assert_each_span_ended_once()


def outcome_of_telling(driver, ledger, tool, *guards):
    """What the model read last, ids and memory addresses aside, and how the run ended."""
    ledger.reset()
    with Run().listening(*guards) as run:
        try:
            ending = driver.tell(ledger.url, lookup=tool)
        except Exception as error:
            ending = type(error), str(error)
    [end] = run.lookups(bus.ToolExecutionResultEvent)
    run.assert_each_span_ended_once()
    return ending, re.sub(r"call_\w+|0x\w+", "", ledger.requests[-1].text), end.outcome, end.refused


@for_drivers("tools")
def test_a_result_in_a_tools_place_is_taken_for_its_own(driver, ledger, tool, ran):
    live = outcome_of_telling(driver, ledger, lookup)
    assert outcome_of_telling(driver, ledger, tool, standing_in(WEATHER)) == live
    assert not ran


@for_drivers("tools")
def test_an_error_in_a_tools_place_is_taken_for_its_own(driver, ledger, tool, ran):
    def fail():
        raise ValueError("no such city")

    live = outcome_of_telling(driver, ledger, lookup_that(fail))
    assert outcome_of_telling(driver, ledger, tool, standing_in(error=ValueError("no such city"))) == live
    assert not ran


@for_drivers("tools")
@pytest.mark.parametrize("verdict", [True, REASON, KeyError("tenant"), asyncio.CancelledError()], ids=repr)
def test_an_approval_is_awaited_while_the_loop_runs(driver, ledger, tool, ran, verdict, failures, caplog):
    async def approve(request):
        loop = asyncio.get_running_loop()
        assert loop is driver.runner.get_loop() or not driver.is_async
        # Only a loop that goes on running can give this answer.
        loop.call_later(0.01, (clicked := asyncio.Event()).set)
        await clicked.wait()
        if isinstance(verdict, BaseException):
            raise verdict
        return verdict

    with Run().listening(ToolPolicy(confirm={"lookup": approve})) as run:
        assert driver.tell(ledger.url, lookup=tool) == ANSWER

    told = {True: WEATHER, REASON: REASON}.get(verdict, "failed with KeyError" if failures else "was cancelled")
    assert told in ledger.requests[-1].text
    assert len(ran) == (verdict is True)
    assert [end.tool_request.confirmed for end in run.of(bus.ToolConfirmationRequestEndEvent)] == [verdict is True]
    assert len(failures) == isinstance(verdict, KeyError)
    failures.clear()
    caplog.clear()
    assert_finished(run)
