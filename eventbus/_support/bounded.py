"""A table that forgets its oldest entry rather than grow for ever."""

from collections import OrderedDict
from typing import TypeVar

_Value = TypeVar("_Value")


class Bounded(OrderedDict[object, _Value]):
    """For what is remembered of open spans: a crashed run's recording, or a start by hand, may have no end."""

    def __init__(self, *, limit: int = 10_000) -> None:
        self._limit = limit

    def add(self, key: object, value: _Value) -> _Value | None:
        """Remember a value, and return what was forgotten to make room for it."""
        self[key] = value
        return self.popitem(last=False)[1] if len(self) > self._limit else None
