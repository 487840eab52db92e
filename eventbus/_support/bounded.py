"""What a listener remembers about spans between their start and their end."""

from collections import OrderedDict
from typing import TypeVar

MAX_OPEN_SPANS = 10_000

_Value = TypeVar("_Value")


class OpenSpans(OrderedDict[object, _Value]):
    """Bounded, because a crashed run's recording, or a start recorded by hand, may have no end."""

    def add(self, key: object, value: _Value) -> _Value | None:
        """Remember a span, and return what was forgotten to make room for it."""
        self[key] = value
        return self.popitem(last=False)[1] if len(self) > MAX_OPEN_SPANS else None
