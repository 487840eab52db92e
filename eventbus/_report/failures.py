"""Holding a trace's events back until it fails."""

from collections import OrderedDict, deque
from typing import Generic, NamedTuple, TypeVar

from eventbus import EndSpanEvent, Event, StartSpanEvent
from eventbus._report.outcomes import is_failure

_Item = TypeVar("_Item")


class _Entry(NamedTuple, Generic[_Item]):
    item: _Item
    size: int
    starts_span: str | None


class _Held(Generic[_Item]):
    """The newest items of one trace, and the starts of its open spans, which hold the run's inputs."""

    def __init__(self) -> None:
        self.open_spans: set[str] = set()
        self.older_starts: dict[str, _Item] = {}
        self.newest: deque[_Entry[_Item]] = deque()
        self.size = 0
        self.lost = 0

    def add(self, entry: _Entry[_Item], capacity: int) -> None:
        self.newest.append(entry)
        self.size += entry.size
        while self.size > capacity and self.newest:
            oldest = self.newest.popleft()
            self.size -= oldest.size
            if oldest.starts_span is not None and oldest.starts_span in self.open_spans:
                self.older_starts[oldest.starts_span] = oldest.item
            else:
                self.lost += 1

    def end(self, span_id: str) -> None:
        self.open_spans.discard(span_id)
        self.lost += self.older_starts.pop(span_id, None) is not None

    def items(self) -> list[_Item]:
        return [*self.older_starts.values(), *(entry.item for entry in self.newest)]


class FailureFilter(Generic[_Item]):
    """Lets through the items of traces that fail: what was held at the failure, and the rest as it comes."""

    def __init__(self, capacity: int, max_traces: int) -> None:
        self._capacity = capacity
        self._max_traces = max_traces
        # Both are in order of last use. Events outside any span are held under None.
        self._held: OrderedDict[str | None, _Held[_Item]] = OrderedDict()
        self._failed: OrderedDict[str, None] = OrderedDict()

    def offer(self, event: Event, item: _Item, size: int) -> tuple[list[_Item], int]:
        """Return the items to let through now, and how many were lost for want of room."""
        trace_id = event.span.trace_id if event.span else None
        if trace_id is not None and trace_id in self._failed:
            self._failed.move_to_end(trace_id)
            return [item], 0
        held = self._held.pop(trace_id, None) or _Held()
        if is_failure(event):
            if trace_id is not None:
                self._failed[trace_id] = None
                if len(self._failed) > self._max_traces:
                    self._failed.popitem(last=False)
            return [*held.items(), item], held.lost
        started = None
        if event.span and isinstance(event, StartSpanEvent) and event.owns_span:
            held.open_spans.add(started := event.span.span_id)
        elif event.span and isinstance(event, EndSpanEvent) and event.owns_span:
            held.end(event.span.span_id)
            if not held.open_spans and (event.span.parent_span_id is None or event.span.has_remote_parent):
                return [], 0
        held.add(_Entry(item, size, started), self._capacity)
        self._held[trace_id] = held
        if len(self._held) > self._max_traces:
            _, evicted = self._held.popitem(last=False)
            if evicted.open_spans:  # it may yet fail
                return [], len(evicted.items()) + evicted.lost
        return [], 0

    def clear(self) -> None:
        self._held.clear()
