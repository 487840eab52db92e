"""Recording, and reading recordings back."""

import io
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from benchmarks.harness import Row, compare, cost_over, duration
from benchmarks.ours import CHUNKS, agent_run
from eventbus import (
    MASKED,
    REDACTED,
    UNMASKED,
    Event,
    LlmCompletion,
    LlmModel,
    MaskingPolicy,
    TokenUsage,
    agent_span,
    llm_span,
    register_event_listeners,
    tool_span,
)
from eventbus.cli import main
from eventbus.recording import Recorder, read_events

EVENTS_A_RUN = 10
RUNS_READ = 250
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the weather in Lima?"}]

# The child reports on itself: the peak that wait4 gives starts from its parent's size.
MEASURED_COMMAND = """
import sys, time
from eventbus.cli import main
code = main(sys.argv[1:])
peak = next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(time.process_time(), peak, file=sys.stderr)
sys.exit(code)
"""


def one_run(number: int) -> None:
    with agent_span("assistant", {"question": QUESTION[-1]}):
        for _ in range(2):
            with llm_span(LlmModel("gpt-4o", "openai"), QUESTION) as call:
                call.set_result(LlmCompletion("Sunny, 24 degrees.", TokenUsage(100 + number % 900, 20), "stop"))
            with tool_span(f"tool_{number % 20}", {"city": "Lima"}) as tool:
                tool.set_result({"sky": "clear", "celsius": 24})


def fresh_events(count: int) -> list[Event]:
    events: list[Event] = []
    with register_event_listeners([events.append]):
        for number in range(-(-count // EVENTS_A_RUN)):
            one_run(number)
    return events[:count]


def writing(folder: Path, name: str, masking: MaskingPolicy, at_most: float | None = None) -> Row:
    """Each side gets new events every time, as an event remembers its id."""
    spent = [0.0]

    def timed(work: Callable[[Any], object], items: Iterable[object]) -> None:
        started = time.process_time()
        for item in items:
            work(item)
        spent[0] += time.process_time() - started

    with Recorder(folder / f"{name}.jsonl", masking) as recorder, open(folder / "bare", "ab", buffering=0) as file:

        def ours(count: int) -> None:
            timed(recorder, fresh_events(count))

        def bare(count: int) -> None:
            dicts = [event.to_tracing_info(masking=masking) for event in fresh_events(count)]
            timed(lambda info: file.write((json.dumps(info) + "\n").encode()), dicts)

        times = compare({"ours": ours, "bare": bare}, clock=lambda: spent[0])
    return cost_over(f"Record an event, {name}", times["ours"], "json.dumps and write", times["bare"], at_most)


def reading(folder: Path) -> Iterator[Row]:
    path = folder / "runs.jsonl"
    with Recorder(path, chunks="all") as recorder, register_event_listeners([recorder]):
        for _ in range(RUNS_READ):
            agent_run(CHUNKS[:10])

    def bare(count: int) -> None:
        for _ in range(count):
            with path.open() as lines:
                deque(map(json.loads, lines), maxlen=0)

    def read(count: int) -> None:
        for _ in range(count):
            deque(read_events(path), maxlen=0)

    def stats(count: int) -> None:
        for _ in range(count):
            with redirect_stdout(io.StringIO()):
                assert main(["stats", str(path)]) == 0

    times = compare({"bare": bare, "read": read, "stats": stats}, clock=time.process_time)
    for work, name, at_most in (("`read_events`", "read", 3), ("`eventbus stats`", "stats", None)):
        yield cost_over(
            f"{work}, {RUNS_READ} whole runs", times[name], "json.loads of each line", times["bare"], at_most
        )


def measure(*arguments: object) -> tuple[float, int]:
    """A command's CPU seconds, start-up included, and its peak memory in KiB."""
    command = [sys.executable, "-c", MEASURED_COMMAND, *map(str, arguments)]
    seconds, peak = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    return float(seconds), int(peak)


def growth_of(work: str, small: tuple[float, int], large: tuple[float, int], most_memory: float) -> Iterator[Row]:
    times, peaks = large[0] / small[0], large[1] / small[1]
    yield Row(work, f"{times:.1f}× the time ({duration(large[0])} against {duration(small[0])})", "≤ 12×", times <= 12)
    memory = f"{peaks:.2f}× the peak memory ({large[1] >> 10} MiB against {small[1] >> 10} MiB)"
    yield Row(work, memory, f"≤ {most_memory:g}×", peaks <= most_memory)


def scaling(folder: Path) -> Iterator[Row]:
    measured = []
    for events in (50_000, 500_000):
        with Recorder(path := folder / f"{events}.jsonl") as recorder, register_event_listeners([recorder]):
            for number in range(events // EVENTS_A_RUN):
                one_run(number)
        measured.append(measure("stats", path))
    yield from growth_of("`eventbus stats`, 500,000 events against 50,000", measured[0], measured[1], 1.2)


def conversation(path: Path, turns: int) -> Path:
    """A loop written by hand, with no span around it."""
    history: list[object] = [QUESTION[0]]
    with Recorder(path, REDACTED) as recorder, register_event_listeners([recorder]):
        for turn in range(turns):
            history.append({"role": "user", "content": f"What is the weather on day {turn}? " * 10})
            with llm_span(LlmModel("gpt-4o", "openai"), history) as call:
                call.set_result(LlmCompletion(reply := f"Day {turn} is sunny. " * 10, TokenUsage(150 * turn, 50)))
            history.append({"role": "assistant", "content": reply})
    return path


def long_conversations(folder: Path) -> Iterator[Row]:
    short, long = (conversation(folder / f"{turns}-turns.jsonl", turns) for turns in (50, 500))
    growth = long.stat().st_size / short.stat().st_size
    yield Row("A redacted recording, 500 turns against 50", f"{growth:.1f}× the bytes", "≤ 12×", growth <= 12)
    for command in ("show", "diff"):
        files = [[path, shutil.copy(path, f"{path}.copy")][: 1 + (command == "diff")] for path in (short, long)]
        small, large = (measure(command, *paths) for paths in files)
        yield from growth_of(f"`eventbus {command}`, 500 turns against 50", small, large, 2)


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield writing(Path(folder), "masked", MASKED, at_most=2)
        yield writing(Path(folder), "redacted", REDACTED)
        yield writing(Path(folder), "unmasked", UNMASKED)
        yield from reading(Path(folder))
        yield from scaling(Path(folder))
        yield from long_conversations(Path(folder))
