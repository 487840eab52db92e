"""Whether a process-wide feature, such as an adapter, is on."""

from collections.abc import Callable

from eventbus._support.fork import new_lock
from eventbus._support.undo import Undo

lock = new_lock()


class Switch:
    """On while any handle that it gave out has not been undone, so that nested uses do not disturb each other."""

    def __init__(self, after_off: Callable[[], None] = lambda: None) -> None:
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
        return Undo(lambda: self._release(resets))

    def reset(self) -> None:
        """Turn off, and void the handles given out so far."""
        with lock:
            self._handles = 0
            self._resets += 1
            self._after_off()

    def _release(self, resets: int) -> None:
        with lock:
            if resets == self._resets:
                self._handles -= 1
                if not self._handles:
                    self._after_off()
