"""What a model call costs: by the user's table, by the provider's own figure, or by the list of genai-prices."""

import functools
import operator
import re
import weakref
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from decimal import Decimal, InvalidOperation
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs

from eventbus import MASKED, EndSpanEvent, Event, PaidCall, TokenUsage, paid_call
from eventbus._support.fork import lazy_import
from eventbus._text import clip

Amount: TypeAlias = Decimal | int | float | str

_PLACES = 30
_DOLLAR: int = 10**_PLACES


class Cost(NamedTuple):
    #: The amount, as a whole number that `to_decimal` turns into dollars.
    units: int
    #: Some billed quantity, or the tier, had no rate.
    is_partial: bool


def as_dollars(amount: Amount | None, name: str) -> Decimal:
    try:
        dollars = Decimal(str(amount))
    except InvalidOperation:
        dollars = Decimal("NaN")
    if not dollars.is_finite() or dollars < 0:
        raise ValueError(f"{name} must be a number of US dollars, 0 or more, not {amount!r}")
    return dollars


def to_decimal(units: int) -> Decimal:
    whole, fraction = divmod(abs(units), _DOLLAR)
    return Decimal(f"{'-' if units < 0 else ''}{whole}.{fraction:0{_PLACES}}".rstrip("0"))


def to_units(dollars: Decimal, per: int = 1) -> int:
    """With `per`, the dollars are a rate for that many, and the result is the rate for one."""
    numerator, denominator = dollars.as_integer_ratio()
    return (2 * numerator * _DOLLAR + denominator * per) // (2 * denominator * per)


_COST, _IS_PARTIAL = "recorded_cost", "recorded_cost_is_partial"
_DOLLARS = re.compile(r"\d{1,15}(\.\d{1,30})?")


def keys_for(cost: Cost) -> dict[str, object]:
    return {_COST: f"{to_decimal(cost.units):f}", _IS_PARTIAL: cost.is_partial}


def has_recorded_cost(end: Event) -> bool:
    return _COST in end.__dict__.get("_recorded", ())


def recorded_cost(end: Event) -> Cost | None:
    """The cost that a recording gives for this call, or None if that is absent, masked or damaged."""
    keys = end.__dict__.get("_recorded")
    if not (keys and isinstance(dollars := keys.get(_COST), str) and _DOLLARS.fullmatch(dollars)):
        return None
    return Cost(to_units(Decimal(dollars)), bool(keys.get(_IS_PARTIAL)))


_MILLION = 1_000_000
_MINUTE_NS = 60 * 10**9
# OpenTelemetry's names for providers, where genai-prices would miss or mistake them.
_PROVIDERS = {"x_ai": "x-ai", "gcp.gen_ai": "google"}
_STANDARD_TIERS = (None, "", "auto", "default", "standard", "on_demand")
# genai-prices files a tier under any of these keys.
_TIER_KEYS = ("service_tier", "speed", "processing")
# Providers bill these kinds as any other token, unless they publish a rate for them.
_ORDINARY = ("input_text_", "output_text_", "cache_text_", "cache_write_5m_")
_INPUT_MEDIUM = re.compile(r"(?:input|cache)_(audio|image|video)_(?:read_|tool_)?tokens")
# genai-prices lists one price for the Gemini API and Vertex. Only its notes say that a change does not apply to Vertex.
_REROUTED = re.compile(r"From (\d{4}-\d\d-\d\d) the Gemini API routes")
_SECONDS = ("input_audio_seconds", "output_audio_seconds")
# These words end the name of a version of a model. Any other word that the list lacks may name another model.
_VERSION_WORDS = ("latest", "preview", "exp", "beta", "default", "customtools")
_BEDROCK_REGION = re.compile(r"(?:^|/)(us-gov|apac|(?!us)[a-z]{2})\.(?=[a-z])")
_FREE = Cost(0, False)
_IN_TABLE = ("_tokens", "regional_requests")
# These models search the web for a fee, and their replies do not say how often.
_SEARCH_MODEL = re.compile(r"\b(gpt|sonar)-.*-search\b")
_SOME_SEARCHES = TokenUsage(details={"unreported_web_searches": 1})


class Rates(NamedTuple):
    """What one token of each kind costs, in the units of `to_decimal`, or None if that is unknown."""

    input: int | None
    cached: int | None
    cache_write: int | None
    output: int | None
    reasoning: int | None


#: Tokens, in the kinds of `Rates`, which do not overlap.
Counts: TypeAlias = tuple[int, int, int, int, int]


class _Tariff(NamedTuple):
    """A listed model's rates at one time."""

    #: The rates as genai-prices has them, by its names for them.
    listed: Mapping[str, Any]
    #: Whether they are those of this very model, region and tier.
    is_exact: bool
    #: For each size of input, largest first: its lower bound, the rates, and the fee for a request.
    by_size: list[tuple[int, Rates, int]]

    def for_size(self, size: int) -> tuple[int, Rates, int]:
        return self.by_size[0] if len(self.by_size) == 1 else next(each for each in self.by_size if size > each[0])


class Listing:
    """One model at one provider and tier."""

    def __init__(self, provider: Any, model: Any, name: str, tier: str | None, *, is_vertex: bool) -> None:
        self._provider, self._model, self._tier = provider, model, tier
        self._is_exact = _is_listed_as(name.lower(), f"{model.id} {model.match}".lower(), provider.id)
        rerouted = _REROUTED.search(model.price_comments or "") if is_vertex else None
        #: The model keeps the rates that it had at this time, whatever the list says of later dates.
        self._frozen_at = rerouted and datetime.fromisoformat(rerouted[1]).replace(tzinfo=UTC) - timedelta(minutes=1)
        # A provider that resells another's model has its standard rates only.
        is_own = any(each is model for each in provider.models)
        self._context = dict.fromkeys(_TIER_KEYS, tier) if tier and is_own else None
        self._is_output_free = provider.id == "openai-decisions"
        # Rates change with the date and the time of day, but only on the minute.
        self._tariff_in = functools.lru_cache(maxsize=1)(self._read_tariff)

    def tariff_at(self, nanoseconds: int) -> _Tariff | None:
        try:
            return self._tariff_in(nanoseconds // _MINUTE_NS)
        except (OverflowError, OSError, ValueError, IndexError):  # no such date, or a model with no prices
            return None

    def cost_of(self, operation: str, usage: TokenUsage, counts: Counts, requested_at_ns: int) -> Cost | None:
        if (tariff := self.tariff_at(requested_at_ns)) is None:
            return None
        cost = _cost_of_tokens(tariff, counts)
        if not usage.details:
            return cost
        priced = {name: count for name, count in usage.details.items() if count and _has_rate(name, tariff)}
        if not priced and not any(counts):
            return None
        lacks_rate = any(
            count and name not in priced and not self._is_ordinary(name, operation, tariff)
            for name, count in usage.details.items()
        )
        is_partial = lacks_rate or cost is None or cost.is_partial
        if not priced:
            return cost and Cost(cost.units, is_partial)
        try:
            return Cost(self._ask_library(usage, priced, self._time_of(requested_at_ns // _MINUTE_NS)), is_partial)
        except ValueError:  # genai-prices needs a count that was not reported, such as the cached audio
            return cost and Cost(cost.units, True)

    def _time_of(self, minute: int) -> datetime:
        when = datetime.fromtimestamp(minute * 60, UTC)
        return min(when, self._frozen_at) if self._frozen_at else when

    def _is_ordinary(self, name: str, operation: str, tariff: _Tariff) -> bool:
        """Whether a detail that has no rate of its own is billed as any other token."""
        if (operation, name) in (("image", "output_image_tokens"), ("speech", "output_audio_tokens")):
            return True
        if found := _INPUT_MEDIUM.fullmatch(name):
            # Google lists a rate for audio wherever it differs. Other lists may just lack one.
            is_flat = found[1] != "audio" or self._provider.id == "google"
            return is_flat and f"input_{found[1]}_mtok" not in tariff.listed
        return name.startswith(_ORDINARY) and name.endswith("_tokens")

    def _ask_library(self, usage: TokenUsage, details: dict[str, float], when: datetime) -> int:
        counts = {
            "audio_seconds": sum(details.get(name, 0) for name in _SECONDS),
            **details,
            "input_tokens": usage.input_tokens,
            "output_tokens": usage.output_tokens,
            "cache_read_tokens": usage.cached_tokens,
            "cache_write_tokens": usage.cache_write_tokens,
            "output_reasoning_tokens": usage.reasoning_tokens,
        }
        price = self._model.calc_price(
            _library().Usage(**counts), self._provider, genai_request_timestamp=when, price_context=self._context
        )
        return to_units(price.total_price)

    def _read_tariff(self, minute: int) -> _Tariff:
        when = self._time_of(minute)
        prices = vars(self._model.get_prices(when, self._context))
        listed = {key: price for key, price in prices.items() if price is not None}
        if self._is_output_free:
            listed.setdefault("output_mtok", Decimal(0))
        has_tier = self._tier in _STANDARD_TIERS or any(
            variant.when.items() <= (self._context or {}).items()
            and (variant.constraint is None or variant.constraint.active(when))
            for variant in self._model.price_variants or ()
        )
        bounds = {-1, *(tier.start for price in listed.values() for tier in getattr(price, "tiers", ()))}
        by_size = [_rates_above(bound, listed) for bound in sorted(bounds, reverse=True)]
        return _Tariff(listed, has_tier and self._is_exact, by_size)


def _is_listed_as(name: str, listed_names: str, provider: str) -> bool:
    """genai-prices also matches a name that only begins like a listed one, and has Bedrock's prices for one region."""
    region = _BEDROCK_REGION.search(name) if provider == "aws" else None
    # GovCloud is dearer even for the models that the list names there.
    if region and (region[1] == "us-gov" or f"{region[1]}." not in listed_names):
        return False
    words = [word for word in re.split(r"[\W_]", name) if word.isalpha() and word not in _VERSION_WORDS]
    is_fine_tuned = name.startswith("ft:") or ".ft-" in name  # its owner chose how its name ends
    return is_fine_tuned or not words or words[-1] in listed_names


def _rates_above(bound: int, listed: Mapping[str, Any]) -> tuple[int, Rates, int]:
    def rate(key: str, otherwise: int | None = None, per: int = _MILLION) -> int | None:
        if (price := listed.get(key)) is None:
            return otherwise
        if not isinstance(price, Decimal):
            price = [price.base, *(tier.price for tier in price.tiers if tier.start <= bound)][-1]
        return to_units(price, per)

    plain, output = rate("input_mtok"), rate("output_mtok")
    cached, written = rate("cache_read_mtok", plain), rate("cache_write_mtok", plain)
    rates = Rates(plain, cached, written, output, rate("output_reasoning_mtok", output))
    return bound, rates, rate("requests_kcount", per=1000) or 0


def _cost_of_tokens(tariff: _Tariff, counts: Counts) -> Cost | None:
    """Add up the cost at genai-prices' rates. Its own `calc_price` takes many times as long."""
    _, rates, total = tariff.for_size(sum(counts[:3]))
    has_rate = lacks_rate = False
    for rate, count in zip(rates, counts):  # noqa: B905  (the keyword would double its cost)
        if count and rate is None:
            lacks_rate = True
        elif count and rate is not None:
            total += rate * count
            has_rate = True
    return None if lacks_rate and not has_rate else Cost(total, lacks_rate or not tariff.is_exact)


def _has_rate(name: str, tariff: _Tariff) -> bool:
    unit = _library().data_units.unit_data.get(name)
    is_listed = unit is not None and name != "requests" and unit["price_key"] in tariff.listed
    return is_listed or (name in _SECONDS and "audio_hours" in tariff.listed)


@functools.cache
def _library() -> Any:
    with lazy_import():
        import genai_prices.data_snapshot
        import genai_prices.data_units

        genai_prices.data_snapshot.get_snapshot()  # this imports the prices
    return genai_prices


# genai-prices' snapshot, and a cache of look-ups in it. The cache is made anew when the application updates prices.
_known: tuple[object, Any] = (None, None)


def _find_listing(model: str, provider: str | None, tier: str | None) -> Listing | None:
    global _known
    snapshot, known = _library().data_snapshot.get_snapshot(), _known
    if known[0] is not snapshot:
        known = _known = snapshot, functools.lru_cache(maxsize=1024)(functools.partial(_look_up, snapshot))
    listing: Listing | None = known[1](model, provider, tier)
    return listing


def _look_up(snapshot: Any, model: str, provider: str | None, tier: str | None) -> Listing | None:
    if (provider, tier) == ("openai", "decisions") and (listing := _look_up(snapshot, model, "openai-decisions", None)):
        return listing
    is_vertex = provider == "gcp.vertex_ai"
    if provider:
        provider = "azure" if provider.startswith("azure") else _PROVIDERS.get(provider, provider)
    try:
        seller, listed = snapshot.find_provider_model(model, None, provider or None, None)
    except LookupError:
        # genai-prices tells a provider from the names of its text models, but not from "whisper-1", say.
        return None if provider else _look_up(snapshot, model, "openai", tier)
    return Listing(seller, listed, model, tier, is_vertex=is_vertex)


@attrs.frozen(init=False)
class Price:
    """US dollars for a million tokens, and a fee for each call. The cache rates default to that of `input`."""

    input: Decimal
    output: Decimal
    cached: Decimal
    cache_write: Decimal
    per_call: Decimal

    def __init__(
        self,
        input: Amount | None = None,
        output: Amount | None = None,
        *,
        cached: Amount | None = None,
        cache_write: Amount | None = None,
        per_call: Amount | None = None,
    ) -> None:
        if input is None and output is None and per_call is not None:
            input = output = 0
        read, written = (input if rate is None else rate for rate in (cached, cache_write))
        rates = {"input": input, "output": output, "cached": read, "cache_write": written, "per_call": per_call or 0}
        for name, rate in rates.items():
            object.__setattr__(self, name, as_dollars(rate, name))


Prices: TypeAlias = Mapping[str, Price] | Literal[False] | None


def _priced_name(call: PaidCall) -> str:
    """The name under which a table prices a call: its model's, or its operation's if the request names no model."""
    return call.operation if call.model.model_id == "unknown" else call.model.model_id


def shown_name(call: PaidCall) -> str:
    return clip(MASKED._name(_priced_name(call)), 200)


# Totals, limits and the recorder price the same end in turn, so the last one's cost is kept.
_latest: tuple[Callable[[], object], object, Cost | None] = (tuple, None, None)


class PriceList:
    def __init__(self, prices: Prices) -> None:
        table = {} if prices is None or prices is False else prices
        if not isinstance(table, Mapping) or not all(isinstance(price, Price) for price in table.values()):
            raise TypeError("prices maps a model id to a Price, as in {'my-model': Price(input=0.5, output=1.5)}")
        self.is_on = prices is not False
        self._table = {model: _rates_and_fee(price) for model, price in table.items()}

    def __eq__(self, other: object) -> bool:
        return other is self or (isinstance(other, PriceList) and vars(other) == vars(self))

    def knows(self, call: PaidCall) -> bool:
        """Whether there are rates for the call's model."""
        return self.is_on and bool(self._in_table(call) or _listing_of(call))

    def cost_at(self, end: EndSpanEvent, call: PaidCall | None = None) -> Cost | None:
        """The cost of the paid call that this event ends. Only the user's table overrules a recorded cost."""
        global _latest
        priced, prices, cost = _latest
        if priced() is end and self == prices:
            return cost
        if end.refused or not (self.is_on and (call := call or paid_call(end))):
            return None
        if getattr(end, "replayed", None):
            cost = _FREE
        elif has_recorded_cost(end) and not self._in_table(call):
            cost = recorded_cost(end)
        else:
            cost = self.cost_of(call, end.timestamp - (end.duration_ns or 0))
            if cost is None and end.outcome == "ok":
                cost = self.flat_fee(call)
        _latest = weakref.ref(end), self, cost
        return cost

    def rates_at(self, end: EndSpanEvent) -> Rates | None:
        """The rates for the tokens of the call that this event ends, at its size, tier and time."""
        if not (self.is_on and (call := paid_call(end))):
            return None
        if entry := self._in_table(call):
            return entry[0]
        tariff = (listing := _listing_of(call)) and listing.tariff_at(end.timestamp - (end.duration_ns or 0))
        return tariff.for_size((call.token_usage and call.token_usage.input_tokens) or 0)[1] if tariff else None

    def flat_fee(self, call: PaidCall) -> Cost | None:
        """The call's cost, if the table gives one that does not depend on its usage."""
        entry = self._in_table(call)
        return Cost(entry[1], False) if entry and not any(entry[0]) else None

    def cost_of(self, call: PaidCall, requested_at_ns: int) -> Cost | None:
        """The call's cost, or None if its usage or its price is unknown."""
        if not self.is_on:
            return None
        usage, answered = call.token_usage, call.model_id or call.model.model_id
        counts, entry = usage and _split(usage), self._in_table(call)
        if "-search" in answered and usage and usage.total_tokens and _SEARCH_MODEL.search(answered):
            usage = usage if usage.details.get("web_searches") else usage + _SOME_SEARCHES
        is_unused = usage and counts and not any(counts) and not any(usage.details.values())
        if usage and counts and entry and (cost := _cost_by_table(*entry, counts, usage.details)):
            return _FREE if is_unused else cost
        # A gateway reports 0 for a model that it has no price for, or that the user's own key pays for.
        is_doubted = call.reported_cost == 0 and call.operation in ("chat", "embeddings") and ":free" not in answered
        if call.reported_cost is not None and not is_doubted:
            return Cost(to_units(call.reported_cost), False)
        if is_unused:
            return _FREE
        if not (counts or is_doubted):  # the list need not be loaded, which at exit it could not be
            return None
        listing = _listing_of(call) or (is_doubted and _find_listing(answered, "litellm", call.service_tier))
        if not listing:
            return _FREE if is_doubted else None
        cost = listing.cost_of(call.operation, usage, counts, requested_at_ns) if usage and counts else None
        return Cost(cost.units, True) if cost and _is_route_unknown(call) else cost

    def _in_table(self, call: PaidCall) -> tuple[Rates, int] | None:
        """The model that answered comes first: the one asked for may be an alias or a deployment's name."""
        return (self._table.get(call.model_id or "") or self._table.get(_priced_name(call))) if self._table else None


_LISTED = PriceList(None)


def price_list(prices: Prices) -> PriceList:
    return _LISTED if prices is None else PriceList(prices)


def _listing_of(call: PaidCall) -> Listing | None:
    asked, provider, tier = call.model.model_id, call.model.provider, call.service_tier
    answered = call.model_id or asked
    if provider == "aws.bedrock" and "anthropic." in asked and answered.startswith("claude"):
        answered = asked  # only this id says whether the route was global or regional, and their rates differ
    return _find_listing(answered, provider, tier) or _find_listing(asked, provider, tier)


def _is_route_unknown(call: PaidCall) -> bool:
    asked, is_bedrock = call.model.model_id, call.model.provider == "aws.bedrock"
    return is_bedrock and "anthropic." not in asked and (call.model_id or asked).startswith("claude")


@functools.lru_cache(maxsize=1024)
def _rates_and_fee(price: Price) -> tuple[Rates, int]:
    rates = price.input, price.cached, price.cache_write, price.output, price.output
    return Rates(*(to_units(rate, _MILLION) for rate in rates)), to_units(price.per_call)


def _cost_by_table(rates: Rates, fee: int, counts: Counts, details: Mapping[str, float]) -> Cost | None:
    """A table's rates are for tokens only, at any tier and in any region. Without such rates, its fee covers all."""
    is_partial = bool(details) and any(rates) and any(details[name] for name in details if not name.endswith(_IN_TABLE))
    units = fee + sum(map(operator.mul, rates, counts))
    return None if is_partial and not (fee or any(counts)) else Cost(units, is_partial)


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
    return whole_input - cached - written, cached, written, output - reasoning, reasoning
