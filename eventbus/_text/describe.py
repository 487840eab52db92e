"""An event in a few words. Everything that a user wrote is read from a tracing dict, so masking holds."""

import json
import ntpath
from collections.abc import Iterator
from typing import Any

import eventbus
from eventbus import MASK, MASKED, REDACTED, EndSpanEvent, Event, MaskingPolicy, StartSpanEvent, TokenUsage
from eventbus._records.bundled import trusted
from eventbus._records.masking.policy import check_masking
from eventbus._text.terminal import USAGE_FIELDS, clip, escape, format_duration, format_tokens


def choose_masking(verbose: bool, masking: MaskingPolicy | None) -> MaskingPolicy:
    if masking is None:
        return REDACTED if verbose else MASKED
    return check_masking(masking)


def unless_masked(value: Any) -> Any:
    return None if value == MASK else value


def as_text(value: object) -> str:
    """A tracing dict's value: text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


CHUNKS = (eventbus.ConversationMessageStreamChunkEvent, eventbus.ToolExecutionStreamingChunkReceivedEvent)
TROUBLE = (
    eventbus.ExceptionRaisedEvent,
    eventbus.RetryEvent,
    eventbus.JobLostEvent,
    eventbus.LimitWarningEvent,
    eventbus.ToolNotFoundEvent,
    eventbus.LlmOutputParseErrorEvent,
)

_MAX_NAME = 100
# The first of these keys that a span's event has gives its kind and its name.
_SUBJECTS = {
    "llm.model_id": "llm",
    "model.model_id": "model",
    "tool.name": "tool",
    "step.name": "step",
    "retriever.name": "retriever",
    "context_provider.name": "context",
    "conversational_component.name": "run",
    "conversation.id": "conversation",
}
_CONFIRMATIONS = (eventbus.ToolConfirmationRequestStartEvent, eventbus.ToolConfirmationRequestEndEvent)
_NOTICES: dict[type[Event], str] = {
    eventbus.ExceptionRaisedEvent: "raised",
    eventbus.RetryEvent: "retry",
    eventbus.JobLostEvent: "job lost",
    eventbus.LimitWarningEvent: "limit warning",
    eventbus.ToolNotFoundEvent: "tool not found",
    eventbus.LlmOutputParseErrorEvent: "parse error",
    eventbus.ProgressEvent: "progress",
    eventbus.TextEvent: "text",
    eventbus.ConversationMessageAddedEvent: "message",
}
_NAMED_NOTICES: dict[type[Event], str] = {eventbus.ChargeEvent: "charge", eventbus.FeedbackEvent: "feedback"}
_NOT_SHOWN = frozenset(
    "event_type event_class catalogue_class event_id name timestamp trace_id span_id parent_span_id tags "
    "tool_request.id message.role streamed traceparent".split()
)
_GROUPS_NOT_SHOWN = ("span.", "metadata.", "exception.", "tool.description", "tool.parameters")


class Description:
    def __init__(self, event: Event, masking: MaskingPolicy) -> None:
        self._earlier = 0
        if type(event) is eventbus.LlmGenerationRequestEvent and type(prompt := event.prompt) is eventbus.Prompt:
            # Only the last message is shown, and masking the whole history at each call would be slow.
            if masking is not MASKED and type(prompt.messages) is tuple and prompt.messages:
                self._earlier = len(prompt.messages) - 1
                prompt = trusted(eventbus.Prompt, vars(prompt) | {"messages": prompt.messages[-1:], "tools": ()})
            event = trusted(type(event), vars(event) | {"prompt": prompt, "new_parts": None})
        self._event = event
        self._info = event.to_tracing_info(masking=masking)
        # What the default policy masks is content; the rest are facts.
        self._masked = self._info if masking is MASKED else event.to_tracing_info()

    @property
    def label(self) -> str:
        """As in "tool search"."""
        event, info = self._event, self._info
        if not isinstance(event, StartSpanEvent | EndSpanEvent):
            if kind := _NAMED_NOTICES.get(type(event)):
                return f"{kind} {_name(info.get('name'))}" if event.name else kind
            return _name(_NOTICES.get(type(event)) or info.get("name"))
        for key, kind in _SUBJECTS.items():
            if key in info:
                if isinstance(event, _CONFIRMATIONS):
                    kind = "confirm"
                own_word = info.get("operation" if kind == "model" else "conversational_component.type")
                return f"{_name(own_word or kind)} {_name(info[key])}"
        return _name(info.get("name"))

    def facts(self) -> Iterator[str]:
        event, info = self._event, self._info
        if isinstance(event, EndSpanEvent):
            yield from self._end_facts(event)
            yield from (word for word in ("inferred", "replayed") if info.get(word) is True)
        elif not isinstance(event, StartSpanEvent):
            if "exception.type" in info:
                yield self._exception() + self._place()
            for key, value in info.items():
                if self._masked.get(key) != MASK and _is_shown(key, value):
                    yield f"{_name(key.rpartition('.')[2])}={_name(as_text(value))}"

    def content(self, limit: int) -> Iterator[str]:
        if self._masked is self._info:
            return
        for key, value in self._info.items():
            if self._masked.get(key) == MASK and (_is_shown(key, value) or self._is_new_error_text(key, value)):
                if key in ("prompt", "completion", "message", "messages"):
                    value = _last_message(value, self._earlier)
                if text := _as_words(value):
                    yield f"{_name(key.rpartition('.')[2])}: {escape(clip(text, limit))}"

    def _is_new_error_text(self, key: str, value: object) -> bool:
        # An end event's error was already shown where it was raised, unless nothing raised it there.
        event = self._event
        repeats = isinstance(event, EndSpanEvent) and event.owns_span and event.outcome == "error"
        return key == "exception.message" and value not in ("", MASK) and not repeats

    def _end_facts(self, event: EndSpanEvent) -> Iterator[str]:
        info = self._info
        if event.outcome != "ok":
            failure = "timed out" if info.get("exception.is_timeout") is True else "failed"
            word = "refused" if event.refused else failure if event.outcome == "error" else _name(event.outcome)
            yield f"{word}: {self._exception()}" if "exception.type" in info else word
            if event.stopped_by and not event.exception:
                yield f"stopped by {_name(info.get('stopped_by'))}"
        if event.refused:
            return
        if event.duration_ns is not None:
            yield format_duration(event.duration_ns)
        prefix = "token_usage" if isinstance(event, eventbus.ModelCallEndEvent) else "completion.token_usage"
        counts: dict[str, Any] = {name: info.get(f"{prefix}.{name}") for name in USAGE_FIELDS}
        if known := {name: counts[name] for name in counts if isinstance(counts[name], int)}:
            yield format_tokens(TokenUsage(**known))
        if isinstance(details := info.get(f"{prefix}.details"), dict):
            yield from (f"{_name(count)} {_name(name)}" for name, count in details.items() if count)
        if isinstance(count := info.get("documents.count"), int):
            yield f"{count:,} found"
        if isinstance(confirmed := info.get("tool_request.tool_execution_confirmed"), bool):
            yield "confirmed" if confirmed else "rejected"
        if (status := info.get("execution_status", "finished")) not in ("finished", event.outcome):
            yield _name(status)

    def _exception(self) -> str:
        status = self._info.get("exception.status_code")
        return _name(self._info["exception.type"]) + (f" (HTTP {status})" if isinstance(status, int) else "")

    def _place(self) -> str:
        frames = self._info.get("exception.frames")
        if not (frames and isinstance(frames, list) and isinstance(frame := frames[-1], dict)):
            return ""
        return " at " + _name(f"{ntpath.basename(str(frame.get('file')))}:{frame.get('line')}")


def _is_shown(key: str, value: object) -> bool:
    return key not in _NOT_SHOWN and not key.startswith(_GROUPS_NOT_SHOWN) and value not in (None, "", MASK, [], {})


def _name(value: object) -> str:
    return escape(clip(str(value), _MAX_NAME))


def _as_words(value: object) -> str:
    """Of a list of parts, those that are text are given as text."""
    if isinstance(value, list) and any(map(_is_text_part, value)):
        return " ".join(as_text(part["text"] if _is_text_part(part) else part) for part in value)
    return as_text(value)


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and "text" in part and (len(part) == 1 or str(part.get("type")).endswith("text"))


def _last_message(value: Any, left_out: int) -> object:
    """What is new in a prompt or a history is its last message. Other shapes are shown as they are."""
    try:
        messages = value if isinstance(value, list) else value.get("messages") or [value.get("message", value)]
        last = messages[-1]
        calls = [f"→ {call['name']}({as_text(call['inputs'])})" for call in last["tool_requests"]]
        earlier = f"[{count} earlier] " if (count := left_out + len(messages) - 1) else ""
        said = " ".join(filter(None, [_as_words(last["content"]), *calls]))
        return f"{earlier}({last['role']}) {said}" if earlier or said else ""
    except (AttributeError, LookupError, TypeError):
        return value
