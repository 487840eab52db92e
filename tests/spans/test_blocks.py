import asyncio
import contextvars
import gc
import threading
import weakref

import pytest

import eventbus as bus
from eventbus import EndSpanEvent, ExceptionRaisedEvent, RunStopped, register_event_listeners, span
from tests.support import Heard, say


@pytest.fixture
def heard():
    listener = Heard()
    with register_event_listeners([listener], raise_errors=True):
        yield listener


PAIRS = [
    (lambda: span("x"), "StartSpan", "EndSpan", lambda end: end.name, "x"),
    (
        lambda: bus.llm_span("m", "hi"),
        "LlmGenerationRequest",
        "LlmGenerationResponse",
        lambda end: str(end.completion),
        "r",
    ),
    (
        lambda: bus.tool_span("t", {}),
        "ToolExecutionStart",
        "ToolExecutionResult",
        lambda end: end.tool_result.content,
        "r",
    ),
    (
        lambda: bus.step_span("s", {}),
        "StepInvocationStart",
        "StepInvocationResult",
        lambda end: end.step_result.outputs,
        "r",
    ),
    (lambda: bus.agent_span("a"), "AgentExecutionStarted", "AgentExecutionFinished", lambda end: end.output, "r"),
    (lambda: bus.flow_span("f"), "FlowExecutionStarted", "FlowExecutionFinished", lambda end: end.output, "r"),
    (lambda: bus.retrieval_span("r", "q"), "RetrievalStart", "RetrievalResult", lambda end: end.documents, "r"),
    (
        lambda: bus.conversation_span("c"),
        "ConversationExecutionStarted",
        "ConversationExecutionFinished",
        lambda end: end.span.conversation_id,
        "c",
    ),
    (
        lambda: bus.context_provider_span("p"),
        "ContextProviderExecutionRequest",
        "ContextProviderExecutionResult",
        lambda end: end.output,
        "r",
    ),
    (
        lambda: bus.tool_confirmation_span("t"),
        "ToolConfirmationRequestStart",
        "ToolConfirmationRequestEnd",
        lambda end: end.tool_request.rejection_reason,
        "r",
    ),
]


@pytest.mark.parametrize(("make", "start", "end", "read", "expected"), PAIRS, ids=[pair[1] for pair in PAIRS])
def test_one_start_and_one_end_of_the_pairs_own_class(heard, make, start, end, read, expected):
    with make() as block:
        block.set_result("r")
    with pytest.raises(KeyError), make():
        raise KeyError
    names = [type(event).__name__.removesuffix("Event") for event in heard.events]
    assert names == [start, end, start, "ExceptionRaised", end]
    succeeded, failed = heard.of(EndSpanEvent)
    assert (succeeded.outcome, succeeded.span, read(succeeded)) == ("ok", block.span, expected)
    assert (failed.outcome, type(failed.exception)) == ("error", KeyError)
    assert succeeded.duration_ns > 0


def test_children_inherit_tags_metadata_conversation_and_agent_path():
    with (
        bus.conversation_span("c1", tags=["a"], metadata={"user": 1, "tier": "free"}) as root,
        bus.agent_span("boss"),
        bus.agent_span("helper", tags=["b", "a"]) as helper,
        span("leaf", metadata={"tier": "paid"}) as leaf,
    ):
        pass
    record = leaf.span
    assert (record.tags, record.metadata) == (("a", "b"), {"user": 1, "tier": "paid"})
    assert (record.conversation_id, record.agent_path) == ("c1", ("boss", "helper"))
    assert (record.trace_id, record.parent_span_id) == (root.span.trace_id, helper.span.span_id)
    assert (len(bytes.fromhex(record.trace_id)), len(bytes.fromhex(record.span_id))) == (16, 8)
    with pytest.raises(TypeError, match="read-only"):
        record.metadata["user"] = 2


def test_an_ended_span_is_current_nowhere():
    with span("outer") as outer:
        with span("inner"):
            copied = contextvars.copy_context()
        assert copied.run(bus.get_current_span) is outer.span
    assert copied.run(lambda: bus.TextEvent(text="").span) is None


class Pause(Exception):  # noqa: N818
    pass


bus.RunInterrupted.register(Pause)


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (asyncio.CancelledError(), "cancelled"),
        (KeyboardInterrupt(), "cancelled"),
        (GeneratorExit(), "cancelled"),
        (RunStopped(), "cancelled"),
        (BaseExceptionGroup("", [RunStopped(), ExceptionGroup("", [RunStopped()]), KeyboardInterrupt()]), "cancelled"),
        (ExceptionGroup("", [RunStopped(), ValueError()]), "error"),
        (bus.RunInterrupted(), "interrupted"),
        (Pause(), "interrupted"),
    ],
)
def test_outcomes(heard, error, outcome):
    with pytest.raises(type(error)), span("x"):
        raise error
    assert heard.events[-1].outcome == outcome
    assert len(heard.of(ExceptionRaisedEvent)) == (outcome == "error")


def test_a_cancelled_tool_ends_with_what_had_arrived(heard):
    async def tool():
        with bus.tool_span("slow") as block, bus.llm_span("m", "hi") as llm:
            block.add_chunk("part")
            llm.add_chunk("Hel")
            llm.add_chunk("lo")
            await asyncio.Event().wait()

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(tool(), 0.01))
    llm_end, tool_end = heard.of(EndSpanEvent)
    assert (llm_end.outcome, str(llm_end.completion)) == ("cancelled", "Hello")
    assert (tool_end.outcome, tool_end.tool_result.content) == ("cancelled", ["part"])


def test_a_span_finalized_in_another_request_ends_in_its_own():
    own, other = Heard(), Heard()

    def stream():
        with bus.llm_span("m", "hi"):
            yield

    def start_request():
        block = register_event_listeners([own, bus.GenericEventListener(EndSpanEvent, lambda event: say("effect"))])
        block.__enter__()
        next(generator := stream())
        return block, generator

    block, generator = contextvars.Context().run(start_request)
    with register_event_listeners([other]):
        del generator
    block.__exit__(None, None, None)
    assert [event.outcome for event in own.of(EndSpanEvent)] == ["cancelled"]
    assert (own.texts, other.events) == (["effect"], [])


def test_a_block_that_missed_the_start_does_not_hear_the_end():
    late = Heard()
    block = span("x").start()
    with register_event_listeners([late]):
        block.end(ValueError())
    assert late.events == []


@pytest.mark.parametrize("grouped", [False, True])
def test_one_exception_crossing_three_tasks_is_reported_once(heard, grouped):
    async def level(depth):
        with span(f"level {depth}"):
            if depth == 3:
                raise ValueError
            if grouped:
                async with asyncio.TaskGroup() as group:
                    group.create_task(level(depth + 1))
            await asyncio.create_task(level(depth + 1))

    with pytest.raises(ExceptionGroup if grouped else ValueError):
        asyncio.run(level(0))
    assert [event.span.name for event in heard.of(ExceptionRaisedEvent)] == ["level 3"]
    assert [event.outcome for event in heard.of(EndSpanEvent)] == ["error"] * 4


def test_only_a_later_span_reports_the_same_object_again(heard):
    error = ValueError()
    for name in ("first", "second"):
        with pytest.raises(ValueError), span("outer"), span(name):
            raise error
    assert [event.span.name for event in heard.of(ExceptionRaisedEvent)] == ["first", "second"]


@pytest.mark.parametrize("recorded", [True, False])
def test_recording_an_exception_by_hand_marks_it_and_merely_building_the_event_does_not(heard, recorded):
    with pytest.raises(ValueError), span("x"):
        event = ExceptionRaisedEvent(exception=ValueError())
        if recorded:
            bus.record_event(event)
        raise event.exception
    assert len(heard.of(ExceptionRaisedEvent)) == 1


def test_the_mark_does_not_keep_an_exception_alive():
    class WatchedError(Exception):
        pass

    with register_event_listeners([lambda event: None]):
        try:
            with span("x"):
                raise WatchedError
        except WatchedError as error:
            alive = weakref.ref(error)
        gc.collect()
        assert alive() is None


@pytest.mark.parametrize("listener_error", [OSError, RunStopped])
def test_no_listener_error_replaces_the_applications_own(failures, listener_error):
    def broken(event):
        if not isinstance(event, bus.StartSpanEvent):
            raise listener_error

    with register_event_listeners([broken], raise_errors=True), pytest.raises(KeyError), span("x"):
        raise KeyError
    assert [type(error) for error in failures] == [listener_error] * 2


def test_a_span_by_hand_from_other_threads_with_an_explicit_parent(heard):
    with span("parent") as parent:
        child = contextvars.Context().run(bus.tool_span("t", parent=parent.span).start)
        assert bus.get_current_span() is parent.span
        enders = [threading.Thread(target=child.end) for _ in range(8)]
        for thread in enders:
            thread.start()
        for thread in enders:
            thread.join()
    (end,) = heard.of(bus.ToolExecutionResultEvent)
    assert end.span.parent_span_id == parent.span.span_id
    assert end.tool_result.tool_request_id == heard.events[1].tool_request.tool_request_id


def test_events_recorded_by_hand_open_and_close_no_span(heard):
    with span("around") as around:
        bus.record_event(bus.ToolExecutionStartEvent(tool="t", tool_request={}))
        bus.record_event(bus.ToolExecutionResultEvent(tool="t", tool_result="r"))
        assert bus.get_current_span() is around.span
    assert [event.owns_span for event in heard.events] == [True, False, False, True]
    assert (heard.events[2].outcome, heard.events[2].duration_ns) == ("ok", None)


def test_a_traceparent_is_given_and_continued():
    with span("here") as here:
        pass
    with span("elsewhere"), span("there", traceparent=here.span.traceparent) as there:
        pass
    assert (there.span.trace_id, there.span.parent_span_id) == (here.span.trace_id, here.span.span_id)


TRACE, PARENT = "a" * 32, "b" * 16


@pytest.mark.parametrize(
    ("header", "flags"),
    [
        (f"00-{TRACE}-{PARENT}-03", "03"),
        (f"00-{TRACE}-{PARENT}-02", "02"),
        (f"01-{TRACE}-{PARENT}-01-future", "01"),
        (f"00-{TRACE}-{PARENT}-01-extra", None),
        (f"ff-{TRACE}-{PARENT}-01", None),
        (f"00-{'0' * 32}-{PARENT}-01", None),
        (f"00-{TRACE}-{'0' * 16}-01", None),
        (f"00-{TRACE.upper()}-{PARENT}-01", None),
        (f"00-{TRACE}-{PARENT}-01\n", None),
        ("", None),
    ],
)
def test_traceparent_follows_the_standard(header, flags):
    record = span("x", traceparent=header).start().span
    assert record.parent_span_id == (flags and PARENT)
    assert record.traceparent[-2:] == (flags or "01")


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: span("x", tag="a"), "not 'tag'"),
        (lambda: span("x", tags=[1]), "strings for tags"),
        (lambda: span("x", metadata=[1]), "mapping for metadata"),
        (lambda: span("x", parent="id"), "a Span for parent"),
        (lambda: bus.tool_span("t", 5), "ToolRequest.args"),
        (lambda: bus.llm_span("m", "").set_result({"message": "", "token_usage": {"total": 1}}), "no field"),
        (lambda: span("x").end(), "has not started"),
        (lambda: span("x").start().start(), "already started"),
        (lambda: span("x").set_outcome("fine"), "must be one of"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        misuse()


def test_a_bridge_names_the_trace_that_a_root_span_continues(failures):
    class Bridge(Heard):
        def outer_traceparent(self):
            return f"00-{TRACE}-{PARENT}-01"

    class BrokenBridge(Heard):
        def outer_traceparent(self):
            raise OSError

    with register_event_listeners([bus.Fanout([Bridge()]), BrokenBridge()]), span("a") as root, span("b") as child:
        pass
    assert (root.span.trace_id, root.span.parent_span_id) == (TRACE, PARENT)
    assert (child.span.parent_span_id, len(failures)) == (root.span.span_id, 1)
