"""The keys in which a recording keeps what a call cost when it was made."""

import re
from decimal import Decimal

from eventbus import Event
from eventbus._spend.money import Cost, to_decimal, to_units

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
