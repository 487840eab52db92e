"""The scenarios that every adapter passes, with the real library against a server that keeps its own ledger."""

import asyncio
import contextlib
import dataclasses
import functools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import eventbus as bus
from eventbus.adapters import refusal_in
from eventbus.listeners import Budget, BudgetExceeded
from eventbus.recording import Recorder, read_events
from tests.adapters.driver import ANSWER, CITY, QUESTION, WEATHER, all_drivers, lookup
from tests.adapters.run import Run
from tests.ledger import Reply
from tests.support import say, wait_until

# The first test of a heavy library pays for its import.
pytestmark = pytest.mark.timeout(300)
AT_ONCE = 8


def for_drivers(having=None, where=lambda driver: True):
    chosen = {name: driver for name, driver in all_drivers().items() if having not in driver.lacks and where(driver)}
    return pytest.mark.parametrize("driver", chosen.values(), ids=chosen, indirect=True)


@pytest.fixture
def driver(request, ledger, nothing_logged):
    for module in request.param.needs:
        pytest.importorskip(module)
    with contextlib.closing(request.param()) as driver:
        ledger.script = driver.story
        yield driver


@pytest.fixture
def observed(request, driver):
    """With every adapter on, unless the test also asks for this library's alone."""
    with bus.instrument(libraries=[driver.adapter] if getattr(request, "param", "all") == "alone" else "all"):
        yield


alone_too = pytest.mark.parametrize("observed", ["alone", "all"], indirect=True)


def lookup_that(act):
    @functools.wraps(lookup)
    def acting(city):
        act()
        return lookup(city)

    return acting


@alone_too
@for_drivers()
def test_the_tree_is_right_and_the_totals_equal_the_ledger(driver, ledger, observed):
    with Run().listening() as run, bus.span("request") as root:
        assert driver.tell(ledger.url, lookup=lookup_that(lambda: say("in the tool"))) == ANSWER

    assert run.totals == ledger.totals
    assert (ledger.calls, run.stats.calls_missing_usage) == (driver.calls_in_story, 0)
    run.assert_each_span_ended_once()
    assert set(run.outcomes(bus.EndSpanEvent)) == {"ok"}
    assert {event.span.trace_id for event in run.events} == {root.span.trace_id}
    calls = run.of(bus.LlmGenerationRequestEvent)
    assert len(calls) == ledger.calls
    assert not [start for start in run.of(bus.ToolExecutionStartEvent) if start.inferred]
    assert any(QUESTION in str(message) for message in calls[0].prompt.messages)
    planner = [] if "agents" in driver.lacks else ["planner"]
    if planner:
        expected = [planner, planner, [*planner, "researcher"], planner]
        assert [run.agents_around(call) for call in calls] == expected
        assert [list(call.span.agent_path) for call in calls] == expected
        researcher, top = run.of(bus.AgentExecutionFinishedEvent)
        assert (researcher.conversational_component.name, top.conversational_component.name) == (
            "researcher",
            "planner",
        )
    if "tools" not in driver.lacks:
        [start], [end] = run.lookups(bus.ToolExecutionStartEvent), run.lookups(bus.ToolExecutionResultEvent)
        assert (start.tool_request.args, end.tool_result.content) == ({"city": CITY}, WEATHER)
        assert run.agents_around(start) == planner
        assert not [each for each in run.around(start) if each in calls]
        assert [event.span for event in run.of(bus.TextEvent) if event.text == "in the tool"] == [start.span]


@for_drivers(where=lambda driver: driver.adapter != "http")
def test_with_only_the_wire_on_the_totals_equal_the_ledger(driver, ledger):
    threads = bus.propagate_to_threads() if driver.starts_threads else contextlib.nullcontext()
    with threads, bus.instrument(libraries=["http"]), Run().listening() as run:
        assert driver.tell(ledger.url) == ANSWER

    assert run.totals == ledger.totals
    assert (ledger.calls, run.stats.calls_missing_usage) == (driver.calls_in_story, 0)
    run.assert_each_span_ended_once()


@alone_too
@for_drivers("streams")
def test_a_stream_gives_each_piece_once_and_equals_the_ledger(driver, ledger, observed):
    ledger.script = lambda request: driver.answer(ANSWER)
    with Run().listening() as run:
        text = "".join(driver.read(ledger.url))

    assert text == "".join(event.chunk for event in run.of(bus.ConversationMessageStreamChunkEvent))
    assert ANSWER in text
    assert (run.totals, run.stats.calls_missing_usage) == (ledger.totals, 0)
    run.assert_each_span_ended_once()
    assert set(run.outcomes(bus.EndSpanEvent)) == {"ok"}


@for_drivers()
def test_concurrent_runs_hear_only_their_own_events(driver, ledger):
    def script(request):
        number = int(re.search(r"run-(\d+)", request.text)[1])
        return dataclasses.replace(driver.story(request), input_tokens=1000 + number, delay=0.02)

    def in_thread(number):
        with Run().listening() as run, bus.span("request"):
            driver.run(ledger.url, f"{QUESTION} run-{number}", lookup)
        return run

    async def in_task(number):
        with Run().listening() as run, bus.span("request"):
            await driver.run(ledger.url, f"{QUESTION} run-{number}", lookup)
        return run

    async def in_tasks():
        return await asyncio.gather(*map(in_task, range(AT_ONCE)))

    driver.tell(ledger.url)  # some libraries' lazy set-up is not safe in threads
    ledger.reset()
    ledger.script = script
    with bus.instrument(libraries="all"), ThreadPoolExecutor(AT_ONCE) as pool:
        runs = driver.wait_for(in_tasks()) if driver.is_async else list(pool.map(in_thread, range(AT_ONCE)))

    calls = driver.calls_in_story
    assert [run.totals for run in runs] == [(calls, calls * (1000 + number), calls * 100) for number in range(AT_ONCE)]
    assert ledger.calls == AT_ONCE * calls
    for run in runs:
        run.assert_each_span_ended_once()
        assert len({event.span.trace_id for event in run.events}) == 1
        assert len(run.lookups(bus.ToolExecutionStartEvent)) == ("tools" not in driver.lacks)


@for_drivers()
def test_a_budget_stops_the_next_request_and_reaches_the_caller_as_itself(driver, ledger, observed):
    for allowed in range(driver.calls_in_story):  # the third request is the sub-agent's
        ledger.reset()
        with Run().listening(Budget(llm_calls=allowed)) as run, pytest.raises(Exception) as raised:
            driver.tell(ledger.url)

        assert isinstance(refusal_in(raised.value) if driver.wraps_refusals else raised.value, BudgetExceeded)
        assert len(ledger.requests) == allowed
        assert run.totals == ledger.totals
        # A client that wraps a refusal may take it for a lost connection, and be refused twice more.
        assert (run.stats.llm_calls.refused, run.stats.retries) in [(1, 0), (3 if driver.wraps_refusals else 1, 0)]
        run.assert_each_span_ended_once()
        assert "error" not in run.outcomes(bus.EndSpanEvent)
        assert run.outcomes(bus.AgentExecutionFinishedEvent)[-1:] in ([], ["cancelled"])


@for_drivers("tools")
def test_a_budget_stops_the_next_tool(driver, ledger, observed):
    with Run().listening(Budget(tool_calls=0)) as run, pytest.raises(BudgetExceeded):
        driver.tell(ledger.url, lookup=lookup_that(lambda: pytest.fail("the tool ran")))

    assert len(ledger.requests) == 1
    assert run.totals == ledger.totals
    assert (run.stats.tool_calls.total, run.stats.tool_calls.refused) == (0, 1)
    run.assert_each_span_ended_once()


@for_drivers("tools")
def test_a_failing_tool_ends_once_as_an_error(driver, ledger, observed):
    def fail():
        raise LookupError("canary-failure")

    outcome = "error"
    # Some libraries raise a tool's error, and some show it to the model.
    with Run().listening() as run, contextlib.suppress(Exception):
        driver.tell(ledger.url, lookup=lookup_that(fail))
        outcome = "ok"

    [end] = run.lookups(bus.ToolExecutionResultEvent)
    assert end.outcome == "error"
    assert [event.span for event in run.of(bus.ExceptionRaisedEvent)].count(end.span) == 1
    assert run.outcomes(bus.AgentExecutionFinishedEvent)[-1:] == ([] if "agents" in driver.lacks else [outcome])
    assert run.totals == ledger.totals
    run.assert_each_span_ended_once()


@for_drivers()
def test_a_provider_error_ends_once_as_an_error(driver, ledger, observed):
    ledger.script = lambda request: Reply("canary-refusal", status=400)
    with pytest.raises(Exception, match="canary-refusal") as unheard:
        driver.tell(ledger.url)
    with Run().listening() as run, pytest.raises(type(unheard.value), match="canary-refusal"):
        driver.tell(ledger.url)

    assert run.outcomes(bus.LlmGenerationResponseEvent) == ["error"]
    assert run.outcomes(bus.AgentExecutionFinishedEvent) == ([] if "agents" in driver.lacks else ["error"])
    assert run.totals == (1, 0, 0)
    run.assert_each_span_ended_once()


@for_drivers("streams")
def test_a_stream_left_early_ends_once_as_cancelled(driver, ledger, observed):
    ledger.script = lambda request: dataclasses.replace(driver.answer("word " * 2000), pause=0.02)
    with Run().listening() as run:
        assert len(driver.read(ledger.url, limit=2)) == 2
        # The task of an agent or a step may need a few turns of its loop to be cancelled.
        for start, end in (
            (bus.AgentExecutionStartedEvent, bus.AgentExecutionFinishedEvent),
            (bus.StepInvocationStartEvent, bus.StepInvocationResultEvent),
        ):
            wait_until(lambda s=start, e=end: driver.wait_for(asyncio.sleep(0)) or run.span_ids(s) == run.span_ids(e))

    run.assert_each_span_ended_once()
    assert run.outcomes(bus.LlmGenerationResponseEvent) == ["cancelled"]
    assert run.outcomes(bus.AgentExecutionFinishedEvent) in ([], ["cancelled"])
    assert (run.stats.llm_calls.total, run.stats.calls_missing_usage) == (1, 1)


@for_drivers()
def test_results_and_requests_are_the_same_with_the_adapter_off_on_and_undone(driver, ledger):
    def exchange():
        ledger.reset()
        with Run().listening() as run:
            ledger.script = driver.story
            results = [driver.tell(ledger.url)]
            if "streams" not in driver.lacks:
                ledger.script = lambda request: driver.answer(ANSWER)
                results.append("".join(driver.read(ledger.url)))
        return bool(run.events), results, [(request.path, driver.bytes_of(request)) for request in ledger.requests]

    was_heard, *off = exchange()
    assert not was_heard
    with bus.instrument(libraries="all"):
        assert exchange() == (True, *off)
    assert exchange() == (False, *off)


@for_drivers()
def test_no_canary_reaches_a_default_recording(driver, ledger, observed, tmp_path):
    path = tmp_path / "run.jsonl"
    with Recorder(path) as recorder, Run().listening(recorder) as run:
        driver.tell(ledger.url)
        if "streams" not in driver.lacks:
            ledger.script = lambda request: driver.answer(ANSWER)
            driver.read(ledger.url)
        ledger.script = lambda request: Reply("canary-refusal", status=400)
        with pytest.raises(Exception, match="canary-refusal"):
            driver.tell(ledger.url)

    assert "canary-" not in path.read_text()
    assert "canary-" not in repr(run.events)
    replayed = Run()
    for event in read_events(path):
        replayed.stats(event)
    assert replayed.totals == run.totals == (ledger.calls + 1, ledger.input_tokens, ledger.output_tokens)
