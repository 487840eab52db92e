"""The shares of a limit at which a budget or a quota warns."""

import math
from collections.abc import Iterable
from fractions import Fraction
from typing import TypeAlias

from eventbus import LimitWarningEvent
from eventbus._spend.refusals import Number

WarnAt: TypeAlias = float | Iterable[float] | None


def checked_shares(warn_at: WarnAt) -> list[float]:
    """The shares, smallest first and each once."""
    if warn_at is None:
        return []
    shares = list(warn_at) if isinstance(warn_at, Iterable) and not isinstance(warn_at, str | bytes) else [warn_at]
    checked = set()
    for share in shares:
        if isinstance(share, bool) or not isinstance(share, int | float):
            raise TypeError(f"warn_at is a share of the limit, such as 0.8, or a list of shares, not {share!r}")
        if not 0 < share <= 1:
            raise ValueError(f"a share in warn_at must be above 0 and at most 1, such as 0.8 for 80%, not {share!r}")
        checked.add(float(share))
    return sorted(checked)


def amount_at(share: float, limit: int) -> int:
    """The least whole amount that is this share of the limit. In floats, 7% of 100 would be more than 7."""
    return max(math.ceil(Fraction(str(share)) * limit), 1)


def warning(limit: str, share: float, spent: Number, allowed: Number, key: str | None = None) -> LimitWarningEvent:
    spent, allowed = (amount if isinstance(amount, int) else float(amount) for amount in (spent, allowed))
    return LimitWarningEvent(limit=limit, share=share, spent=spent, allowed=allowed, key=key)
