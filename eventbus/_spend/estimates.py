"""What a paid call counts as towards a limit before it ends, and if it ends without its bill."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from eventbus import PaidCall, TokenUsage, paid_call
from eventbus._core.signals import report_failure
from eventbus._records.bundled import trusted
from eventbus._spans.sizes import size_of
from eventbus._spend.calls import CallEntry, CallState
from eventbus._spend.prices import (
    Cost,
    PriceList,
    shown_name,
)
from eventbus._support.bounded import Bounded
from eventbus._support.log import warn

Reserve: TypeAlias = bool | Callable[[Any], TokenUsage]
OnUnknown: TypeAlias = Literal["allow", "refuse"] | None
Unknown: TypeAlias = Literal["price", "spend"] | None
#: By operation and model, what the last call of one budget or quota cost, or None if nothing could tell.
LastCosts: TypeAlias = Bounded[int | None]

_DEFAULT_OUTPUT_TOKENS = 4096
# English has about four bytes a token. Code and other scripts have fewer, so a call in flight is held at three.
_BYTES_A_TOKEN, _FEWEST_BYTES_A_TOKEN = 4, 3
_OVERHEAD_TOKENS = 4
# The model that last answered for each name, such as a deployment's. The whole process shares this table,
# because a limit may be made anew for each request.
_answered_as: dict[object, str] = {}
_MAX_NAMES = 1000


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


class Reason(NamedTuple):
    """Why a limit refuses a call, in the terms of `BudgetExceeded`."""

    limit: str
    temporary: bool = False
    estimate: int | None = None
    unknown: Unknown = None
    advice: str = ""


def shortfall(limits: Mapping[str, int], settled: Tally, in_flight: Tally, needed: Tally) -> Reason | None:
    """Why a call does not fit, if so. A limit that is used up is named before one that calls in flight fill."""
    passing = None
    for name, limit in limits.items():
        spent, held, need = getattr(settled, name), getattr(in_flight, name), getattr(needed, name)
        if name == "llm_calls":  # a call in flight has already been made
            spent, held = spent + held, 0
        if spent + max(need, 1) > limit:
            return Reason(name, estimate=need if spent < limit else None)
        if spent + held + max(need, 1) > limit:
            passing = passing or Reason(name, temporary=True, estimate=need or None)
    return passing


class Estimate(NamedTuple):
    #: The most that the call should come to.
    amounts: Tally = NOTHING
    #: The most that it should use, or None if the request tells nothing of its size.
    usage: TokenUsage | None = None
    likely_input_tokens: int = _OVERHEAD_TOKENS
    #: The call's key in `LastCosts`, if a cost limit has nothing to price it by.
    unpriced: object = None
    #: Whether a cost limit must refuse the call for that.
    is_refused: bool = False


class StandIn(NamedTuple):
    """What a limit counts for a call that ended without its whole bill."""

    estimated: Tally = NOTHING
    #: For `on_unknown="refuse"`: 1 in `cost`, in `tokens` or in both, where not even a reservation covers the call.
    unknown: Tally = NOTHING


NO_ESTIMATE, NO_STAND_IN = Estimate(), StandIn()


class Estimator:
    """One limit's estimates. Its costs are in multiples of `unit`, which is itself in the units of `to_decimal`."""

    def __init__(self, prices: PriceList, reserve: Reserve, policy: OnUnknown, unit: int, *, limits_cost: bool) -> None:
        self.reserves, self.refuses_unknown = reserve is not False, policy == "refuse"
        self._function = reserve if callable(reserve) else None
        self._prices, self._limits_cost, self._unit = prices, limits_cost, unit
        self._tries_once = limits_cost and policy is None

    def estimate(self, start: Any, last_costs: LastCosts, cost_left: Callable[[], int]) -> Estimate:
        call = paid_call(start)
        assert call is not None
        size, given = max(start.input_size or 0, 0), self._ask_the_user(start)
        most = given or _most_used(start, call.operation, size)
        usage = most if given or size or call.operation == "chat" else None
        key, cost = _key_of(call), self._cost_of(call, usage, start.timestamp)
        if cost is None and (cost := last_costs.get(key)) and self._limits_cost:
            cost = min(cost, max(cost_left(), 0))  # one dear call must not lock out the cheap ones after it
        unpriced = key if cost is None and self._tries_once and call.operation != "other" else None
        lacks_rates = self.refuses_unknown and self._limits_cost and not self._prices.knows(call)
        needed = Tally(cost or 0, most.total_tokens or 0, int(call.operation == "chat")) if start.owns_span else NOTHING
        likely = (given and given.input_tokens) or size // _BYTES_A_TOKEN + _OVERHEAD_TOKENS
        return Estimate(needed, usage, likely, unpriced, lacks_rates or unpriced in last_costs)

    def stand_in(self, call: CallEntry[Any], end: Any, cost: Cost | None, last_costs: LastCosts) -> StandIn:
        """What comes on top of the known part of an ended call's bill. The caller has the lock of `last_costs`."""
        bill, is_unbilled = call.bill, call.state is CallState.UNBILLED
        if call.was_rejected or not (is_unbilled or call.state is CallState.SETTLED):
            return NO_STAND_IN
        if cost:
            self._learn(bill, cost, last_costs)
        if not is_unbilled and (cost or not self._limits_cost):
            return NO_STAND_IN
        held: Estimate = (call.retried_as or call.corrects or call).estimate or NO_ESTIMATE
        usage, key = self._probably_used(call, end, held), _key_of(bill)
        is_sized = held.usage or bill.operation == "chat" or call.tokens
        guess = 0 if cost else self._cost_of(bill, usage if is_sized else None, end.timestamp)
        if guess is None and (guess := last_costs.get(key)) is None and self._limits_cost:
            self._note_unpriced(call, end, last_costs)
        is_reserved = is_unbilled and self.reserves and any(held.amounts)
        unknown = Tally(int(guess != 0 and not (guess and is_reserved)), int(is_unbilled and not is_reserved))
        tokens = max((usage.total_tokens or 0) - call.tokens, 0)
        estimated = Tally(guess or 0, tokens, held.amounts.llm_calls) if is_unbilled else Tally(guess or 0)
        return StandIn(estimated, unknown if self.refuses_unknown else NOTHING)

    def _probably_used(self, call: CallEntry[Any], end: Any, held: Estimate) -> TokenUsage:
        known, is_text = call.bill.token_usage or TokenUsage(), call.bill.operation == "chat"
        if call.state is CallState.SETTLED:  # the counts have no price as they stand, though they may as plain tokens
            return TokenUsage(known.input_tokens, known.output_tokens) if call.tokens else held.usage or TokenUsage()
        heard = _tokens_heard(end)
        # A provider goes on with a request that nobody waits for, but stops a stream that is left.
        is_a_cut_reply = is_text and (heard or call.bill.model_id) and not call.is_pending
        if self.reserves and held.usage and any(held.amounts) and not is_a_cut_reply:
            return held.usage
        inputs = held.likely_input_tokens if known.input_tokens is None else known.input_tokens
        return known._with(input_tokens=inputs, output_tokens=known.output_tokens or heard)

    def _cost_of(self, call: PaidCall, usage: TokenUsage | None, now: int) -> int | None:
        prices, call = self._prices, PaidCall(call.operation, call.model, usage, call.model_id)
        cost = prices.cost_of(call, now) or prices.flat_fee(call)
        if cost is None and (model_id := _answered_as.get(_key_of(call))):
            cost = prices.cost_of(call._replace(model_id=model_id), now)
        return -(-cost.units // self._unit) if cost else None

    def _learn(self, bill: PaidCall, cost: Cost, last_costs: LastCosts) -> None:
        last_costs.add(key := _key_of(bill), -(-cost.units // self._unit))
        if bill.model_id and cost.units:
            if len(_answered_as) > _MAX_NAMES:
                _answered_as.clear()
            _answered_as[key] = bill.model_id

    def _note_unpriced(self, call: CallEntry[Any], end: Any, last_costs: LastCosts) -> None:
        if call.is_pending or not (end.outcome == "ok" or call.bill.model_id):
            return  # no reply has named the model, which may be a priced one behind a deployment's name
        if self._tries_once and call.bill.operation != "other":
            last_costs.add(_key_of(call.bill), None)
        elif not self.refuses_unknown:
            message = "A cost limit cannot count calls to %r, which has no price, so the real spend may be higher."
            warn(message, shown_name(call.bill), once=True)

    def _ask_the_user(self, start: Any) -> TokenUsage | None:
        if self._function is None or not start.owns_span:
            return None
        try:
            usage = self._function(start)
            if not isinstance(usage, TokenUsage):
                raise TypeError(f"the reserve function must return a TokenUsage, not {type(usage).__name__}")
            return usage + TokenUsage(0, 0)
        except Exception as error:  # the usual estimate takes over, so the limit still holds
            report_failure(self._function, start, error)
            return None


def _key_of(call: PaidCall) -> object:
    return call.operation, call.model.model_id, call.model.provider


def _most_used(start: Any, operation: str, size: int) -> TokenUsage:
    cap = 0 if operation == "embeddings" else start.max_output_tokens
    counts: dict[str, Any] = {
        "input_tokens": -(-size // _FEWEST_BYTES_A_TOKEN) + _OVERHEAD_TOKENS,
        "output_tokens": _DEFAULT_OUTPUT_TOKENS if cap is None or cap < 0 else cap,
    }
    if operation == "speech" and size:
        return TokenUsage(**counts, details={"input_characters": size})
    return trusted(TokenUsage, counts)


def _tokens_heard(end: Any) -> int:
    """A chunk has a token or more, which is all that can be told of a reply whose text is masked."""
    if (reply := getattr(end, "completion", None)) is None:
        return 0
    parts = [reply.reasoning]
    for message in (reply.message, *reply.alternatives):
        parts += [message.content, *([call.name, call.args] for call in message.tool_requests or ())]
    return max(-(-size_of(parts) // _BYTES_A_TOKEN), end.chunk_count or 0)
