"""Holding a run's events back until it is known to be wanted."""

import heapq
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

from eventbus import EndSpanEvent, Event, StartSpanEvent
from eventbus._text.describe import CHUNKS

_Item = TypeVar("_Item")


class Judge(Protocol):
    """Decides on one run."""

    def hear(self, event: Event) -> bool:
        """Whether the run is wanted already."""

    def decide(self) -> bool:
        """Whether it is wanted, now that none of its spans is open or no more will be heard."""


class _Entry(NamedTuple, Generic[_Item]):
    number: int
    item: _Item
    size: int
    starts_span: str | None
    ends_span: bool


class _Held(Generic[_Item]):
    """The newest items of one trace, and the starts of its open spans, which hold the run's inputs.

    Chunks make room first: they are most of a streamed run, and their span's end has the whole text and the usage.
    """

    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        self.has_root = False
        self.open_spans: set[str] = set()
        self.older_starts: dict[str, _Item] = {}
        #: The last end to be crowded out. It stays without its start, which tells a reader that the run was cut.
        self.older_end: list[_Item] = []
        self.newest: deque[_Entry[_Item]] = deque()
        self.chunks: deque[_Entry[_Item]] = deque()
        self.count = self.size = self.lost = 0

    def add(self, entry: _Entry[_Item], is_chunk: bool, capacity: int) -> None:
        (self.chunks if is_chunk else self.newest).append(entry)
        self.count += 1
        self.size += entry.size
        while self.size > capacity:
            oldest = (self.chunks or self.newest).popleft()
            self.size -= oldest.size
            if oldest.starts_span is not None and oldest.starts_span in self.open_spans:
                self.older_starts[oldest.starts_span] = oldest.item
            elif oldest.ends_span:
                self.lost += len(self.older_end)
                self.older_end = [oldest.item]
            else:
                self.lost += 1

    def end(self, span_id: str) -> None:
        self.open_spans.discard(span_id)
        self.lost += self.older_starts.pop(span_id, None) is not None

    def items(self) -> list[_Item]:
        newest = (entry.item for entry in heapq.merge(self.newest, self.chunks))
        return [*self.older_starts.values(), *self.older_end, *newest]


class Gate(Generic[_Item]):
    """Lets through the items of runs that are wanted: what was held until then, and the rest as it comes."""

    def __init__(self, new_judge: Callable[[str | None], Judge], capacity: int, max_traces: int) -> None:
        self._new_judge = new_judge
        self._capacity = capacity
        self._max_traces = max_traces
        # Both are in order of last use. Events outside any span are held under None.
        self._held: OrderedDict[str | None, _Held[_Item]] = OrderedDict()
        self._wanted: OrderedDict[str, None] = OrderedDict()

    def offer(self, event: Event, item: _Item, size: int) -> tuple[list[_Item], int]:
        """Return the items to let through now, and how many were lost for want of room."""
        span = event.span
        trace_id = span.trace_id if span else None
        if trace_id is not None and trace_id in self._wanted:
            self._wanted.move_to_end(trace_id)
            return [item], 0
        held = self._held.pop(trace_id, None) or _Held(self._new_judge(trace_id))
        started, is_quiet = None, False
        if span and isinstance(event, StartSpanEvent) and event.owns_span:
            held.open_spans.add(started := span.span_id)
        elif span and isinstance(event, EndSpanEvent) and event.owns_span:
            held.has_root = held.has_root or span.parent_span_id is None or span.has_remote_parent
            is_quiet = len(held.open_spans) <= (span.span_id in held.open_spans)
        if held.judge.hear(event) or (is_quiet and held.judge.decide()):
            self._remember(trace_id)
            return [*held.items(), item], held.lost
        if is_quiet and held.has_root:
            return [], 0
        ends_span = isinstance(event, EndSpanEvent) and event.owns_span
        if span and ends_span:
            held.end(span.span_id)
        held.add(_Entry(held.count, item, size, started, ends_span), isinstance(event, CHUNKS), self._capacity)
        self._held[trace_id] = held
        if len(self._held) > self._max_traces:
            _, evicted = self._held.popitem(last=False)
            if evicted.open_spans:  # it may yet be wanted
                return [], len(evicted.items()) + evicted.lost
        return [], 0

    def finish(self) -> tuple[list[_Item], int]:
        """As `offer`, for the runs that are still open."""
        runs, self._held = self._held.values(), OrderedDict()
        wanted = [held for held in runs if held.open_spans and held.judge.decide()]
        return [item for held in wanted for item in held.items()], sum(held.lost for held in wanted)

    def clear(self) -> None:
        self._held.clear()

    def _remember(self, trace_id: str | None) -> None:
        if trace_id is not None:
            self._wanted[trace_id] = None
            if len(self._wanted) > self._max_traces:
                self._wanted.popitem(last=False)
