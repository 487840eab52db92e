"""The spans that are open, and the last ones that ended. Both are bounded."""

import dataclasses
import weakref
from typing import NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context

from eventbus._support.bounded import Bounded
from eventbus._support.fork import after_fork, new_lock
from eventbus.integrations.otel._conventions import Attributes
from eventbus.integrations.otel._tracer import context_of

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
