"""What the middleware learns of the work in one request."""

import asyncio
import time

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

    async def wait_for_spans(self) -> int:
        """A cancelled run takes a moment to stop, and the block must hear its ends. Returns how many never came."""
        deadline = time.monotonic() + _WIND_DOWN_SECONDS
        while self.open_span_ids and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        return len(self.open_span_ids)


def note_run_ending(error: BaseException | None) -> None:
    """Have the request around this code, if there is one, end as its run did."""
    for listener in eventbus.get_event_listeners():
        if isinstance(listener, RequestWatch):
            listener.absorbed = error
