"""Every listener takes every event: recorded by hand with no span, or read back from a tracing dict."""

import inspect
import io

import pytest
import structlog

from eventbus import MASKED, REDACTED, UNMASKED, Event, ToolExecutionStartEvent, events, from_tracing_info, record_event
from eventbus.listeners import Budget, Printer, RunStats, Scratchpad, StructlogListener
from tests.listeners.runs import KEY, hearing

NAMES = "llm tool step retriever context_provider conversational_component conversation title operation model".split()
VALUES = dict.fromkeys([*NAMES, "limit", "reason"], "public") | {
    "attempt": 1,
    "cost": 1,
    "share": 0.8,
    "spent": 8,
    "allowed": 10,
    "should_yield": False,
    "execution_state": {},
    "exception": ValueError(KEY),
    "tool_request": {"argument": KEY},
}


class Overriding(ToolExecutionStartEvent):
    def to_tracing_info(self, mask_sensitive_information=True):
        return {"only": "this"}


def example(event_class):
    parameters = inspect.signature(event_class).parameters.values()
    return event_class(**{each.name: VALUES.get(each.name, KEY) for each in parameters if each.default is each.empty})


CLASSES = [cls for cls in vars(events).values() if isinstance(cls, type) and issubclass(cls, Event)]
# The conversation comes last: once it starts, a scratchpad gives it the events that follow.
CLASSES.sort(key=lambda cls: cls is events.ConversationExecutionStartedEvent)


@pytest.mark.parametrize("replayed_from", [None, MASKED, UNMASKED, UNMASKED.derive(max_text=3, max_values=2)])
def test_each_is_shown_once_and_leaks_nothing(replayed_from):
    examples = [example(cls) for cls in (Overriding, *CLASSES)]
    if replayed_from:
        examples = [from_tracing_info(event.to_tracing_info(masking=replayed_from)) for event in examples]
    plain, verbose, log = io.StringIO(), io.StringIO(), io.StringIO()
    logger = structlog.wrap_logger(structlog.PrintLogger(log), [structlog.processors.JSONRenderer()])
    stats, budget, pad = RunStats(prices=False), Budget(llm_calls=9), Scratchpad(verbose=True, prices=False)
    writers = Printer(plain), Printer(verbose, verbose=True), StructlogListener(logger, masking=REDACTED)
    with hearing(*writers, stats, budget, pad):
        pad.start_run("all")
        for event in examples:
            record_event(event)
    report = pad.end_run("all")
    assert len(plain.getvalue().splitlines()) == len(log.getvalue().splitlines()) == len(examples) > 35
    assert KEY not in plain.getvalue() + verbose.getvalue() + log.getvalue() + report.transcript
    for totals in (stats, budget.spent, report.stats):
        assert (totals.llm_calls.total, totals.agent_calls.total, totals.retries) == (1, 1, 1)
