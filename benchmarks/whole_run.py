"""A whole run.

One agent span with three model calls and three tool calls: 7 spans, and 300 chunks to a call.
Times are the process's CPU time.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from importlib import metadata
from pathlib import Path

import eventbus
from benchmarks.harness import Contender, Row, compare, cost_over
from benchmarks.ours import CHUNKS, agent_run
from benchmarks.tracing_peers import with_langfuse, with_logfire
from eventbus.listeners import Budget, RunStats
from eventbus.recording import Recorder


def observed(recorder: Recorder, path: Path, chunks: Sequence[str] = CHUNKS) -> Contender:
    def runs(count: int) -> None:
        os.truncate(path, 0)
        for _ in range(count):
            with eventbus.register_event_listeners([stats := RunStats(), Budget(cost=5), recorder], raise_errors=True):
                agent_run(chunks)
            assert stats.cost

    return runs


def heard_by(*makers: Callable[[], eventbus.Listener]) -> Contender:
    def runs(count: int) -> None:
        for _ in range(count):
            with eventbus.register_event_listeners([make() for make in makers], raise_errors=True):
                agent_run()

    return runs


def system_calls(recorded: Path, path: Path) -> Contender:
    """What a recorder needs to follow its path, and to lose nothing to `kill -9`."""
    lines, file, name = recorded.read_bytes().splitlines(keepends=True), path.open("ab", buffering=0), str(path)

    def runs(count: int) -> None:
        os.truncate(path, 0)
        for _ in range(count):
            for line in lines:
                os.stat(name)
                os.fstat(file.fileno())
                file.write(line)

    return runs


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        path, other = Path(name, "run.jsonl"), Path(name, "other.jsonl")
        recorder = Recorder(path)
        observed(recorder, path)(1)
        size = path.stat().st_size
        parts = {
            "The run with no listener, which is the spans and 900 calls of `add_chunk`": heard_by(),
            "The run with only a `RunStats`": heard_by(RunStats),
            "The run with a `RunStats` and a `Budget`": heard_by(RunStats, lambda: Budget(cost=5)),
            "Two `stat`s and a write for each of the recorder's lines": system_calls(path, other),
        }
        contenders = {
            "ours": observed(recorder, path),
            "no chunks": observed(recorder, path, ()),
            "all chunks": observed(Recorder(path, chunks="all"), path),
            "with content": observed(Recorder(path, eventbus.UNMASKED), path),
            "Langfuse": with_langfuse(),
            "Logfire": with_logfire(),
        }
        times = compare(contenders | parts, rounds=21, round_seconds=0.1, clock=time.process_time)
    work = f"The run, with a new `RunStats` and `Budget`, and a masked `Recorder`: {size / 1000:.0f} kB"
    yield cost_over(work, times["ours"], "Langfuse recording the 7 spans with content", times["Langfuse"], 0.7)
    yield cost_over("The same", times["ours"], "the same run with no chunks", times["no chunks"], 1.4)
    yield cost_over("The same", times["ours"], "Logfire", times["Logfire"])
    yield cost_over("The same, recording content too", times["with content"], "Langfuse", times["Langfuse"])
    yield cost_over("The same, masked, recording all 900 chunks", times["all chunks"], "Langfuse", times["Langfuse"])
    for part in parts:
        yield cost_over(part, times[part], "Langfuse", times["Langfuse"])
    versions = [f"{name} {metadata.version(name)}" for name in ("langfuse", "logfire")]
    yield Row("Versions", ", ".join(versions))
