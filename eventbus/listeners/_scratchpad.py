"""A transcript and totals for each of many concurrent runs."""

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import TextIO, cast

import attrs

import eventbus as bus
from eventbus._spend.prices import PriceList, Prices
from eventbus._spend.stats import RunStats
from eventbus._support.bounded import Bounded
from eventbus._support.fork import new_lock
from eventbus._text import choose_masking
from eventbus.listeners._printer import Printer

_MAX_UNCOLLECTED = 1000
_MAX_CHARS = 2000


@attrs.frozen(kw_only=True)
class RunReport:
    """A run that has ended. `trace_id` is that of its first span, and `transcript` closes with the totals."""

    conversation_id: str
    trace_id: str | None
    stats: RunStats
    transcript: str = attrs.field(repr=False)


class _Transcript:
    """Keeps the first entries and counts the rest."""

    def __init__(self, limit: int) -> None:
        self._entries: list[str] = []
        self._room = limit

    def write(self, entry: str) -> None:
        self._room -= 1
        if self._room >= 0:
            self._entries.append(entry)

    def __str__(self) -> str:
        return "".join(self._entries) + (f"[TRUNCATED: {-self._room:,} more events]\n" if self._room < 0 else "")


@attrs.define(eq=False)
class _Conversation:
    conversation_id: str
    stats: RunStats
    printer: Printer
    transcript: _Transcript
    trace_id: str | None = None
    #: Its conversation spans that are open, plus one if `start_run` began it.
    holds: int = 0


_Runs = tuple[weakref.ref[_Conversation], ...]
# The runs begun here without a span, latest last. Weak, so that no context keeps an ended run alive.
_begun_here: ContextVar[_Runs] = ContextVar("eventbus.scratchpad", default=())


class Scratchpad(bus.EventListener):
    """Watches many runs at once, keyed by conversation id.

    When a conversation span ends, its report goes to `on_end`, or without that waits for `end_run`.
    """

    def __init__(
        self,
        on_end: Callable[[RunReport], object] | None = None,
        *,
        verbose: bool = False,
        masking: bus.MaskingPolicy | None = None,
        prices: Prices = None,
        max_events: int = 10_000,
    ) -> None:
        if on_end is not None and not callable(on_end):
            raise TypeError(f"on_end is a function that takes a RunReport, not {type(on_end).__name__}")
        if not isinstance(max_events, int) or max_events < 0:
            raise ValueError(f"max_events must be an integer, 0 or more, not {max_events!r}")
        PriceList(prices)  # a bad table fails here, and not in the first run
        self._on_end = on_end
        self._masking = choose_masking(verbose, masking)
        self._prices = prices
        self._max_events = max_events
        self._lock = new_lock()
        self._runs: dict[str, _Conversation] = {}
        self._uncollected: dict[str, None] = {}
        # A nested conversation replaces the id on its spans, but its work is part of the outer run too.
        self._runs_of_span: Bounded[_Runs] = Bounded()

    def start_run(self, conversation_id: str) -> None:
        """Begin a run that lasts until `end_run`. It also takes this context's events that name no conversation."""
        if not isinstance(conversation_id, str):
            raise TypeError(f"conversation_id must be a string, not {type(conversation_id).__name__}")
        with self._lock:
            _begin_here(self._hold(conversation_id))

    def end_run(self, conversation_id: str) -> RunReport | None:
        """Return a run's report and free the run, or return None if there is no such run."""
        with self._lock:
            self._uncollected.pop(conversation_id, None)
            run = self._runs.pop(conversation_id, None)
        return _report(run) if run else None

    def __call__(self, event: bus.Event) -> object:
        with self._lock:
            if isinstance(event, bus.ConversationExecutionStartedEvent):
                begun = self._hold(event.conversation.conversation_id)
                if not event.owns_span:
                    _begin_here(begun)
            runs = self._runs_for(event)
        for run in runs:
            if run.trace_id is None and event.span:
                run.trace_id = event.span.trace_id
            run.stats(event)
            run.printer(event)
        if isinstance(event, bus.ConversationExecutionFinishedEvent):
            return self._release(event.conversation.conversation_id)
        return None

    def _hold(self, conversation_id: str) -> _Conversation:
        if conversation_id not in self._runs:
            transcript = _Transcript(self._max_events)
            printer = Printer(cast(TextIO, transcript), masking=self._masking, color=False, max_chars=_MAX_CHARS)
            stats = RunStats(prices=self._prices)
            self._runs[conversation_id] = _Conversation(conversation_id, stats, printer, transcript)
        self._uncollected.pop(conversation_id, None)
        run = self._runs[conversation_id]
        run.holds += 1
        return run

    def _release(self, conversation_id: str) -> object:
        with self._lock:
            run = self._runs.get(conversation_id)
            if run is None or not run.holds:
                return None
            run.holds -= 1
            if run.holds:
                return None
            if self._on_end is None:
                self._uncollected[conversation_id] = None
                if len(self._uncollected) <= _MAX_UNCOLLECTED:
                    return None
                conversation_id = next(iter(self._uncollected))
                del self._uncollected[conversation_id]
            run = self._runs.pop(conversation_id)
        if self._on_end is None:
            reason = f"a run's report was discarded, as {_MAX_UNCOLLECTED:,} newer ones await end_run(); pass on_end="
            bus.report_dropped(self, 1, reason)
            return None
        # Returned, so that the bus awaits the coroutine of an async `on_end`.
        return self._on_end(_report(run))

    def _runs_for(self, event: bus.Event) -> list[_Conversation]:
        span = event.span
        inherited: _Runs = ()
        named = [span.conversation_id] if span and span.conversation_id is not None else []
        begins_span = isinstance(event, bus.StartSpanEvent) and event.owns_span
        if span:
            inherited = self._runs_of_span.get(span.parent_span_id if begins_span else span.span_id, ())
        if isinstance(event, bus.ConversationExecutionStartedEvent | bus.ConversationExecutionFinishedEvent):
            named.append(event.conversation.conversation_id)
        runs = self._active([*(ref() for ref in inherited), *map(self._runs.get, named)])
        # An end can be recorded in the middle of another request, so its context says nothing about it.
        ends_span = isinstance(event, bus.EndSpanEvent) and event.owns_span
        if not (inherited or named or ends_span):
            runs = [run for run in self._active([ref() for ref in _begun_here.get()]) if run.holds][-1:]
        if span and begins_span and runs:
            self._runs_of_span.add(span.span_id, tuple(map(weakref.ref, runs)))
        elif span and ends_span:
            self._runs_of_span.pop(span.span_id, None)
        return runs

    def _active(self, runs: list[_Conversation | None]) -> list[_Conversation]:
        return [run for run in dict.fromkeys(runs) if run and self._runs.get(run.conversation_id) is run]


def _begin_here(run: _Conversation) -> None:
    others = (ref for ref in _begun_here.get() if (other := ref()) and other.holds and other is not run)
    _begun_here.set((*others, weakref.ref(run)))


def _report(run: _Conversation) -> RunReport:
    transcript = f"{run.transcript}\n{run.stats}\n".lstrip("\n")
    return RunReport(conversation_id=run.conversation_id, trace_id=run.trace_id, stats=run.stats, transcript=transcript)
