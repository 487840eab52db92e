"""Runs to record, and ways to record them."""

from contextlib import contextmanager, suppress
from pathlib import Path

from eventbus import (
    MASKED,
    LlmCompletion,
    LlmModel,
    RetryEvent,
    RunStopped,
    TokenUsage,
    agent_span,
    llm_span,
    record_event,
    register_event_listeners,
    span,
    tool_span,
)
from eventbus.listeners import Budget
from eventbus.recording import Recorder

VERSION_1 = Path(__file__).with_name("version-1.jsonl")
SECRET = "the launch code"


@contextmanager
def recording(path, masking=MASKED, **options):
    with Recorder(path, masking, **options) as recorder, register_event_listeners([recorder], raise_errors=True):
        yield recorder


def ask(model="gpt-4o", usage=(1000, 100)):
    with llm_span(LlmModel(model, "openai"), [{"role": "user", "content": f"what is {SECRET}?"}]) as call:
        call.add_chunk("no")
        call.set_result(LlmCompletion("no idea", usage and TokenUsage(*usage)))


def good_run(name="helper"):
    """Seven events. Returns the trace id."""
    with agent_span(name) as run:
        ask()
        with tool_span("search", {"query": SECRET}) as tool:
            tool.set_result("nothing")
    return run.span.trace_id


def failing_run(name="booker"):
    """Survives an error in `lookup`, then dies of one in `charge`. Returns the trace id."""
    with suppress(TimeoutError), agent_span(name) as run:
        with suppress(KeyError), tool_span("lookup"):
            raise KeyError(SECRET)
        record_event(RetryEvent(attempt=1, wait_seconds=0.5))
        ask()
        with agent_span("payments"), tool_span("charge"):
            raise TimeoutError("the bank is silent")
    return run.span.trace_id


def stopped_run(*tags):
    """A budget refuses the second call, and the refusal is caught inside the outermost span. Returns the trace id."""
    with span("request", tags=tags) as run, register_event_listeners([Budget(llm_calls=1)]), suppress(RunStopped):
        ask()
        ask()
    return run.span.trace_id


def traceparent_of(trace_id):
    return f"00-{trace_id}-{'1' * 16}-01"
