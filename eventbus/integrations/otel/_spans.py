"""OpenTelemetry spans with the bus's ids, under the right parents, and bounded tables of the open and the ended."""

import atexit
import contextlib
import dataclasses
import functools
import hashlib
import re
import weakref
from contextvars import ContextVar
from typing import Any, NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context

from eventbus import Span
from eventbus._support.bounded import Bounded
from eventbus._support.fork import after_fork, new_lock
from eventbus._support.log import Once, warn
from eventbus.integrations.otel._conventions import Attributes, SpanData

# Work that outlives its parent span finds the parent's trace and sampling decision among this many.
_REMEMBERED = 1024
_HEX = re.compile("[0-9a-f]+")
_FOREIGN_IDS = (
    "This tracer provider does not let eventbus choose span ids. Traces are right within this process, "
    "but work that continues a span's traceparent will not find its parent."
)
_FOREIGN_TRACE = (
    "A span was exported inside the current OpenTelemetry span's trace, but its traceparent names another trace, "
    "so work that continues it will not join. Register the OpenTelemetryListener before the outermost span starts."
)
# The trace id and the span id for the span that is being started here.
_wanted_ids: ContextVar[tuple[int, int] | None] = ContextVar("eventbus.otel.ids", default=None)

#: The ids of a trace and of a span on the bus.
Key = tuple[str, str | None]


@dataclasses.dataclass(slots=True)
class OpenSpan:
    exported: trace.Span
    key: Key
    started_at: int
    last_heard_at: int
    #: What has been set on it, so that its end need set only what is new.
    attributes: Attributes
    #: The innermost agent around it.
    agent: "OpenSpan | None" = None
    is_agent: bool = False
    #: For a paid call: the times of its start and of each chunk. Metrics wait for the end, which names the provider.
    times: list[int] | None = None
    #: What its children start in, once it has one.
    context: Context | None = None

    def update(self, attributes: Attributes) -> None:
        known = self.attributes
        new = {key: value for key, value in attributes.items() if known.get(key) != value}
        if new and self.exported.is_recording():  # a call can outlive its agent
            known |= new
            self.exported.set_attributes(new)


class _EndedSpan(NamedTuple):
    context: trace.SpanContext
    was_unfinished: bool


class Spans:
    def __init__(self, provider: trace.TracerProvider | None, limit: int) -> None:
        self._provider = provider
        self.tracer: trace.Tracer | None = None
        self._is_first = Once()
        self._lock = new_lock()
        self._open: Bounded[OpenSpan] = Bounded(limit=limit)
        self.ended: Bounded[_EndedSpan] = Bounded(limit=_REMEMBERED)
        _all_spans.add(self)

    def start(self, description: SpanData, span: Span, started_at: int) -> OpenSpan:
        """Until there is a provider, and so a `tracer`, what is exported is `INVALID_SPAN`."""
        name, kind, attributes = description
        opened = OpenSpan(trace.INVALID_SPAN, (span.trace_id, span.span_id), started_at, started_at, attributes)
        if parent := self.touch(parent_key := (span.trace_id, span.parent_span_id), started_at):
            opened.agent = parent if parent.is_agent else parent.agent
            context = parent.context = parent.context or _context_of(parent.exported.get_span_context())
        else:
            ended = self.ended.get(parent_key)
            context = _context_of(ended.context if ended else _outside_parent(span, started_at))
        if tracer := self.tracer or self._find_tracer():
            trace_id, span_id = _as_number(span.trace_id, 32), _as_number(span.span_id, 16)
            token = _wanted_ids.set((trace_id, span_id))
            try:
                opened.exported = tracer.start_span(name, context, kind, attributes, start_time=started_at)
            finally:
                _wanted_ids.reset(token)
            given = opened.exported.get_span_context()
            trouble = _FOREIGN_IDS if given.span_id != span_id else given.trace_id != trace_id and _FOREIGN_TRACE
            if trouble and span.name and opened.exported.is_recording() and self._is_first(trouble):
                warn(trouble)
        return opened

    def _find_tracer(self) -> trace.Tracer | None:
        """The global provider may be set after the listener is made, and its stand-in would not take our ids."""
        tracer: Any = self._provider.get_tracer("eventbus") if self._provider else trace.get_tracer("eventbus")
        if not isinstance(tracer, trace.ProxyTracer):
            # The SDK gives each tracer its own generator, so the provider and its other tracers are left as they are.
            with contextlib.suppress(AttributeError):
                if not isinstance(tracer.id_generator, _BusIds):
                    tracer.id_generator = _BusIds(tracer.id_generator)
            self.tracer = tracer
            _end_unfinished_at_exit()
        return self.tracer

    def keep_open(self, span: OpenSpan) -> bool:
        """Returns whether another span had to be ended to make room."""
        with self._lock:
            crowded_out = self._open.add(span.key, span)
        if crowded_out:
            self._end_unfinished(crowded_out)
        return crowded_out is not None

    def touch(self, key: Key, timestamp: int) -> OpenSpan | None:
        """Return the span if it is open, and note that it is alive."""
        with self._lock:
            if span := self._open.get(key):
                span.last_heard_at = timestamp if timestamp > span.last_heard_at else span.last_heard_at
                self._open.move_to_end(key)
            return span

    def remove(self, key: Key) -> OpenSpan | None:
        with self._lock:
            if span := self._open.pop(key, None):
                self.remember(span)
            return span

    def remember(self, span: OpenSpan, *, was_unfinished: bool = False) -> None:
        with self._lock:
            self.ended.add(span.key, _EndedSpan(span.exported.get_span_context(), was_unfinished))

    def end_all(self) -> None:
        with self._lock:
            spans = list(self._open.values())
            self._open.clear()
        for span in spans:
            self._end_unfinished(span)

    def _end_unfinished(self, span: OpenSpan) -> None:
        self.remember(span, was_unfinished=True)
        span.exported.set_attribute("eventbus.outcome", "unfinished")
        span.exported.end(span.last_heard_at)


class _BusIds:
    """An `IdGenerator` in form. It does not inherit from one, so that the API alone is enough to import this."""

    def __init__(self, fallback: Any) -> None:
        self._fallback = fallback

    def generate_trace_id(self) -> int:
        return wanted[0] if (wanted := _wanted_ids.get()) else int(self._fallback.generate_trace_id())

    def generate_span_id(self) -> int:
        return wanted[1] if (wanted := _wanted_ids.get()) else int(self._fallback.generate_span_id())

    def is_trace_id_random(self) -> bool:
        return False  # a replayed or hand-made id need not be


def _as_number(text: str, digits: int) -> int:
    """An id as OpenTelemetry holds it. Text of another form, such as an event's id, is hashed."""
    if len(text) == digits and _HEX.fullmatch(text) and (number := int(text, 16)):
        return number
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=digits // 2).digest()) or 1


def _context_of(parent: trace.SpanContext) -> Context:
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())


def _outside_parent(span: Span, started_at: int) -> trace.SpanContext:
    current = trace.get_current_span()
    # A replayed span began before the current one did, and so is no child of it.
    could_enclose = current.get_span_context().is_valid and getattr(current, "start_time", 0) <= started_at
    if span.parent_span_id is None:
        return current.get_span_context() if could_enclose else trace.INVALID_SPAN_CONTEXT
    parent_id = _as_number(span.parent_span_id, 16)
    # A web framework's own span may already have continued the same header.
    near = (current.get_span_context(), getattr(current, "parent", None))
    if could_enclose and (not span.has_remote_parent or any(each and each.span_id == parent_id for each in near)):
        return current.get_span_context()
    flags = trace.TraceFlags(span._trace_flags)
    return trace.SpanContext(_as_number(span.trace_id, 32), parent_id, span.has_remote_parent, flags)


_all_spans: "weakref.WeakSet[Spans]" = weakref.WeakSet()


# Called once there is a provider: exit handlers run in reverse, and the provider's own shuts it down.
_end_unfinished_at_exit = functools.cache(lambda: atexit.register(lambda: list(map(Spans.end_all, list(_all_spans)))))


@after_fork
def _disown() -> None:
    """The open spans are the parent process's to export."""
    for spans in _all_spans:
        spans._open.clear()
        spans.ended.clear()
