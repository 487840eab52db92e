"""What a command prints: its result to standard output, and messages and progress to standard error."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from eventbus._text.terminal import encodable, escape, paint, wants_color

_SECONDS_BETWEEN_UPDATES = 0.25
_showing = 0


def print_lines(lines: Iterable[str]) -> None:
    print(encodable("\n".join(lines), sys.stdout))


def print_json(report: object) -> None:
    """A cost is written as a string, so that it stays exact."""
    print(json.dumps(report, indent=2, default="{:f}".format))


def styled(text: str, style: str) -> str:
    return paint(text, style, wants_color(sys.stdout))


def say(message: str) -> None:
    _show_status("")
    print(f"eventbus: {escape(message)}", file=sys.stderr)


def _show_status(text: str) -> None:
    """Replace the line that says what is going on. Only a terminal gets one."""
    global _showing
    if (text or _showing) and sys.stderr.isatty():
        print(f"\r{' ' * _showing}\r{text}", end="", file=sys.stderr, flush=True)
        _showing = len(text)


@contextmanager
def progress(work: str, total: int | None) -> Iterator[Callable[..., Iterator[Any]]]:
    """Gives a function that counts items as they pass, and shows that once it takes long. With no total, as bytes."""
    done, shown_at = 0, time.monotonic()

    def counting(items: Iterable[Any], size: Callable[[Any], int] = len) -> Iterator[Any]:
        nonlocal done, shown_at
        for item in items:
            done += size(item)
            if time.monotonic() - shown_at >= _SECONDS_BETWEEN_UPDATES:
                shown_at = time.monotonic()
                _show_status(f"{work}: {done / total:.0%}" if total else f"{work}: {done / 1e6:,.1f} MB")
            yield item

    try:
        yield counting
    finally:
        _show_status("")
