"""Free-form events."""

from typing import Annotated, Any

from eventbus._core.event import Event
from eventbus._core.span import Span
from eventbus._core.tracing.traceparent import remote_parent
from eventbus._records.annotations import SPARSE, Copied, Public
from eventbus._records.bundled import bundled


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
