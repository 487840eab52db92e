"""Text for a terminal: safe to print, coloured only where that is wanted, and with readable numbers."""

import os
import re
from decimal import Decimal
from typing import TextIO

from eventbus import TokenUsage

USAGE_FIELDS = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "reasoning_tokens")

# Controls, line separators, bidirectional overrides and lone surrogates: all can forge or break a line.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_PLAIN_SYMBOLS = {"▸": ">", "✓": "+", "✗": "x", "·": "-", "…": "...", "µ": "u", "→": "->"}
_PLAIN_SYMBOLS |= {"│": "|", "├": "|", "└": "`", "─": "-"}


def escape(text: object) -> str:
    """Return one line in which every character that a terminal would obey is spelled out."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def clip(text: str, limit: int) -> str:
    """Cut long text, and say how much is missing. Redact first: half a secret matches no pattern."""
    return text if len(text) <= limit else f"{text[:limit]}… (+{len(text) - limit:,} chars)"


def wants_color(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    return hasattr(stream, "isatty") and stream.isatty()


def paint(text: str, style: str, color: bool) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if color and text else text


def encodable(text: str, stream: TextIO) -> str:
    """Return text that the stream can encode: plain stand-ins for our symbols, and escapes for the rest."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        for symbol, plain in _PLAIN_SYMBOLS.items():
            if not symbol.encode(encoding, "ignore"):
                text = text.replace(symbol, plain)
        return text.encode(encoding, "backslashreplace").decode(encoding)
    return text


def format_duration(nanoseconds: float | None) -> str:
    if nanoseconds is None:
        return "unknown"
    # Each bound is where three digits would round up into the next unit.
    for unit, scale, bound in (("µs", 1e3, 999.5), ("ms", 1e6, 999.5), ("s", 1e9, 59.95)):
        if nanoseconds < bound * scale:
            return f"{nanoseconds / scale:.3g} {unit}"
    minutes, seconds = divmod(round(nanoseconds / 1e9), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def format_count(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_tokens(usage: TokenUsage | None) -> str:
    """As in "1,200 in (1,000 cached), 30 out"."""
    if usage is None or (usage.input_tokens is None and usage.output_tokens is None):
        return "unknown"
    cached = f" ({usage.cached_tokens:,} cached)" if usage.cached_tokens else ""
    reasoning = f" ({usage.reasoning_tokens:,} reasoning)" if usage.reasoning_tokens else ""
    return f"{format_count(usage.input_tokens)} in{cached}, {format_count(usage.output_tokens)} out{reasoning}"


def format_cost(cost: Decimal | None) -> str:
    """Cents, or three significant digits where that says more, so that a small cost never reads as zero."""
    if cost is None:
        return "unknown"
    whole, _, fraction = f"{cost:,.{max(2, 2 - cost.adjusted())}f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"
