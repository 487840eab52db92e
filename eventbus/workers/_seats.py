"""A job's requests count once under a model span at home. They have spans of their own, as under a block in between."""

import weakref
from typing import Any

from eventbus import EndSpanEvent, Span, paid_call
from eventbus._core.scope import NO_SCOPE
from eventbus._spans.joining import Seat, seat_here

#: Home needs these to tell which request a seat is for, whether or not a listener wants them.
PAID_STARTS = {name: name for name in ("LlmGenerationRequestEvent", "ModelCallStartEvent")}
# By span id. A seat lives as long as its span's block does.
_offered: "weakref.WeakValueDictionary[str, Seat]" = weakref.WeakValueDictionary()


def offer_seat() -> tuple[str, str] | None:
    """The operation and the id of the model span that a request made here would join."""
    if (seat := seat_here()) is None or seat.batch:
        return None
    _offered[seat.span.span_id] = seat
    return seat.operation, seat.span.span_id


def stand_in(current: Span, operation: str, span_id: str) -> Seat:
    """In the job. It has none of the job's blocks, so the request that takes it names that span in `replaces`."""
    seat = Seat(operation, current._with(span_id=span_id), NO_SCOPE, None, None)
    seat.is_expecting = True
    return seat


class Requests:
    """At home: tells the real seat of one job's requests."""

    _seat: Seat | None = None

    def note(self, event: Any) -> None:
        """Takes the start or the end of a span."""
        if not (self._seat or _offered) or not (call := paid_call(event)):
            return
        key, is_end = hash(event.span.span_id), isinstance(event, EndSpanEvent)
        if event._refusable and (seat := _offered.get(event.replaces)):
            self._seat = seat
            if not seat.take(None):  # by a request at home, or by another job's
                object.__setattr__(event, "replaces", None)
        if (seat := self._seat) and seat.operation == call.operation:
            if is_end:
                seat.request_ended(key, has_usage=call.token_usage is not None)
            else:
                seat.request_began(key)
