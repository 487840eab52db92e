"""A guard that stops a run once it has spent its allowance."""

import time
from decimal import Decimal

from eventbus import EndSpanEvent, Event, EventListener, PaidCall, RunStopped, StartSpanEvent, paid_call
from eventbus._spend.prices import Amount, Prices, as_dollars
from eventbus._spend.stats import RunStats, is_pending, kind_of
from eventbus._support.fork import new_lock
from eventbus._support.log import Once, warn
from eventbus._text.describe import CHUNKS
from eventbus._text.terminal import format_cost

_Number = int | float | Decimal
# The limits that apply to each kind of start. A plain step costs nothing, so it may finish off a paid reply.
_LIMITS_FOR = {
    "llm": ("tokens", "cost", "llm_calls", "seconds"),
    "model": ("tokens", "cost", "seconds"),
    "tool": ("tokens", "cost", "tool_calls", "seconds"),
    "agent": ("tokens", "cost", "seconds"),
    None: ("seconds",),
}


class BudgetExceeded(RunStopped):
    """A call was refused. `limit` is the name of the `Budget` argument whose `allowed` amount was reached."""

    def __init__(self, limit: str, allowed: _Number, spent: _Number) -> None:
        super().__init__(limit, allowed, spent)
        self.limit = limit
        self.allowed = allowed
        self.spent = spent

    @property
    def _stopped_by(self) -> str:
        return f"budget:{self.limit}"

    def __str__(self) -> str:
        return f"the budget's {self.limit} limit of {_shown(self.allowed)} is reached: {_shown(self.spent)} spent"


class Budget(EventListener):
    """Once a limit is reached, raises `BudgetExceeded` at the next call, and at every start after that.

    `cost` is in US dollars, with `prices` as for `RunStats`. `seconds` count from when the budget is made.
    """

    def __init__(
        self,
        *,
        tokens: int | None = None,
        cost: Amount | None = None,
        llm_calls: int | None = None,
        tool_calls: int | None = None,
        seconds: float | None = None,
        prices: Prices = None,
    ) -> None:
        given = {"tokens": tokens, "llm_calls": llm_calls, "tool_calls": tool_calls, "seconds": seconds}
        self._limits = {name: _checked(name, limit) for name, limit in given.items() if limit is not None}
        if cost is not None:
            self._limits["cost"] = as_dollars(cost, "cost")
        if not self._limits:
            raise ValueError("a Budget needs a limit: tokens, cost, llm_calls, tool_calls or seconds")
        if cost is not None and prices is False:
            raise ValueError("a cost limit needs prices, so it cannot go with prices=False")
        self._stats = RunStats(prices=False if cost is None and prices is None else prices)
        self._made_at = time.monotonic()
        self._lock = new_lock()
        self._reached: str | None = None
        self._is_first = Once()

    @property
    def spent(self) -> RunStats:
        """The live totals that the limits are held against. Calls are priced only with `cost` or `prices`."""
        return self._stats

    @property
    def tripped(self) -> bool:
        """Whether it has refused anything."""
        return self._reached is not None

    def raise_if_stopped(self) -> None:
        """Raise if a token, cost or time limit is reached. A call that has begun is within the limits on calls."""
        with self._lock:
            if reached := self._check(("tokens", "cost", "seconds")):
                raise self._refusal(reached)

    def __call__(self, event: Event) -> None:
        if isinstance(event, StartSpanEvent):
            # Checked and counted as one step, so that threads cannot share the last call.
            with self._lock:
                if event._refusable:
                    if replaced := getattr(event, "replaces", None):
                        self._stats._withdraw(replaced, event.timestamp)
                    self._check(_LIMITS_FOR[kind_of(event)])
                    if self._reached:
                        raise self._refusal(self._reached)
                self._stats(event)
            return
        added = self._stats._hear(event)
        if isinstance(event, EndSpanEvent) and (call := paid_call(event)) and not is_pending(event):
            if "missing_usage" in added and self._limits.keys() & {"tokens", "cost"}:
                self._warn(event, call, "usage", "Have the call report its usage; a stream may need to be asked to.")
            elif "missing_price" in added and "cost" in self._limits:
                self._warn(event, call, "price", "Pass prices=, or install genai-prices for the well-known models.")
        elif isinstance(event, CHUNKS) and self._check(("seconds",)):
            raise self._refusal("seconds")

    def _check(self, names: tuple[str, ...]) -> str | None:
        for name in names:
            if name in self._limits and self._spend(name) >= self._limits[name]:
                self._reached = self._reached or name
                return name
        return None

    def _spend(self, name: str) -> _Number:
        if name == "seconds":
            return time.monotonic() - self._made_at
        if name == "cost":
            return self._stats.cost or Decimal(0)
        if name == "tokens":
            usage = self._stats.usage
            return (usage.input_tokens or 0) + (usage.output_tokens or 0)
        return self._stats._call_total(name.removesuffix("_calls"))

    def _refusal(self, name: str) -> BudgetExceeded:
        return BudgetExceeded(name, self._limits[name], self._spend(name))

    def _warn(self, event: EndSpanEvent, call: PaidCall, gap: str, advice: str) -> None:
        # By outcome too, so that a failed call does not use up the warning for a model that never reports.
        if not self._is_first((call.model.model_id, gap, event.outcome)):
            return
        warn(
            "A Budget cannot see the %s of a call to %r, so the real spend may be higher than it counts. %s",
            gap,
            call.model.model_id,
            advice if event.outcome == "ok" else f"The call's outcome was {event.outcome!r}.",
        )


def _checked(name: str, limit: object) -> _Number:
    is_time = name == "seconds"
    if isinstance(limit, bool) or not isinstance(limit, int | float) or not (is_time or isinstance(limit, int)):
        raise TypeError(f"{name} must be {'a number' if is_time else 'an integer'}, not {limit!r}")
    if not limit >= 0:
        raise ValueError(f"{name} must be 0 or more, not {limit!r}")
    return limit


def _shown(amount: _Number) -> str:
    if isinstance(amount, Decimal):
        return format_cost(amount)
    return f"{round(amount, 3):,}"
