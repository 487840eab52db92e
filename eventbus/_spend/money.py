"""Money is summed as whole numbers of 1e-30 dollars: exact, fast, and deaf to the caller's decimal context."""

import re
from decimal import Decimal, InvalidOperation
from typing import NamedTuple, TypeAlias

from eventbus import Event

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
