"""A guard that stops a run once it has spent its allowance."""

import time
from decimal import Decimal
from typing import Any, NamedTuple

from eventbus import EndSpanEvent, Event, EventListener, StartSpanEvent, record_event
from eventbus._spend.calls import CallEntry, CallState
from eventbus._spend.estimates import (
    NOTHING,
    Estimator,
    OnUnknown,
    Reserve,
    Tally,
    checked_limits,
    says_refuse,
    shortfall,
    warn_of_gap,
)
from eventbus._spend.limits import BudgetExceeded, Number, Spend, Unknown, WarnAt, amount_at, checked_shares, warning
from eventbus._spend.prices import Amount, Prices, to_decimal, to_units
from eventbus._spend.stats import PAID_KINDS, RunStats, kind_of
from eventbus._support.bounded import Bounded
from eventbus._support.log import Once
from eventbus._text.describe import CHUNKS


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


# The limits that apply to each kind of start. A plain step costs nothing, so it may finish off a paid reply.
_LIMITS_FOR = {
    "llm": ("tokens", "cost", "llm_calls", "seconds"),
    "model": ("tokens", "cost", "seconds"),
    "tool": ("tokens", "cost", "tool_calls", "seconds"),
    "agent": ("tokens", "cost", "seconds"),
    None: ("seconds",),
}


class _Reason(NamedTuple):
    """Why a budget refuses."""

    limit: str
    #: The estimate that did not fit, if that was why.
    estimate: int | None = None
    unknown: Unknown = None


class Budget(EventListener):
    """Once a limit is reached, raises `BudgetExceeded` at the next call, and at every start after that.

    `cost` is in US dollars, with `prices` as for `RunStats`. `seconds` count from when the budget is made. With
    `reserve`, a paid call must also fit beside the estimates of those in flight, each held for `reserve_seconds`.
    Each share in `warn_at` gives a `LimitWarningEvent`. `on_unknown="refuse"` stops at spend that it cannot count.
    """

    refuses_starts = first_chunk_only = _limits_model_calls = True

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
        on_unknown: OnUnknown = "allow",
    ) -> None:
        counts = {"tokens": tokens, "llm_calls": llm_calls, "tool_calls": tool_calls, "seconds": seconds}
        self._allowed = checked_limits("Budget", cost, prices, **counts)
        if seconds is not None:
            self.first_chunk_only = False  # a time limit stops a stream at its next chunk
        # The same limits, with the cost as a whole number.
        self._limits: dict[str, Any] = {
            name: to_units(limit) if isinstance(limit, Decimal) else limit for name, limit in self._allowed.items()
        }
        self._stats = RunStats(prices=False if cost is None and prices is None else prices)
        self._estimate = Estimator(reserve, reserve_seconds, self._stats._prices)
        self._reservations = Reservations(self._estimate.seconds)
        self._made_at = time.monotonic()
        self._lock = self._stats._lock
        self._reached: _Reason | None = None
        self._refuses_unknown = says_refuse("on_unknown", on_unknown)
        # The warnings that are still to come: the limit's name, the share, and the amount that it comes to.
        self._thresholds = [
            (name, share, share * limit if name == "seconds" else amount_at(share, limit))
            for share in checked_shares(warn_at)
            for name, limit in self._limits.items()
        ]
        self._is_first = Once()

    @property
    def spent(self) -> RunStats:
        """The live totals that the limits are held against. Calls are priced only with `cost` or `prices`."""
        return self._stats

    @property
    def reserved(self) -> Spend:
        """The estimates of the calls in flight."""
        with self._lock:
            self._reservations.expire()
            return _as_spend(self._reservations.in_flight)

    @property
    def estimated(self) -> Spend:
        """The estimates of calls that may have been billed but gave no usage. They count, but are not in `spent`."""
        with self._lock:
            self._reservations.expire()
            return _as_spend(self._reservations.estimated)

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
            if "seconds" in self._limits and isinstance(event, CHUNKS) and self._check(("seconds",)):
                raise self._refusal(_Reason("seconds"))
        if self._thresholds:
            self._warn()

    def _warn(self) -> None:
        with self._lock:
            due = [(name, share, amount) for name, share, amount in self._thresholds if self._spend(name) >= amount]
            if not due:
                return
            self._thresholds = [threshold for threshold in self._thresholds if threshold not in due]
            warnings = [warning(name, share, self._shown(name), self._allowed[name]) for name, share, _ in due]
        for event in warnings:
            record_event(event)

    def _admit(self, start: Any, kind: str | None) -> None:
        if not start._refusable:
            return self._stats._begin(start, kind)
        estimate = self._estimate(start) if self._estimate.is_on else NOTHING
        lacks_price = self._refuses_price_of(start)
        # A call is checked and counted as one step, so that threads cannot share the last call.
        with self._lock:
            call = self._stats._open_call(start) if kind in PAID_KINDS else None
            if call and call.withdraws:
                self._reservations.release(call.withdraws.id)
            self._check(_LIMITS_FOR[kind])
            if lacks_price:
                self._reached = self._reached or _Reason("cost", unknown="price")
            if self._reached:
                raise self._refusal(self._reached)
            if estimate is not NOTHING:
                self._reserve(start.span.span_id, estimate._replace(llm_calls=kind == "llm"))
            self._stats._count_start(start, kind, call)

    def _refuses_price_of(self, start: Any) -> bool:
        return self._refuses_unknown and "cost" in self._limits and self._estimate.lacks_price(start)

    def _readmit(self, start: Any) -> None:
        if self._refuses_price_of(start):
            self._reached = self._reached or _Reason("cost", unknown="price")
            raise self._refusal(self._reached)
        if (estimate := self._estimate(start)) is not NOTHING:
            with self._lock:
                self._reservations.release(start.span.span_id)
                self._reserve(start.span.span_id, estimate._replace(llm_calls=kind_of(start.__class__) == "llm"))

    def _reserve(self, span_id: str, estimate: Tally) -> None:
        self._reservations.expire()
        limits = {name: limit for name, limit in self._limits.items() if name in ("tokens", "cost")}
        settled = Tally(self._spend("cost"), self._spend("tokens"))
        if lack := shortfall(limits, settled, self._reservations.in_flight, estimate):
            reason = _Reason(lack.limit, getattr(estimate, lack.limit) if lack.is_by_estimate else None)
            if not lack.temporary:
                self._reached = self._reached or reason
            raise self._refusal(reason, temporary=lack.temporary)
        self._reservations.hold(span_id, estimate)

    def _end(self, end: EndSpanEvent, kind: str | None) -> None:
        added, call = self._stats._end(end, kind)
        if call is None:
            return
        estimate = NOTHING
        if self._estimate.is_on and end.owns_span:
            self._estimate.learn(end, "Budget" if "cost" in self._limits else None)
            with self._lock:
                estimate = self._settle(call, Tally(added.get("cost", 0), call.tokens))
        if self._refuses_unknown:
            unknown = self._estimate.unknown_spend(call, estimate, end.timestamp)
            with self._lock:
                self._reservations.note_unknown(call.id, unknown, call.corrects.id if call.corrects else None)
        if call.state is CallState.UNBILLED:
            if self._limits.keys() & {"tokens", "cost"} and not call.is_pending:
                warn_of_gap(self._is_first, "Budget", "usage", end)
        elif "missing_price" in added and "cost" in self._limits:
            warn_of_gap(self._is_first, "Budget", "price", end)

    def _settle(self, call: CallEntry[Any], real: Tally) -> Tally:
        """Give back the call's hold, and return it. If the call leaves a gap, the hold counts in place of its bill."""
        estimate = self._reservations.release(call.id)
        if call.retried_as:
            estimate = self._reservations.held_for(call.retried_as.id)
        elif call.completes:
            estimate = self._reservations.release(call.completes)
        if call.state is CallState.UNBILLED and any(estimate) and not call.was_rejected:
            self._reservations.settle_at(call.id, estimate.beyond(real))
        return estimate

    def _check(self, names: tuple[str, ...]) -> _Reason | None:
        for name in names:
            if name not in self._limits:
                continue
            is_reached = self._spend(name) >= self._limits[name]
            if is_reached or (self._refuses_unknown and getattr(self._reservations.unknown, name, 0)):
                reason = _Reason(name, unknown=None if is_reached else "spend")
                self._reached = self._reached or reason
                return reason
        return None

    def _spend(self, name: str) -> Any:
        counts, estimated = self._stats._counts, self._reservations.estimated
        if name == "cost":
            return counts["cost"] + estimated.cost
        if name == "tokens":
            return counts["input_tokens"] + counts["output_tokens"] + estimated.tokens
        if name == "seconds":
            return time.monotonic() - self._made_at
        return self._stats._call_total(name.removesuffix("_calls"))

    def _shown(self, name: str, amount: int | None = None) -> Number:
        """An amount in the unit of its limit. By default, what is spent."""
        amount = self._spend(name) if amount is None else amount
        return to_decimal(amount) if name == "cost" else amount

    def _refusal(self, reason: _Reason, *, temporary: bool = False) -> BudgetExceeded:
        name, estimate, unknown = reason
        needed = None if estimate is None else self._shown(name, estimate)
        return BudgetExceeded(name, self._allowed[name], self._shown(name), temporary, needed, unknown)


def _as_spend(tally: Tally) -> Spend:
    return Spend(cost=to_decimal(tally.cost), tokens=tally.tokens, llm_calls=int(tally.llm_calls))
