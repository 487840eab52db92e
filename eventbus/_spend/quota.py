"""A guard for spend that outlives a run: across requests, processes and restarts."""

import contextvars
import functools
import math
import os
import weakref
from datetime import UTC, datetime, time, timedelta, tzinfo
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import eventbus
from eventbus import ChargeEvent, EndSpanEvent, Event, RunStopped, paid_call, record_event
from eventbus._core import sources
from eventbus._spend.calls import SPEND_EVENTS, CallEntry, CallReader, CallState
from eventbus._spend.estimates import NO_ESTIMATE, NOTHING, Estimate, OnUnknown, Reason, Reserve, Tally, shortfall
from eventbus._spend.in_flight import Admission, CallsInFlight
from eventbus._spend.limits import Limit, QuotaExceeded, Spend, WarnAt, check_choice, lack_of_price
from eventbus._spend.prices import Amount, Prices, to_units
from eventbus._spend.stores.base import Account, Ask, Change, Decision, Standing, Threshold
from eventbus._spend.stores.ledger import Ledger, ledger_for
from eventbus._support.bounded import Bounded
from eventbus._support.fork import after_fork, lazy_import, new_lock

if TYPE_CHECKING:
    from redis import Redis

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


def _zone_named(name: str) -> tzinfo:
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
    # If a clock change skips midnight, the day begins at the change. If it repeats midnight, it begins at the first.
    begins, ends = (datetime.combine(day, time(), zone).astimezone(UTC) for day in (first, following))
    return begins, ends


_NANODOLLAR = to_units(Decimal("1e-9"))
# Redis's scripts count in doubles, which are exact up to here: nine million dollars.
_MOST = 9 * 10**15


class _Entry(NamedTuple):
    """What a quota keeps about a paid call."""

    account: Account
    in_flight: CallsInFlight
    #: What a call that lacks its bill was settled at, to take back if that is learned after all.
    settled: Change | None = None


# The whole process shares these, because a quota may be made anew for each request.
_lock = new_lock()
_unbilled: Bounded[CallEntry[_Entry]] = Bounded()
_in_flight: weakref.WeakKeyDictionary[Ledger, Bounded[CallsInFlight]] = weakref.WeakKeyDictionary()
after_fork(_in_flight.clear)


class Quota(Limit):
    """Limits what `key` may spend in each `period`, in every process that shares `store`. Raises `QuotaExceeded`.

    `store` is the path of a SQLite file, or a Redis client. While it fails, a call is judged by what this process knows
    of the key, and refused if that is nothing. `on_store_error="allow"` starts such a key at zero, and "refuse" refuses
    every call. Periods follow the clock of `timezone`, an IANA name. The other arguments are as for `Budget`.
    """

    event_classes = (*SPEND_EVENTS, eventbus.ConversationMessageStreamChunkEvent)
    first_chunk_only = True
    _unit = _NANODOLLAR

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
        on_store_error: Literal["allow", "refuse"] | None = None,
        timezone: str = "UTC",
        warn_at: WarnAt = None,
        on_unknown: OnUnknown = None,
    ) -> None:
        if not isinstance(key, str):
            raise TypeError(f"a quota's key is text, such as 'tenant:acme', not {type(key).__name__}")
        if period not in (*_NAMES, None):
            raise ValueError(f"period must be {', '.join(map(repr, _NAMES))} or None, not {period!r}")
        counts: dict[str, float | None] = {"tokens": tokens, "llm_calls": llm_calls}
        super().__init__(counts, cost, prices, reserve, reserve_seconds, warn_at, on_unknown)
        if max(self._limits.values()) > _MOST:
            raise ValueError("a quota can be at most 9,000,000 dollars, or 9e15 tokens or calls")
        self._key, self._period, self._zone = key, period, _zone_named(timezone)
        check_choice("on_store_error", on_store_error)
        self._on_store_error = on_store_error
        # The store remembers each warning by its name.
        self._thresholds = [Threshold(f"{name}:{share}", name, amount) for name, share, amount in self._warn_at]
        self._ledger = ledger_for(store)
        self._calls: CallReader[_Entry] = CallReader(_unbilled, (weakref.ref(self._ledger), key, period, self._zone))
        self._ledger.check(self)

    @property
    def spent(self) -> Spend:
        """The real spend of this period, from the store. Raises `ConnectionError` if that does not answer."""
        return self._as_spend(self._standing().spent)

    @property
    def estimated(self) -> Spend:
        """The estimates of calls that may have been billed but gave no usage. They count, but are not in `spent`."""
        return self._as_spend(self._standing().estimated)

    @property
    def reserved(self) -> Spend:
        """The estimates of the calls in flight."""
        return self._as_spend(self._standing().reserved)

    @property
    def remaining(self) -> Spend:
        """The limits, less what is spent, estimated and reserved."""
        standing = self._standing()
        left = self._as_spend(Tally(**self._limits).beyond(standing.settled.plus(standing.reserved)))
        return Spend(**{name: getattr(left, name) if name in self._limits else None for name in Tally._fields})

    def __call__(self, event: Any) -> None:
        if isinstance(event, ChargeEvent):
            cost = Tally(_in_nanodollars(to_units(event.cost)))
            self._ledger.settle(Change(account := self._account_at(event.timestamp), "", cost), event)
            self._warn_if_due(account)
        elif isinstance(event, eventbus.ConversationMessageStreamChunkEvent):
            if (call := self._calls.find(event.span.span_id if event.span else None)) and call.note:
                call.note.in_flight.note_chunk(call.id)
        elif isinstance(event, EndSpanEvent) and paid_call(event):
            self._settle(event)
        elif paid_call(event):
            with _lock:
                call = self._calls.open(event)
                call.note = self._entry_at(event.timestamp)
            earlier = self._release(call.withdraws) if call.withdraws else None
            if not (call.is_afterwards or event.replayed):
                self._admit(event, call, earlier)

    def _readmit(self, start: Any) -> None:
        if not ((call := self._calls.find(start.span.span_id)) and call.note):
            return
        held, estimate = call.estimate or NO_ESTIMATE, self._estimate(start, call.note)
        # An estimate that still covers the call, and not by far, is not worth another round trip.
        covers = all(new <= old <= new * 1.25 for new, old in zip(estimate.amounts, held.amounts, strict=True))
        if start.replayed or estimate.unpriced or not covers:
            earlier = self._release(call)
            if not start.replayed:
                self._admit(start, call, earlier)

    def _release(self, call: CallEntry[_Entry]) -> Admission | None:
        assert call.note is not None
        self._ledger.settle(Change(call.note.account, call.id))
        return call.note.in_flight.remove(call.id)

    def _estimate(self, start: Any, entry: _Entry) -> Estimate:
        def known() -> Standing:
            with self._ledger.books() as books:
                return books.judge(Ask(entry.account, start.timestamp // 10**9)).standing

        last_costs = entry.in_flight.last_costs
        estimate = self._estimator.estimate(start, last_costs, lambda: self._limits["cost"] - known().settled.cost)
        if estimate.is_refused and not start.replayed:
            raise self._refusal(lack_of_price(start), known(), start)
        return estimate

    def _admit(self, start: Any, call: CallEntry[_Entry], earlier: Admission | None) -> None:
        assert call.note is not None
        entry, admission = call.note, Admission(call.note.in_flight, call, start, earlier)
        context = contextvars.copy_context()  # a warning goes to the blocks that heard the start

        def prepare() -> Ask | None:
            call.estimate = self._estimate(start, entry)
            with _lock:
                if admission.waits_for_a_price():
                    return None
                if start.owns_span:
                    admission.hold()  # before the store answers, so that the next call sees this one
            return self._ask_for(start, call, entry.account)

        def decide(ask: Ask, answer: Decision) -> bool:
            if self._thresholds:
                context.run(self._warn, ask)
            if not answer.is_granted:
                entry.in_flight.remove(call.id)
                self._refuse_unless_waiting(ask, answer.standing, start, admission)
            elif answer.error and self._on_store_error == "refuse":
                raise RunStopped(f"{answer.error}, and on_store_error is 'refuse'")
            elif answer.error and self._on_store_error is None and not answer.is_known:
                raise RunStopped(f"{answer.error}, and this process does not know what the key has spent")
            return answer.is_granted

        def attempt() -> bool:
            return (ask := prepare()) is not None and decide(ask, self._ledger.admit(ask, self))

        async def awaited() -> bool:
            return (ask := prepare()) is not None and decide(ask, await self._ledger.aadmit(ask, self))

        admission.seek(self, start, attempt, awaited)

    def _ask_for(self, start: Any, call: CallEntry[_Entry], account: Account) -> Ask:
        cost, tokens, _ = call.estimate.amounts if self._estimator.reserves else NOTHING
        is_text = isinstance(start, eventbus.LlmGenerationRequestEvent)
        name, now = call.id if start.owns_span else "", sources.wall_ns() // 10**9
        with self._ledger.books() as books:
            held = books.shared_hold(start, (account, name), Tally(min(cost, _MOST), min(tokens, _MOST), int(is_text)))
        limits = {name: limit for name, limit in self._limits.items() if name != "llm_calls" or is_text}
        expires = now + math.ceil(min(self._reserve_seconds, 1e9))
        return Ask(account, now, limits, name, held, expires, self._estimator.refuses_unknown, self._thresholds)

    def _refuse_unless_waiting(self, ask: Ask, standing: Standing, start: Event, admission: Admission) -> None:
        limits = ask.limits or {}
        lack = shortfall(limits, standing.settled, standing.reserved, ask.needed)
        unknown = [name for name in limits if ask.refuses_unknown and getattr(standing.unknown, name)]
        if unknown and (lack is None or lack.temporary):
            raise self._refusal(Reason(unknown[0], unknown="spend"), standing, start)
        assert lack is not None
        if not (lack.temporary and admission.waits_for_room(limits, standing.settled, ask.needed)):
            raise self._refusal(lack, standing, start)

    def _refusal(self, reason: Reason, standing: Standing, start: Event) -> QuotaExceeded:
        name, temporary, estimate, unknown, advice = reason
        spent = self._shown(name, getattr(standing.settled.plus(Tally(llm_calls=standing.reserved.llm_calls)), name))
        needed, ends = estimate and self._shown(name, estimate), self._window_at(start.timestamp).ends
        return QuotaExceeded(name, self._allowed[name], spent, temporary, needed, self._key, ends, unknown, advice)

    def _settle(self, end: EndSpanEvent) -> None:
        cost = self._prices.cost_at(end)
        with _lock:
            call = self._calls.close(end)
            # A call belongs to the period in which it began.
            entry = call.note or self._entry_at(end.timestamp - (end.duration_ns or 0))
            stand_in = self._estimator.stand_in(call, end, cost, entry.in_flight.last_costs)
        name = call.id if end.owns_span else ""
        if call.state in (CallState.REFUSED, CallState.REPLAYED):
            if call.estimate and name:
                self._ledger.settle(Change(entry.account, name))
            return entry.in_flight.end(call.id)
        if call.corrects and call.corrects.note and (wrong := call.corrects.note.settled):
            billed = wrong.spent._replace(llm_calls=0)
            taken_back = map(NOTHING.minus, (billed, wrong.estimated, wrong.unknown))
            self._ledger.settle(Change(wrong.account, "", *taken_back))
        is_a_call = isinstance(end, eventbus.LlmGenerationResponseEvent) and not call.is_withdrawn
        units = cost.units if cost and not call.has_no_bill else 0
        spent = Tally(_in_nanodollars(units), min(call.tokens, _MOST), int(is_a_call))
        estimated = Tally(*(min(amount, _MOST) for amount in stand_in.estimated))
        settled = self._ledger.settle(Change(entry.account, name, spent, estimated, stand_in.unknown), end)
        if call.state is CallState.UNBILLED:
            call.note = entry._replace(settled=settled)
        entry.in_flight.end(call.id)
        self._warn_if_due(entry.account)

    def _warn_if_due(self, account: Account) -> None:
        if self._thresholds:
            ask = Ask(account, sources.wall_ns() // 10**9, {}, thresholds=self._thresholds)
            self._ledger.ask_if_warning_is_due(ask)
            self._warn(ask)

    def _warn(self, ask: Ask) -> None:
        with self._ledger.books() as books:
            news = books.take_news(ask)
        for reached in news:
            name, _, share = reached.name.partition(":")
            record_event(self._warning(name, float(share), reached.amount, self._key))

    def _window_at(self, nanoseconds: int) -> Window:
        return _window(self._period, nanoseconds // (60 * 10**9), self._zone)

    def _account_at(self, nanoseconds: int) -> Account:
        window = self._window_at(nanoseconds)
        return Account(self._key.encode(errors="surrogatepass"), window.name, window.kept_until)

    def _entry_at(self, nanoseconds: int) -> _Entry:
        """Quotas of one account queue apart if their limits differ, as one may have room while the other has none."""
        account = self._account_at(nanoseconds)
        key = account, *self._limits.items()
        known = _in_flight.get(self._ledger) or _in_flight.setdefault(self._ledger, Bounded())
        if (in_flight := known.get(key)) is None:
            known.add(key, in_flight := CallsInFlight(_lock))
        return _Entry(account, in_flight)

    def _standing(self) -> Standing:
        now = sources.wall_ns()
        return self._ledger.read(self._account_at(now), now // 10**9, self)


def _in_nanodollars(units: int) -> int:
    return min((units + _NANODOLLAR // 2) // _NANODOLLAR, _MOST)
