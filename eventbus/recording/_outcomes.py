"""How a run ended and how long it took, from its events as they pass."""

from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import eventbus as bus
from eventbus._core.flat import qualified_name
from eventbus._spend.stats import MAX_NAMES, kind_of

NEVER_ENDED = "never ended"
STOPPED = "stopped"
# The recorder was registered inside the span, so it heard neither end of it.
UNKNOWN = "unknown"
CANCELLATION = "cancellation"
_DENIAL = "tool_policy"

_WORST_FIRST = ("error", NEVER_ENDED, "refused", "cancelled", "interrupted")


def stop_of(event: bus.Event) -> str | None:
    """The guard that ended a span. Older recordings have only the class of a refusal."""
    if not isinstance(event, bus.EndSpanEvent):
        return None
    if event.stopped_by or event.outcome != "cancelled":
        return event.stopped_by
    name = getattr(event.exception, "type_name", "")
    return CANCELLATION if name == "RunCancelled" else name if event.refused or name == "BudgetExceeded" else None


class Stops:
    """The guard that stopped a run, from its end events in any order.

    A stop does not count if it ended no agent and a later model call was admitted: the refusal was temporary, or its
    guard covered only a part of the work. Only a call for text makes up for a refused one, since a limit on
    `llm_calls` admits embeddings. A tool's denial counts only if it ended a run, as the model is usually told of it.
    """

    __slots__ = ("_ended_an_agent", "_first", "_last_other", "_last_stopped", "_last_text", "_stopped_text")

    def __init__(self) -> None:
        self._first: tuple[bool, int, str] | None = None
        self._last_stopped = self._last_text = self._last_other = 0
        self._ended_an_agent = self._stopped_text = False

    def add(self, event: bus.EndSpanEvent) -> None:
        if guard := stop_of(event):
            if guard == _DENIAL and not _ends_a_run(event):
                return
            # A limit comes first, as the work beside a refused call is often cancelled.
            stop = guard == CANCELLATION, event.timestamp, guard
            self._first = min(self._first or stop, stop)
            self._last_stopped = max(self._last_stopped, event.timestamp)
            self._ended_an_agent = self._ended_an_agent or hasattr(event, "conversational_component")
            self._stopped_text = self._stopped_text or isinstance(event, bus.LlmGenerationResponseEvent)
        elif isinstance(event, bus.LlmGenerationResponseEvent):
            self._last_text = max(self._last_text, event.timestamp - (event.duration_ns or 0))
        elif isinstance(event, bus.ModelCallEndEvent):
            self._last_other = max(self._last_other, event.timestamp - (event.duration_ns or 0))

    @property
    def guard(self) -> str | None:
        last_admitted = max(self._last_text, 0 if self._stopped_text else self._last_other)
        went_on = last_admitted > self._last_stopped and not self._ended_an_agent
        return self._first[2] if self._first and not went_on else None


def _ends_a_run(event: bus.EndSpanEvent) -> bool:
    is_outermost = event.span is None or event.span.parent_span_id is None
    return is_outermost or hasattr(event, "conversational_component") or hasattr(event, "conversation")


def is_failure(event: bus.Event) -> bool:
    """An error, or a limit that was reached. A cancellation was asked for."""
    if isinstance(event, bus.EndSpanEvent):
        return event.outcome == "error" or stop_of(event) not in (None, CANCELLATION)
    return isinstance(event, bus.ExceptionRaisedEvent)


# By name, because integrations are a layer above this one.
_HTTP_RESPONSE = "eventbus.integrations.asgi.HttpResponseEvent"


def http_response_in(event: bus.Event) -> dict[str, Any] | None:
    """The route and the status, also in a program that has not imported their class."""
    if type(event).__name__ == "HttpResponseEvent":
        return event.to_tracing_info() if qualified_name(type(event)) == _HTTP_RESPONSE else None
    recorded: dict[str, Any] | None = event.__dict__.get("_recorded")
    return recorded if recorded and recorded.get("event_class") == _HTTP_RESPONSE else None


class _Tops(NamedTuple):
    """Things that ended alike under one parent, which was not open at the time."""

    ended: int = 0
    #: How many of them are spans, and the duration of the last.
    spans: int = 0
    duration_ns: int | None = None


class RunFacts:
    """The one rule for a run's outcome and duration, which filters, trees and a recorder's `keep` all use.

    It keeps no events. Those of files may come in any order, which costs eight bytes a span. `live` events come in
    order, so their memory is bounded.
    """

    def __init__(self, trace_id: str | None, *, live: bool = False) -> None:
        self.trace_id = trace_id
        #: None while there is only feedback.
        self.began: int | None = None
        self.failed = self.has_failure = self._has_root = False
        self.route: str | None = None
        #: Pairs of a kind ("tag", "tool", "model", "answered", "agent") and a name, in order of arrival.
        self.names: dict[tuple[str, str], None] = {}
        self.feedback: tuple[tuple[str, float | None], ...] = ()
        #: When a conversation with no span around it made its last call. What failed before that was handled.
        self.went_on_at = self._last = 0
        self._stops = Stops()
        self._tags_seen: tuple[str, ...] = ()
        self._first_span: tuple[int, str] | None = None
        #: By span id: its starts less its ends, and its parent.
        self._open: dict[str, tuple[int, str | None]] = {}
        #: The parents of spans that were not open when something happened in them.
        self._mentioned: dict[str, str] = {}
        self._tops: dict[tuple[str | None, str, bool], _Tops] = {}
        self._span_hashes = None if live else array("q")

    def add(self, event: bus.Event) -> None:
        if isinstance(event, bus.FeedbackEvent) and event.span:
            self.feedback += ((event.name or "", event.score),) * (len(self.feedback) < MAX_NAMES)
            return
        span, time = event.span, event.timestamp
        self._last = max(self._last, time)
        if span and span.tags != self._tags_seen:
            self._tags_seen = span.tags
            for tag in span.tags:
                self._note("tag", tag)
        if span and span.span_id not in self._open and span.parent_span_id and self._span_hashes is not None:
            self._mentioned[span.span_id] = span.parent_span_id
        if isinstance(event, bus.StartSpanEvent | bus.EndSpanEvent):
            time = self._add_span_event(event)
        elif isinstance(event, bus.ExceptionRaisedEvent):
            self.failed = self.has_failure = True
            self._add_top(span.span_id if span else None, "error", time)
        elif self.route is None and (response := http_response_in(event)) and response.get("route"):
            self.route = str(response["route"])
        if self.began is None or time < self.began:
            self.began = time

    @property
    def name(self) -> str:
        return self._first_span[1] if self._first_span else ""

    @property
    def stopped_by(self) -> str | None:
        return self._stops.guard

    @property
    def is_open(self) -> bool:
        return any(balance > 0 for balance, _ in self._open.values())

    @property
    def went_wrong(self) -> bool:
        return self.has_failure or self.is_open

    def named(self, kind: str) -> list[str]:
        return [name for its_kind, name in self.names if its_kind == kind]

    @property
    def models(self) -> list[str]:
        """The names that pick this run in a filter: each model as it was asked for, and as it answered."""
        return self.named("model") + self.named("answered")

    @property
    def outcome(self) -> str:
        """That of the outermost spans."""
        if self.began is None:
            return UNKNOWN
        states = [state for state, tops in self._outermost() if tops.ended >= self.went_on_at]
        states += [NEVER_ENDED] * self._has_open_top()
        return next((state for state in _WORST_FIRST if state in states), "ok")

    @property
    def state(self) -> str:
        """A caught refusal leaves the outermost span "ok", and the run was stopped all the same."""
        outcome = self.outcome
        return STOPPED if self.stopped_by and outcome not in ("error", NEVER_ENDED) else outcome

    @property
    def outcomes(self) -> set[str]:
        """The words that pick this run in a filter. One that failed and was stopped has both."""
        return {STOPPED, self.outcome} - {"ok"} if self.stopped_by else {self.outcome}

    @property
    def duration_ns(self) -> int:
        tops = [one for _, one in self._outermost() if one.spans]
        if self.began is None or not tops or self._has_open_top():
            return self._last - (self.began or 0)
        if len(tops) == 1 and tops[0].spans == 1 and tops[0].duration_ns:
            return tops[0].duration_ns
        return max(one.ended for one in tops) - self.began

    def _add_span_event(self, event: bus.StartSpanEvent | bus.EndSpanEvent) -> int:
        """Returns when its work began."""
        span, began = event.span, event.timestamp
        self._note_subject(event)
        if isinstance(event, bus.EndSpanEvent):
            if not (span and event.owns_span and span.span_id in self._open):
                began -= event.duration_ns or 0
            self._stops.add(event)
            self.failed = self.failed or event.outcome == "error"
            self.has_failure = self.has_failure or is_failure(event)
            state = "refused" if event.refused else event.outcome
            if span and event.owns_span:
                self._add_top(self._parent_of(span), state, event.timestamp, event)
            elif state != "ok":
                self._add_top(span.span_id if span else None, state, event.timestamp)
        elif span and span.parent_span_id is None and getattr(event, "continues", None):
            self.went_on_at = max(self.went_on_at, began)
        if span and event.owns_span:
            self._count(span, -1 if isinstance(event, bus.EndSpanEvent) else 1, began)
        return began

    def _count(self, span: bus.Span, step: int, began: int) -> None:
        parent = self._parent_of(span)
        self._has_root = self._has_root or parent is None
        self._mentioned.pop(span.span_id, None)
        if known := self._open.pop(span.span_id, None):
            step += known[0]
        elif self._span_hashes is not None:
            self._span_hashes.append(hash(span.span_id))
        if step > 0 or (step and self._span_hashes is not None):
            self._open[span.span_id] = step, parent
        elif not self._open:
            self._open = {}  # an emptied dict keeps its room
        if self._first_span is None or began < self._first_span[0]:
            self._first_span = began, span.name

    def _parent_of(self, span: bus.Span) -> str | None:
        return None if span.has_remote_parent else span.parent_span_id

    def _add_top(self, parent: str | None, state: str, time: int, end: bus.EndSpanEvent | None = None) -> None:
        if parent in self._open or (parent and self._has_root and self._span_hashes is None):
            return
        before = self._tops.get(key := (parent, state, end is not None), _Tops())
        self._tops[key] = _Tops(max(before.ended, time), before.spans + bool(end), end.duration_ns if end else None)

    def _outermost(self) -> list[tuple[str, _Tops]]:
        is_recorded = self._recorded_test()
        return [(state, tops) for (parent, state, _), tops in self._tops.items() if not is_recorded(parent)]

    def _has_open_top(self) -> bool:
        is_recorded = self._recorded_test()
        return any(balance > 0 and not is_recorded(parent) for balance, parent in self._open.values())

    def _recorded_test(self) -> Callable[[str | None], bool]:
        if self._span_hashes is None:
            return lambda parent: parent is not None and (self._has_root or parent in self._open)
        hashes = set(self._span_hashes) if len(self._tops) + len(self._open) > 2 else self._span_hashes

        def is_recorded(span_id: str | None) -> bool:
            """Or inside a span that is."""
            for _ in range(len(self._mentioned) + 1):  # ids that were made by hand can form a loop
                if span_id is None or hash(span_id) in hashes:
                    return span_id is not None
                span_id = self._mentioned.get(span_id)
            return False

        return is_recorded

    def _note_subject(self, event: Any) -> None:
        kind = kind_of(type(event))
        if kind == "tool":
            self._note(kind, event.tool.name)
        elif kind == "agent":
            self._note(kind, event.conversational_component.name)
        elif call := bus.paid_call(event):
            self._note("model", call.model.model_id)
            if call.model_id:
                self._note("answered", call.model_id)

    def _note(self, kind: str, name: str) -> None:
        if self._span_hashes is not None or len(self.names) < MAX_NAMES:
            self.names[kind, name] = None
