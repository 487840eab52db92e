"""What goes to standard error: messages, and progress."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Self

from eventbus.listeners._terminal import escape

_SECONDS_BETWEEN_UPDATES = 0.25
_showing = 0


def say(message: str) -> None:
    show_status("")
    print(f"eventbus: {escape(message)}", file=sys.stderr)


def show_status(text: str) -> None:
    """Replace the line that says what is going on. Only a terminal gets one."""
    global _showing
    if (text or _showing) and sys.stderr.isatty():
        print(f"\r{' ' * _showing}\r{text}", end="", file=sys.stderr, flush=True)
        _showing = len(text)


class Progress:
    """Shows how much has been read, once that takes long enough to notice."""

    def __init__(self, total_bytes: int | None) -> None:
        self._total = total_bytes
        self._done = 0
        self._shown_at = time.monotonic()

    def count(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._done += len(chunk)
            if time.monotonic() - self._shown_at >= _SECONDS_BETWEEN_UPDATES:
                self._shown_at = time.monotonic()
                share = f" ({min(self._done / self._total, 1):.0%})" if self._total else ""
                show_status(f"reading: {self._done / 1e6:,.1f} MB{share}")
            yield chunk

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        show_status("")
