"""A guard for spend that outlives a run: across requests, processes and restarts."""

import contextvars
import functools
import math
import os
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import eventbus
from eventbus import ChargeEvent, EndSpanEvent, Event, EventListener, RunStopped, paid_call, record_event
from eventbus._core import sources
from eventbus._core.waiting import defer
from eventbus._spend.calls import SPEND_EVENTS, CallEntry, CallReader, CallState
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
from eventbus._spend.limits import Number, QuotaExceeded, Spend, Unknown, WarnAt, amount_at, checked_shares, warning
from eventbus._spend.prices import Amount, Prices, price_list, to_decimal, to_units
from eventbus._spend.stores.base import Account, Ask, Change, Standing, Threshold, Verdict
from eventbus._support.bounded import Bounded
from eventbus._support.fork import lazy_import, new_lock
from eventbus._support.log import Once

Period = Literal["minute", "hour", "day", "week", "month"] | None
# How each period's window is named in UTC. No name has a colon, because a colon ends the name in a Redis key.
_NAMES = {"minute": "%Y-%m-%dT%H%M", "hour": "%Y-%m-%dT%H", "day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m"}
# An account outlives its period by this much, for the calls that straddle the end, and for clocks that differ.
_KEPT_SECONDS = 3600


class Window(NamedTuple):
    name: str
    #: When the window ends, in UTC.
    ends: datetime | None
    #: When a store may forget the window's accounts, in seconds since the epoch, or 0 for never.
    kept_until: int


def check_period(period: Period) -> None:
    if period not in (*_NAMES, None):
        raise ValueError(f"period must be {', '.join(map(repr, _NAMES))} or None, not {period!r}")


def zone_named(name: str) -> tzinfo:
    if not isinstance(name, str):
        raise TypeError(f"timezone is an IANA name, such as 'America/New_York', not {type(name).__name__}")
    if name == "UTC":  # UTC needs no database of time zones
        return UTC
    with lazy_import():
        from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError(
            f"timezone must be an IANA name, such as 'America/New_York', and {name!r} is none that this machine knows;"
            " if the name is right, install tzdata"
        ) from None


def window_at(period: Period, nanoseconds: int, zone: tzinfo = UTC) -> Window:
    return _window(period, nanoseconds // (60 * 10**9), zone)


@functools.lru_cache(maxsize=1024)
def _window(period: Period, minute: int, zone: tzinfo) -> Window:
    if period is None:
        return Window("always", None, 0)
    now = datetime.fromtimestamp(minute * 60, UTC)
    begins, ends = _bounds(period, now, zone)
    # Another zone's window is named by its bounds, so that two names of one zone share their accounts.
    is_as_in_utc = (begins, ends) == _bounds(period, now, UTC)
    name = f"{begins:{_NAMES[period]}}" if is_as_in_utc else f"{begins:%Y-%m-%dT%H%M}/{ends:%Y-%m-%dT%H%M}"
    return Window(name, ends, int(ends.timestamp()) + _KEPT_SECONDS)


def _bounds(period: str, now: datetime, zone: tzinfo) -> tuple[datetime, datetime]:
    local = now.astimezone(zone)
    if period == "minute":
        return now, now + timedelta(minutes=1)
    if period == "hour":
        begins = now - timedelta(minutes=local.minute)
        return begins, begins + timedelta(hours=1)
    if period == "day":
        first = local.date()
        following = first + timedelta(days=1)
    elif period == "week":
        first = local.date() - timedelta(days=local.weekday())
        following = first + timedelta(days=7)
    else:
        first = local.date().replace(day=1)
        following = (first + timedelta(days=32)).replace(day=1)
    return _midnight(first, zone), _midnight(following, zone)


def _midnight(day: date, zone: tzinfo) -> datetime:
    """When a day begins. If a clock change skips midnight, that is at the change; if it repeats it, the first time."""
    return datetime.combine(day, time(), zone).astimezone(UTC)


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

    `store` is the path of a SQLite file, or a Redis client. If it fails, a call goes ahead unless this process knows
    that it does not fit, or `on_store_error` is "refuse". Periods follow the clock of `timezone`, an IANA name. The
    other arguments are as for `Budget`.
    """

    event_classes = SPEND_EVENTS
    refuses_starts = _limits_model_calls = True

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
        timezone: str = "UTC",
        warn_at: WarnAt = None,
        on_unknown: OnUnknown = "allow",
    ) -> None:
        with lazy_import():
            from eventbus._spend.stores.ledger import ledger_for  # this import registers handlers for exit and fork

        if not isinstance(key, str):
            raise TypeError(f"a quota's key is text, such as 'tenant:acme', not {type(key).__name__}")
        check_period(period)
        self._allowed = checked_limits("Quota", cost, prices, tokens=tokens, llm_calls=llm_calls)
        self._limits = {
            name: to_units(limit) // _NANODOLLAR if isinstance(limit, Decimal) else int(limit)
            for name, limit in self._allowed.items()
        }
        if max(self._limits.values()) > _MOST:
            raise ValueError("a quota can be at most 9,000,000 dollars, or 9e15 tokens or calls")
        self._key, self._period, self._zone = key, period, zone_named(timezone)
        self._refuses_without_store = says_refuse("on_store_error", on_store_error)
        self._refuses_unknown = says_refuse("on_unknown", on_unknown)
        shares = checked_shares(warn_at)
        # Each warning's limit and share, by the name under which the store remembers that warning.
        self._warnings = {f"{name}:{share}": (name, share) for share in shares for name in self._limits}
        self._thresholds = [
            Threshold(warned, name, amount_at(share, self._limits[name]))
            for warned, (name, share) in self._warnings.items()
        ]
        self._prices = price_list(prices)
        self._estimate = Estimator(reserve, reserve_seconds, self._prices)
        self._ledger = ledger_for(store)
        self._calls: CallReader[_Hold] = CallReader(_unbilled, (self._ledger, key, period, self._zone))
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
        left = _as_spend(Tally(**self._limits).beyond(standing.settled.plus(standing.reserved)))
        return Spend(**{name: getattr(left, name) if name in self._limits else None for name in Tally._fields})

    def __call__(self, event: Any) -> None:
        if isinstance(event, ChargeEvent):
            cost = _in_nanodollars(Tally(to_units(event.cost)))
            self._ledger.settle(Change(account := self._account_at(event.timestamp), "", cost), event)
            self._warn_if_due(account)
        elif isinstance(event, EndSpanEvent) and paid_call(event):
            self._settle(event)
        elif paid_call(event):
            with _lock:
                call = self._calls.open(event)
            call.note = _Hold(self._account_at(event.timestamp))
            if (outer := call.withdraws) and outer.note:  # this request takes over the hold of the span around it
                call.note, outer.note = outer.note, _Hold(outer.note.account)
            if not call.is_afterwards:
                self._check_price(event)
                self._admit(event, call, self._needs(event))

    def _readmit(self, start: Any) -> None:
        call, needed = self._calls.find(start.span.span_id), self._needs(start)
        self._check_price(start)
        # An estimate that still covers the call, and not by far, is not worth another round trip.
        if call and call.note and not all(n <= held <= n * 1.25 for n, held in zip(needed, call.note.estimate)):  # noqa: B905
            self._admit(start, call, needed)

    def _needs(self, start: Event) -> Tally:
        is_text = isinstance(start, eventbus.LlmGenerationRequestEvent)
        cost, tokens, _ = self._estimate(start)
        return Tally(min(-(-cost // _NANODOLLAR), _MOST), min(tokens, _MOST), int(is_text))

    def _check_price(self, start: Any) -> None:
        if self._refuses_unknown and "cost" in self._limits and self._estimate.lacks_price(start):
            account, now = self._account_at(start.timestamp), start.timestamp // 10**9
            raise self._refusal("cost", self._ledger.last_known(account, now), start, unknown="price")

    def _admit(self, start: Any, call: CallEntry[_Hold], needed: Tally) -> None:
        assert call.note is not None
        account, now = call.note.account, sources.wall_ns() // 10**9
        hold = call.note.name or (call.id if start.owns_span else "")
        limits = {name: limit for name, limit in self._limits.items() if name != "llm_calls" or needed.llm_calls}
        held = self._ledger.shared_hold(start, account, hold, needed)
        expires = now + math.ceil(min(self._estimate.seconds, 1e9))
        ask = Ask(account, now, limits, hold, held, expires, self._refuses_unknown, self._thresholds)
        # Whatever happens next, the span's end gives back what the store holds for it.
        call.note = _Hold(account, hold, needed)
        context = contextvars.copy_context()  # a warning goes to the blocks that heard the start

        async def wait() -> None:
            context.run(self._decide, ask, await self._ledger.aadmit(ask, self), start)

        if not defer(self, start, wait):
            self._decide(ask, self._ledger.admit(ask, self), start)

    def _decide(self, ask: Ask, verdict: Verdict, start: Event) -> None:
        if self._thresholds:
            self._warn(ask)
        if not verdict.answer.is_granted:
            raise self._explain(ask, verdict.answer.standing, start)
        if verdict.error and self._refuses_without_store:
            raise RunStopped(f"{verdict.error}, and on_store_error is 'refuse'")

    def _explain(self, ask: Ask, standing: Standing, start: Event) -> QuotaExceeded:
        limits = ask.limits or {}
        lack = shortfall(limits, standing.settled, standing.reserved, ask.needed)
        unknown = [name for name in limits if ask.refuses_unknown and getattr(standing.unknown, name)]
        if unknown and (lack is None or lack.temporary):
            return self._refusal(unknown[0], standing, start, unknown="spend")
        assert lack is not None
        estimate = _shown(lack.limit, getattr(ask.needed, lack.limit)) if lack.is_by_estimate else None
        return self._refusal(lack.limit, standing, start, lack.temporary, estimate)

    def _refusal(
        self,
        name: str,
        standing: Standing,
        start: Event,
        temporary: bool = False,
        estimate: Number | None = None,
        unknown: Unknown = None,
    ) -> QuotaExceeded:
        spent = _shown(name, getattr(standing.settled.plus(Tally(llm_calls=standing.reserved.llm_calls)), name))
        resets_at = self._window_at(start.timestamp).ends
        return QuotaExceeded(name, self._allowed[name], spent, temporary, estimate, self._key, resets_at, unknown)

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
                taken_back = map(NOTHING.minus, (billed, wrong.estimated, wrong.unknown))
                self._ledger.settle(Change(wrong.account, "", *taken_back))
        if self._refuses_unknown:
            change = change._replace(unknown=self._estimate.unknown_spend(call, estimate, began))
        if call.state is CallState.SETTLED:
            self._estimate.learn(end, "Quota" if "cost" in self._limits else None)
            if cost is None and "cost" in self._limits:
                warn_of_gap(_is_first, "Quota", "price", end)
        elif call.state is CallState.UNBILLED and not call.was_rejected:
            if any(estimate[:2]):
                change = change._replace(estimated=estimate.beyond(spent._replace(llm_calls=0)))
            if self._limits.keys() & {"tokens", "cost"} and not call.is_pending:
                warn_of_gap(_is_first, "Quota", "usage", end)
        settled = self._ledger.settle(change, end)
        if call.state is CallState.UNBILLED:
            call.note = _Hold(hold.account, "", estimate, settled)
        self._warn_if_due(hold.account)

    def _warn_if_due(self, account: Account) -> None:
        if self._thresholds:
            ask = Ask(account, sources.wall_ns() // 10**9, {}, thresholds=self._thresholds)
            self._ledger.ask_if_warning_is_due(ask)
            self._warn(ask)

    def _warn(self, ask: Ask) -> None:
        for reached in self._ledger.take_warnings(ask):
            name, share = self._warnings[reached.name]
            record_event(warning(name, share, _shown(name, reached.amount), self._allowed[name], self._key))

    def _window_at(self, nanoseconds: int) -> Window:
        return window_at(self._period, nanoseconds, self._zone)

    def _account_at(self, nanoseconds: int) -> Account:
        window = self._window_at(nanoseconds)
        return Account(self._key.encode(errors="surrogatepass"), window.name, window.kept_until)

    def _standing(self) -> Standing:
        now = sources.wall_ns()
        return self._ledger.read(self._account_at(now), now // 10**9, self)


def _shown(name: str, amount: int) -> Number:
    return to_decimal(amount * _NANODOLLAR) if name == "cost" else amount


def _in_nanodollars(tally: Tally) -> Tally:
    return Tally(min((tally.cost + _NANODOLLAR // 2) // _NANODOLLAR, _MOST), min(tally.tokens, _MOST), tally.llm_calls)


def _as_spend(tally: Tally) -> Spend:
    return Spend(cost=to_decimal(tally.cost * _NANODOLLAR), tokens=tally.tokens, llm_calls=tally.llm_calls)
