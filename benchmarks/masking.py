"""Masking and redaction."""

import pydoc_data.topics
import time
from collections.abc import Iterator

from benchmarks.harness import Contender, Row, compare, cost_over, duration
from eventbus import REDACTED, Event, LlmGenerationRequestEvent

MEGABYTE = 1_000_000
LIMIT = 8 * 2**20
# Python's own language reference: real prose, with code and punctuation in it.
PROSE = "\n".join(pydoc_data.topics.topics.values())
# Each nearly matches a pattern, over and over.
BACKTRACKING = [
    *(
        "token=true;",
        "cookie: null ",
        "password=[REDACTED:",
        "\\",
        "\\n",
        "%3D",
        '["token", "',
        "auth={",
        "--token ",
        "key=key,",
    ),
    *("a", "1", "1 ", "4111 ", "+1", "+1 2", "a@", "a@b.", "@a-", "://", "://a:", "sk-", "ey", "eyJaaaaaaaa.", "AB12 "),
    *(
        "-----BEGIN ",
        "-----BEGIN PRIVATE KEY-----",
        "Bearer ",
        "key",
        "key=",
        "token_",
        'secret="',
        "--key ",
        "data:a/b;",
    ),
]


def repeated(unit: str, size: int) -> str:
    return (unit * (size // len(unit) + 1))[:size]


def seconds_to_redact(text: str, rounds: int = 1) -> float:
    def once() -> float:
        started = time.perf_counter()
        REDACTED.apply(text)
        return time.perf_counter() - started

    return min(once() for _ in range(rounds))


def serializing(event: Event) -> Contender:
    def contender(count: int) -> None:
        for _ in range(count):
            event.to_tracing_info()

    return contender


def run() -> Iterator[Row]:
    small, large = (LlmGenerationRequestEvent(llm="m", prompt=prompt) for prompt in (["hi"], ["x" * 10_000] * 10_000))
    times = compare({"small": serializing(small), "large": serializing(large)})
    yield cost_over("A masked dict of a 100 MB prompt", times["large"], "one of 2 bytes", times["small"], 1.1)

    rate = 1 / seconds_to_redact(repeated(PROSE, MEGABYTE), rounds=9)
    yield Row("Redacting prose", f"{rate:.0f} MB/s")

    measured = {
        unit: (seconds_to_redact(repeated(unit, MEGABYTE), 2), seconds_to_redact(repeated(unit, LIMIT)))
        for unit in BACKTRACKING
    }
    growth = max((at_limit / LIMIT) / (at_megabyte / MEGABYTE) for at_megabyte, at_limit in measured.values())
    work = f"Redacting {len(BACKTRACKING)} inputs built to backtrack"
    yield Row(work, f"at worst {growth:.2f}× the cost for each byte at 8 MiB as at 1 MB", "≤ 2×", growth <= 2)
    unit, (at_megabyte, at_limit) = max(measured.items(), key=lambda item: item[1][1])
    yield Row(
        f"The slowest of them, `{unit}` repeated", f"{duration(at_megabyte)} at 1 MB, {duration(at_limit)} at 8 MiB"
    )

    huge = repeated(PROSE, 100 * MEGABYTE)
    seconds, is_marked = seconds_to_redact(huge), REDACTED.apply(huge).endswith("more characters]")
    yield Row(
        "Redacting and cutting a 100 MB string", duration(seconds), "< 2 s, with a marker", seconds < 2 and is_marked
    )
