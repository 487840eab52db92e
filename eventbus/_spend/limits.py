"""What budgets and quotas share: their refusals, their arguments and their warnings."""

import math
from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeAlias

import attrs

from eventbus import Event, EventListener, LimitWarningEvent, RunStopped, paid_call
from eventbus._spend.estimates import (
    Estimator,
    OnUnknown,
    Reason,
    Reserve,
    Tally,
    Unknown,
)
from eventbus._spend.prices import (
    Amount,
    Prices,
    as_dollars,
    price_list,
    shown_name,
    to_decimal,
    to_units,
)
from eventbus._text import clip, format_cost

Number = int | float | Decimal
WarnAt: TypeAlias = float | Iterable[float] | None


@attrs.frozen(kw_only=True)
class Spend:
    """US dollars, tokens and calls. In a quota's `remaining`, None means that there is no such limit."""

    cost: Decimal | None
    tokens: int | None
    llm_calls: int | None


# attrs makes every field one of the exception's arguments, which are all that pickle and Celery keep.
@attrs.define(slots=False, repr=False)
class BudgetExceeded(RunStopped):
    """A call was refused. `limit` is the name of the argument whose `allowed` amount was reached.

    If it was the call's `estimate` that did not fit, that is set. `temporary` means that only calls in flight stood
    in its way, so that it may fit once they have ended. `unknown` says what the limit could not see: this call's
    "price", or an earlier call's "spend".
    """

    limit: str
    allowed: Number
    spent: Number
    temporary: bool = False
    estimate: Number | None = None
    unknown: Unknown = None
    _advice: str = ""

    @property
    def _stopped_by(self) -> str:
        return f"budget:{self.limit}"

    def __str__(self) -> str:
        return self._explain(f"the budget's {self.limit} limit of {_as_text(self.allowed)}")

    def _explain(self, limit: str) -> str:
        spent = f"{_as_text(self.spent)} spent"
        call = "this call" if self.estimate is None else f"this call's estimate of {_as_text(self.estimate)}"
        if self.unknown == "price":
            return f"{limit} cannot count this call, as its model has no price; {self._advice or 'name it in prices='}"
        if self.unknown:
            return f"{limit} cannot be kept, as an earlier call's spend is unknown: at least {spent}"
        if self.temporary:
            return f"{limit} has no room for {call} while other calls are in flight: {spent}"
        if self.estimate is None:
            return f"{limit} is reached: {spent}"
        if self.limit == "tool_calls":
            return f"{limit} has no room for the {self.estimate} tools that a reply asks for: {spent}"
        if self.estimate > self.allowed:
            return f"{call} is larger than the whole of {limit}; cap the call's output, or pass reserve= a function"
        return f"{limit} has no room for {call}: {spent}"


@attrs.define(slots=False, repr=False)
class QuotaExceeded(BudgetExceeded):
    """A `Quota` refused a call. `resets_at` is when the period of `key` ends, in UTC, or None if it never does."""

    key: str = ""
    resets_at: datetime | None = None
    # Declared again, so that they stay the last arguments.
    unknown: Unknown = None
    _advice: str = ""

    @property
    def _stopped_by(self) -> str:
        return f"quota:{self.limit}"

    def __str__(self) -> str:
        reason = self._explain(f"the {self.limit} quota of {_as_text(self.allowed)} for {clip(self.key, 100)!r}")
        return f"{reason}; it resets at {self.resets_at:%Y-%m-%d %H:%M} UTC" if self.resets_at else reason


def _as_text(amount: Number) -> str:
    return format_cost(amount) if isinstance(amount, Decimal) else f"{round(amount, 3):,}"


def lack_of_price(start: Event) -> Reason:
    call = paid_call(start)
    assert call is not None
    rates = "input=..., output=..." if call.operation in ("chat", "embeddings") else "per_call=..."
    prices = f"prices={{{shown_name(call)!r}: Price({rates})}}"
    advice = f'give the limit {prices}, or on_unknown="allow" to leave it uncounted'
    return Reason("cost", unknown="price", advice=advice)


class Limit(EventListener):
    refuses_starts = _limits_model_calls = _hears_once = True
    #: Costs are counted in whole multiples of this, which is itself in the units of `to_decimal`.
    _unit = 1

    def __init__(
        self,
        counts: dict[str, float | None],
        cost: Amount | None,
        prices: Prices,
        reserve: Reserve,
        reserve_seconds: float,
        warn_at: WarnAt,
        on_unknown: OnUnknown,
    ) -> None:
        self._allowed = {name: _checked_number(name, limit) for name, limit in counts.items() if limit is not None}
        # The same limits, with the cost as a whole number.
        self._limits: dict[str, Any] = dict(self._allowed)
        if cost is not None:
            self._allowed["cost"] = dollars = as_dollars(cost, "cost")
            self._limits["cost"] = to_units(dollars) // self._unit
        if not self._limits:
            first, *others, last = counts
            raise ValueError(f"a {type(self).__name__} needs a limit: {', '.join([first, 'cost', *others])} or {last}")
        if cost is not None and prices is False:
            raise ValueError("a cost limit needs prices, so it cannot go with prices=False")
        if not (isinstance(reserve, bool) or callable(reserve)):
            raise TypeError(f"reserve is True, False or a function of the start event, not {type(reserve).__name__}")
        check_choice("on_unknown", on_unknown)
        self._reserve_seconds = float(_checked_number("reserve_seconds", reserve_seconds))
        self._prices = price_list(prices)
        self._estimator = Estimator(self._prices, reserve, on_unknown, self._unit, limits_cost=cost is not None)
        # For each warning: the limit's name, the share, and the least amount that reaches it.
        self._warn_at = [
            # In floats, 7% of 100 would be more than 7.
            (name, share, share * limit if name == "seconds" else max(math.ceil(Fraction(str(share)) * limit), 1))
            for share in _checked_shares(warn_at)
            for name, limit in self._limits.items()
        ]

    def _shown(self, name: str, amount: int) -> Number:
        return to_decimal(amount * self._unit) if name == "cost" else amount

    def _as_spend(self, tally: Tally) -> Spend:
        return Spend(cost=to_decimal(tally.cost * self._unit), tokens=tally.tokens, llm_calls=tally.llm_calls)

    def _warning(self, name: str, share: float, amount: int, key: str | None = None) -> LimitWarningEvent:
        amounts = self._shown(name, amount), self._allowed[name]
        spent, allowed = (each if isinstance(each, int) else float(each) for each in amounts)
        return LimitWarningEvent(limit=name, share=share, spent=spent, allowed=allowed, key=key)


def check_choice(name: str, choice: str | None) -> None:
    if choice not in ("allow", "refuse", None):
        raise ValueError(f"{name} must be 'allow' or 'refuse', not {choice!r}")


def _checked_number(name: str, limit: object) -> Number:
    is_time = name.endswith("seconds")
    if isinstance(limit, bool) or not isinstance(limit, int | float) or not (is_time or isinstance(limit, int)):
        raise TypeError(f"{name} must be {'a number' if is_time else 'an integer'}, not {limit!r}")
    if not limit >= 0:
        raise ValueError(f"{name} must be 0 or more, not {limit!r}")
    return limit


def _checked_shares(warn_at: WarnAt) -> list[float]:
    if warn_at is None:
        return []
    shares = list(warn_at) if isinstance(warn_at, Iterable) and not isinstance(warn_at, str | bytes) else [warn_at]
    for share in shares:
        if isinstance(share, bool) or not isinstance(share, int | float):
            raise TypeError(f"warn_at is a share of the limit, such as 0.8, or a list of shares, not {share!r}")
        if not 0 < share <= 1:
            raise ValueError(f"a share in warn_at must be above 0 and at most 1, such as 0.8 for 80%, not {share!r}")
    return sorted(set(map(float, shares)))
