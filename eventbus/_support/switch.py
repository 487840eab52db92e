"""Whether a process-wide feature, such as an adapter, is on."""

from collections.abc import Callable

from eventbus._support.fork import new_lock
from eventbus._support.undo import Undo

lock = new_lock()
# The switches that are on, each with the library that it observes everywhere, if it does.
_on: dict["Switch", str | None] = {}


def libraries_on() -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, _on.copy().values()))) if _on else ()


def is_any_on() -> bool:
    return bool(_on)


class Switch:
    """On while any handle that it gave out has not been undone, so that nested uses do not disturb each other."""

    def __init__(
        self, after_off: Callable[[], None] = lambda: None, library: str | None = None, *, observes: bool = True
    ) -> None:
        """`observes` is false for a feature that hears no model calls."""
        self._observes = observes
        self._library = library
        self._after_off = after_off
        self._handles = 0
        self._resets = 0

    @property
    def is_on(self) -> bool:
        return self._handles > 0

    def turn_on(self) -> Undo:
        with lock:
            self._handles += 1
            resets = self._resets
            if self._observes:
                _on[self] = self._library
        return Undo(lambda: self._release(resets))

    def reset(self) -> None:
        """Turn off, and void the handles given out so far."""
        with lock:
            self._handles = 0
            self._resets += 1
            self._turn_off()

    def _release(self, resets: int) -> None:
        with lock:
            if resets == self._resets:
                self._handles -= 1
                if not self._handles:
                    self._turn_off()

    def _turn_off(self) -> None:
        _on.pop(self, None)
        self._after_off()
