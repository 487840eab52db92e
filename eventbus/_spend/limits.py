"""What budgets and quotas show to users: their arguments, their warnings and their refusals."""

import math
from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from typing import Literal, TypeAlias

import attrs

from eventbus import LimitWarningEvent, RunStopped
from eventbus._text.terminal import clip, format_cost

Number = int | float | Decimal
Unknown = Literal["price", "spend"] | None


@attrs.frozen(kw_only=True)
class Spend:
    """US dollars, tokens and calls. In a quota's `remaining`, None means that there is no such limit."""

    cost: Decimal | None
    tokens: int | None
    llm_calls: int | None


class BudgetExceeded(RunStopped):
    """A call was refused. `limit` is the name of the argument whose `allowed` amount was reached.

    If it was the call's `estimate` that did not fit, that is set. `temporary` means that only calls in flight stood
    in its way, so that it may fit once they have ended. With `on_unknown="refuse"`, `unknown` says what the limit
    could not see: this call's "price", or an earlier call's "spend".
    """

    def __init__(
        self,
        limit: str,
        allowed: Number,
        spent: Number,
        temporary: bool = False,
        estimate: Number | None = None,
        unknown: Unknown = None,
    ) -> None:
        # Every field is passed as an argument, because pickle and Celery keep only an exception's arguments.
        super().__init__(limit, allowed, spent, *((temporary, estimate) if temporary or estimate is not None else ()))
        if unknown:
            self.args = limit, allowed, spent, temporary, estimate, unknown
        self.limit = limit
        self.allowed = allowed
        self.spent = spent
        self.temporary = temporary
        self.estimate = estimate
        self.unknown = unknown

    @property
    def _stopped_by(self) -> str:
        return f"budget:{self.limit}"

    def __str__(self) -> str:
        return self._explain(f"the budget's {self.limit} limit of {_shown(self.allowed)}")

    def _explain(self, limit: str) -> str:
        spent = f"{_shown(self.spent)} spent"
        call = "this call" if self.estimate is None else f"this call's estimate of {_shown(self.estimate)}"
        if self.unknown == "price":
            return f"{limit} cannot count this call, as its model has no price; name the model in prices="
        if self.unknown:
            return f"{limit} cannot be kept, as an earlier call's spend is unknown: at least {spent}"
        if self.temporary:
            return f"{limit} has no room for {call} while other calls are in flight: {spent}"
        if self.estimate is None:
            return f"{limit} is reached: {spent}"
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
    ) -> None:
        super().__init__(limit, allowed, spent, temporary, estimate, unknown)
        self.args = limit, allowed, spent, temporary, estimate, key, resets_at, *([unknown] if unknown else [])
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


WarnAt: TypeAlias = float | Iterable[float] | None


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
