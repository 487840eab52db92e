"""Recording, and reading recordings back."""

import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from benchmarks.harness import Row, compare, cost_over, duration
from benchmarks.whole_run import CHUNKS, agent_run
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
    with Recorder(path) as recorder, register_event_listeners([recorder]):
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
    for work, name, at_most in (("`read_events`", "read", 3), ("`eventbus stats`", "stats", 4)):
        yield cost_over(
            f"{work}, {RUNS_READ} whole runs", times[name], "json.loads of each line", times["bare"], at_most
        )


def measure_stats(path: Path, events: int) -> tuple[float, int]:
    """The processor's seconds, and the peak memory in KiB."""
    command = [sys.executable, "-c", MEASURED_COMMAND, "stats", "--json", str(path)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["events"] == events
    seconds, peak = done.stderr.split()
    return float(seconds), int(peak)


def write_recording(folder: Path, events: int) -> tuple[Path, int]:
    path = folder / f"{events}.jsonl"
    with Recorder(path) as recorder, register_event_listeners([recorder]):
        for number in range(events // EVENTS_A_RUN):
            one_run(number)
    return path, events


def scaling(folder: Path) -> Iterator[Row]:
    tiny_file, small_file, large_file = (write_recording(folder, size) for size in (EVENTS_A_RUN, 100_000, 1_000_000))
    # The small file is read again and again beside the large one, so that a noisy machine hits both alike.
    with ThreadPoolExecutor(1) as pool:
        large_run = pool.submit(measure_stats, *large_file)
        start_up, _ = measure_stats(*tiny_file)
        small_runs = [measure_stats(*small_file)]
        while not large_run.done():
            small_runs.append(measure_stats(*small_file))
    small, small_peak = statistics.mean(seconds for seconds, _ in small_runs), small_runs[0][1]
    large, large_peak = large_run.result()
    small, large = small - start_up, large - start_up
    work = "`eventbus stats`, 1,000,000 events against 100,000"
    times = f"{large / small:.1f}× the time ({duration(large)} against {duration(small)}, start-up apart)"
    yield Row(work, times, "≤ 12×", large / small <= 12)
    peaks = f"{large_peak / small_peak:.2f}× the peak memory ({large_peak >> 10} MiB against {small_peak >> 10} MiB)"
    yield Row(work, peaks, "≤ 1.2×", large_peak / small_peak <= 1.2)


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield writing(Path(folder), "masked", MASKED, at_most=2)
        yield writing(Path(folder), "redacted", REDACTED)
        yield writing(Path(folder), "unmasked", UNMASKED)
        yield from reading(Path(folder))
        yield from scaling(Path(folder))
