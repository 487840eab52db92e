"""Tracing dicts as names and attributes of the GenAI conventions, version 1.41.1.

The names are spelled out here because the SDK's constants for them are private.
"""

import contextlib
import functools
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from opentelemetry.trace import SpanKind

import eventbus
from eventbus import MASK, MASKED, Event, MaskingPolicy
from eventbus._core.flat import keys_of_span, own_fields
from eventbus._formats.values import listed
from eventbus._records.flatten import AS_GROUP, AS_PUBLIC, EXCEPTION_PARTS, Column, Writer, columns_of, fill
from eventbus._text import unless_masked

Attributes = dict[str, Any]

OPERATION = "gen_ai.operation.name"
PROVIDER = "gen_ai.provider.name"
MODEL = "gen_ai.request.model"
TOOL = "gen_ai.tool.name"
USAGE = "gen_ai.usage."
STREAM = "gen_ai.request.stream"
UNKNOWN_PROVIDER = "unknown"

COUNTS = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cached_tokens": "cache_read.input_tokens",
    "cache_write_tokens": "cache_creation.input_tokens",
    "reasoning_tokens": "reasoning.output_tokens",
}


def _paid_keys(model: str, bill: str) -> dict[str, str]:
    """The two pairs of paid calls have the same keys, under different prefixes."""
    return {
        f"{model}model_id": MODEL,
        f"{model}provider": PROVIDER,
        f"{bill}model_id": "gen_ai.response.model",
        f"{bill}response_id": "gen_ai.response.id",
        f"{bill}service_tier": "eventbus.service_tier",
        f"{bill}reported_cost": "eventbus.reported_cost",
        **{f"{bill}token_usage.{ours}": USAGE + theirs for ours, theirs in COUNTS.items()},
    }


# The events of each operation. Those of "model_call" name their own.
_CLASSES: dict[str, tuple[type[Event], ...]] = {
    "chat": (eventbus.LlmGenerationRequestEvent, eventbus.LlmGenerationResponseEvent),
    "model_call": (eventbus.ModelCallStartEvent, eventbus.ModelCallEndEvent),
    "retrieval": (eventbus.RetrievalStartEvent, eventbus.RetrievalResultEvent),
    "execute_tool": (eventbus.ToolExecutionStartEvent, eventbus.ToolExecutionResultEvent),
    "invoke_agent": (eventbus.AgentExecutionStartedEvent, eventbus.AgentExecutionFinishedEvent),
    "invoke_workflow": (eventbus.FlowExecutionStartedEvent, eventbus.FlowExecutionFinishedEvent),
}
PAID = (*_CLASSES["chat"], *_CLASSES["model_call"])
# For each operation, from tracing key to attribute. The first also completes the span's name.
_KEYS = {
    "chat": _paid_keys("llm.", "completion."),
    "model_call": _paid_keys("model.", "") | {"operation": OPERATION},
    "retrieval": {"retriever.name": "gen_ai.data_source.id", "query": "gen_ai.retrieval.query.text"},
    "execute_tool": {
        "tool.name": TOOL,
        "tool.description": "gen_ai.tool.description",
        "tool_request.id": "gen_ai.tool.call.id",
        "tool_request.inputs": "gen_ai.tool.call.arguments",
        "tool_result.tool_request_id": "gen_ai.tool.call.id",
        "tool_result.output": "gen_ai.tool.call.result",
    },
    "invoke_agent": {f"conversational_component.{key}": f"gen_ai.agent.{key}" for key in ("name", "id")},
    "invoke_workflow": {"conversational_component.name": "gen_ai.workflow.name"},
}

# What an OpenTelemetry span already says in its own way, and the sizes that only `eventbus explain` reads.
_ENVELOPE = frozenset(
    "event_type catalogue_class event_id name timestamp trace_id span_id parent_span_id span.name owns_span "
    "duration_ns prompt.is_chat recorded_cost recorded_cost_is_partial kept_messages new_parts tools_size".split()
)
# What `describe_span` reads for itself.
_FLAGS = ("refused", "already_spent")
_REASONS = ("completion.finish_reason", "completion.alternative_finish_reasons")
_OUTPUT_TYPES = {"image": "image", "speech": "speech"}
_EVALUATION_KEYS = {"score": "gen_ai.evaluation.score.value", "comment": "gen_ai.evaluation.explanation"}
_REPLY_KEYS = frozenset({"prompt", "completion", "completion.token_usage.details", "token_usage.details", *_REASONS})
_ABSENT: tuple[object, ...] = (None, MASK, [])
_SPAN_KEYS = ("span.", "tags", "metadata.")
_SUBJECT_KEYS = ("step.name", "context_provider.name", "conversation.name", "tool.name", "name")
_SETTINGS = {
    **{name: name for name in "max_tokens temperature top_p top_k frequency_penalty presence_penalty seed".split()},
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
}
# The providers' words, in lower case, for each of the conventions' finish reasons. Any other word passes as it is.
_FINISH_WORDS = {
    "stop": "complete completed end_turn eos eos_token finish stop_criteria_met stop_sequence",
    "length": "continuation error_limit max_output_tokens max_tokens model_context_window_exceeded model_length",
    "content_filter": """blocklist content_filtered error_toxic escalation guardrail_intervened image_prohibited_content
        image_recitation image_safety jailbreak language model_armor prohibited_content pup_limited_disabled recitation
        refusal safety spii""",
    "tool_call": "function_call tool_calls tool_use",
    "error": """failed insufficient_system_resource malformed_function_call malformed_model_output malformed_response
        malformed_tool_use missing_thought_signature no_image schema_enforcement_failed timeout too_many_tool_calls
        unexpected_tool_call""",
}
_FINISH_REASONS = {word: reason for reason, words in _FINISH_WORDS.items() for word in words.split()}


class SpanData(NamedTuple):
    name: str
    kind: SpanKind
    attributes: Attributes


class _Plan(NamedTuple):
    operation: str | None
    kind: SpanKind
    #: The attribute that completes the span's name.
    subject: str
    skipped: frozenset[str]
    renamed: dict[str, str]
    #: For the class of an operation itself, those of its fields that `MASKED` does not hide and a span needs.
    clear_columns: tuple[Column, ...] | None


@functools.lru_cache(maxsize=1024)
def _plan_for(event_class: type) -> _Plan:
    operation = next((name for name, classes in _CLASSES.items() if issubclass(event_class, classes)), None)
    kind = SpanKind.CLIENT if operation in ("chat", "model_call", "retrieval") else SpanKind.INTERNAL
    keys = _KEYS[operation] if operation else {}
    # The exception's details go on the span event of the one span that raised it.
    skipped = {*_ENVELOPE, *_FLAGS, *(f"exception.{part}" for part in EXCEPTION_PARTS)}
    skipped |= {"tool_request.name"} if operation == "execute_tool" else set()
    skipped |= _REPLY_KEYS if issubclass(event_class, PAID) else set()
    renamed = keys | {"span.conversation_id": "gen_ai.conversation.id"}
    columns = None
    if operation and event_class in _CLASSES[operation]:
        columns = _clear(columns_of(event_class, own_fields(event_class)))
    return _Plan(operation, kind, next(iter(keys.values()), ""), frozenset(skipped), renamed, columns)


def _clear(columns: tuple[Column, ...]) -> tuple[Column, ...]:
    return tuple(
        (key, read, kind, True, parts and _clear(parts))
        for key, read, kind, _, parts in columns
        if kind in (AS_PUBLIC, AS_GROUP) and key not in _ENVELOPE
    )


def _info(event: Event, masking: MaskingPolicy, clear_columns: tuple[Column, ...] | None) -> dict[str, Any]:
    """The event's tracing dict. Under the default policy it is usually only the few keys that will be exported."""
    if clear_columns and masking is MASKED and (span := event.span) and "_recorded" not in event.__dict__:
        keys, are_plain = span._keys or keys_of_span(span)
        if are_plain:
            info: dict[str, Any] = {key: [*keys[key]] for key in ("span.agent_path", "tags") if key in keys}
            info["span.conversation_id"] = span.conversation_id or None
            fill(info, clear_columns, event, Writer(MASKED))
            return info
    return event.to_tracing_info(masking=masking)


def describe_span(event: Event, masking: MaskingPolicy) -> SpanData:
    """What a start or an end event says about its span."""
    event_class: type = type(event)
    operation, kind, subject, skipped, renamed, clear_columns = _plan_for(event_class)
    info = _info(event, masking, clear_columns)
    attributes = _encode(info, skipped, renamed)
    for flag in _FLAGS:
        if info.get(flag) is True:
            attributes[f"eventbus.{flag}"] = True
    if getattr(event, "outcome", None) == "error":
        attributes["error.type"] = unless_masked(info.get("exception.type")) or "_OTHER"
    if operation is None:
        own_name = info.get("span.name") if info.get("owns_span") else None
        name = own_name or next((info[key] for key in _SUBJECT_KEYS if info.get(key)), "span")
        return SpanData(str(name), kind, attributes)
    name = attributes.setdefault(OPERATION, operation)
    if operation == "chat":
        _add_bill(attributes, info)
        _add_chat(attributes, event, info)
    elif operation == "model_call":
        _add_bill(attributes, info)
        _add_output_shape(attributes, event)
    return SpanData(f"{name} {attributes.get(subject, '')}".strip(), kind, attributes)


def _add_bill(attributes: Attributes, info: dict[str, Any]) -> None:
    attributes.setdefault(PROVIDER, UNKNOWN_PROVIDER)
    _as_number(attributes, "eventbus.reported_cost")
    if isinstance(details := info.get("completion.token_usage.details") or info.get("token_usage.details"), dict):
        attributes |= _encode({f"usage.{name}": count for name, count in details.items()})
    if attributes[OPERATION] == "embeddings" and attributes.get(USAGE + "output_tokens") == 0:
        del attributes[USAGE + "output_tokens"]  # the conventions give an embedding only input


def _add_output_shape(attributes: Attributes, event: Event) -> None:
    if output_type := _OUTPUT_TYPES.get(attributes[OPERATION]):
        attributes["gen_ai.output.type"] = output_type
    # The size of a vector is no content, so it is read past the policy.
    size = getattr(event, "output", None) if attributes[OPERATION] == "embeddings" else None
    if isinstance(size, Mapping) and type(size.get("dimensions")) is int:
        attributes["gen_ai.embeddings.dimension.count"] = size["dimensions"]


def _add_chat(attributes: Attributes, event: Event, info: dict[str, Any]) -> None:
    if reason := unless_masked(info.get(_REASONS[0])):
        attributes["gen_ai.response.finish_reasons"] = [reason, *(unless_masked(info.get(_REASONS[1])) or ())]
    if isinstance(event, eventbus.LlmGenerationRequestEvent):
        # These settings are no content, so they are read past the policy.
        config = getattr(event.prompt, "generation_config", None)
        if config and not eventbus.is_masked(config):
            attributes |= _shape_attributes(config)
    if isinstance(prompt := info.get("prompt"), dict):
        attributes |= _encode(_prompt_attributes(prompt), prefix="")
    if isinstance(completion := info.get("completion"), dict):
        attributes |= _encode(_completion_attributes(completion, info.get("outcome")), prefix="")


def describe_charge(info: dict[str, Any]) -> SpanData:
    attributes = _encode(info)
    _as_number(attributes, "eventbus.cost")
    return SpanData(f"charge {unless_masked(info.get('name')) or ''}".strip(), SpanKind.INTERNAL, attributes)


def describe_event(event: Event, info: dict[str, Any], *, inside_its_span: bool) -> SpanData:
    """Any other event. Inside its span, it need not repeat the span's tags and metadata."""
    name = str(info.get("name"))
    rest = {key: value for key, value in info.items() if not (inside_its_span and key.startswith(_SPAN_KEYS))}
    attributes: Attributes = {}
    if isinstance(event, eventbus.ExceptionRaisedEvent):
        name, frames = "exception", rest.pop("exception.frames", None)
        attributes = {key: rest.pop(key, None) for key in ("exception.type", "exception.message")}
        attributes["exception.stacktrace"] = unless_masked(rest.pop("exception.traceback", None)) or _stack(frames)
    elif isinstance(event, eventbus.FeedbackEvent):
        attributes = {theirs: info.get(ours) for ours, theirs in _EVALUATION_KEYS.items()}
        name, attributes["gen_ai.evaluation.name"] = "gen_ai.evaluation.result", name if event.name else "feedback"
    return SpanData(name, SpanKind.INTERNAL, _encode(attributes, prefix="") | _encode(rest))


def _stack(frames: object) -> str | None:
    """Files, lines and functions are clear even where the exception's text is masked."""
    known = [frame for frame in frames if isinstance(frame, dict)] if isinstance(frames, list) else []
    lines = [f'  File "{frame.get("file")}", line {frame.get("line")}, in {frame.get("function")}' for frame in known]
    return "\n".join(lines) or None


def _as_number(attributes: Attributes, key: str) -> None:
    """Dollars are traced as exact text, which a back end cannot add up."""
    if key in attributes:
        with contextlib.suppress(ValueError):
            attributes[key] = float(attributes[key])


def _encode(
    info: dict[str, Any],
    skipped: frozenset[str] = _ENVELOPE,
    renamed: Mapping[str, str] = {},
    prefix: str = "eventbus.",
) -> Attributes:
    """Leave out what is masked or absent. Not every back end takes nested values, so those become JSON."""
    return {
        renamed.get(key) or prefix + key: value if type(value) is str else _encode_value(value)
        for key, value in info.items()
        if key not in skipped and value not in _ABSENT
    }


def _encode_value(value: Any) -> Any:
    if isinstance(value, list):
        is_flat = set(map(type, value)) == {str}
    else:
        is_flat = value.bit_length() < 64 if isinstance(value, int) else isinstance(value, str | float)
    return value if is_flat else json.dumps(value, ensure_ascii=False)


def _prompt_attributes(prompt: dict[str, Any]) -> dict[str, Any]:
    """The prompt has been through the policy, as a completion has, so any value in it may be a marker."""
    tools = [{"type": "function", **tool} for tool in listed(prompt.get("tools")) if isinstance(tool, dict)]
    messages = [_message(each) for each in listed(prompt.get("messages"))]
    attributes: dict[str, Any] = {"gen_ai.input.messages": messages, "gen_ai.tool.definitions": tools}
    if isinstance(config := prompt.get("generation_config"), dict):
        for given, name in _SETTINGS.items():
            if isinstance(config.get(given), int | float):
                attributes[f"gen_ai.request.{name}"] = config[given]
        stops = listed(config.get("stop") or config.get("stop_sequences"))
        attributes["gen_ai.request.stop_sequences"] = [stop for stop in stops if isinstance(unless_masked(stop), str)]
    return attributes


def _shape_attributes(config: Mapping[str, Any]) -> dict[str, Any]:
    """What a request's own settings say of the form of its reply. No text of theirs is copied."""
    attributes: dict[str, Any] = {}
    if config.get("stream") is True:  # a stream of tool calls has no chunks to tell by
        attributes[STREAM] = True
    if type(choices := config.get("n")) is int and 1 < choices < 1 << 63:
        attributes["gen_ai.request.choice.count"] = choices
    holders = [each for each in map(config.get, ("text", "output_config")) if isinstance(each, Mapping)]
    formats = [config.get("response_format"), *(each.get(key) for each in holders for key in ("format", "textFormat"))]
    if asked := next(filter(None, formats), None):
        kind = asked.get("type") if isinstance(asked, Mapping) else asked
        attributes["gen_ai.output.type"] = "text" if kind == "text" else "json"
    return attributes


def _completion_attributes(completion: dict[str, Any], outcome: object) -> dict[str, Any]:
    messages = [_message(each) for each in (completion.get("message"), *listed(completion.get("alternatives")))]
    reasons = iter([completion.get("finish_reason"), *listed(completion.get("alternative_finish_reasons"))])
    for message in messages:
        reason = str(next(reasons, None) or ("stop" if outcome == "ok" else "error")).lower()
        message["finish_reason"] = _FINISH_REASONS.get(reason, reason)
    hosted = [_hosted_call(each) for each in listed(completion.get("hosted_tool_calls")) if isinstance(each, dict)]
    thought = unless_masked(completion.get("reasoning"))
    messages[0]["parts"][:0] = [{"type": "reasoning", "content": thought}, *hosted] if thought else hosted
    return {"gen_ai.output.messages": messages}


def _hosted_call(request: dict[str, Any]) -> dict[str, Any]:
    call = {"type": request.get("name"), "arguments": request.get("inputs")}
    return {"type": "server_tool_call", "id": request.get("id"), "name": request.get("name"), "server_tool_call": call}


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict):
        message = {"content": message}
    if isinstance(result := message.get("tool_result"), dict):
        parts = [{"type": "tool_call_response", "id": result.get("tool_request_id"), "response": result.get("output")}]
    else:
        parts = [_part(part) for part in listed(message.get("content"))]
    for request in listed(message.get("tool_requests")):
        if isinstance(request, dict):
            call = {"id": request.get("id"), "name": request.get("name"), "arguments": request.get("inputs")}
            parts.append({"type": "tool_call", **call})
    return {"role": message.get("role", "user"), "parts": parts}


def _part(part: Any) -> dict[str, Any]:
    if not isinstance(part, dict):
        return {"type": "text", "content": str(part)}
    if isinstance(part.get("text"), str):
        return {"type": "text", "content": part["text"]}
    return {"type": "unknown", **part}  # the conventions allow a provider's own part types
