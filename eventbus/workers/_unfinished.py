"""Ends for the spans that a job will never end itself."""

from typing import Any

import eventbus as bus
from eventbus._records.layout import fields_of

# By a start's class, subclasses before their bases: the class of its end, and the fields that stand for no result.
_ENDS: dict[type[bus.Event], tuple[type[bus.EndSpanEvent], dict[str, Any]]] = {
    # "in_progress" lets the usage follow, should the worker turn out to be alive.
    bus.LlmGenerationRequestEvent: (
        bus.LlmGenerationResponseEvent,
        {"completion": {"message": "", "finish_reason": "in_progress"}},
    ),
    bus.ModelCallStartEvent: (bus.ModelCallEndEvent, {}),
    bus.ToolExecutionStartEvent: (bus.ToolExecutionResultEvent, {}),
    bus.ToolConfirmationRequestStartEvent: (bus.ToolConfirmationRequestEndEvent, {}),
    bus.StepInvocationStartEvent: (bus.StepInvocationResultEvent, {"step_result": {}}),
    bus.RetrievalStartEvent: (bus.RetrievalResultEvent, {"documents": []}),
    bus.ContextProviderExecutionRequestEvent: (bus.ContextProviderExecutionResultEvent, {"output": ""}),
    bus.AgentExecutionStartedEvent: (bus.AgentExecutionFinishedEvent, {}),
    bus.FlowExecutionStartedEvent: (bus.FlowExecutionFinishedEvent, {}),
    bus.ConversationExecutionStartedEvent: (bus.ConversationExecutionFinishedEvent, {}),
    bus.StartSpanEvent: (bus.EndSpanEvent, {}),
}


class WorkerLostError(ConnectionError):
    """The worker died, or can no longer be reached."""


def starts_needed_for(wanted: type[bus.Event]) -> list[type[bus.Event]]:
    """The starts that home must hear in order to make the ends of this class, should the worker die."""
    return [start for start, (end, _) in _ENDS.items() if issubclass(end, wanted) and not issubclass(start, wanted)]


def end_of(start: Any, outcome: str, error: BaseException | None, duration_ns: int) -> bus.EndSpanEvent:
    end_class, result = next(ending for cls, ending in _ENDS.items() if isinstance(start, cls))
    own = {"outcome": outcome, "exception": error, "duration_ns": duration_ns, "execution_status": outcome, **result}
    if isinstance(start, bus.ToolExecutionStartEvent):
        own["tool_result"] = bus.ToolResult(None, start.tool_request.tool_request_id)
    shared = {field.name: getattr(start, field.name) for field in fields_of(type(start))}
    del shared["event_id"], shared["timestamp"]
    given = shared | own
    return end_class(**{field.name: given[field.name] for field in fields_of(end_class) if field.name in given})
