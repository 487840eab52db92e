"""What a call used, and what it cost."""

from collections import Counter
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated, ClassVar, TypeAlias

import attrs

from eventbus._core.event import Event
from eventbus._records.annotations import SPARSE, Accepts, Convert, Public, wrong_type
from eventbus._records.bundled import bundled
from eventbus._records.record import EMPTY, FrozenDict, Payload

_COUNTS = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "reasoning_tokens")
# Far past any real amount, and it keeps a made-up exponent from costing minutes of arithmetic.
_MAX_DOLLARS = 10**15


def _as_details(value: object) -> FrozenDict:
    if not isinstance(value, Mapping | None):
        raise wrong_type("a mapping of names to counts", value)
    for name, count in (value or EMPTY).items():
        if type(name) is not str or type(count) not in (int, float) or not 0 <= count < 2**63:
            raise ValueError("expected names with counts of 0 or more, as in {'web_searches': 2}")
    return FrozenDict(value) if value else EMPTY


def _as_dollars(value: object) -> Decimal:
    if isinstance(value, bool) or not isinstance(value, Decimal | int | float | str):
        raise wrong_type("a number of US dollars", value)
    try:
        dollars = Decimal(str(value))
        if 0 <= dollars < _MAX_DOLLARS:
            return dollars if dollars.adjusted() > -100 else Decimal(0)
    except ArithmeticError:  # not a number
        pass
    raise ValueError("expected a number of US dollars, 0 or more")


Dollars: TypeAlias = Annotated[Public[Accepts[Decimal]], Convert(_as_dollars)]
OptionalDollars: TypeAlias = Annotated[Public[Accepts[Decimal | None]], Convert(_as_dollars), SPARSE]


@bundled
class TokenUsage(Payload):
    """Input includes both cache counts, and output includes reasoning. Unknown is None, never 0.

    `details` holds further billed quantities under genai-prices' names, such as `web_searches`.
    """

    input_tokens: Public[int | None] = None
    output_tokens: Public[int | None] = None
    cached_tokens: Public[int | None] = None
    cache_write_tokens: Public[int | None] = None
    reasoning_tokens: Public[int | None] = None
    details: Annotated[Public[Accepts[Mapping[str, float]]], Convert(_as_details), SPARSE] = attrs.field(default=EMPTY)

    _always_flat: ClassVar[bool] = True

    def _complete(self) -> None:
        for name, count in self.__dict__.items():
            if type(count) is int and count < 0:
                raise ValueError(f"TokenUsage.{name}: a count cannot be negative; use None for unknown")

    @property
    def total_tokens(self) -> int | None:
        """Input plus output, or None unless both are known."""
        if self.input_tokens is None or self.output_tokens is None:
            return None
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "TokenUsage") -> "TokenUsage":
        """Sum what is known. A count stays None only if both sides lack it."""
        if not isinstance(other, TokenUsage):
            return NotImplemented
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in _COUNTS}
        counts = {name: ours if theirs is None else (ours or 0) + theirs for name, (ours, theirs) in pairs.items()}
        details = Counter(self.details)
        details.update(other.details)
        return TokenUsage(**counts, details=details)


@bundled
class ChargeEvent(Event):
    """Any other expense, such as a search API's fee, in US dollars. `name` says what it was for."""

    cost: Dollars
