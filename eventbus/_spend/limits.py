"""What budgets and quotas show to users: their arguments, their warnings and their refusals."""

import math
from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from typing import Literal, TypeAlias

import attrs

from eventbus import MASKED, Event, LimitWarningEvent, PaidCall, RunStopped, paid_call
from eventbus._spend.prices import Amount, Prices, as_dollars, priced_name
from eventbus._text.terminal import clip, format_cost

Number = int | float | Decimal
Unknown = Literal["price", "spend"] | None
WarnAt: TypeAlias = float | Iterable[float] | None


@attrs.frozen(kw_only=True)
class Spend:
    """US dollars, tokens and calls. In a quota's `remaining`, None means that there is no such limit."""

    cost: Decimal | None
    tokens: int | None
    llm_calls: int | None


class BudgetExceeded(RunStopped):
    """A call was refused. `limit` is the name of the argument whose `allowed` amount was reached.

    If it was the call's `estimate` that did not fit, that is set. `temporary` means that only calls in flight stood
    in its way, so that it may fit once they have ended. `unknown` says what the limit could not see: this call's
    "price", or an earlier call's "spend".
    """

    def __init__(
        self,
        limit: str,
        allowed: Number,
        spent: Number,
        temporary: bool = False,
        estimate: Number | None = None,
        unknown: Unknown = None,
        advice: str = "",
    ) -> None:
        # Every field is passed as an argument, because pickle and Celery keep only an exception's arguments.
        rest = (temporary, estimate, unknown, advice) if unknown else (temporary, estimate)
        super().__init__(limit, allowed, spent, *(rest if any(rest) else ()))
        self.limit = limit
        self.allowed = allowed
        self.spent = spent
        self.temporary = temporary
        self.estimate = estimate
        self.unknown = unknown
        self._advice = advice

    @property
    def _stopped_by(self) -> str:
        return f"budget:{self.limit}"

    def __str__(self) -> str:
        return self._explain(f"the budget's {self.limit} limit of {_shown(self.allowed)}")

    def _explain(self, limit: str) -> str:
        spent = f"{_shown(self.spent)} spent"
        call = "this call" if self.estimate is None else f"this call's estimate of {_shown(self.estimate)}"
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


class QuotaExceeded(BudgetExceeded):
    """A `Quota` refused a call. `resets_at` is when the period of `key` ends, in UTC, or None if it never does."""

    def __init__(
        self,
        limit: str,
        allowed: Number,
        spent: Number,
        temporary: bool = False,
        estimate: Number | None = None,
        key: str = "",
        resets_at: datetime | None = None,
        unknown: Unknown = None,
        advice: str = "",
    ) -> None:
        super().__init__(limit, allowed, spent, temporary, estimate, unknown, advice)
        self.args = limit, allowed, spent, temporary, estimate, key, resets_at, *([unknown, advice] if unknown else [])
        self.key = key
        self.resets_at = resets_at

    @property
    def _stopped_by(self) -> str:
        return f"quota:{self.limit}"

    def __str__(self) -> str:
        reason = self._explain(f"the {self.limit} quota of {_shown(self.allowed)} for {clip(self.key, 100)!r}")
        return f"{reason}; it resets at {self.resets_at:%Y-%m-%d %H:%M} UTC" if self.resets_at else reason


def _shown(amount: Number) -> str:
    return format_cost(amount) if isinstance(amount, Decimal) else f"{round(amount, 3):,}"


def shown_name(call: PaidCall) -> str:
    return clip(MASKED._name(priced_name(call)), 200)


def how_to_price(start: Event) -> str:
    call = paid_call(start)
    assert call is not None
    rates = "input=..., output=..." if call.operation in ("chat", "embeddings") else "per_call=..."
    return (
        f'give the limit prices={{{shown_name(call)!r}: Price({rates})}}, or on_unknown="allow" to leave it uncounted'
    )


def checked_limits(owner: str, cost: Amount | None, prices: Prices, **counts: float | None) -> dict[str, Number]:
    limits = {name: checked_number(name, limit) for name, limit in counts.items() if limit is not None}
    if cost is not None:
        limits["cost"] = as_dollars(cost, "cost")
    if not limits:
        first, *others, last = counts
        raise ValueError(f"a {owner} needs a limit: {', '.join([first, 'cost', *others])} or {last}")
    if cost is not None and prices is False:
        raise ValueError("a cost limit needs prices, so it cannot go with prices=False")
    return limits


def check_choice(name: str, choice: str | None) -> None:
    if choice not in ("allow", "refuse", None):
        raise ValueError(f"{name} must be 'allow' or 'refuse', not {choice!r}")


def checked_number(name: str, limit: object) -> Number:
    is_time = name.endswith("seconds")
    if isinstance(limit, bool) or not isinstance(limit, int | float) or not (is_time or isinstance(limit, int)):
        raise TypeError(f"{name} must be {'a number' if is_time else 'an integer'}, not {limit!r}")
    if not limit >= 0:
        raise ValueError(f"{name} must be 0 or more, not {limit!r}")
    return limit


def checked_shares(warn_at: WarnAt) -> list[float]:
    """The shares, smallest first and each once."""
    if warn_at is None:
        return []
    shares = list(warn_at) if isinstance(warn_at, Iterable) and not isinstance(warn_at, str | bytes) else [warn_at]
    checked = set()
    for share in shares:
        if isinstance(share, bool) or not isinstance(share, int | float):
            raise TypeError(f"warn_at is a share of the limit, such as 0.8, or a list of shares, not {share!r}")
        if not 0 < share <= 1:
            raise ValueError(f"a share in warn_at must be above 0 and at most 1, such as 0.8 for 80%, not {share!r}")
        checked.add(float(share))
    return sorted(checked)


def amount_at(share: float, limit: int) -> int:
    """The least whole amount that is this share of the limit. In floats, 7% of 100 would be more than 7."""
    return max(math.ceil(Fraction(str(share)) * limit), 1)


def warning(limit: str, share: float, spent: Number, allowed: Number, key: str | None = None) -> LimitWarningEvent:
    spent, allowed = (amount if isinstance(amount, int) else float(amount) for amount in (spent, allowed))
    return LimitWarningEvent(limit=limit, share=share, spent=spent, allowed=allowed, key=key)
