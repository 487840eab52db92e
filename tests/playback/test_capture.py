import asyncio
import contextlib
import subprocess
import sys

import pytest

from eventbus import (
    REDACTED,
    UNMASKED,
    EndSpanEvent,
    LlmGenerationRequestEvent,
    StartSpanEvent,
    TextEvent,
    ToolExecutionResultEvent,
    ToolExecutionStartEvent,
    record_event,
    register_event_listeners,
    span,
)
from eventbus.testing import capture_events, fixed_clock_and_ids
from tests.listeners.runs import KEY, call_model, call_tool, record_by_hand


def broken(event):
    raise LookupError("listener bug")


def test_selecting_events():
    with capture_events() as events:
        record_by_hand()
    call_tool()
    assert len(events) == 4
    assert events.of(StartSpanEvent) == [events[0], events[2]]
    assert events.of(ToolExecutionResultEvent, ToolExecutionStartEvent) == events[2:]
    assert events.one(ToolExecutionStartEvent).tool.name == "clock"
    for event_class, count in ((TextEvent, 0), (EndSpanEvent, 2)):
        with pytest.raises(AssertionError, match=f"(?s)found {count}.*▸ tool clock"):
            events.one(event_class)
    with pytest.raises(TypeError, match="separate arguments"):
        events.of([TextEvent])


def test_order():
    with capture_events() as events:
        call_model()
        call_tool()
    events.assert_order(LlmGenerationRequestEvent, StartSpanEvent, ToolExecutionResultEvent)
    with pytest.raises(
        AssertionError, match=r"(?s)no LlmGenerationRequestEvent after ToolExecutionStartEvent.*▸ llm m"
    ):
        events.assert_order(ToolExecutionStartEvent, LlmGenerationRequestEvent)
    with pytest.raises(AssertionError):
        events.assert_order(ToolExecutionStartEvent, ToolExecutionStartEvent)


@pytest.mark.parametrize("secret", ["hunter2", 'quote"and\nnewline', "12345678"])
def test_a_secret_is_found_wherever_it_leaks(secret):
    with capture_events() as events:
        call_tool(args={"nested": [{"deep": int(secret) if secret.isdigit() else secret}]})
    events.assert_not_leaked(secret)
    with pytest.raises(AssertionError, match=r"'tool_request\.inputs' of ToolExecutionStartEvent"):
        events.assert_not_leaked(secret, masking=UNMASKED)
    with capture_events() as events, span(f"login {secret}"):
        pass
    with pytest.raises(AssertionError, match="'name' of StartSpanEvent") as caught:
        events.assert_not_leaked(secret)
    assert "▸ ** MASKED **" in str(caught.value) and secret[:5] not in str(caught.value)


def test_the_check_for_a_secret_cannot_pass_for_want_of_input():
    with capture_events() as events:
        with pytest.raises(AssertionError, match="no events"):
            events.assert_not_leaked(KEY)
        call_model(prompt=KEY)
    events.assert_not_leaked(KEY, masking=REDACTED)
    with pytest.raises(ValueError, match="non-empty"):
        events.assert_not_leaked("")


def test_an_inner_listeners_error_fails_even_if_the_application_swallows_everything():
    with (
        pytest.raises(AssertionError, match=r"(?s)listener bug.*2 failures.*▸ tool search") as caught,
        capture_events(),
        contextlib.suppress(Exception),
        register_event_listeners([broken]),
    ):
        call_tool()
    assert isinstance(caught.value.__cause__, LookupError)


def test_an_async_listeners_error_fails():
    async def later(event):
        broken(event)

    async def main():
        async with register_event_listeners([later]):
            call_tool()

    with pytest.raises(AssertionError, match="listener bug"), capture_events():
        asyncio.run(main())


def test_an_expected_error_can_be_cleared():
    with capture_events() as events, register_event_listeners([broken]):
        record_event(TextEvent(text="x"))
        assert isinstance(events.listener_errors.pop(), LookupError)


def test_the_tests_own_failure_is_kept_and_gains_the_trace():
    with pytest.raises(AssertionError, match="mine") as caught, capture_events(), register_event_listeners([broken]):
        call_tool()
        raise AssertionError("mine")
    notes = "".join(caught.value.__notes__)
    assert "▸ tool search" in notes and "listener bug" in notes


def test_a_fixed_clock_and_ids_repeat_and_are_put_back():
    def run():
        with capture_events() as events:
            call_tool()
        return [event.to_tracing_info() for event in events]

    with fixed_clock_and_ids():
        first = run()
    with fixed_clock_and_ids():
        assert run() == first
    start, end = first
    assert start["timestamp"] == 1_735_689_600 * 10**9 < end["timestamp"] and end["duration_ns"] == 1_000_000
    assert start["event_id"] != end["event_id"]
    after = run()[0]
    assert after["timestamp"] > start["timestamp"] + 10**15 and after["trace_id"] != start["trace_id"]


def test_capturing_needs_no_pytest():
    program = """
import sys
sys.modules["pytest"] = None
from eventbus import span
from eventbus.testing import *
with capture_events() as events, span("work"):
    pass
assert len(events) == 2
"""
    subprocess.run([sys.executable, "-c", program], check=True)


SUITE = """
from eventbus import register_event_listeners, span

def test_listener_fails(recorded_events):
    with register_event_listeners([lambda event: 1 / 0]), span("first"):
        pass

def test_assertion_fails(recorded_events):
    with span("second"):
        assert len(recorded_events) == 5

def test_passes(recorded_events):
    with span("third"):
        assert len(recorded_events) == 1
"""


@pytest.mark.parametrize(
    "opt_in", ['pytest_plugins = ["eventbus.testing"]', "from eventbus.testing import recorded_events"]
)
def test_the_fixture(opt_in, tmp_path):
    (tmp_path / "conftest.py").write_text(opt_in)
    (tmp_path / "test_suite.py").write_text(SUITE)
    command = [sys.executable, "-X", "utf8", "-m", "pytest", "-q", "--disable-plugin-autoload"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8").stdout
    assert output.splitlines()[-1].startswith("2 failed, 1 passed in"), output
    assert "a listener failed with ZeroDivisionError" in output and "▸ first" in output and "▸ second" in output
