"""Exceptions, retries, lost work and warnings."""

from typing import Any, ClassVar

from eventbus._core import sources
from eventbus._core.errors import mark_reported
from eventbus._core.event import Event
from eventbus._records.annotations import Public
from eventbus._records.bundled import bundled


def _mark_reported(event: "ExceptionRaisedEvent") -> None:
    mark_reported(event.exception, sources.monotonic_ns())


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


@bundled
class JobLostEvent(Event):
    """A job in another process was not heard to its end, so totals may lack its calls.

    With `is_withdrawn`, it takes back an earlier event: the worker only seemed dead.
    """

    reason: Public[str]
    is_withdrawn: Public[bool] = False


@bundled
class LimitWarningEvent(Event):
    """A budget's or a quota's spend has reached a `share` of one `limit`, such as "cost". Only a quota has a `key`."""

    limit: Public[str]
    share: Public[float]
    #: In US dollars, tokens, calls or seconds, as the limit is.
    spent: Public[float]
    allowed: Public[float]
    key: str | None = None
