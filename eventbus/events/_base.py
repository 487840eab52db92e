"""The two ends of every span, and the failures, retries and other notices that are no span."""

from typing import Annotated, Any, ClassVar, TypeAlias

from eventbus._core import sources
from eventbus._core.errors import Outcome, mark_reported
from eventbus._core.event import Event, Span, remote_parent
from eventbus._records.annotations import SPARSE, Copied, Public
from eventbus._records.bundled import bundled

#: True or None, so that tracing dicts have the key only where it holds.
Flag: TypeAlias = Annotated[Public[bool | None], SPARSE]


@bundled
class StartSpanEvent(Event):
    """Some work began. `owns_span` is false when it was recorded by hand: `span` then only encloses it."""

    owns_span: Public[bool] = False

    _refusable: ClassVar[bool] = True


@bundled
class EndSpanEvent(Event):
    """Some work ended. `refused` means that a guard stopped it before it began, and `stopped_by` names the guard."""

    outcome: Public[Outcome] = "ok"
    exception: BaseException | None = None
    duration_ns: Public[int | None] = None
    refused: Public[bool] = False
    owns_span: Public[bool] = False
    stopped_by: Annotated[Public[str | None], SPARSE] = None


@bundled
class ExceptionRaisedEvent(Event):
    """An exception was raised. Spans record it once, in the innermost one."""

    exception: BaseException

    def _on_record(self) -> None:
        mark_reported(self.exception, sources.monotonic_ns())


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
