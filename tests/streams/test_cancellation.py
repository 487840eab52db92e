import asyncio
import contextvars
import threading

import pytest

import eventbus as bus
from eventbus import CancellationToken, RunCancelled, register_event_listeners
from tests.support import Heard, say


def call_tool():
    with bus.tool_span("t"):
        return "ran"


def test_a_cancelled_token_refuses_every_start_and_chunk_but_no_end():
    token, heard = CancellationToken(), Heard()
    with register_event_listeners([token, heard]), bus.llm_span("m", "hi") as in_flight:
        token.cancel("enough")
        for refused in (call_tool, call_tool, lambda: in_flight.add_chunk("x")):
            with pytest.raises(RunCancelled, match="enough"):
                refused()
        say("other events pass")
    ends = [(event.outcome, event.refused) for event in heard.of(bus.EndSpanEvent)]
    assert ends == [("cancelled", True), ("cancelled", True), ("ok", False)]
    assert heard.of(bus.ExceptionRaisedEvent) == []


@pytest.mark.parametrize("wrap", [lambda token: token, lambda token: bus.Fanout([token])])
def test_a_tripped_guard_outlives_its_block_only_for_work_that_inherited_it(wrap):
    token, heard = CancellationToken(), Heard()
    with register_event_listeners([wrap(token), heard]):
        inherited = contextvars.copy_context()
        token.cancel()
    assert call_tool() == "ran"
    for work in (call_tool, bus.traced(lambda: None), lambda: bus.bind(call_tool)()):
        with pytest.raises(RunCancelled):
            inherited.run(work)
    assert (heard.events, inherited.run(bus.get_event_listeners)) == ([], [])


def test_a_guard_tripped_after_its_block_has_no_hold():
    token = CancellationToken()
    with register_event_listeners([token]):
        inherited = contextvars.copy_context()
    token.cancel()
    assert inherited.run(call_tool) == "ran"


@pytest.mark.parametrize("checks_first", [False, True])
def test_a_tripped_block_left_from_elsewhere_does_not_poison_the_code_that_opened_it(checks_first):
    token = CancellationToken()
    block = register_event_listeners([token, token])
    block.__enter__()
    token.cancel()
    contextvars.Context().run(block.__exit__, None, None, None)
    if checks_first:
        bus.check_guards()
    assert call_tool() == "ran"


def test_a_token_can_be_awaited_and_cancelled_from_a_thread():
    token = CancellationToken()

    async def main():
        threading.Timer(0.01, token.cancel).start()
        await asyncio.gather(token.wait(), token)
        await token

    asyncio.run(main())
    assert token.cancelled


def test_what_bound_work_left_behind_is_refused_too():
    token = CancellationToken()
    with register_event_listeners([token]):
        left_behind = bus.bind(contextvars.copy_context)()
        token.cancel()
    with pytest.raises(RunCancelled):
        left_behind.run(call_tool)


@pytest.mark.parametrize("cancelled", [0, 1])
def test_a_child_of_an_explicit_parent_meets_the_guards_of_both_places(cancelled):
    tokens = CancellationToken(), CancellationToken()

    def elsewhere(parent):
        with register_event_listeners([tokens[1]]), pytest.raises(RunCancelled):
            bus.tool_span("t", parent=parent).start()

    with register_event_listeners([tokens[0]]), bus.span("parent") as parent:
        tokens[cancelled].cancel()
        bus.detach(elsewhere)(parent.span)


def test_refusing_a_listeners_own_span_does_not_fail_the_call_that_has_just_ended(failures):
    token = CancellationToken()
    listener = bus.GenericEventListener(bus.StepInvocationResultEvent, lambda event: call_tool())
    with register_event_listeners([token, listener]), bus.step_span("in flight"):
        token.cancel()
    assert [type(error) for error in failures] == [RunCancelled]


def test_a_span_can_ask_the_guards_without_recording_even_after_their_block():
    token, heard = CancellationToken(), Heard()
    with register_event_listeners([token, heard]):
        block = bus.llm_span("m", "hi").start()
        block.check_guards()
        token.cancel()
        with pytest.raises(RunCancelled):
            bus.check_guards()
    bus.check_guards()
    with pytest.raises(RunCancelled):
        block.check_guards()
    assert [getattr(event, "outcome", None) for event in heard.events] == [None, "cancelled"]
