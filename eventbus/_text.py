"""Text for people: safe to print, with readable numbers, and an event in a few words."""

import json
import ntpath
import os
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, TextIO

import eventbus
from eventbus import MASK, MASKED, REDACTED, EndSpanEvent, Event, MaskingPolicy, StartSpanEvent, TokenUsage
from eventbus._records.bundled import trusted
from eventbus._records.masking.policy import check_masking

USAGE_FIELDS = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "reasoning_tokens")

# Controls, line separators, bidirectional overrides and lone surrogates: all can forge or break a line.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_PLAIN_SYMBOLS = {"▸": ">", "✓": "+", "✗": "x", "·": "-", "…": "...", "µ": "u", "→": "->"}
_PLAIN_SYMBOLS |= {"│": "|", "├": "|", "└": "`", "─": "-"}


def escape(text: object) -> str:
    """Return one line in which every character that a terminal would obey is spelled out."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def clip(text: str, limit: int) -> str:
    """Cut long text, and say how much is missing. Redact first: half a secret matches no pattern."""
    return text if len(text) <= limit else f"{text[:limit]}… (+{len(text) - limit:,} chars)"


def wants_color(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    return hasattr(stream, "isatty") and stream.isatty()


def paint(text: str, style: str, color: bool) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if color and text else text


def encodable(text: str, stream: TextIO) -> str:
    """Return text that the stream can encode: plain stand-ins for our symbols, and escapes for the rest."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        for symbol, plain in _PLAIN_SYMBOLS.items():
            if not symbol.encode(encoding, "ignore"):
                text = text.replace(symbol, plain)
        return text.encode(encoding, "backslashreplace").decode(encoding)
    return text


def format_duration(nanoseconds: float | None) -> str:
    if nanoseconds is None:
        return "unknown"
    # Each bound is where three digits would round up into the next unit.
    for unit, scale, bound in (("µs", 1e3, 999.5), ("ms", 1e6, 999.5), ("s", 1e9, 59.95)):
        if nanoseconds < bound * scale:
            return f"{nanoseconds / scale:.3g} {unit}"
    minutes, seconds = divmod(round(nanoseconds / 1e9), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def format_count(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_tokens(usage: TokenUsage | None) -> str:
    """As in "1,200 in (1,000 cached), 30 out"."""
    if usage is None or (usage.input_tokens is None and usage.output_tokens is None):
        return "unknown"
    cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
    reasoning = f" ({usage.reasoning_tokens:,} reasoning)" if usage.reasoning_tokens else ""
    return f"{format_count(usage.input_tokens)} in{cached}, {format_count(usage.output_tokens)} out{reasoning}"


def format_cost(cost: Decimal | None) -> str:
    """Cents, or three significant digits where that says more, so that a small cost never reads as zero."""
    if cost is None:
        return "unknown"
    whole, _, fraction = f"{cost:,.{max(2, 2 - cost.adjusted())}f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"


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
