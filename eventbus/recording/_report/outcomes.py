"""How a run ended, from how its spans did."""

from collections.abc import Collection

from eventbus import EndSpanEvent, Event, ExceptionRaisedEvent, LlmGenerationResponseEvent, ModelCallEndEvent

NEVER_ENDED = "never ended"
STOPPED = "stopped"
# The recorder was registered inside the span, so it heard neither end of it.
UNKNOWN = "unknown"
CANCELLATION = "cancellation"
_DENIAL = "tool_policy"

_RANKED = ("error", NEVER_ENDED, "refused", "cancelled", "interrupted")


def stop_of(event: Event) -> str | None:
    """The guard that ended a span. Older recordings have only the class of a refusal."""
    if not isinstance(event, EndSpanEvent):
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

    def add(self, event: EndSpanEvent) -> None:
        if guard := stop_of(event):
            if guard == _DENIAL and not _ends_a_run(event):
                return
            # A limit comes first, as the work beside a refused call is often cancelled.
            stop = guard == CANCELLATION, event.timestamp, guard
            self._first = min(self._first or stop, stop)
            self._last_stopped = max(self._last_stopped, event.timestamp)
            self._ended_an_agent = self._ended_an_agent or hasattr(event, "conversational_component")
            self._stopped_text = self._stopped_text or isinstance(event, LlmGenerationResponseEvent)
        elif isinstance(event, LlmGenerationResponseEvent):
            self._last_text = max(self._last_text, event.timestamp - (event.duration_ns or 0))
        elif isinstance(event, ModelCallEndEvent):
            self._last_other = max(self._last_other, event.timestamp - (event.duration_ns or 0))

    @property
    def guard(self) -> str | None:
        last_admitted = max(self._last_text, 0 if self._stopped_text else self._last_other)
        went_on = last_admitted > self._last_stopped and not self._ended_an_agent
        return self._first[2] if self._first and not went_on else None


def _ends_a_run(event: EndSpanEvent) -> bool:
    is_outermost = event.span is None or event.span.parent_span_id is None
    return is_outermost or hasattr(event, "conversational_component") or hasattr(event, "conversation")


def is_failure(event: Event) -> bool:
    """An error, or a limit that was reached. A cancellation was asked for."""
    if isinstance(event, EndSpanEvent):
        return event.outcome == "error" or stop_of(event) not in (None, CANCELLATION)
    return isinstance(event, ExceptionRaisedEvent)


def worst(states: Collection[str]) -> str:
    return next((state for state in _RANKED if state in states), "ok")


def state_of(outcome: str, stopped_by: str | None) -> str:
    """A caught refusal leaves the outermost span "ok", and the run was stopped all the same."""
    return STOPPED if stopped_by and outcome not in ("error", NEVER_ENDED) else outcome
