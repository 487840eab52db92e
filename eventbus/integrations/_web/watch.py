"""What a middleware learns of the work in one request."""

import time
from collections.abc import Iterator

import eventbus
from eventbus import EndSpanEvent, Event, EventListener, StartSpanEvent

_WIND_DOWN_SECONDS = 5.0


class RequestWatch(EventListener):
    event_classes = (StartSpanEvent, EndSpanEvent)

    def __init__(self) -> None:
        self.open_span_ids: set[str] = set()
        #: What ended the run that the response tells of, if the response kept it from the server.
        self.absorbed: BaseException | None = None

    def __call__(self, event: Event) -> None:
        if event.span and getattr(event, "owns_span", False):
            ids = self.open_span_ids
            (ids.add if isinstance(event, StartSpanEvent) else ids.discard)(event.span.span_id)

    def pauses_until_spans_end(self, middleware: object) -> Iterator[float]:
        """The seconds to sleep. A cancelled run takes a moment to stop, and the block must hear its ends."""
        deadline = time.monotonic() + _WIND_DOWN_SECONDS
        while self.open_span_ids and time.monotonic() < deadline:
            yield 0.01
        if unended := len(self.open_span_ids):
            reason = "spans were still open when it gave up on a client that had left"
            eventbus.report_dropped(middleware, unended, reason)


def note_run_ending(error: BaseException | None) -> None:
    """Have the request around this code, if there is one, end as its run did."""
    for listener in eventbus.get_event_listeners():
        if isinstance(listener, RequestWatch):
            listener.absorbed = error
