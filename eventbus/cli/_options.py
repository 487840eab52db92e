"""What the commands share: options, a result on standard output, and messages and progress on standard error."""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from eventbus import MASKED, REDACTED, UNMASKED
from eventbus._text import encodable, escape, paint, wants_color
from eventbus.listeners import Price

POLICIES = {"masked": MASKED, "redacted": REDACTED, "unmasked": UNMASKED}


def add_masking_option(parser: argparse.ArgumentParser, purpose: str, default: str = "redacted") -> None:
    parser.add_argument("--masking", choices=POLICIES, default=default, help=f"{purpose} (default: {default})")


def add_price_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--price",
        action="append",
        default=[],
        type=_parse_price,
        metavar="MODEL=IN,OUT",
        help="US dollars for a million tokens, as in my-model=0.5,1.5; a third number is for cached input; repeatable",
    )


def _parse_price(text: str) -> tuple[str, Price]:
    model, _, numbers = text.rpartition("=")
    rates = numbers.split(",")
    if not model or len(rates) not in (2, 3):
        raise argparse.ArgumentTypeError(f"expected MODEL=IN,OUT, as in my-model=0.5,1.5, not {text!r}")
    try:
        return model, Price(rates[0], rates[1], cached=rates[2] if rates[2:] else None)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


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
