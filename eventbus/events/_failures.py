"""Exceptions and retries."""

from typing import Any, ClassVar

from eventbus._core import sources
from eventbus._core.event import Event
from eventbus._records.annotations import Public
from eventbus._records.bundled import bundled

# When the exception was last reported. Kept on the exception, so that nothing else keeps it alive.
_MARK = "_eventbus_reported_at"


def _mark_reported(event: "ExceptionRaisedEvent") -> None:
    now = sources.monotonic_ns()
    pending = [event.exception]
    while pending:
        error = pending.pop()
        error.__dict__[_MARK] = now
        pending += error.exceptions if isinstance(error, BaseExceptionGroup) else ()


def unreported(error: BaseException, since_ns: int) -> list[BaseException]:
    """The exception, or the parts of a group, that nobody has reported since that time."""
    if error.__dict__.get(_MARK, since_ns - 1) >= since_ns:
        return []
    if not isinstance(error, BaseExceptionGroup):
        return [error]
    parts = [part for member in error.exceptions for part in unreported(member, since_ns)]
    return [error] if list(map(id, parts)) == list(map(id, error.exceptions)) else parts


@bundled
class ExceptionRaisedEvent(Event):
    """An exception was raised. Spans record it once, in the innermost one."""

    exception: BaseException

    _on_record: ClassVar[Any] = _mark_reported


@bundled
class RetryEvent(Event):
    """Attempt number `attempt`, counted from 1, failed, and another follows after `wait_seconds`."""

    attempt: Public[int]
    exception: BaseException | None = None
    wait_seconds: Public[float | None] = None
