"""Makes a job's request count once when a model span at home stands for it. The request keeps a span of its own."""

import weakref
from typing import Any

from eventbus import EndSpanEvent, Span, paid_call
from eventbus._core.scope import NO_SCOPE
from eventbus._spans.paid import Seat, seat_here

#: Home needs these starts to tell which request a seat is for, whether or not a listener wants them.
PAID_STARTS = {name: name for name in ("LlmGenerationRequestEvent", "ModelCallStartEvent")}
# The seats that tickets have offered to jobs, by span id. Each is dropped with its span.
_offered: "weakref.WeakValueDictionary[str, Seat]" = weakref.WeakValueDictionary()


def offer_seat() -> tuple[str, str] | None:
    """The operation and the id of the model span that a request made here would join."""
    if (seat := seat_here()) is None or seat.batch:
        return None
    _offered[seat.span.span_id] = seat
    return seat.operation, seat.span.span_id


def stand_in(current: Span, operation: str, span_id: str) -> Seat:
    """The job's copy of home's seat. It has no blocks, so the request that takes it names the span in `replaces`."""
    seat = Seat(operation, current._with(span_id=span_id), NO_SCOPE, None, None)
    seat.expect(None)
    return seat


class SeatKeeper:
    """Runs at home, and tells the seat that a job was offered when each of that job's requests begins and ends."""

    _seat: Seat | None = None

    def note(self, event: Any) -> None:
        """Takes the start or the end of a span."""
        if not (self._seat or _offered) or not (call := paid_call(event)):
            return
        key, is_end = hash(event.span.span_id), isinstance(event, EndSpanEvent)
        if event._refusable and (seat := _offered.get(event.replaces)):
            self._seat = seat
            if not seat.take(None):  # a request at home, or another job's, has taken the seat
                object.__setattr__(event, "replaces", None)
        if (seat := self._seat) and seat.operation == call.operation:
            if is_end:
                seat.request_ended(key, has_usage=call.token_usage is not None)
            else:
                seat.request_began(key)
