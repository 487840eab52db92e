"""Tracing dicts as names and attributes of the GenAI conventions, version 1.41.1.

The names are spelled out here because the SDK's constants for them are private.
"""

import json
from typing import Any, NamedTuple

from opentelemetry.trace import SpanKind

import eventbus
from eventbus import MASK, Event
from eventbus._text.masked import unless_masked
from eventbus.integrations._otel.messages import completion_attributes, prompt_attributes

Attributes = dict[str, Any]

OPERATION = "gen_ai.operation.name"
PROVIDER = "gen_ai.provider.name"
UNKNOWN_PROVIDER = "unknown"


class _Operation(NamedTuple):
    name: str
    classes: tuple[type[Event], type[Event]]
    kind: SpanKind
    # From tracing key to attribute. The first also completes the span's name.
    keys: dict[str, str]


_OPERATIONS = (
    _Operation(
        "chat",
        (eventbus.LlmGenerationRequestEvent, eventbus.LlmGenerationResponseEvent),
        SpanKind.CLIENT,
        {
            "llm.model_id": "gen_ai.request.model",
            "llm.provider": PROVIDER,
            "completion.model_id": "gen_ai.response.model",
            "completion.response_id": "gen_ai.response.id",
            "completion.token_usage.input_tokens": "gen_ai.usage.input_tokens",
            "completion.token_usage.output_tokens": "gen_ai.usage.output_tokens",
            "completion.token_usage.cached_tokens": "gen_ai.usage.cache_read.input_tokens",
            "completion.token_usage.cache_write_tokens": "gen_ai.usage.cache_creation.input_tokens",
            "completion.token_usage.reasoning_tokens": "gen_ai.usage.reasoning.output_tokens",
        },
    ),
    _Operation(
        "execute_tool",
        (eventbus.ToolExecutionStartEvent, eventbus.ToolExecutionResultEvent),
        SpanKind.INTERNAL,
        {
            "tool.name": "gen_ai.tool.name",
            "tool.description": "gen_ai.tool.description",
            "tool_request.id": "gen_ai.tool.call.id",
            "tool_request.inputs": "gen_ai.tool.call.arguments",
            "tool_result.tool_request_id": "gen_ai.tool.call.id",
            "tool_result.output": "gen_ai.tool.call.result",
        },
    ),
    _Operation(
        "invoke_agent",
        (eventbus.AgentExecutionStartedEvent, eventbus.AgentExecutionFinishedEvent),
        SpanKind.INTERNAL,
        {"conversational_component.name": "gen_ai.agent.name", "conversational_component.id": "gen_ai.agent.id"},
    ),
    _Operation(
        "invoke_workflow",
        (eventbus.FlowExecutionStartedEvent, eventbus.FlowExecutionFinishedEvent),
        SpanKind.INTERNAL,
        {"conversational_component.name": "gen_ai.workflow.name"},
    ),
    _Operation(
        "retrieval",
        (eventbus.RetrievalStartEvent, eventbus.RetrievalResultEvent),
        SpanKind.CLIENT,
        {"retriever.name": "gen_ai.data_source.id", "query": "gen_ai.retrieval.query.text"},
    ),
)

# What an OpenTelemetry span already says in its own way.
_ENVELOPE = frozenset(
    "event_type catalogue_class event_id name timestamp trace_id span_id parent_span_id span.name owns_span "
    "duration_ns prompt.is_chat".split()
)
_SPAN_KEYS = ("span.", "tags", "metadata.")
_SUBJECT_KEYS = ("step.name", "context_provider.name", "conversation.name", "tool.name", "name")


class Description(NamedTuple):
    name: str
    kind: SpanKind
    attributes: Attributes


def describe_span(event: Event, info: dict[str, Any]) -> Description:
    """What a start or an end event says about its span."""
    # The exception's details go on the span event of the one span that raised it.
    rest = {key: value for key, value in info.items() if not key.startswith("exception.")}
    attributes: Attributes = {"gen_ai.conversation.id": rest.pop("span.conversation_id", None)}
    if getattr(event, "outcome", None) == "error":
        attributes["error.type"] = unless_masked(info.get("exception.type")) or "_OTHER"
    if not rest.get("refused"):
        rest.pop("refused", None)
    operation = next((each for each in _OPERATIONS if isinstance(event, each.classes)), None)
    if operation is None:
        own_name = info.get("span.name") if info.get("owns_span") else None
        name = own_name or next((info[key] for key in _SUBJECT_KEYS if info.get(key)), "span")
        return Description(str(name), SpanKind.INTERNAL, _encode(attributes | _prefixed(rest)))
    attributes[OPERATION] = operation.name
    attributes |= {attribute: rest.pop(key) for key, attribute in operation.keys.items() if key in rest}
    if operation.name == "chat":
        attributes |= _model_call(rest, attributes.get(PROVIDER))
    subject = unless_masked(info.get(next(iter(operation.keys)))) or ""
    return Description(f"{operation.name} {subject}".strip(), operation.kind, _encode(attributes | _prefixed(rest)))


def _model_call(rest: dict[str, Any], provider: object) -> Attributes:
    reason = unless_masked(rest.pop("completion.finish_reason", None))
    return {
        PROVIDER: unless_masked(provider) or UNKNOWN_PROVIDER,
        "gen_ai.response.finish_reasons": reason and [reason],
        **prompt_attributes(rest.pop("prompt", None)),
        **completion_attributes(rest.pop("completion", None), rest.get("outcome")),
    }


def describe_event(event: Event, info: dict[str, Any], *, inside_its_span: bool) -> Description:
    """Any other event. Inside its span, it need not repeat the span's tags and metadata."""
    name = str(info.get("name"))
    rest = {key: value for key, value in info.items() if not (inside_its_span and key.startswith(_SPAN_KEYS))}
    attributes: Attributes = {}
    if isinstance(event, eventbus.ExceptionRaisedEvent):
        name, frames = "exception", rest.pop("exception.frames", None)
        attributes = {key: rest.pop(key, None) for key in ("exception.type", "exception.message")}
        attributes["exception.stacktrace"] = unless_masked(rest.pop("exception.traceback", None)) or _stack(frames)
    return Description(name, SpanKind.INTERNAL, _encode(attributes | _prefixed(rest)))


def _stack(frames: object) -> str | None:
    """Files, lines and functions are clear even where the exception's text is masked."""
    known = [frame for frame in frames if isinstance(frame, dict)] if isinstance(frames, list) else []
    lines = [f'  File "{frame.get("file")}", line {frame.get("line")}, in {frame.get("function")}' for frame in known]
    return "\n".join(lines) or None


def _prefixed(info: dict[str, Any]) -> Attributes:
    return {f"eventbus.{key}": value for key, value in info.items() if key not in _ENVELOPE}


def _encode(attributes: Attributes) -> Attributes:
    """Leave out what is masked or absent. Not every back end takes nested values, so those become JSON."""
    return {key: _encode_value(value) for key, value in attributes.items() if value not in (None, MASK, [])}


def _encode_value(value: Any) -> Any:
    if isinstance(value, str | float) or (isinstance(value, int) and value.bit_length() < 64):
        return value
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return value
    return json.dumps(value, ensure_ascii=False)
