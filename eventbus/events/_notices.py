"""Failures, retries, and other notices that are no span."""

from typing import Annotated, Any, ClassVar

from eventbus._core import sources
from eventbus._core.errors import mark_reported
from eventbus._core.event import Event
from eventbus._core.span import Span, remote_parent
from eventbus._records.annotations import SPARSE, Copied, Public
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


@bundled
class TextEvent(Event):
    """Some text for whoever is watching."""

    text: str


@bundled
class CustomEvent(Event):
    """Any data. `name` says which kind it is."""

    data: Copied


@bundled
class ProgressEvent(Event):
    """How long work is getting on. The title is public and the message is not."""

    title: Public[str]
    message: str = ""


@bundled
class FeedbackEvent(Event):
    """A verdict on a run: the one with this `traceparent`, or else the current one. `name` says what was judged."""

    score: Public[float | None] = None
    comment: str | None = None
    traceparent: Annotated[Public[str | None], SPARSE] = None

    def _complete(self) -> None:
        if self.traceparent is not None:
            if not (ids := remote_parent(self.traceparent)):
                raise ValueError("FeedbackEvent.traceparent: expected the value of a span's `traceparent`")
            object.__setattr__(self, "span", Span("", ids["trace_id"], ids["parent_span_id"], sampled=ids["sampled"]))


@bundled
class RunFinishedEvent(Event):
    """The last event of a stream whose run succeeded."""

    output: Any
