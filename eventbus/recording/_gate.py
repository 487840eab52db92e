"""Holding a run's events back until it is known to be wanted."""

import heapq
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from eventbus import EndSpanEvent, Event, LlmGenerationResponseEvent, StartSpanEvent
from eventbus._support.bounded import Bounded
from eventbus._text.describe import CHUNKS

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")
#: Says of one run whether it is wanted: already, having heard this event, or given None, now that no span is open.
Judge = Callable[[Event | None], bool]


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
        self.is_over = False
        self.open_spans: set[str] = set()
        self.older_starts: dict[str, _Item] = {}
        #: The last end to be crowded out. It stays without its start, which tells a reader that the run was cut.
        self.older_end: list[_Item] = []
        self.last_end: _Item | None = None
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

    def end(self, span_id: str, item: _Item) -> None:
        self.last_end = item
        self.open_spans.discard(span_id)
        self.lost += self.older_starts.pop(span_id, None) is not None

    def items(self) -> list[_Item]:
        newest = (entry.item for entry in heapq.merge(self.newest, self.chunks))
        return [*self.older_starts.values(), *self.older_end, *newest]


class _Traces(Generic[_Value]):
    """At most `limit`. One with no open span makes room before any that is still running, and then the least recent."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.running: OrderedDict[str | None, _Value] = OrderedDict()
        self._idle: OrderedDict[str | None, _Value] = OrderedDict()

    def take(self, trace_id: str | None) -> _Value | None:
        return (self.running if trace_id in self.running else self._idle).pop(trace_id, None)

    def put(self, trace_id: str | None, value: _Value, *, is_running: bool) -> tuple[str | None, _Value] | None:
        """Returns the trace that had to make room, if any."""
        (self.running if is_running else self._idle)[trace_id] = value
        is_full = len(self.running) + len(self._idle) > self._limit
        return (self._idle or self.running).popitem(last=False) if is_full else None


class Gate(Generic[_Item]):
    """Lets through the items of runs that are wanted: what was held until then, and the rest as it comes.

    `new_judge` gets a trace's id, and whether the beginning of that run was thrown away.
    """

    def __init__(self, new_judge: Callable[[str | None, bool], Judge], capacity: int, max_traces: int) -> None:
        self._new_judge = new_judge
        self._capacity = capacity
        self._max_traces = max_traces
        # Events outside any span are held under None.
        self._held: _Traces[_Held[_Item]] = _Traces(max_traces)
        # With the ids of their open spans.
        self._wanted: _Traces[set[str]] = _Traces(max_traces)
        # The last end of each run that was let go, in case more of its work is heard.
        self._discarded: Bounded[_Item] = Bounded(limit=max_traces)

    def offer(self, event: Event, item: _Item, size: int) -> tuple[list[_Item], int]:
        """Return the items to let through now, and how many were lost for want of room."""
        span = event.span
        trace_id = span.trace_id if span else None
        started = span.span_id if span and isinstance(event, StartSpanEvent) and event.owns_span else None
        ended = span.span_id if span and isinstance(event, EndSpanEvent) and event.owns_span else None
        is_root = bool(span and (span.parent_span_id is None or span.has_remote_parent))
        if (open_spans := self._wanted.take(trace_id)) is not None:
            if started:
                open_spans.add(started)
            return [item], self._want(trace_id, open_spans, ended)
        is_inferred = getattr(event, "inferred", None)
        is_new = bool(started and is_root and not (is_inferred or getattr(event, "continues", None)))
        held = self._held.take(trace_id) or self._hold(trace_id, is_new=is_new)
        if started:
            held.open_spans.add(started)
        # With no span around it a conversation has no known end, since another call may continue any of its calls.
        may_go_on = is_inferred or isinstance(event, LlmGenerationResponseEvent)
        held.is_over = held.is_over or bool(ended and is_root and not may_go_on)
        is_quiet = bool(ended) and not is_inferred and len(held.open_spans) <= (ended in held.open_spans)
        if held.judge(event) or (is_quiet and held.judge(None)):
            return [*held.items(), item], held.lost + self._want(trace_id, held.open_spans, ended)
        if is_quiet and held.is_over:
            self._discarded.add(trace_id, item)
            return [], 0
        if ended:
            held.end(ended, item)
        held.add(_Entry(held.count, item, size, started, bool(ended)), isinstance(event, CHUNKS), self._capacity)
        evicted = self._held.put(trace_id, held, is_running=bool(held.open_spans))
        return [], self._let_go(*evicted) if evicted else 0

    def finish(self) -> tuple[list[_Item], int]:
        """As `offer`, for the runs that are still open."""
        runs = self._held.running.values()
        self.clear()
        wanted = [held for held in runs if held.judge(None)]
        return [item for held in wanted for item in held.items()], sum(held.lost for held in wanted)

    def clear(self) -> None:
        self._held = _Traces(self._max_traces)

    def _hold(self, trace_id: str | None, *, is_new: bool) -> _Held[_Item]:
        last_end = self._discarded.pop(trace_id, None)
        earlier = [] if last_end is None or is_new else [last_end]
        held: _Held[_Item] = _Held(self._new_judge(trace_id, bool(earlier)))
        held.older_end = earlier
        return held

    def _let_go(self, trace_id: str | None, held: _Held[_Item]) -> int:
        """Returns how many items are lost of a run that may yet be wanted."""
        if held.last_end is not None:
            self._discarded.add(trace_id, held.last_end)
        return len(held.items()) + held.lost if held.open_spans else 0

    def _want(self, trace_id: str | None, open_spans: set[str], ended: str | None) -> int:
        """Returns how many ends may be lost, as a wanted run that is still open had to be forgotten."""
        if trace_id is None:
            return 0
        open_spans.discard(ended or "")
        forgotten = self._wanted.put(trace_id, open_spans, is_running=bool(open_spans))
        return len(forgotten[1]) if forgotten else 0
