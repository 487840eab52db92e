"""Small runs that the listeners' tests share."""

import gc
import tracemalloc
from itertools import pairwise
from unittest import mock

from eventbus import (
    LlmCompletion,
    LlmGenerationRequestEvent,
    LlmGenerationResponseEvent,
    TokenUsage,
    ToolExecutionResultEvent,
    ToolExecutionStartEvent,
    agent_span,
    llm_span,
    record_event,
    register_event_listeners,
    tool_span,
)
from eventbus._records.masking.policy import is_plain

KEY = "sk-" + "a" * 48
USAGE = TokenUsage(100, 10)


def hearing(*listeners):
    return register_event_listeners(listeners, raise_errors=True)


def call_model(model="m", usage=USAGE, prompt="hi", reply="hello", **fields):
    with llm_span(model, prompt) as call:
        call.set_result(LlmCompletion(reply, usage, **fields))


def call_tool(name="search", args=None, result="found"):
    with tool_span(name, args) as call:
        call.set_result(result)


def record_by_hand():
    record_event(LlmGenerationRequestEvent(llm="m", prompt="hi"))
    record_event(LlmGenerationResponseEvent(llm="m", completion=LlmCompletion("hello", USAGE)))
    record_event(ToolExecutionStartEvent(tool="clock", tool_request={"zone": "UTC"}))
    record_event(ToolExecutionResultEvent(tool="clock", tool_result="noon"))


def one_turn(number):
    with agent_span("agent"):
        with llm_span("m", f"question {number}") as call:
            call.add_chunk("x")
        record_event(LlmGenerationRequestEvent(llm="m", prompt="never answered"))
        call_tool()


def bytes_kept(listener, work, *, warm_up=100, times=1000):
    """How much more memory is in use after `work` has run that many more times.

    It goes by the half that grew less. A leak shows in both, and a table of the interpreter's that doubles in only one.
    """
    # The block's table of conversations must be full before the warm-up ends.
    with mock.patch("eventbus._spans.conversation._OPEN_TURNS", 5), hearing(listener):
        tracemalloc.start()
        try:
            sizes = []
            for start, stop in pairwise([0, warm_up, warm_up + times // 2, warm_up + times]):
                for number in range(start, stop):
                    work(number)
                is_plain.cache_clear()  # of the latest names, which takes long to fill
                gc.collect()
                sizes.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
    return 2 * min(after - before for before, after in pairwise(sizes))
