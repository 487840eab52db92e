"""The model calls and tool calls of a recorded run, checked to be fit for playing."""

import builtins
import os
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import eventbus
from eventbus import EndSpanEvent, Event, LlmCompletion, RecordedError, ToolExecutionStartEvent, is_masked, paid_call
from eventbus._records.masking.values import TRUNCATED
from eventbus._spend.calls import CallReader, CallState
from eventbus._wire.answers import PlaybackError
from eventbus.recording import RecordedRun
from eventbus.recording._matching import WHOLE
from eventbus.recording._reading import Inputs
from eventbus.recording._tree import Run, build_runs, in_order_heard
from eventbus.testing._scripts import HttpError

_MAX_LISTED = 5


class Recorded(NamedTuple):
    """A call of a model or a tool."""

    start: Any
    end: Any

    @property
    def reply(self) -> LlmCompletion | HttpError:
        """A failure with no status comes back as a gateway's: 504 for a timeout, and otherwise 502."""
        error, reply = self.end.exception, getattr(self.end, "completion", None)
        if reply is None:
            bill = {name: getattr(self.end, name) for name in ("model_id", "service_tier", "reported_cost")}
            reply = LlmCompletion("", self.end.token_usage, **bill)
        if self.end.outcome != "error" or reply.finish_reason or (reply.token_usage and reply.token_usage.total_tokens):
            return reply
        status = getattr(error, "status_code", None) or 0
        status = status if status >= 400 else 504 if getattr(error, "is_timeout", False) else 502
        return HttpError(status, str(error or "") or "the recorded request failed")

    @property
    def stream_failure(self) -> str | None:
        """The error, if the reply broke off after it had begun."""
        reply = getattr(self.end, "completion", None)
        if self.end.outcome != "error" or reply is None or reply.finish_reason:
            return None
        has_used_tokens = reply.token_usage and (reply.token_usage.input_tokens or reply.token_usage.output_tokens)
        has_begun = str(reply) or reply.reasoning or reply.message.tool_requests or has_used_tokens
        return (str(self.end.exception or "") or "the recorded stream failed") if has_begun else None

    @property
    def is_optional(self) -> bool:
        """A reply that used nothing came from a cache, and a replayed one repeats another. Neither needs a request."""
        return bool(self.end.replayed) or getattr(self.end.completion.token_usage, "total_tokens", None) == 0

    @property
    def tool_error(self) -> BaseException | None:
        """As the built-in class of that name, where there is one."""
        error = self.end.exception
        kind = getattr(builtins, getattr(error, "type_name", ""), None)
        if not (isinstance(error, RecordedError) and isinstance(kind, type) and issubclass(kind, Exception)):
            return error and RecordedError(error.type_name, error.message, "", (), error.status_code, error.is_timeout)
        text = error.message
        if kind is KeyError and len(text) > 1 and text[0] == text[-1] in "'\"":  # it shows its argument's repr
            text = text[1:-1]
        try:
            return kind(text)
        except TypeError:  # it needs further arguments, as UnicodeDecodeError does
            return error


class Calls(NamedTuple):
    chats: list[Recorded]
    embeddings: list[Recorded]
    tools: list[Recorded]


def pick_runs(source: str | os.PathLike[str] | RecordedRun, trace: str | None) -> list[Run]:
    if not isinstance(source, str | os.PathLike | RecordedRun):
        raise TypeError(f"playback takes a recording's path or a RecordedRun, not {type(source).__name__}")
    runs = [source._tree] if isinstance(source, RecordedRun) else build_runs(Inputs(source).events(), lambda _: False)
    if trace is None:
        return runs
    picked = [run for run in runs if run.trace_id and run.trace_id.startswith(trace.lower())]
    if len(picked) == 1:
        return picked
    listed = ", ".join(run.trace_id for run in (picked or runs)[:_MAX_LISTED] if run.trace_id)
    problem = f"{len(picked)} runs whose trace ids begin" if picked else "no run whose trace id begins"
    raise PlaybackError(f"the recording has {problem} with {trace!r}. Pass trace= one of these ids: {listed}")


def calls_of(runs: list[Run], stands_in_for: Callable[[str], bool]) -> Calls:
    """Without the calls inside a tool that will not run. Raises `PlaybackError` for a run that cannot be played."""
    if any(run.is_cut for run in runs):
        raise PlaybackError(
            "the recording is truncated: a span in it lacks its start, so some answers may be missing. "
            "If a Recorder holds runs back with keep= or only_on_error=, give it a larger buffer_bytes."
        )
    events: list[Event] = []
    nodes = [root for run in runs for root in run.roots]
    for node in nodes:
        events += node.events
        if not (isinstance(node.start, ToolExecutionStartEvent) and stands_in_for(node.start.tool.name)):
            nodes += node.children
    calls = Calls([], [], [])
    for call in _pairs(sorted(events, key=in_order_heard)):
        if isinstance(start := call.start, eventbus.LlmGenerationRequestEvent):
            _check_content("a model's reply", call.end.completion._with(provider_reply=None))  # it plays without that
            calls.chats.append(call)
        elif getattr(start, "operation", None) == "embeddings":
            calls.embeddings.append(call)
        elif isinstance(start, ToolExecutionStartEvent) and start.owns_span and stands_in_for(start.tool.name):
            _check_content(f"the result of the tool {start.tool.name!r}", call.end.tool_result.content)
            calls.tools.append(call)
    return calls


def _pairs(events: list[Event]) -> Iterator[Recorded]:
    """In the order of their starts. A call that failed comes once for each attempt, as its client will try again."""
    reader, retries = CallReader[None](), Counter[object]()
    starts: dict[object, list[Any]] = {}
    found: list[Recorded] = []
    for event in events:
        span_id = event.span and event.span.span_id
        if isinstance(event, eventbus.RetryEvent):
            retries[span_id] += 1
        is_tool = isinstance(event, ToolExecutionStartEvent | eventbus.ToolExecutionResultEvent)
        if not (is_tool or paid_call(event)):
            continue
        waiting = starts.setdefault((span_id, is_tool, getattr(event, "owns_span", False)), [])
        if not isinstance(event, EndSpanEvent):
            waiting.append(event)
            if not is_tool:
                reader.open(event)
        elif waiting:
            start, call = waiting.pop(0), None if is_tool else reader.close(event)
            is_no_request = call and (call.is_withdrawn or call.is_afterwards or call.state is CallState.COVERED)
            if not (event.refused or is_no_request):
                found.append(Recorded(start, event))
    for each in sorted(found, key=lambda each: each.start.timestamp):
        has_failed = paid_call(each.start) and each.start.owns_span and isinstance(each.reply, HttpError)
        has_failed = has_failed and not each.stream_failure
        yield from [each] * (1 + retries[each.start.span.span_id] if has_failed else 1)


def _check_content(what: str, content: object) -> None:
    if is_masked(content):
        raise PlaybackError(
            f"the recording is masked, so it lacks {what}. Record one that plays with Recorder(path, masking=REDACTED)."
        )
    check_uncut(what, content)


def check_uncut(what: str, content: object) -> None:
    if TRUNCATED in str(WHOLE.apply(content)):
        raise PlaybackError(
            f"{what} was cut at a size limit when it was recorded. Record it again under a policy with higher limits, "
            "as in REDACTED.derive(max_text=..., max_values=..., max_depth=...)."
        )
