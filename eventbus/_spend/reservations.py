"""One budget's reservations, and the spend that it cannot see. The budget's lock guards them."""

import time

from eventbus._spend.estimates import NOTHING, Tally
from eventbus._support.bounded import Bounded


class Reservations:
    def __init__(self, seconds: float) -> None:
        #: The estimates of the calls in flight, and those of the calls that ended without usage or never did.
        self.in_flight = self.estimated = NOTHING
        self._seconds = seconds
        # The holds by span id, oldest first, each with the time when it expires.
        self._held: dict[str, tuple[Tally, float]] = {}
        # What each span added to `estimated`, to be taken back if its usage arrives later.
        self._guessed: Bounded[Tally] = Bounded(limit=1000)
        #: The numbers of calls whose cost, and whose tokens, are neither known nor estimated.
        self.unknown = NOTHING
        self._unknown_by_span: Bounded[Tally] = Bounded(limit=1000)

    def hold(self, span_id: str, estimate: Tally) -> None:
        self.release(span_id)
        self._held[span_id] = estimate, time.monotonic() + self._seconds
        self.in_flight = self.in_flight.plus(estimate)

    def held_for(self, span_id: str | None) -> Tally:
        held = self._held.get(span_id or "")
        return held[0] if held else self._guessed.get(span_id, NOTHING)

    def release(self, span_id: str) -> Tally:
        """Take a span's estimate back, wherever it counts now, and return it."""
        if held := self._held.pop(span_id, None):
            self.in_flight = self.in_flight.minus(held[0])
            return held[0]
        estimate = self._guessed.pop(span_id, NOTHING)
        self.estimated = self.estimated.minus(estimate)
        return estimate

    def settle_at(self, span_id: str, estimate: Tally) -> None:
        self._guessed.add(span_id, estimate)
        self.estimated = self.estimated.plus(estimate)

    def note_unknown(self, span_id: str, unknown: Tally, corrected_id: str | None) -> None:
        """Count what a call leaves unknown. Late spend also takes back what the call that it corrects had left."""
        self.unknown = self.unknown.plus(unknown).minus(self._unknown_by_span.pop(corrected_id, NOTHING))
        if any(unknown):
            self._unknown_by_span.add(span_id, unknown)

    def expire(self) -> None:
        now = time.monotonic()
        while self._held and self._held[oldest := next(iter(self._held))][1] <= now:
            self.settle_at(oldest, self.release(oldest))
