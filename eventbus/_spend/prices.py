"""What a model call costs, by the user's table or by genai-prices."""

import functools
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeAlias

import attrs

from eventbus import PaidCall, TokenUsage

Amount: TypeAlias = Decimal | int | float | str

# Money is summed as whole numbers of 1e-30 dollars: exact, fast, and deaf to the caller's decimal context.
_PLACES = 30
_DOLLAR: int = 10**_PLACES
_MILLION = 1_000_000
# OpenTelemetry's names for providers, where genai-prices would miss or mistake them.
_PROVIDERS = {"x_ai": "x-ai", "gcp.gen_ai": "google"}


def as_dollars(amount: Amount, name: str) -> Decimal:
    try:
        dollars = Decimal(str(amount))
    except InvalidOperation:
        dollars = Decimal("NaN")
    if not dollars.is_finite() or dollars < 0:
        raise ValueError(f"{name} must be a number of US dollars, 0 or more, not {amount!r}")
    return dollars


def to_decimal(units: int) -> Decimal:
    whole, fraction = divmod(units, _DOLLAR)
    return Decimal(f"{whole}.{fraction:0{_PLACES}}".rstrip("0"))


def to_units(dollars: Decimal) -> int:
    return round(Fraction(dollars) * _DOLLAR)


@functools.lru_cache(maxsize=4096)
def _units(dollars: Decimal, per: int) -> int:
    return round(Fraction(dollars) * _DOLLAR / per)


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


class _Rates(NamedTuple):
    """For a million tokens, in the order of `_split`. None is a rate that nobody has published."""

    input: Decimal | None
    cached: Decimal | None
    cache_write: Decimal | None
    output: Decimal | None
    reasoning: Decimal | None


class Cost(NamedTuple):
    #: In the units of `to_decimal`.
    units: int
    #: Some billed quantity, or the tier, had no rate.
    is_partial: bool


class PriceList:
    def __init__(self, prices: Prices) -> None:
        table = {} if prices is None or prices is False else prices
        if not isinstance(table, Mapping) or not all(isinstance(price, Price) for price in table.values()):
            raise TypeError("prices maps a model id to a Price, as in {'my-model': Price(input=0.5, output=1.5)}")
        self._is_on = prices is not False
        self._table = {
            model: _Rates(price.input, price.cached, price.cache_write, price.output, price.output)
            for model, price in table.items()
        }

    def cost_of(self, call: PaidCall, requested_at_ns: int) -> Cost | None:
        """None if the usage or the price is unknown."""
        counts = _split(call.token_usage) if self._is_on else None
        if counts is None:
            return None
        # The model that answered comes first: the one asked for may be an alias or a deployment's name.
        models = call.model_id or call.model.model_id, call.model.model_id
        for model in models:
            if model in self._table:
                return _whole(_total(self._table[model], counts))
        for model in models:
            if listed := _find_listed(model, call.model.provider):
                return _whole(_listed_total(listed, requested_at_ns, counts))
        return None


def _whole(units: int | None) -> Cost | None:
    return None if units is None else Cost(units, False)


def _split(usage: TokenUsage | None) -> tuple[int, ...] | None:
    """The usage as counts that do not overlap, unless it is incomplete or contradicts itself."""
    if usage is None or usage.input_tokens is None or usage.output_tokens is None:
        return None
    cached, written = usage.cached_tokens or 0, usage.cache_write_tokens or 0
    reasoning = min(usage.reasoning_tokens or 0, usage.output_tokens)
    counts = usage.input_tokens - cached - written, cached, written, usage.output_tokens - reasoning, reasoning
    return counts if min(counts) >= 0 else None


def _total(rates: _Rates, counts: tuple[int, ...]) -> int | None:
    total = 0
    for rate, count in zip(rates, counts, strict=True):
        if count:
            if rate is None:
                return None
            total += _units(rate, _MILLION) * count
    return total


@functools.cache
def _library() -> Any:
    try:
        import genai_prices.data_snapshot
    except ImportError:
        return None
    return genai_prices.data_snapshot


def _find_listed(model: str, provider: str | None) -> Any:
    library = _library()
    return library and _look_up(_Identity(library.get_snapshot()), model, provider)


@attrs.frozen(eq=False)
class _Identity:
    """Makes a snapshot a cache key, so that prices which the application updates take effect."""

    snapshot: Any

    def __hash__(self) -> int:
        return id(self.snapshot)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.snapshot is self.snapshot


@functools.lru_cache(maxsize=1024)
def _look_up(prices: _Identity, model: str, provider: str | None) -> Any:
    if provider:
        provider = "azure" if provider.startswith("azure") else _PROVIDERS.get(provider, provider)
    try:
        return prices.snapshot.find_provider_model(model, None, provider or None, None)[1]
    except LookupError:
        return None


def _listed_total(model: Any, requested_at_ns: int, counts: tuple[int, ...]) -> int | None:
    """The library's rates with our own sum, which is many times cheaper than its `calc_price`."""
    try:
        requested_at = datetime.fromtimestamp(requested_at_ns / 1e9, UTC)
    except (OverflowError, OSError, ValueError):
        return None
    listed = vars(model.get_prices(requested_at))
    size = sum(counts[:3])

    def rate(key: str, otherwise: Decimal | None = None) -> Decimal | None:
        price = listed.get(key)
        if price is None or isinstance(price, Decimal):
            return otherwise if price is None else price
        reached: list[Decimal] = [price.base, *(tier.price for tier in price.tiers if size > tier.start)]
        return reached[-1]

    plain, output = rate("input_mtok"), rate("output_mtok")
    cached, written = rate("cache_read_mtok", plain), rate("cache_write_mtok", plain)
    total = _total(_Rates(plain, cached, written, output, rate("output_reasoning_mtok", output)), counts)
    fee = rate("requests_kcount")
    return total + _units(fee, 1000) if fee and total is not None else total
