"""How a run ended, from how its spans did."""

from collections.abc import Collection, Iterable

from eventbus import EndSpanEvent, Event, ExceptionRaisedEvent

NEVER_ENDED = "never ended"
STOPPED = "stopped"
# The recorder was registered inside the span, so it heard neither end of it.
UNKNOWN = "unknown"
CANCELLATION = "cancellation"

_RANKED = ("error", NEVER_ENDED, "refused", "cancelled", "interrupted")


def stop_of(event: Event) -> str | None:
    """The guard that ended a span. Older recordings have only the class of a refusal."""
    if not isinstance(event, EndSpanEvent):
        return None
    if event.stopped_by or event.outcome != "cancelled":
        return event.stopped_by
    name = getattr(event.exception, "type_name", "")
    return CANCELLATION if name == "RunCancelled" else name if event.refused or name == "BudgetExceeded" else None


def first_stop(stops: Iterable[tuple[int, str]]) -> tuple[int, str] | None:
    """Of (time, guard) pairs. A limit comes first, as the work beside a refused call is often cancelled."""
    return min(stops, key=lambda stop: (stop[1] == CANCELLATION, stop), default=None)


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
