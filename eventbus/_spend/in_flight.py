"""The calls that a limit has let through, and the queue of calls that wait for them to end.

A call waits only for calls that can end without it. It gives up once none has ended for a minute.
"""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextvars import ContextVar
from time import monotonic
from typing import Any

from eventbus import check_guards
from eventbus._core.errors import defer, is_deferred
from eventbus._spend.calls import CallEntry
from eventbus._spend.estimates import NO_ESTIMATE, NOTHING, LastCosts, Tally, shortfall
from eventbus._support.bounded import Bounded
from eventbus._support.waits import Latch, is_on_a_loop, running_task

_PATIENCE_SECONDS = 60.0
# After this long, a stream that nobody reads or a waiter that does not run is no longer waited for.
_IDLE_SECONDS = 5.0
# The first in a queue looks for room that another process has freed. The others look only for a guard's stop.
_FIRST_POLL_SECONDS, _POLL_SECONDS = 0.1, 1.0
_MAX_CALLERS = 8
# The task or thread that runs this code, after those that started it and have made calls themselves.
_callers: ContextVar[tuple[object, ...]] = ContextVar("eventbus.callers", default=())
# The waiting calls, of every limit, whose callers have other calls in flight. Those cannot end meanwhile.
_holding_up: dict["Admission", None] = {}


def _callers_here() -> tuple[object, ...]:
    caller = weakref.ref(task) if (task := running_task()) else threading.get_ident()
    if caller not in (callers := _callers.get())[-1:]:
        hash(caller)  # once its task has gone, a weak reference can be hashed only if it was before
        _callers.set(callers := (*callers[-_MAX_CALLERS:], caller))
    return callers


class CallsInFlight:
    """Those of one budget, or of one quota's account in this process."""

    #: The sum of their estimates.
    held = NOTHING
    #: When a call last ended while others waited.
    moved_at = 0.0

    def __init__(self, lock: "threading.RLock") -> None:
        self.lock = lock
        #: By span id, oldest first.
        self.admitted: Bounded[Admission] = Bounded()
        self.queue: OrderedDict[Admission, None] = OrderedDict()
        self.last_costs: LastCosts = Bounded(limit=1000)

    def remove(self, span_id: str) -> "Admission | None":
        with self.lock:
            if admission := self.admitted.pop(span_id, None):
                self.held = self.held.minus(admission.held.amounts) if self.admitted else NOTHING
            return admission

    def end(self, span_id: str) -> None:
        """Call this once the call's spend is counted."""
        with self.lock:
            if self.queue and span_id in self.admitted:
                self.moved_at = monotonic()
                self.wake_first()
            self.remove(span_id)

    def note_chunk(self, span_id: str) -> None:
        if admission := self.admitted.get(span_id):
            admission.is_read = True

    def wake_first(self) -> None:
        if self.queue:
            next(iter(self.queue)).latch.set()


class Admission:
    """One call's way past one limit. `earlier` is the same call's, if its request has it estimated afresh."""

    latch: Latch
    held = NO_ESTIMATE
    #: Whether a chunk has been heard.
    is_read = False
    _may_block = True

    def __init__(self, calls: CallsInFlight, call: CallEntry[Any], start: Any, earlier: "Admission | None") -> None:
        self._calls, self.call, self._is_again = calls, call, earlier is not None
        #: When the call last asked for room. Once it is let through, that is when it began.
        self.asked_at = self._came_at = monotonic()
        callers = start.__dict__.get("_callers") or _callers_here()  # a worker's start brings its own
        # A call belongs to whoever opened its span. A library may end a batch's spans only once all have been sent.
        self._caller: object = earlier._caller if earlier else callers[-1]
        around = earlier or calls.admitted.get(start.span and start.span.parent_span_id)
        self._callers: tuple[object, ...] = (*callers, around._caller) if around else callers

    def seek(
        self, guard: object, start: Any, attempt: Callable[[], bool], twin: Callable[[], Awaitable[bool]] | None = None
    ) -> None:
        """Repeat `attempt` until it says that the call may go, or raises. If it can block, a task awaits its `twin`."""
        # Limits are passed in order, or two calls could each hold the room that the other waits for.
        if twin is None and not (self._calls.queue or is_deferred(start)) and attempt():
            return

        async def wait() -> None:
            try:
                while not (self._is_next() and (await twin() if twin else attempt())):
                    await self.latch.await_set(self._stand_in_queue())
                    check_guards()
            finally:
                self._leave_queue()

        if defer(guard, start, wait):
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
            calls.remove(self.call.id)
            if forgotten := calls.admitted.add(self.call.id, self):
                calls.held = calls.held.minus(forgotten.held.amounts)
            if self.call.estimate:
                self.held, calls.held = self.call.estimate, calls.held.plus(self.call.estimate.amounts)

    def waits_for_a_price(self) -> bool:
        """Calls that nothing prices go one at a time, until the end of one tells what they cost."""
        if (unpriced := self.call.estimate.unpriced) is None:
            return False
        if unpriced in self._calls.last_costs:
            return True  # one has ended since the estimate was made, so the next attempt will know
        return self._can_wait() and any(ends and each.held.unpriced == unpriced for each, ends in self._others())

    def waits_for_room(self, limits: Mapping[str, int], settled: Tally, needed: Tally | None) -> bool:
        """For a call that only calls in flight leave no room. `needed` is None if the limit does not reserve."""
        sums = {True: NOTHING, False: NOTHING}
        for other, ends in self._others():
            sums[ends] = sums[ends].plus(other.held.amounts._replace(llm_calls=0))
        if needed is None:
            return self._can_wait() and shortfall(limits, settled, sums[True], NOTHING) is not None
        return self._can_wait() and shortfall(limits, settled, sums[False], needed) is None

    def _others(self) -> Iterator[tuple["Admission", bool]]:
        """The other calls in flight, each with whether it can be expected to end soon."""
        waiters, now = list(_holding_up), monotonic()
        waiting = {*self._callers, *(caller for waiter in waiters for caller in waiter._callers)}
        # A call that waits for a later limit has passed this one, and will go once it has room there.
        on_their_way = {waiter.call.id for waiter in waiters if not waiter._is_again}
        with self._calls.lock:
            others = [each for span_id, each in list(self._calls.admitted.items()) if span_id != self.call.id]
        for other in others:
            is_held_up, age = other._caller in waiting and other.call.id not in on_their_way, now - other.asked_at
            is_stale = age > _PATIENCE_SECONDS or (age > _IDLE_SECONDS and other._is_left_unread())
            yield other, not (is_held_up or is_stale)

    def _is_left_unread(self) -> bool:
        """Whether its task has returned it as a stream, perhaps to code that gathers all its streams before reading."""
        if self.is_read or not isinstance(self._caller, weakref.ref):
            return False
        return (task := self._caller()) is None or (hasattr(task, "done") and task.done())

    def _can_wait(self) -> bool:
        return self._may_block and monotonic() - max(self._came_at, self._calls.moved_at) < _PATIENCE_SECONDS

    def _holds_others_up(self) -> bool:
        return self._is_again or any(each._caller in self._callers for each in list(self._calls.admitted.values()))

    def _is_next(self) -> bool:
        queue, self.asked_at = self._calls.queue, monotonic()
        with self._calls.lock:
            self.latch = Latch()
            self.latch.step_seconds = _POLL_SECONDS
            while queue and self.asked_at - (first := next(iter(queue))).asked_at > _IDLE_SECONDS:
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
