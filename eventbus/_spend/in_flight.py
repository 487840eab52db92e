"""The calls that a limit has let through, and the queue of calls that wait for them to end.

A call waits only for calls that can end without it. It gives up once the queue has not moved for a minute.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar
from time import monotonic
from typing import Any

from eventbus import check_guards
from eventbus._core.waiting import defer, is_deferred
from eventbus._spend.calls import CallEntry
from eventbus._spend.estimates import NOTHING, Estimate, LastCosts, Tally, shortfall
from eventbus._support.bounded import Bounded
from eventbus._support.waits import Latch, is_on_a_loop, running_task

PATIENCE_SECONDS = 60.0
# After this long, a stream that nobody reads or a waiter that does not run is no longer waited for.
_IDLE_SECONDS = 5.0
# The first in a queue looks for room that another process has freed. The others look only for a guard's stop.
_FIRST_POLL_SECONDS, _POLL_SECONDS = 0.1, 1.0
_MAX_CALLERS = 8
# The task or thread that runs this code, after those that started it and have made calls themselves.
_callers: ContextVar[tuple[object, ...]] = ContextVar("eventbus.callers", default=())
# The waiting turns, of every limit, whose callers have calls in flight. Those calls cannot end meanwhile.
_holding_up: dict["Turn", None] = {}


class Flight:
    #: Whether a chunk has been heard.
    is_read = False

    def __init__(self, call: CallEntry[Any], caller: object) -> None:
        self.call, self.caller, self.began = call, caller, monotonic()
        self.estimate: Estimate = call.estimate

    def is_left_unread(self, now: float) -> bool:
        """Whether its task has returned it as a stream, perhaps to code that gathers all its streams before reading."""
        if self.is_read or now - self.began < _IDLE_SECONDS or not isinstance(self.caller, weakref.ref):
            return False
        return (task := self.caller()) is None or bool(getattr(task, "done", bool)())


class CallsInFlight:
    """Those of one budget, or of one quota's account in this process."""

    def __init__(self, lock: "threading.RLock") -> None:
        self.lock = lock
        #: By span id, oldest first.
        self.flights: Bounded[Flight] = Bounded()
        #: The sum of their estimates.
        self.held = NOTHING
        self.last_costs: LastCosts = Bounded(limit=1000)
        self.queue: OrderedDict[Turn, None] = OrderedDict()
        #: When a call last ended while others waited.
        self.moved_at = 0.0

    def remove(self, span_id: str) -> None:
        with self.lock:
            if flight := self.flights.pop(span_id, None):
                self.held = self.held.minus(flight.estimate.amounts) if self.flights else NOTHING

    def end(self, span_id: str) -> None:
        """Call this once the call's spend is counted."""
        with self.lock:
            if self.queue and span_id in self.flights:
                self.moved_at = monotonic()
                self.wake_first()
            self.remove(span_id)

    def note_chunk(self, span_id: str) -> None:
        if flight := self.flights.get(span_id):
            flight.is_read = True

    def wake_first(self) -> None:
        if self.queue:
            next(iter(self.queue)).latch.set()


class Turn:
    """One call's way past one limit. With `is_again`, the call had been let through, and is estimated afresh."""

    latch: Latch
    _may_block = True

    def __init__(self, calls: CallsInFlight, call: CallEntry[Any], start: Any, *, is_again: bool = False) -> None:
        self._calls, self._call, self._start, self._is_again = calls, call, start, is_again
        self._began = self._ran_at = monotonic()
        self._caller = weakref.ref(task) if (task := running_task()) else threading.get_ident()
        if self._caller not in (callers := _callers.get())[-1:]:
            _callers.set(callers := (*callers[-_MAX_CALLERS:], self._caller))
        around = calls.flights.get(start.span and start.span.parent_span_id)
        self._callers = (*callers, around.caller) if around else callers

    def take(self, guard: object, attempt: Callable[[], bool], awaited: Callable[[], Awaitable[bool]] | None) -> None:
        """Repeat `attempt` until it says that the call may go, or raises. `awaited` is its twin, if it would block."""
        # Limits are passed in order, or two calls could each hold the room that the other waits for.
        if awaited is None and not (self._calls.queue or is_deferred(self._start)) and attempt():
            return

        async def wait() -> None:
            try:
                while not (self._is_next() and (await awaited() if awaited else attempt())):
                    await self.latch.await_set(self._stand_in_queue())
                    check_guards()
            finally:
                self._leave_queue()

        if defer(guard, self._start, wait):
            return
        self._may_block = not is_on_a_loop()
        try:
            while not (self._is_next() and attempt()):
                self.latch.wait(self._stand_in_queue())
                check_guards()
        finally:
            self._leave_queue()

    def hold(self) -> None:
        """Count the call as in flight, at its estimate."""
        calls = self._calls
        with calls.lock:
            calls.remove(self._call.id)
            forgotten = calls.flights.add(self._call.id, Flight(self._call, self._caller))
            calls.held = calls.held.plus(self._call.estimate.amounts)
            if forgotten:
                calls.held = calls.held.minus(forgotten.estimate.amounts)

    def waits_for_a_price(self) -> bool:
        """Calls that nothing prices go one at a time, until the end of one tells what they cost."""
        if (unpriced := self._call.estimate.unpriced) is None:
            return False
        if unpriced in self._calls.last_costs:
            return True  # one has ended since the estimate was made, so the next attempt will know
        return self._can_wait() and any(ends and each.estimate.unpriced == unpriced for each, ends in self._others())

    def waits_for_room(self, limits: Mapping[str, int], settled: Tally, needed: Tally | None) -> bool:
        """For a call that only calls in flight leave no room. `needed` is None if the limit does not reserve."""
        sums = {True: NOTHING, False: NOTHING}
        for flight, can_end in self._others():
            sums[can_end] = sums[can_end].plus(flight.estimate.amounts._replace(llm_calls=0))
        if needed is None:
            return self._can_wait() and shortfall(limits, settled, sums[True], NOTHING) is not None
        return self._can_wait() and shortfall(limits, settled, sums[False], needed) is None

    def _others(self) -> Iterator[tuple[Flight, bool]]:
        """The other calls in flight, each with whether it is worth waiting for."""
        turns, now = list(_holding_up), monotonic()
        waiting = {*self._callers, *(caller for turn in turns for caller in turn._callers)}
        # A call that waits for a later limit has passed this one, and will go once it has room there.
        on_their_way = {turn._call.id for turn in turns if not turn._is_again}
        with self._calls.lock:
            flights = [flight for flight in list(self._calls.flights.values()) if flight.call.id != self._call.id]
        for flight in flights:
            is_held_up = flight.caller in waiting and flight.call.id not in on_their_way
            yield flight, not (is_held_up or now - flight.began > PATIENCE_SECONDS or flight.is_left_unread(now))

    def _can_wait(self) -> bool:
        return self._may_block and monotonic() - max(self._began, self._calls.moved_at) < PATIENCE_SECONDS

    def _holds_others_up(self) -> bool:
        return self._is_again or any(each.caller in self._callers for each in list(self._calls.flights.values()))

    def _is_next(self) -> bool:
        queue, self._ran_at = self._calls.queue, monotonic()
        with self._calls.lock:
            self.latch = Latch()
            self.latch.step_seconds = _POLL_SECONDS
            while queue and self._ran_at - (first := next(iter(queue)))._ran_at > _IDLE_SECONDS:
                first._leave_queue()  # its loop has stopped, or its thread was left behind by a fork
            if not queue or first is self or not self._can_wait():
                return True
            return self not in queue and self._holds_others_up()

    def _stand_in_queue(self) -> float:
        """Return how many seconds to wait before the next attempt."""
        queue = self._calls.queue
        with self._calls.lock:
            if self in queue:
                return _FIRST_POLL_SECONDS if next(iter(queue)) is self else _POLL_SECONDS
            queue[self] = None
            if self._holds_others_up():
                _holding_up[self] = None
                queue.move_to_end(self, last=False)
        return 0  # a call may have ended since the attempt

    def _leave_queue(self) -> None:
        with self._calls.lock:
            if self in self._calls.queue:
                del self._calls.queue[self]
                _holding_up.pop(self, None)
                self._calls.wake_first()
