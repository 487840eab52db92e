"""A guard that stops a run once it has spent its allowance."""

import time
from typing import Any

from eventbus import EndSpanEvent, Event, StartSpanEvent, record_event
from eventbus._core.errors import is_deferred
from eventbus._spend.calls import CallEntry, CallState
from eventbus._spend.estimates import NO_STAND_IN, NOTHING, OnUnknown, Reason, Reserve, StandIn, Tally, shortfall
from eventbus._spend.in_flight import Admission, CallsInFlight
from eventbus._spend.limits import BudgetExceeded, Limit, Spend, WarnAt, lack_of_price
from eventbus._spend.prices import Amount, Prices
from eventbus._spend.stats import PAID_KINDS, RunStats, kind_of
from eventbus._text import CHUNKS

# The limits that apply to each kind of start. A plain step costs nothing, so it may finish off a paid reply.
_LIMITS_FOR = {
    "llm": ("tokens", "cost", "llm_calls", "seconds"),
    "model": ("tokens", "cost", "seconds"),
    "tool": ("tokens", "cost", "tool_calls", "seconds"),
    "agent": ("tokens", "cost", "seconds"),
    None: ("seconds",),
}
_ON_SPEND = ("tokens", "cost")
# One reply seldom asks for this many tools.
_MANY_TOOLS = 16


class Budget(Limit):
    """Once a limit is reached, raises `BudgetExceeded` at the next call, and at every start after that.

    `cost` is in US dollars, with `prices` as for `RunStats`. `seconds` count from when the budget is made. A call
    waits while the estimates of those in flight fill the budget. With `reserve`, its own estimate must fit as well.
    Each share in `warn_at` gives a `LimitWarningEvent`. A model that has no price gets one call under a cost limit:
    none with `on_unknown="refuse"`, and any number with "allow".
    """

    first_chunk_only = True
    _reached: Reason | None = None
    # The sums of what stands in for the bills that calls lack.
    _estimated = _unknown = NOTHING
    _unestimated: tuple[Any, Admission] | None = None
    # The span of the latest reply that asked for tools, and how many it has asked for.
    _tools_asked = "", 0

    def __init__(
        self,
        *,
        tokens: int | None = None,
        cost: Amount | None = None,
        llm_calls: int | None = None,
        tool_calls: int | None = None,
        seconds: float | None = None,
        prices: Prices = None,
        reserve: Reserve = False,
        reserve_seconds: float = 600.0,
        warn_at: WarnAt = None,
        on_unknown: OnUnknown = None,
    ) -> None:
        counts = {"tokens": tokens, "llm_calls": llm_calls, "tool_calls": tool_calls, "seconds": seconds}
        prices = False if cost is None and prices is None else prices
        super().__init__(counts, cost, prices, reserve, reserve_seconds, warn_at, on_unknown)
        if seconds is not None:
            self.first_chunk_only = False  # a time limit stops a stream at its next chunk
        self._stats = RunStats(prices=prices)
        self._limits_on_spend = {name: limit for name, limit in self._limits.items() if name in _ON_SPEND}
        self._lock = self._stats._lock
        self._calls = CallsInFlight(self._lock)
        self._made_at = time.monotonic()

    @property
    def spent(self) -> RunStats:
        """The live totals that the limits are held against. Calls are priced only with `cost` or `prices`."""
        return self._stats

    @property
    def reserved(self) -> Spend:
        """The estimates of the calls in flight."""
        with self._lock:
            self._update_holds()
            return self._as_spend(self._calls.held)

    @property
    def estimated(self) -> Spend:
        """The estimates of calls that may have been billed but gave no usage. They count, but are not in `spent`."""
        with self._lock:
            self._update_holds()
            return self._as_spend(self._estimated)

    @property
    def tripped(self) -> bool:
        """Whether it has refused anything for good."""
        return self._reached is not None

    def raise_if_stopped(self) -> None:
        """Raise if a token, cost or time limit is reached. A call that has begun is within the limits on calls."""
        with self._lock:
            if reached := self._check(("tokens", "cost", "seconds")):
                raise self._refusal(reached)

    def __call__(self, event: Event) -> None:
        kind = kind_of(type(event))
        if isinstance(event, StartSpanEvent):
            self._admit(event, kind)
        elif isinstance(event, EndSpanEvent):
            self._end(event, kind)
        else:
            self._stats._during(event, kind)
            if kind == "chunk" and event.span:
                self._calls.note_chunk(event.span.span_id)
            if "seconds" in self._limits and isinstance(event, CHUNKS) and self._check(("seconds",)):
                raise self._refusal(Reason("seconds"))
        if self._warn_at:
            self._warn()

    def _warn(self) -> None:
        with self._lock:
            due = [(name, share, amount) for name, share, amount in self._warn_at if self._spend(name) >= amount]
            self._warn_at = [each for each in self._warn_at if each not in due]
            warnings = [self._warning(name, share, self._spend(name)) for name, share, _ in due]
        for event in warnings:
            record_event(event)

    def _admit(self, start: Any, kind: str | None) -> None:
        is_paid = kind in PAID_KINDS
        if not start._refusable or (is_paid and start.replayed):
            return self._stats._begin(start, kind)
        # A call is checked and counted as one step, so that threads cannot share the last call.
        with self._lock:
            call = self._stats._open_call(start) if is_paid else None
            earlier = self._release(call.withdraws) if call and call.withdraws else None
            self._check(_LIMITS_FOR[kind])
            # Tools that have no spans are counted only once they have run, so agents in parallel can pass the limit.
            if "tool_calls" in self._limits and self._spend("tool_calls") > self._limits["tool_calls"]:
                self._reached = self._reached or Reason("tool_calls")
            if self._reached:
                raise self._refusal(self._reached)
            if call and not start.owns_span:  # nothing ties a start by hand to an end, so it holds nothing
                self._estimate(start, call)
            self._stats._count_start(start, kind, call)
        if call and start.owns_span:
            self._find_room(start, call, earlier)

    def _readmit(self, start: Any) -> None:
        if call := self._stats._paid.find(start.span.span_id):
            earlier = self._release(call)
            if not start.replayed:
                self._find_room(start, call, earlier)

    def _may_refuse_tools(self, span: object) -> bool:
        return "tool_calls" in self._limits and self._limits["tool_calls"] - self._spend("tool_calls") < _MANY_TOOLS

    def _judge_tool_call(self, start: Any, is_forced: bool) -> None:
        """A tool that has no span can be stopped only at the reply that asks for it. A forced one is mere output."""
        if "tool_calls" not in self._limits or is_forced:
            return
        with self._lock:
            span_id, earlier = self._tools_asked
            self._tools_asked = start.span.span_id, (asked := earlier + 1 if span_id == start.span.span_id else 1)
            if self._spend("tool_calls") + asked > self._limits["tool_calls"]:
                reason = Reason("tool_calls", estimate=asked if asked > 1 else None)
                self._reached = self._reached or reason
                raise self._refusal(reason)

    def _find_room(self, start: Any, call: CallEntry[Any], earlier: Admission | None) -> None:
        calls, estimator = self._calls, self._estimator
        if not (self._limits_on_spend or estimator.reserves):
            return
        admission = Admission(calls, call, start, earlier)
        with self._lock:
            may_be_refused = estimator.reserves or estimator.refuses_unknown or None in calls.last_costs.values()
            if not (may_be_refused or calls.admitted or calls.queue or is_deferred(start) or self._check(_ON_SPEND)):
                self._unestimated = start, admission
                return admission.hold()
        admission.seek(self, start, lambda: self._attempt(start, call, admission))

    def _estimate_lone_call(self) -> None:
        """A call that is alone in flight and ends with its bill, as most do, never needs an estimate."""
        if self._unestimated:
            (start, admission), self._unestimated = self._unestimated, None
            if self._calls.admitted.get(admission.call.id) is admission:
                admission.call.estimate = self._estimator.estimate(start, self._calls.last_costs, self._cost_left)
                admission.hold()

    def _estimate(self, start: Any, call: CallEntry[Any]) -> None:
        call.estimate = self._estimator.estimate(start, self._calls.last_costs, self._cost_left)
        if call.estimate.is_refused:
            reason = lack_of_price(start)
            if self._estimator.refuses_unknown:
                self._reached = self._reached or reason
            raise self._refusal(reason)

    def _attempt(self, start: Any, call: CallEntry[Any], admission: Admission) -> bool:
        """Let the call go, or return False for it to wait, or raise."""
        self._estimate(start, call)  # outside the lock, because the first price loads a library
        needed = call.estimate.amounts if self._estimator.reserves else None
        with self._lock:
            self._update_holds()
            settled = Tally(self._spend("cost"), self._spend("tokens"))
            if lack := shortfall(self._limits_on_spend, settled, self._calls.held, needed or NOTHING):
                if lack.temporary and admission.waits_for_room(self._limits_on_spend, settled, needed):
                    return False
                if not lack.temporary:
                    self._reached = self._reached or lack
                if needed or not lack.temporary:
                    raise self._refusal(lack)
            if admission.waits_for_a_price():
                return False
            admission.hold()
        return True

    def _end(self, end: EndSpanEvent, kind: str | None) -> None:
        if kind not in PAID_KINDS:
            self._stats._end(end, kind)
            return
        cost = self._prices.cost_at(end)
        with self._lock:
            call = self._stats._end(end, kind)
            assert call is not None
            if not (call.state is CallState.SETTLED and (cost or "cost" not in self._limits)):
                self._estimate_lone_call()
            elif self._unestimated and self._unestimated[1].call is call:
                self._unestimated = None
            if call.corrects:
                self._count_stand_in(call.corrects, NO_STAND_IN)
            self._count_stand_in(call, self._estimator.stand_in(call, end, cost, self._calls.last_costs))
            self._calls.end(call.id)

    def _release(self, call: CallEntry[Any]) -> Admission | None:
        with self._lock:
            self._count_stand_in(call, NO_STAND_IN)
            return self._calls.remove(call.id)

    def _update_holds(self) -> None:
        """Bring the estimates up to date. One that was reserved and has run out counts until its call ends."""
        self._estimate_lone_call()
        admitted, expired_before = self._calls.admitted, time.monotonic() - self._reserve_seconds
        while admitted and (oldest := next(iter(admitted.values()))).asked_at <= expired_before:
            self._calls.end(oldest.call.id)
            if self._estimator.reserves:
                self._count_stand_in(oldest.call, StandIn(oldest.held.amounts))

    def _count_stand_in(self, call: CallEntry[Any], new: StandIn) -> None:
        if new is not (old := call.stand_in or NO_STAND_IN):
            self._estimated = self._estimated.plus(new.estimated).minus(old.estimated)
            self._unknown = self._unknown.plus(new.unknown).minus(old.unknown)
            call.stand_in = new

    def _check(self, names: tuple[str, ...]) -> Reason | None:
        for name in names:
            if name not in self._limits:
                continue
            is_reached = self._spend(name) >= self._limits[name]
            if is_reached or getattr(self._unknown, name, 0):
                reason = Reason(name, unknown=None if is_reached else "spend")
                self._reached = self._reached or reason
                return reason
        return None

    def _spend(self, name: str) -> Any:
        counts = self._stats._counts
        if name == "cost":
            return counts["cost"] + self._estimated.cost
        if name == "tokens":
            return counts["input_tokens"] + counts["output_tokens"] + self._estimated.tokens
        if name == "seconds":
            return time.monotonic() - self._made_at
        return self._stats._call_total(name.removesuffix("_calls"))

    def _cost_left(self) -> int:
        return int(self._limits["cost"] - self._spend("cost"))

    def _refusal(self, reason: Reason) -> BudgetExceeded:
        name, temporary, estimate, unknown, advice = reason
        spent, needed = self._shown(name, self._spend(name)), estimate and self._shown(name, estimate)
        return BudgetExceeded(name, self._allowed[name], spent, temporary, needed, unknown, advice)
