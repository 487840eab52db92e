"""What a model call costs: by the user's table, by the provider's own figure, or by genai-prices."""

import operator
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Literal, TypeAlias

import attrs

from eventbus import EndSpanEvent, PaidCall, TokenUsage, paid_call
from eventbus._spend.listed import MILLION, Counts, find_listing
from eventbus._spend.money import Amount, Cost, as_dollars, has_recorded_cost, recorded_cost, to_decimal, to_units

__all__ = ["Amount", "Cost", "Price", "PriceList", "Prices", "as_dollars", "price_list", "to_decimal", "to_units"]

_FREE = Cost(0, False)
_IN_TABLE = ("_tokens", "regional_requests")
# These models search the web for a fee, and their replies do not say how often.
_SEARCH_MODEL = re.compile(r"\b(gpt|sonar)-.*-search\b")
_SOME_SEARCHES = TokenUsage(details={"unreported_web_searches": 1})


@attrs.frozen(init=False)
class Price:
    """US dollars for a million tokens. Cache reads and writes cost the same as other input unless given."""

    input: Decimal
    output: Decimal
    cached: Decimal
    cache_write: Decimal

    def __init__(
        self, input: Amount, output: Amount, *, cached: Amount | None = None, cache_write: Amount | None = None
    ) -> None:
        read, written = (input if rate is None else rate for rate in (cached, cache_write))
        for name, rate in {"input": input, "output": output, "cached": read, "cache_write": written}.items():
            object.__setattr__(self, name, as_dollars(rate, name))


Prices: TypeAlias = Mapping[str, Price] | Literal[False] | None


class PriceList:
    def __init__(self, prices: Prices) -> None:
        table = {} if prices is None or prices is False else prices
        if not isinstance(table, Mapping) or not all(isinstance(price, Price) for price in table.values()):
            raise TypeError("prices maps a model id to a Price, as in {'my-model': Price(input=0.5, output=1.5)}")
        self.is_on = prices is not False
        self._table = {model: _rates_of(price) for model, price in table.items()}

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, PriceList) and vars(other) == vars(self))

    def knows(self, model_id: str, provider: str | None) -> bool:
        """Whether there are rates for this model."""
        return self.is_on and (model_id in self._table or find_listing(model_id, provider, None) is not None)

    def cost_at(self, end: EndSpanEvent, call: PaidCall | None = None) -> Cost | None:
        """The cost of the paid call that this event ends. Only the user's table overrules a recorded cost."""
        if end.refused or not (self.is_on and (call := call or paid_call(end))):
            return None
        if has_recorded_cost(end) and not (call.model_id in self._table or call.model.model_id in self._table):
            return recorded_cost(end)
        return self.cost_of(call, end.timestamp - (end.duration_ns or 0))

    def cost_of(self, call: PaidCall, requested_at_ns: int) -> Cost | None:
        """The call's cost, or None if its usage or its price is unknown."""
        if not self.is_on:
            return None
        usage = call.token_usage
        counts = usage and _split(usage)
        # The model that answered comes first: the one asked for may be an alias or a deployment's name.
        asked = call.model.model_id
        answered = call.model_id or asked
        if "-search" in answered and usage and usage.total_tokens and _SEARCH_MODEL.search(answered):
            usage = usage if usage.details.get("web_searches") else usage + _SOME_SEARCHES
        rates = self._table.get(answered) or self._table.get(asked)
        if usage and counts and rates and (cost := _cost_by_table(rates, counts, usage.details)):
            return cost
        if call.reported_cost is not None:
            return Cost(to_units(call.reported_cost), False)
        if not (usage and counts):
            return None
        if not any(counts) and not any(usage.details.values()):
            return _FREE
        provider, tier = call.model.provider, call.service_tier
        is_route_unknown = False
        if provider == "aws.bedrock" and answered.startswith("claude"):
            # Only the id that was asked for says whether the route was global or regional, and their rates differ.
            is_route_unknown = "anthropic." not in asked
            answered = answered if is_route_unknown else asked
        listing = find_listing(answered, provider, tier) or find_listing(asked, provider, tier)
        cost = listing.cost_of(call.operation, usage, counts, requested_at_ns) if listing else None
        return Cost(cost.units, True) if cost and is_route_unknown else cost


_LISTED = PriceList(None)


def price_list(prices: Prices) -> PriceList:
    return _LISTED if prices is None else PriceList(prices)


def _rates_of(price: Price) -> tuple[int, ...]:
    """The rates for one token of each kind, in the order of `Counts`."""
    rates = price.input, price.cached, price.cache_write, price.output, price.output
    return tuple(to_units(rate, MILLION) for rate in rates)


def _cost_by_table(rates: tuple[int, ...], counts: Counts, details: Mapping[str, float]) -> Cost | None:
    """A table has rates for tokens only, at any tier and in any region, unless it says that the model is free."""
    is_partial = bool(details) and any(rates) and any(details[name] for name in details if not name.endswith(_IN_TABLE))
    return None if is_partial and not any(counts) else Cost(sum(map(operator.mul, rates, counts)), is_partial)


def _split(usage: TokenUsage) -> Counts | None:
    """The tokens by kind, or None if the usage is incomplete or contradicts itself."""
    whole_input, output = usage.input_tokens, usage.output_tokens
    if whole_input is None or output is None:
        return None
    cached, written, reasoning = usage.cached_tokens or 0, usage.cache_write_tokens or 0, usage.reasoning_tokens or 0
    if cached + written > whole_input or reasoning > output:
        return None
    if usage.details:
        wholes = {"input_": whole_input, "output_": output, "cache_write_": written, "cache_": cached + written}
        for name, count in usage.details.items():
            if name.endswith("_tokens") and any(name.startswith(kind) and count > wholes[kind] for kind in wholes):
                return None
    return Counts(whole_input - cached - written, cached, written, output - reasoning, reasoning)
