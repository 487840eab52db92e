"""What budgets and quotas share: their arguments, a call's estimate, and whether it fits."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from eventbus import EndSpanEvent, PaidCall, TokenUsage, paid_call
from eventbus._core.signals import report_failure
from eventbus._spend.calls import CallEntry, CallState
from eventbus._spend.limits import Number
from eventbus._spend.prices import Amount, Cost, PriceList, Prices, as_dollars
from eventbus._support.bounded import Bounded
from eventbus._support.fork import new_lock
from eventbus._support.log import Once, warn

Reserve: TypeAlias = bool | Callable[[Any], TokenUsage]
OnUnknown: TypeAlias = Literal["allow", "refuse"]

DEFAULT_OUTPUT_TOKENS = 4096
# English has about four bytes a token. Code and other scripts have fewer, and an estimate should err on the high side.
_BYTES_A_TOKEN = 3
_OVERHEAD_TOKENS = 4
_lock = new_lock()
# For each requested model that has no price, such as an alias, this holds the model that last answered for it.
# The whole process shares this table, because a guard may be made anew for each request.
_answered_as: Bounded[str | None] = Bounded(limit=1000)


class Tally(NamedTuple):
    """Amounts of spend, as whole numbers. The budget or quota that keeps a tally chooses the unit of `cost`."""

    cost: int = 0
    tokens: int = 0
    llm_calls: int = 0

    def plus(self, other: "Tally") -> "Tally":
        return Tally(self[0] + other[0], self[1] + other[1], self[2] + other[2])

    def minus(self, other: "Tally") -> "Tally":
        return Tally(self[0] - other[0], self[1] - other[1], self[2] - other[2])

    def beyond(self, other: "Tally") -> "Tally":
        return Tally(max(self[0] - other[0], 0), max(self[1] - other[1], 0), max(self[2] - other[2], 0))


NOTHING = Tally()


def checked_limits(owner: str, cost: Amount | None, prices: Prices, **counts: float | None) -> dict[str, Number]:
    limits = {name: _checked(name, limit) for name, limit in counts.items() if limit is not None}
    if cost is not None:
        limits["cost"] = as_dollars(cost, "cost")
    if not limits:
        first, *others, last = counts
        raise ValueError(f"a {owner} needs a limit: {', '.join([first, 'cost', *others])} or {last}")
    if cost is not None and prices is False:
        raise ValueError("a cost limit needs prices, so it cannot go with prices=False")
    return limits


def says_refuse(name: str, choice: str) -> bool:
    if choice not in ("allow", "refuse"):
        raise ValueError(f"{name} must be 'allow' or 'refuse', not {choice!r}")
    return choice == "refuse"


def _checked(name: str, limit: object) -> Number:
    is_time = name.endswith("seconds")
    if isinstance(limit, bool) or not isinstance(limit, int | float) or not (is_time or isinstance(limit, int)):
        raise TypeError(f"{name} must be {'a number' if is_time else 'an integer'}, not {limit!r}")
    if not limit >= 0:
        raise ValueError(f"{name} must be 0 or more, not {limit!r}")
    return limit


class Estimator:
    def __init__(self, reserve: Reserve, reserve_seconds: float, prices: PriceList) -> None:
        if not (isinstance(reserve, bool) or callable(reserve)):
            raise TypeError(f"reserve is True, False or a function of the start event, not {type(reserve).__name__}")
        self.is_on = reserve is not False
        self.seconds = float(_checked("reserve_seconds", reserve_seconds))
        self._function = reserve if callable(reserve) else None
        self._prices = prices

    def __call__(self, start: Any) -> Tally:
        """The tokens and the cost, in the units of `to_decimal`, that a paid call may come to."""
        call = paid_call(start)
        if call is None or not (self.is_on and start.owns_span):
            return NOTHING
        usage = self._ask_the_user(start) or _usual_estimate(start, call)
        call = PaidCall(call.operation, call.model, usage)
        cost = self._prices.cost_of(call, start.timestamp)
        if cost is None and self._prices.is_on:
            cost = self._cost_as_last_answered(call, start.timestamp)
        return Tally(cost.units if cost else 0, usage.total_tokens or 0)

    def lacks_price(self, start: Any) -> bool:
        """Whether this starts a paid call to a model that has no rates."""
        call = paid_call(start)
        return call is not None and not self._prices.knows(call.model.model_id, call.model.provider)

    def unknown_spend(self, call: CallEntry[Any], estimate: Tally, now: int) -> Tally:
        """Count what an ended call leaves neither known nor estimated: 1 in `cost`, 1 in `tokens`, or both."""
        is_unbilled = call.state is CallState.UNBILLED and not call.was_rejected
        if not (is_unbilled or call.state is CallState.SETTLED):
            return NOTHING
        lacks_cost = self._prices.cost_of(call.bill, now) is None
        if lacks_cost and is_unbilled:
            rate = self._prices.cost_of(call.bill._replace(token_usage=TokenUsage(1, 1)), now)
            lacks_cost = not estimate.cost and (rate is None or rate.units > 0)  # a free model costs nothing anyhow
        return Tally(int(lacks_cost), int(is_unbilled and not estimate.tokens))

    def _cost_as_last_answered(self, call: PaidCall, now: int) -> Cost | None:
        asked_for = call.operation, call.model
        with _lock:
            model_id = _answered_as.get(asked_for)
            _answered_as.add(asked_for, model_id)  # `learn` only updates the entries that exist
        return self._prices.cost_of(call._replace(model_id=model_id), now) if model_id else None

    def learn(self, end: EndSpanEvent, owner: str | None) -> None:
        """Note which model answered a call that had no price. `owner` is the guard's name, if it limits cost."""
        bill = paid_call(end) if _answered_as and owner else None
        if bill is None or (asked_for := (bill.operation, bill.model)) not in _answered_as:
            return
        cost = self._prices.cost_of(bill, end.timestamp)
        if not (cost and cost.units):
            return
        with _lock:
            is_first = _answered_as.get(asked_for) is None
            _answered_as.add(asked_for, bill.model_id or "")
        if is_first:
            warn(
                "A %s reserved no cost for a call to %r, as only the reply told its price. Name that model in prices=.",
                owner,
                bill.model.model_id,
            )

    def _ask_the_user(self, start: Any) -> TokenUsage | None:
        if self._function is None:
            return None
        try:
            usage = self._function(start)
            if not isinstance(usage, TokenUsage):
                raise TypeError(f"the reserve function must return a TokenUsage, not {type(usage).__name__}")
            return usage + TokenUsage(0, 0)
        except Exception as error:  # the usual estimate takes over, so the limit still holds
            report_failure(self._function, start, error)
            return None


def _usual_estimate(start: Any, call: PaidCall) -> TokenUsage:
    cap = 0 if call.operation == "embeddings" else getattr(start, "max_output_tokens", None)
    inputs = -(-max(start.input_size or 0, 0) // _BYTES_A_TOKEN) + _OVERHEAD_TOKENS
    details = {"input_characters": start.input_size} if call.operation == "speech" and start.input_size else {}
    return TokenUsage(inputs, DEFAULT_OUTPUT_TOKENS if cap is None or cap < 0 else cap, details=details)


class Shortfall(NamedTuple):
    limit: str
    temporary: bool
    #: Whether the limit is not yet reached, but too near for the estimate.
    is_by_estimate: bool


def shortfall(limits: Mapping[str, int], settled: Tally, in_flight: Tally, needed: Tally) -> Shortfall | None:
    """Why a call does not fit, if so. A limit that is used up is named before one that calls in flight fill."""
    passing = None
    for name, limit in limits.items():
        spent, held, need = getattr(settled, name), getattr(in_flight, name), getattr(needed, name)
        if name == "llm_calls":  # a call in flight has already been made
            spent, held = spent + held, 0
        if spent + max(need, 1) > limit:
            return Shortfall(name, False, spent < limit)
        if spent + held + max(need, 1) > limit:
            passing = passing or Shortfall(name, True, need > 0)
    return passing


def warn_of_gap(is_first: Once, owner: str, gap: str, end: EndSpanEvent) -> None:
    call, outcome = paid_call(end), end.outcome
    # Warnings are told apart by outcome too, so that a failed call does not use up that of a model with no usage.
    if call and is_first((call.model.model_id, gap, outcome)):
        advice = {
            "usage": "Have the call report its usage; a stream may need to be asked to.",
            "price": "Pass prices=, or install genai-prices for the well-known models.",
        }
        warn(
            "A %s cannot see the %s of a call to %r, so the real spend may be higher than it counts. %s",
            *(owner, gap, call.model.model_id),
            advice[gap] if outcome == "ok" else f"The call's outcome was {outcome!r}.",
        )
