"""What goes to standard error: messages, and progress."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Self

from eventbus._text.terminal import escape

_SECONDS_BETWEEN_UPDATES = 0.25
_showing = 0


def say(message: str) -> None:
    _show_status("")
    print(f"eventbus: {escape(message)}", file=sys.stderr)


def _show_status(text: str) -> None:
    """Replace the line that says what is going on. Only a terminal gets one."""
    global _showing
    if (text or _showing) and sys.stderr.isatty():
        print(f"\r{' ' * _showing}\r{text}", end="", file=sys.stderr, flush=True)
        _showing = len(text)


class Progress:
    """Shows how far some work is, once it takes long enough to notice. With no total, it counts bytes."""

    def __init__(self, work: str, total: int | None, *, shown: bool = True) -> None:
        self._is_shown = shown
        self._work = work
        self._total = total
        self._done = 0
        self._shown_at = time.monotonic()

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        if self._is_shown and time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_UPDATES:
            self._shown_at = time.monotonic()
            done = f"{self._done / self._total:.0%}" if self._total else f"{self._done / 1e6:,.1f} MB"
            _show_status(f"{self._work}: {done}")

    def count(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self.advance(len(chunk))
            yield chunk

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        _show_status("")
