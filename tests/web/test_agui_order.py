"""The ordering rules hold for any tree of spans, ended in any order or never."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eventbus
from eventbus.integrations.agui import agui_stream
from tests.web.agui_rules import check_order, parse

OPENERS = {
    "agent": lambda **options: eventbus.agent_span("agent", **options),
    "step": lambda **options: eventbus.step_span("step", **options),
    "llm": lambda **options: eventbus.llm_span("model", "hi", **options),
    "tool": lambda **options: eventbus.tool_span("tool", eventbus.ToolRequest("tool", {}, "same id"), **options),
}
ERRORS = {"end": None, "fail": ValueError, "cancel": eventbus.RunCancelled, "pause": eventbus.RunInterrupted}
REPLY = eventbus.Message("text", "assistant")
BY_HAND = {
    "chunk": (eventbus.ConversationMessageStreamChunkEvent, {"chunk": "text"}),
    "stream end": (eventbus.ConversationMessageStreamEndedEvent, {"message": REPLY}),
    "added": (eventbus.ConversationMessageAddedEvent, {"message": REPLY}),
    "reply": (eventbus.LlmGenerationResponseEvent, {"llm": "model", "completion": REPLY}),
    "call": (eventbus.ToolExecutionStartEvent, {"tool": "tool", "tool_request": {}}),
    "result": (eventbus.ToolExecutionResultEvent, {"tool": "tool", "tool_result": 1}),
    "step start": (eventbus.StepInvocationStartEvent, {"step": "step", "inputs": {}}),
    "step end": (eventbus.StepInvocationResultEvent, {"step": "step", "step_result": {}}),
}
ACTIONS = [*OPENERS, "agent", "agent", "chunk", *ERRORS, *BY_HAND]
PROGRAMS = st.lists(st.tuples(st.sampled_from(ACTIONS), st.integers(1, 4)), min_size=10, max_size=60)
FILTERS = [None, None, [eventbus.StartSpanEvent], [eventbus.EndSpanEvent, eventbus.ConversationMessageStreamChunkEvent]]


def body_of(program, ending, event_classes):
    async def work():
        blocks = [eventbus.span("root").start()]
        for action, back in program:
            target = blocks[-min(back, len(blocks))]
            if action in OPENERS:
                blocks.append(OPENERS[action](parent=target.span).start())
            elif action in ERRORS:
                target.end(ERRORS[action] and ERRORS[action]())
            else:
                target.record(BY_HAND[action][0], **BY_HAND[action][1])
        if ending:
            raise ending

    async def read():
        return "".join([frame async for frame in agui_stream(eventbus.stream_events(work, event_classes))])

    return asyncio.run(read())


@settings(max_examples=300)
@given(PROGRAMS, st.sampled_from(list(ERRORS.values())), st.sampled_from(FILTERS))
def test_any_run_obeys_the_rules(program, ending, event_classes):
    events = parse(body_of(program, ending, event_classes))
    assert events[-1]["type"] == ("RUN_ERROR" if ending is ValueError else "RUN_FINISHED")


def test_the_rules_catch_any_start_or_end_that_is_missing():
    program = [(action, 1) for action in ("agent", "tool", "agent", "step", "llm", "chunk")]
    events = parse(body_of(program, None, None))
    for index, event in enumerate(events):
        if not event["type"].endswith(("CONTENT", "ARGS")):
            with pytest.raises(AssertionError):
                check_order(events[:index] + events[index + 1 :])
