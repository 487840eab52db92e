"""The listener that appends events to a file, and holding a run's events back until it is known to be wanted."""

import heapq
import inspect
import os
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Literal, NamedTuple, Self, TypeVar

import eventbus as bus
from eventbus._records.masking.policy import check_masking
from eventbus._spend.prices import PriceList, Prices
from eventbus._spend.stats import RunStats
from eventbus._support.bounded import Bounded
from eventbus._support.fork import after_fork, new_lock
from eventbus._support.log import Once, log_failure
from eventbus._text import CHUNKS
from eventbus.recording._files import Appender
from eventbus.recording._lines import Line, Tracer
from eventbus.recording._outcomes import RunFacts, is_failure
from eventbus.recording._runs import RunSummary, summary_fields
from eventbus.recording._summary import is_spending, spend_of

_Item = TypeVar("_Item")
_Value = TypeVar("_Value")
#: Says of one run whether it is wanted: already, having heard this event, or given None, now that no span is open.
Judge = Callable[[bus.Event | None], bool]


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

    def offer(self, event: bus.Event, item: _Item, size: int) -> tuple[list[_Item], int]:
        """Return the items to let through now, and how many were lost for want of room."""
        span = event.span
        trace_id = span.trace_id if span else None
        started = span.span_id if span and isinstance(event, bus.StartSpanEvent) and event.owns_span else None
        ended = span.span_id if span and isinstance(event, bus.EndSpanEvent) and event.owns_span else None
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
        may_go_on = is_inferred or isinstance(event, bus.LlmGenerationResponseEvent)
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


_DEFAULT_BACKUPS = 5
_recorders: "weakref.WeakSet[Recorder]" = weakref.WeakSet()


class Recorder(bus.EventListener):
    """Appends each event to a JSON Lines file that only its owner can read. Leaving `with` closes the file.

    At `max_bytes` the file becomes `path.1`, and `backups` such files are kept.

    With `prices`, it writes what each call cost, and readers give that figure. It writes the first chunk of each
    model call, or with `chunks="all"` every one.

    With `only_on_error` it writes only the runs that fail, and with `keep` those for whose `RunSummary` that function
    is true. Until then it holds the newest `buffer_bytes` of each run in memory, for up to `max_traces` runs.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        masking: bus.MaskingPolicy = bus.MASKED,
        *,
        max_bytes: int | None = None,
        backups: int | None = None,
        keep: Callable[[RunSummary], object] | None = None,
        prices: Prices = None,
        only_on_error: bool = False,
        buffer_bytes: int = 1 << 20,
        max_traces: int = 1000,
        chunks: Literal["all", "first"] = "first",
    ) -> None:
        check_masking(masking)
        if chunks not in ("all", "first"):
            raise ValueError(f'chunks is "all" or "first", not {chunks!r}')
        limits = {"buffer_bytes": buffer_bytes, "max_traces": max_traces, "max_bytes": max_bytes, "backups": backups}
        for name, limit in limits.items():
            is_unset = limit is None and name in ("max_bytes", "backups")
            if not (is_unset or (isinstance(limit, int) and limit > 0)):
                raise ValueError(f"{name} must be a positive integer, not {limit!r}")
        if keep is not None and (not callable(keep) or inspect.iscoroutinefunction(keep)):
            raise TypeError("keep is a plain function from a RunSummary to a bool, as in lambda run: run.failed")
        if backups and not max_bytes:
            raise ValueError("backups needs max_bytes, the size at which the file rotates")
        if os.fsdecode(path).endswith(".gz"):
            raise ValueError("a Recorder writes plain text, so that a crash loses nothing; compress the file later")
        self.first_chunk_only = chunks == "first"
        self._tracer = Tracer(masking)
        self._prices = None if prices is None else PriceList(prices)
        self._gate: Gate[Line] | None = None
        if only_on_error or keep is not None:
            self._gate = Gate(partial(_new_judge, keep, prices, only_on_error, Once()), buffer_bytes, max_traces)
        self._holds_loose_events = keep is None
        self._no_room = f"the {'only_on_error' if keep is None else 'keep'} buffer was full"
        self._lock = new_lock()
        self._dropped = 0
        self._file = Appender(path, max_bytes, backups or _DEFAULT_BACKUPS)
        _recorders.add(self)

    @property
    def dropped(self) -> int:
        """How many events were lost. Each loss is also sent on `events_dropped`."""
        return self._dropped

    def __call__(self, event: bus.Event) -> None:
        cost = self._prices.cost_at(event) if self._prices and isinstance(event, bus.EndSpanEvent) else None
        line = self._tracer.line(event, cost)
        with self._lock:
            if self._file.is_closed:
                lost, reason = 1, "the recorder is closed"
            elif (
                self._gate is None
                or isinstance(event, bus.FeedbackEvent)
                or not (event.span or self._holds_loose_events)
            ):
                lost, reason = self._file.append((line,))
            else:
                size = len(line) if isinstance(line, bytes) else line.size
                lost, reason = self._write_held(*self._gate.offer(event, line, size))
            self._dropped += lost
        if lost:
            bus.report_dropped(self, lost, reason)

    def _write_held(self, lines: list[Line], crowded_out: int) -> tuple[int, str]:
        lost, reason = self._file.append(lines) if lines else (0, "")
        return lost + crowded_out, reason or self._no_room

    def close(self) -> None:
        """Close the file, after `keep` has seen the runs that are still open. Later events count as dropped."""
        with self._lock:
            lost, reason = self._write_held(*self._gate.finish()) if self._gate else (0, "")
            self._dropped += lost
            self._file.close()
        if lost:
            bus.report_dropped(self, lost, reason)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


@after_fork
def _disown() -> None:
    """The held events are the parent's to write."""
    for recorder in _recorders:
        if recorder._gate:
            recorder._gate.clear()


def _new_judge(keep: Any, prices: Prices, on_error: bool, is_first: Once, trace_id: str | None, is_cut: bool) -> Judge:
    if keep is None:
        return lambda event: event is not None and is_failure(event)
    run, totals = RunFacts(trace_id, live=True), RunStats(prices=prices)

    def judge(event: bus.Event | None) -> bool:
        if event is not None:
            run.add(event)
            if is_spending(event):
                totals(event)
            if not is_failure(event):
                return False
            # Only an error that is recorded after its run has ended has no later end to wait for.
            if on_error or getattr(event, "owns_span", False) or run.is_open:
                return on_error
        try:
            return bool(keep(RunSummary(**summary_fields(run, spend_of(totals, is_cut)))))
        except Exception as error:
            if is_first("keep"):
                log_failure("A Recorder's keep function failed. Runs for which it fails are kept.", error=error)
            return True

    return judge
