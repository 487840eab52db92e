"""The viewer's page for a day of runs.

`EVENTBUS_BASELINE` names a checkout of another version, to measure beside this one on the same recordings.
"""

import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Row, duration
from benchmarks.recording import MEASURED_COMMAND
from eventbus import (
    UNMASKED,
    LlmCompletion,
    LlmModel,
    TokenUsage,
    agent_span,
    llm_span,
    register_event_listeners,
    tool_span,
)
from eventbus.recording import Recorder

WORDS = "order parcel refund late invoice address the a my is was to please when where has not arrived card".split()
SYSTEM = {"role": "system", "content": "You answer the customers of a shop. Be brief, and never guess a date. " * 4}


class Measure(NamedTuple):
    size: int
    seconds: float
    peak: int

    def __str__(self) -> str:
        return f"{self.size / 1e6:.1f} MB, in {duration(self.seconds)} and {self.peak >> 10} MiB"


def one_run(pick: random.Random, streams: bool) -> None:
    """Three model calls over a growing history, and two tools. One run in fifty fails."""
    messages = [SYSTEM, {"role": "user", "content": " ".join(pick.choices(WORDS, k=15))}]
    with (
        suppress(TimeoutError),
        agent_span("support", {"messages": messages[1:]}, tags=[f"tenant:{pick.randrange(20)}"]),
    ):
        for turn in range(3):
            words = [f"{word} " for word in pick.choices(WORDS, k=20)]
            with llm_span(LlmModel("gpt-4o", "openai"), messages) as call:
                for word in words if streams else ():
                    call.add_chunk(word)
                call.set_result(LlmCompletion("".join(words), TokenUsage(pick.randrange(100, 2000), 20), "stop"))
            if turn < 2:
                with tool_span("find_order", {"order": pick.randrange(10**6)}) as tool:
                    if pick.random() < 0.01:
                        raise TimeoutError("the warehouse did not answer")
                    tool.set_result(found := " ".join(pick.choices(WORDS, k=10)))
                messages += [{"role": "assistant", "content": "".join(words)}, {"role": "tool", "content": found}]


def write_day(path: Path, events: int, streams: bool) -> None:
    pick, count = random.Random(1), 0

    def tally(_: object) -> None:
        nonlocal count
        count += 1

    with Recorder(path, UNMASKED) as recorder, register_event_listeners([recorder, tally]):
        while count < events:
            one_run(pick, streams)


def measure(checkout: Path, recording: Path, *options: str) -> Measure:
    page = recording.with_suffix(".html")
    command = [sys.executable, "-c", MEASURED_COMMAND, "view", str(recording), "-o", str(page), *options]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=checkout, env=environment)
    seconds, peak = done.stderr.splitlines()[-1].split()
    return Measure(page.stat().st_size, float(seconds), int(peak))


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        for events, streams in ((300_000, True), (30_000, False)):
            write_day(path := Path(folder, f"{streams}.jsonl"), events, streams)
            work = f"`eventbus view`, {events:,} events with content, {'streamed' if streams else 'with no chunks'}"
            # With no limit, so that no run is left out.
            ours = measure(Path(__file__).parents[1], path, "--max-size", "1000")
            yield Row(work, f"{ours}, from a recording of {path.stat().st_size / 1e6:.0f} MB")
            if baseline := os.environ.get("EVENTBUS_BASELINE"):
                theirs = measure(Path(baseline).resolve(), path)
                ratio = theirs.size / ours.size
                yield Row(work, f"{ratio:.1f}× smaller than the baseline's {theirs}")
