"""The handle that every reversible, process-wide change returns."""

from collections.abc import Callable
from typing import Self


class Undo:
    """Reverses a change when `undo()` is called, or at the end of a `with` block. It acts only once."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._actions = [action]

    def undo(self) -> None:
        try:
            action = self._actions.pop()
        except IndexError:
            return
        action()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()
