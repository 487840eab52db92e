"""A guard for spend that outlives a run: across requests, processes and restarts."""

import math
import os
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import eventbus
from eventbus import ChargeEvent, EndSpanEvent, Event, EventListener, RunStopped, paid_call
from eventbus._core import sources
from eventbus._spend.calls import CallEntry, CallReader, CallState
from eventbus._spend.estimates import (
    NOTHING,
    Estimator,
    Reserve,
    Tally,
    checked_limits,
    shortfall,
    warn_of_gap,
)
from eventbus._spend.periods import PERIODS, Period, window_at
from eventbus._spend.prices import Amount, Prices, price_list, to_decimal, to_units
from eventbus._spend.refusals import QuotaExceeded, Spend
from eventbus._spend.stores.base import Account, Ask, Change, Standing
from eventbus._support.bounded import Bounded
from eventbus._support.fork import lazy_import, new_lock
from eventbus._support.log import Once

if TYPE_CHECKING:
    from redis import Redis

_NANODOLLAR = to_units(Decimal("1e-9"))
# Redis's scripts count in doubles, which are exact up to here: nine million dollars.
_MOST = 9 * 10**15


class _Hold(NamedTuple):
    """What a quota keeps about a paid call."""

    account: Account
    #: The hold's name in the store, or "" if the call has none there.
    name: str = ""
    estimate: Tally = NOTHING
    #: What an unbilled call was settled at, to take back if its usage is learned after all.
    settled: Change | None = None


# The whole process shares these, because a quota may be made anew for each request.
_is_first = Once()
_lock = new_lock()
_unbilled: Bounded[CallEntry[_Hold]] = Bounded()


class Quota(EventListener):
    """Limits what `key` may spend in each `period`, in every process that shares `store`. Raises `QuotaExceeded`.

    `store` is the path of a SQLite file, or a Redis client. If it fails, calls go ahead and their spend is written
    when it is back, unless `on_store_error` is "refuse". The other arguments are as for `Budget`.
    """

    event_classes = (
        eventbus.LlmGenerationRequestEvent,
        eventbus.LlmGenerationResponseEvent,
        eventbus.ModelCallStartEvent,
        eventbus.ModelCallEndEvent,
        ChargeEvent,
    )
    refuses_starts = True

    def __init__(
        self,
        key: str,
        *,
        cost: Amount | None = None,
        tokens: int | None = None,
        llm_calls: int | None = None,
        period: Period = "day",
        store: "str | os.PathLike[str] | Redis" = "eventbus-quotas.db",
        prices: Prices = None,
        reserve: Reserve = True,
        reserve_seconds: float = 600.0,
        on_store_error: Literal["allow", "refuse"] = "allow",
    ) -> None:
        with lazy_import():
            from eventbus._spend.stores.ledger import ledger_for  # it registers handlers for exit and fork

        if not isinstance(key, str):
            raise TypeError(f"a quota's key is text, such as 'tenant:acme', not {type(key).__name__}")
        if period not in PERIODS:
            raise ValueError(f"period must be 'hour', 'day', 'month' or None, not {period!r}")
        if on_store_error not in ("allow", "refuse"):
            raise ValueError(f"on_store_error must be 'allow' or 'refuse', not {on_store_error!r}")
        self._allowed = checked_limits("Quota", cost, prices, tokens=tokens, llm_calls=llm_calls)
        self._limits = {
            name: to_units(limit) // _NANODOLLAR if isinstance(limit, Decimal) else int(limit)
            for name, limit in self._allowed.items()
        }
        if max(self._limits.values()) > _MOST:
            raise ValueError("a quota can be at most 9,000,000 dollars, or 9e15 tokens or calls")
        self._key, self._period = key, period
        self._refuses_without_store = on_store_error == "refuse"
        self._prices = price_list(prices)
        self._estimate = Estimator(reserve, reserve_seconds, self._prices)
        self._ledger = ledger_for(store)
        self._calls: CallReader[_Hold] = CallReader(_unbilled, (self._ledger, key, period))
        self._ledger.check(self)

    @property
    def spent(self) -> Spend:
        """The real spend of this period, from the store. Raises `ConnectionError` if that does not answer."""
        return _as_spend(self._standing().spent)

    @property
    def estimated(self) -> Spend:
        """The estimates of calls that may have been billed but gave no usage. They count, but are not in `spent`."""
        return _as_spend(self._standing().estimated)

    @property
    def reserved(self) -> Spend:
        """The estimates of the calls in flight."""
        return _as_spend(self._standing().reserved)

    @property
    def remaining(self) -> Spend:
        """The limits, less what is spent, estimated and reserved."""
        standing = self._standing()
        left = _as_spend(Tally(**self._limits).beyond(_settled(standing).plus(standing.reserved)))
        return Spend(**{name: getattr(left, name) if name in self._limits else None for name in Tally._fields})

    def __call__(self, event: Any) -> None:
        if isinstance(event, ChargeEvent):
            cost = _in_nanodollars(Tally(to_units(event.cost)))
            self._ledger.settle(Change(self._account_at(event.timestamp), "", cost), event)
        elif isinstance(event, EndSpanEvent) and paid_call(event):
            self._settle(event)
        elif paid_call(event):
            with _lock:
                call = self._calls.open(event)
            call.note = _Hold(self._account_at(event.timestamp))
            if (outer := call.withdraws) and outer.note:  # this request takes over the hold of the span around it
                call.note, outer.note = outer.note, _Hold(outer.note.account)
            if not call.is_afterwards:
                self._admit(event, call, self._needs(event))

    def _readmit(self, start: Any) -> None:
        call, needed = self._calls.find(start.span.span_id), self._needs(start)
        # An estimate that still covers the call, and not by far, is not worth another round trip.
        if call and call.note and not all(n <= held <= n * 1.25 for n, held in zip(needed, call.note.estimate)):  # noqa: B905
            self._admit(start, call, needed)

    def _needs(self, start: Event) -> Tally:
        is_text = isinstance(start, eventbus.LlmGenerationRequestEvent)
        cost, tokens, _ = self._estimate(start)
        return Tally(min(-(-cost // _NANODOLLAR), _MOST), min(tokens, _MOST), int(is_text))

    def _admit(self, start: Any, call: CallEntry[_Hold], needed: Tally) -> None:
        assert call.note is not None
        account, earlier, now = call.note.account, call.note.name, sources.wall_ns() // 10**9
        hold = earlier or (call.id if start.owns_span else "")
        limits = {name: limit for name, limit in self._limits.items() if name != "llm_calls" or needed.llm_calls}
        held = self._ledger.claim(start, account, needed)[0]  # the quotas of one key share a call's hold
        ask = Ask(account, now, limits, hold, held, now + math.ceil(min(self._estimate.seconds, 1e9)))
        # Whatever happens next, the span's end gives back what the store holds for it.
        call.note = _Hold(account, earlier, needed)
        try:
            standing = self._ledger.exchange(ask, self)
        except ConnectionError as error:
            if error.__cause__:  # it was sent, and may have been granted
                call.note = _Hold(account, hold, needed)
            if self._refuses_without_store:
                raise RunStopped(f"{error}, and on_store_error is 'refuse'") from None
            return
        except BaseException:  # an interruption
            call.note = _Hold(account, hold, needed)
            raise
        if standing is not None:
            raise self._refusal(ask, standing, start.timestamp)
        call.note = _Hold(account, hold, needed)

    def _refusal(self, ask: Ask, standing: Standing, timestamp: int) -> QuotaExceeded:
        settled = _settled(standing)
        lack = shortfall(ask.limits or {}, settled, standing.reserved, ask.needed)
        assert lack is not None
        name = lack.limit
        spent = getattr(_as_spend(settled.plus(Tally(llm_calls=standing.reserved.llm_calls))), name)
        estimate = getattr(_as_spend(ask.needed), name) if lack.is_by_estimate else None
        resets_at = window_at(self._period, timestamp).ends
        return QuotaExceeded(name, self._allowed[name], spent, lack.temporary, estimate, self._key, resets_at)

    def _settle(self, end: EndSpanEvent) -> None:
        with _lock:
            call = self._calls.close(end)
        began = end.timestamp - (end.duration_ns or 0)
        hold = call.note or _Hold(self._account_at(began))  # a call belongs to the period in which it began
        if call.state is CallState.REFUSED:
            if hold.name:
                self._ledger.settle(Change(hold.account, hold.name))
            return
        cost = self._prices.cost_of(call.bill, began)
        is_a_call = isinstance(end, eventbus.LlmGenerationResponseEvent) and not call.is_withdrawn
        spent = _in_nanodollars(Tally(cost.units if cost else 0, call.tokens, int(is_a_call)))
        change, estimate = Change(hold.account, hold.name, spent), hold.estimate
        if (other := call.retried_as or call.corrects) and other.note:
            estimate = other.note.estimate._replace(llm_calls=0)
            if wrong := other.note.settled:
                billed = wrong.spent._replace(llm_calls=0)
                self._ledger.settle(Change(wrong.account, "", NOTHING.minus(billed), NOTHING.minus(wrong.estimated)))
        if call.state is CallState.SETTLED:
            self._estimate.learn(end, "Quota" if "cost" in self._limits else None)
            if cost is None and "cost" in self._limits:
                warn_of_gap(_is_first, "Quota", "price", end)
        elif call.state is CallState.UNBILLED and not call.was_rejected:
            if any(estimate[:2]):
                change = change._replace(estimated=estimate.beyond(spent._replace(llm_calls=0)))
            call.note = _Hold(hold.account, "", estimate, change)
            if self._limits.keys() & {"tokens", "cost"} and not call.is_pending:
                warn_of_gap(_is_first, "Quota", "usage", end)
        self._ledger.settle(change, end)

    def _account_at(self, nanoseconds: int) -> Account:
        window = window_at(self._period, nanoseconds)
        return Account(self._key.encode(errors="surrogatepass"), window.name, window.kept_until)

    def _standing(self) -> Standing:
        now = sources.wall_ns()
        standing = self._ledger.exchange(Ask(self._account_at(now), now // 10**9), self, insist=True)
        assert standing is not None
        return standing


def _settled(standing: Standing) -> Tally:
    """Every call that was made is in `spent`, so only its tokens and cost can be estimates."""
    return standing.spent.plus(standing.estimated._replace(llm_calls=0))


def _in_nanodollars(tally: Tally) -> Tally:
    return Tally(min((tally.cost + _NANODOLLAR // 2) // _NANODOLLAR, _MOST), min(tally.tokens, _MOST), tally.llm_calls)


def _as_spend(tally: Tally) -> Spend:
    return Spend(cost=to_decimal(tally.cost * _NANODOLLAR), tokens=tally.tokens, llm_calls=tally.llm_calls)
