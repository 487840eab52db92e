"""A whole run.

One agent span with three model calls and three tool calls: 7 spans and 44 events. Times are the process's CPU time.
"""

import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import eventbus
from benchmarks.harness import Contender, Row, compare, cost_over
from eventbus.listeners import Budget, RunStats
from eventbus.recording import Recorder

MODEL = eventbus.LlmModel("gpt-4o", "openai")
TURNS = 3
PROMPT = [{"role": role, "content": "lorem ipsum " * 40} for role in ("system", "user", "assistant", "user")]
CHUNKS = ["twenty-five bytes of text"] * 10
REPLY = "".join(CHUNKS)
INPUT_TOKENS, OUTPUT_TOKENS = 500, 60
TOOL, ARGUMENTS, RESULT = "search", {"query": "weather in Lima"}, "sunny"


def agent_run() -> None:
    """Record the run for the listeners of the current blocks."""
    with eventbus.agent_span("helper") as agent:
        for _ in range(TURNS):
            with eventbus.llm_span(MODEL, PROMPT) as call:
                for chunk in CHUNKS:
                    call.add_chunk(chunk)
                call.set_result(eventbus.LlmCompletion(REPLY, eventbus.TokenUsage(INPUT_TOKENS, OUTPUT_TOKENS), "stop"))
            with eventbus.tool_span(TOOL, ARGUMENTS) as tool:
                tool.set_result(RESULT)
        agent.set_result(REPLY)


def observed(path: Path, *, masking: eventbus.MaskingPolicy = eventbus.MASKED) -> Contender:
    recorder = Recorder(path, masking)

    def runs(count: int) -> None:
        os.truncate(path, 0)
        for _ in range(count):
            with eventbus.register_event_listeners([stats := RunStats(), Budget(cost=5), recorder], raise_errors=True):
                agent_run()
            assert stats.cost

    return runs


def heard_by(*makers: Callable[[], eventbus.Listener]) -> Contender:
    def runs(count: int) -> None:
        for _ in range(count):
            with eventbus.register_event_listeners([make() for make in makers], raise_errors=True):
                agent_run()

    return runs


def ready_dicts() -> list[dict[str, object]]:
    events: list[eventbus.Event] = []
    with eventbus.register_event_listeners([events.append]):
        agent_run()
    assert len(events) == 44
    return [event.to_tracing_info() for event in events]


def system_calls(path: Path) -> Contender:
    """What a recorder needs to follow its path, and to lose nothing to `kill -9`."""
    lines, file, name = [json.dumps(info).encode() for info in ready_dicts()], path.open("ab", buffering=0), str(path)

    def runs(count: int) -> None:
        os.truncate(path, 0)
        for _ in range(count):
            for line in lines:
                os.stat(name)
                file.write(line)

    return runs


def bare_writes(path: Path) -> Contender:
    dicts, file = ready_dicts(), path.open("ab", buffering=0)

    def runs(count: int) -> None:
        os.truncate(path, 0)
        for _ in range(count):
            for info in dicts:
                file.write(json.dumps(info).encode() + b"\n")

    return runs


def run() -> Iterator[Row]:
    from benchmarks.tracing_peers import with_langfuse, with_logfire

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        recorder = Recorder(folder / "alone.jsonl")
        contenders = {
            "ours": observed(folder / "masked.jsonl"),
            "with content": observed(folder / "content.jsonl", masking=eventbus.UNMASKED),
            "bare": bare_writes(folder / "bare.jsonl"),
            "system calls": system_calls(folder / "ready.jsonl"),
            "Langfuse": with_langfuse(),
            "Logfire": with_logfire(),
            "a listener that does nothing": heard_by(lambda: id),
            "a `RunStats`": heard_by(RunStats),
            "a `Budget`": heard_by(lambda: Budget(cost=5)),
            "a `Recorder`": heard_by(lambda: recorder),
        }
        times = compare(contenders, rounds=21, round_seconds=0.1, clock=time.process_time)
    work, bare = "The run, with a new `RunStats` and `Budget`, and a masked `Recorder`", "`json.dumps` and a write"
    yield cost_over(work, times["ours"], f"{bare} of its 44 ready dicts", times["bare"], 2.5)
    yield cost_over("The same", times["ours"], "Langfuse recording the 7 spans with content", times["Langfuse"], 0.6)
    yield cost_over("The same", times["ours"], "Logfire doing that", times["Logfire"])
    yield cost_over("The same, recording content too", times["with content"], "Langfuse", times["Langfuse"])
    for part in list(contenders)[6:]:
        yield cost_over(f"The run, with only {part}", times[part], bare, times["bare"])
    yield cost_over(
        "Of the recorder's part, a `stat` and a write for each line", times["system calls"], bare, times["bare"]
    )
    versions = [f"{name} {metadata.version(name)}" for name in ("langfuse", "logfire")]
    yield Row("Versions", ", ".join([*versions, "with orjson" if find_spec("orjson") else "without orjson"]))
