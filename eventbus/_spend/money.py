"""Money is summed as whole numbers of 1e-30 dollars: exact, fast, and deaf to the caller's decimal context."""

from decimal import Decimal, InvalidOperation
from typing import NamedTuple, TypeAlias

Amount: TypeAlias = Decimal | int | float | str

_PLACES = 30
_DOLLAR: int = 10**_PLACES


class Cost(NamedTuple):
    #: The amount, as a whole number that `to_decimal` turns into dollars.
    units: int
    #: Some billed quantity, or the tier, had no rate.
    is_partial: bool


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


def to_units(dollars: Decimal, per: int = 1) -> int:
    """With `per`, the dollars are a rate for that many, and the result is the rate for one."""
    numerator, denominator = dollars.as_integer_ratio()
    return (2 * numerator * _DOLLAR + denominator * per) // (2 * denominator * per)
