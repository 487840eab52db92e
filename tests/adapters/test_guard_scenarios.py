"""The guards for the usual accidents, on every framework, with the real library."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import re

import pytest

import eventbus as bus
from eventbus._core.errors import defer
from eventbus.adapters import refusal_in
from eventbus.listeners import LoopDetected, LoopGuard, SecretFound, SecretGuard, ToolDenied, ToolPolicy
from tests.adapters import test_scenarios
from tests.adapters.driver import ANSWER, CITY, WEATHER, all_drivers, lookup
from tests.adapters.run import Run
from tests.adapters.test_scenarios import for_drivers, lookup_that
from tests.guards.answers import standing_in

pytestmark = pytest.mark.timeout(300)
driver = test_scenarios.driver
KEY = "sk-proj-" + "a1B2" * 10
REASON = "not on a Sunday"
# For what does not depend on whether a run is async or streamed, or on its model's client.
for_each_framework = for_drivers("tools", lambda driver: driver.is_benchmarked)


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
    return (
        ending,
        re.sub(r"call_\w+|0x\w+", "", driver.bytes_of(ledger.requests[-1]).decode()),
        end.outcome,
        end.refused,
    )


@for_drivers("tools")
def test_a_result_in_a_tools_place_is_taken_for_its_own(driver, ledger, tool, ran):
    live = outcome_of_telling(driver, ledger, lookup)
    assert outcome_of_telling(driver, ledger, tool, standing_in(WEATHER)) == live
    assert not ran


@for_each_framework
def test_an_error_in_a_tools_place_is_taken_for_its_own(driver, ledger, tool, ran):
    def fail():
        raise ValueError("no such city")

    live = outcome_of_telling(driver, ledger, lookup_that(fail))
    assert outcome_of_telling(driver, ledger, tool, standing_in(error=ValueError("no such city"))) == live
    assert not ran


@pytest.mark.parametrize("driver", [all_drivers()["pydantic_ai.OverOpenAI"]], indirect=True)
@pytest.mark.parametrize("type_name", ["ToolRetryError", "ToolFailedError"])
def test_a_recorded_message_to_the_model_reaches_it_again(driver, ledger, type_name):
    with Run().listening(standing_in(error=bus.RecordedError(type_name, REASON))):
        assert driver.tell(ledger.url) == ANSWER
    assert REASON in ledger.requests[-1].text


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


def asking_for(driver, *cities):
    """One reply with a call for each city."""
    calls = [call for city in cities for call in driver.call_lookup(city).tool_calls]
    return dataclasses.replace(driver.call_lookup(CITY), tool_calls=calls)


def in_turn(driver, ledger, replies):
    replies = iter(replies)
    ledger.script = lambda request: next(replies, None) or driver.answer(ANSWER)


def lookup_giving(result):
    @functools.wraps(lookup)
    def giving(city):
        return result(city)

    return giving


def for_parallel_drivers():
    """A `CodeAgent`'s calls are lines of code, which run one after another."""
    chosen = {name: each for name, each in all_drivers().items() if "tools" not in each.lacks}
    del chosen["smolagents.Code"]
    return pytest.mark.parametrize("driver", chosen.values(), ids=chosen, indirect=True)


@for_parallel_drivers()
def test_parallel_tools_each_get_their_own_answer(driver, ledger):
    async def approve(request):
        return request.args["city"] == "Lima" or f"no flights to {request.args['city']}"

    in_turn(driver, ledger, [asking_for(driver, "Oslo", "Lima", "Rome")])
    with Run().listening(ToolPolicy(confirm={"lookup": approve})) as run:
        assert driver.tell(ledger.url, lookup=lookup_giving("sun in {}".format)) == ANSWER

    told = set(re.findall(r"(?:sun in|no flights to) \w+", ledger.requests[-1].text))
    assert told == {"no flights to Oslo", "sun in Lima", "no flights to Rome"}
    assert_finished(run)


@for_drivers("tools")
def test_the_fourth_round_of_a_cycle_is_refused(driver, ledger, tool, ran):
    in_turn(driver, ledger, [driver.call_lookup("Lima")] * 5)
    with Run().listening(LoopGuard()) as run, pytest.raises(LoopDetected):
        driver.tell(ledger.url, lookup=tool)

    assert (len(ran), ledger.calls) == (3, 4)
    assert {end.stopped_by for end in run.of(bus.AgentExecutionFinishedEvent)} <= {"loop_guard"}
    run.assert_each_span_ended_once()


@for_each_framework
def test_a_poll_that_makes_progress_is_no_loop(driver, ledger):
    percent = itertools.count()
    in_turn(driver, ledger, map(driver.call_lookup, "aaaaa"))
    tool = lookup_giving(lambda city: f"{next(percent)}%")
    with Run().listening(LoopGuard()) as run:
        assert driver.tell(ledger.url, lookup=tool) == ANSWER
    assert run.outcomes(bus.ToolExecutionResultEvent) == ["ok"] * 5


@for_parallel_drivers()
def test_calls_that_start_together_are_no_loop(driver, ledger, tool, ran):
    in_turn(driver, ledger, [asking_for(driver, *["Lima"] * 5)])
    with Run().listening(LoopGuard()):
        assert driver.tell(ledger.url, lookup=tool) == ANSWER
    assert len(ran) == 5


@for_drivers("agents")
def test_agents_that_make_the_same_call_are_no_loop(driver, ledger, tool, ran):
    with Run().listening(LoopGuard()), bus.agent_span("manager"):
        assert [driver.tell(ledger.url, lookup=tool) for _ in range(4)] == [ANSWER] * 4
    assert len(ran) == 4


@for_drivers()
def test_a_key_in_a_users_message_is_never_sent(driver, ledger):
    with Run().listening(SecretGuard()) as run, pytest.raises(Exception) as caught:
        driver.tell(ledger.url, f"Why is {KEY} rejected?")

    assert (refusal_in(caught.value).kind, ledger.requests) == ("openai_key", [])
    assert {end.stopped_by for end in run.of(bus.LlmGenerationResponseEvent)} == {"secret_guard"}


@for_each_framework
def test_a_key_in_a_tools_result_is_never_sent(driver, ledger):
    with Run().listening(SecretGuard()), pytest.raises(SecretFound) as caught:
        driver.tell(ledger.url, lookup=lookup_giving(lambda city: f"OPENAI_API_KEY={KEY}"))

    assert (len(ledger.requests), KEY in str(caught.value)) == (1, False)


@for_each_framework
def test_a_frameworks_own_prompts_pass_the_guards(driver, ledger):
    ledger.script = driver.story
    with Run().listening(SecretGuard(), LoopGuard(), ToolPolicy(allow=["lookup", "researcher"])):
        assert driver.tell(ledger.url) == ANSWER


@pytest.mark.parametrize(
    "driver", [all_drivers()[name] for name in ("langchain.AsyncAgent", "wayflow.AsyncAgent")], indirect=True
)
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("is_refused", [False, True])
def test_an_async_model_start_awaits_a_slow_guard(driver, ledger, is_streamed, is_refused):
    sent_before_the_verdict, could_wait = [], []

    def slow_guard(start):
        async def wait():
            await asyncio.sleep(0.01)
            sent_before_the_verdict.extend(ledger.requests)
            if is_refused:
                raise bus.RunStopped

        could_wait.append(defer(slow_guard, start, wait))

    ledger.script = lambda request: ANSWER
    expected = pytest.raises(bus.RunStopped) if is_refused else contextlib.nullcontext()
    with Run().listening(bus.GenericEventListener(bus.LlmGenerationRequestEvent, slow_guard)) as run, expected:
        (driver.read if is_streamed else driver.tell)(ledger.url)

    assert (could_wait, sent_before_the_verdict, ledger.calls) == ([True], [], not is_refused)
    assert [end.refused for end in run.of(bus.LlmGenerationResponseEvent)] == [is_refused]
    run.assert_each_span_ended_once()
