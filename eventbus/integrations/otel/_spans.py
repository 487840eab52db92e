"""Makes the SDK use the bus's ids, which are the ones that a `traceparent` and a recording carry."""

import contextlib
import dataclasses
import hashlib
import re
import weakref
from contextvars import ContextVar
from typing import Any, NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Tracer

from eventbus import Span
from eventbus._support.bounded import Bounded
from eventbus._support.fork import after_fork, new_lock
from eventbus._support.log import Once, warn
from eventbus.integrations.otel._conventions import Attributes, Description

_HEX = re.compile("[0-9a-f]+")
#: The trace id and the span id for the span that is being started here.
wanted_ids: ContextVar[tuple[int, int] | None] = ContextVar("eventbus.otel.ids", default=None)


def as_number(text: str, digits: int) -> int:
    """An id as OpenTelemetry holds it. Text of another form, such as an event's id, is hashed."""
    if len(text) == digits and _HEX.fullmatch(text) and (number := int(text, 16)):
        return number
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=digits // 2).digest()) or 1


class _BusIds:
    """An `IdGenerator` in form. It does not inherit from one, so that the API alone is enough to import this."""

    def __init__(self, fallback: Any) -> None:
        self._fallback = fallback

    def generate_trace_id(self) -> int:
        wanted = wanted_ids.get()
        return wanted[0] if wanted else int(self._fallback.generate_trace_id())

    def generate_span_id(self) -> int:
        wanted = wanted_ids.get()
        return wanted[1] if wanted else int(self._fallback.generate_span_id())

    def is_trace_id_random(self) -> bool:
        return False  # a replayed or hand-made id need not be


def take_ids(tracer: Tracer) -> None:
    """The SDK gives each tracer its own generator, so the provider and its other tracers are left as they are."""
    generator = getattr(tracer, "id_generator", None)
    if generator is not None and not isinstance(generator, _BusIds):
        with contextlib.suppress(AttributeError):  # the caller checks which id each span got
            setattr(tracer, "id_generator", _BusIds(generator))  # noqa: B010


_FOREIGN_IDS = (
    "This tracer provider does not let eventbus choose span ids. Traces are right within this process, "
    "but work that continues a span's traceparent will not find its parent."
)
_FOREIGN_TRACE = (
    "A span was exported inside the current OpenTelemetry span's trace, but its traceparent names another trace, "
    "so work that continues it will not join. Register the OpenTelemetryListener before the outermost span starts."
)


class BusTracer:
    def __init__(self, provider: trace.TracerProvider | None) -> None:
        self._provider = provider
        self._tracer = _usable(provider.get_tracer("eventbus")) if provider else None
        self._is_first = Once()

    def start(self, description: Description, span: Span, started_at: int, parent: Context | None) -> trace.Span | None:
        """`parent` is left out if the bus's parent was not exported here. None means that there is no provider."""
        if self._tracer is None:
            self._tracer = _usable(trace.get_tracer("eventbus", tracer_provider=self._provider))
            if self._tracer is None:
                return None
        name, kind, attributes = description
        parent = parent or context_of(_outside_parent(span, started_at))
        trace_id, span_id = as_number(span.trace_id, 32), as_number(span.span_id, 16)
        token = wanted_ids.set((trace_id, span_id))
        try:
            exported = self._tracer.start_span(name, parent, kind, attributes, start_time=started_at)
        finally:
            wanted_ids.reset(token)
        given = exported.get_span_context()
        trouble = _FOREIGN_IDS if given.span_id != span_id else _FOREIGN_TRACE if given.trace_id != trace_id else None
        if trouble and span.name and exported.is_recording() and self._is_first(trouble):
            warn(trouble)
        return exported


def context_of(parent: trace.SpanContext) -> Context:
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())


def _usable(tracer: trace.Tracer) -> trace.Tracer | None:
    """The global provider may be set after the listener is made, and its stand-in would not take our ids."""
    if isinstance(tracer, trace.ProxyTracer):
        return None
    take_ids(tracer)
    return tracer


def _outside_parent(span: Span, started_at: int) -> trace.SpanContext:
    current = trace.get_current_span()
    # A replayed span began before the current one did, and so is no child of it.
    could_enclose = current.get_span_context().is_valid and getattr(current, "start_time", 0) <= started_at
    if span.parent_span_id is None:
        return current.get_span_context() if could_enclose else trace.INVALID_SPAN_CONTEXT
    parent_id = as_number(span.parent_span_id, 16)
    # A web framework's own span may already have continued the same header.
    near = (current.get_span_context(), getattr(current, "parent", None))
    if could_enclose and (not span.has_remote_parent or any(each and each.span_id == parent_id for each in near)):
        return current.get_span_context()
    flags = trace.TraceFlags(span._trace_flags)
    return trace.SpanContext(as_number(span.trace_id, 32), parent_id, span.has_remote_parent, flags)


# Work that outlives its parent span finds the parent's trace and sampling decision among these.
_REMEMBERED = 1024

Key = tuple[str, str]


@dataclasses.dataclass(slots=True)
class OpenSpan:
    exported: trace.Span
    started_at: int
    last_heard_at: int
    #: What has been set on it, so that its end need set only what is new.
    attributes: Attributes
    #: For a paid call: the times of its start and of each chunk. Metrics wait for the end, which names the provider.
    times: list[int] | None = None
    is_agent: bool = False
    #: The innermost agent around it.
    agent: "OpenSpan | None" = None
    key: Key = ("", "")
    _context: Context | None = None

    @property
    def context(self) -> Context:
        """What its children start in."""
        self._context = self._context or context_of(self.exported.get_span_context())
        return self._context

    def update(self, attributes: Attributes) -> None:
        known = self.attributes
        new = {key: value for key, value in attributes.items() if known.get(key) != value}
        if new and self.exported.is_recording():  # a call can outlive its agent
            known |= new
            self.exported.set_attributes(new)

    def end_unfinished(self) -> None:
        self.exported.set_attribute("eventbus.outcome", "unfinished")
        self.exported.end(self.last_heard_at)


class EndedSpan(NamedTuple):
    context: trace.SpanContext
    was_unfinished: bool


class SpanTable:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.forget_all()
        _tables.add(self)

    def forget_all(self) -> None:
        self._lock = new_lock()
        self._open: Bounded[OpenSpan] = Bounded(limit=self._limit)
        self._ended: Bounded[EndedSpan] = Bounded(limit=_REMEMBERED)

    def add(self, key: Key, span: OpenSpan) -> int:
        """Returns how many spans had to be ended to make room."""
        span.key = key
        with self._lock:
            crowded_out = self._open.add(key, span)
        return self._end_unfinished([crowded_out] if crowded_out else [])

    def touch(self, key: Key, timestamp: int) -> OpenSpan | None:
        """Return the span if it is open, and note that it is alive."""
        with self._lock:
            if span := self._open.get(key):
                span.last_heard_at = timestamp if timestamp > span.last_heard_at else span.last_heard_at
                self._open.move_to_end(key)
            return span

    def ended(self, key: Key) -> EndedSpan | None:
        return self._ended.get(key)

    def remove(self, key: Key) -> OpenSpan | None:
        with self._lock:
            if span := self._open.pop(key, None):
                self.remember(key, span.exported)
            return span

    def remember(self, key: Key, exported: trace.Span, *, was_unfinished: bool = False) -> None:
        with self._lock:
            self._ended.add(key, EndedSpan(exported.get_span_context(), was_unfinished))

    def end_unfinished(self) -> int:
        """End the spans that are still open, and return how many."""
        with self._lock:
            spans = list(self._open.values())
            self._open.clear()
        return self._end_unfinished(spans)

    def _end_unfinished(self, spans: list[OpenSpan]) -> int:
        for span in spans:
            self.remember(span.key, span.exported, was_unfinished=True)
            span.end_unfinished()
        return len(spans)


_tables: "weakref.WeakSet[SpanTable]" = weakref.WeakSet()


@after_fork
def _disown() -> None:
    """The open spans are the parent process's to export."""
    for table in _tables:
        table.forget_all()
