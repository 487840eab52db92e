"""A weak collection that runs no Python code when a member is freed, so it cannot swallow a Ctrl-C."""

import weakref
from typing import Generic, TypeVar

_Member = TypeVar("_Member")


class WeakBag(Generic[_Member]):
    __slots__ = ("_references",)

    def __init__(self) -> None:
        self._references: set[weakref.ref[_Member]] = set()

    def add(self, member: _Member) -> None:
        self._references.add(weakref.ref(member, self._references.discard))

    def members(self) -> list[_Member]:
        return [member for reference in self._references.copy() if (member := reference()) is not None]
