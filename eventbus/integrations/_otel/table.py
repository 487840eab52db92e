"""The spans that are open, and the last ones that ended. Both are bounded."""

import dataclasses
import os
import threading
import weakref
from collections import OrderedDict
from typing import NamedTuple

from opentelemetry import trace

from eventbus.integrations._otel.conventions import Attributes

# Work that outlives its parent span finds the parent's trace and sampling decision among these.
_REMEMBERED = 1024

Key = tuple[str, str]


@dataclasses.dataclass(slots=True)
class OpenSpan:
    exported: trace.Span
    started_at: int
    last_heard_at: int
    agent: trace.Span | None = None
    # For a model call: what its metrics are keyed by, and when its last chunk came.
    dimensions: Attributes | None = None
    last_chunk_at: int | None = None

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
        # Reentrant, because a finalizer that ends a span can run while this thread holds it.
        self._lock = threading.RLock()
        self._open: OrderedDict[Key, OpenSpan] = OrderedDict()
        self._ended: OrderedDict[Key, EndedSpan] = OrderedDict()

    def add(self, key: Key, span: OpenSpan) -> int:
        """Returns how many spans had to be ended to make room."""
        with self._lock:
            self._open[key] = span
        return self.end_unfinished(keep=self._limit)

    def touch(self, key: Key, timestamp: int) -> OpenSpan | None:
        """Return the span if it is open, and note that it is alive."""
        with self._lock:
            if span := self._open.get(key):
                span.last_heard_at = max(span.last_heard_at, timestamp)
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
            self._ended[key] = EndedSpan(exported.get_span_context(), was_unfinished)
            while len(self._ended) > _REMEMBERED:
                self._ended.popitem(last=False)

    def end_unfinished(self, keep: int = 0) -> int:
        """End the spans that have been silent for longest, and return how many."""
        removed = []
        with self._lock:
            while len(self._open) > keep:
                key, span = self._open.popitem(last=False)
                self.remember(key, span.exported, was_unfinished=True)
                removed.append(span)
        for span in removed:
            span.end_unfinished()
        return len(removed)


_tables: "weakref.WeakSet[SpanTable]" = weakref.WeakSet()


def _after_fork() -> None:
    """The open spans are the parent process's to export."""
    for table in _tables:
        table.forget_all()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
