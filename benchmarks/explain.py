"""`eventbus explain` against `stats`, and `view` on a long conversation against a short one."""

import io
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from benchmarks.harness import Contender, Row, compare, cost_over
from benchmarks.recording import MEASURED_COMMAND
from eventbus import (
    MASKED,
    REDACTED,
    LlmCompletion,
    MaskingPolicy,
    Message,
    Prompt,
    TokenUsage,
    Tool,
    ToolRequest,
    ToolResult,
    llm_span,
    register_event_listeners,
)
from eventbus.cli import main
from eventbus.recording import Recorder

TOOLS = [Tool("find_order", "Find an order by its number."), Tool("refund", "Refund an order.")]


def write(path: Path, runs: int, turns: int, masking: MaskingPolicy = MASKED) -> Path:
    """Tool loops whose every call reads the one before from the cache."""
    with Recorder(path, masking) as recorder:
        for run in range(runs):
            with register_event_listeners([recorder]):
                history = [Message("Be brief. " * 500, "system"), Message(f"Where is order {run}?")]
                for turn in range(turns):
                    request = ToolRequest(TOOLS[turn % 2].name, {"order": turn})
                    usage = TokenUsage(1300 + 220 * turn, 20, (1080 + 220 * turn) * (turn > 0))
                    with llm_span("gpt-4o", Prompt(history, TOOLS)) as call:
                        call.set_result(LlmCompletion(reply := Message("", "assistant", [request]), usage))
                    text = f"Order {turn} is on its way. " * 32
                    history += [reply, Message(text, "tool", tool_result=ToolResult(text, request.tool_request_id))]
    return path


def command(*arguments: object) -> Contender:
    """In this process, as the start of Python and the loading of prices would hide the difference."""

    def repeat(count: int) -> None:
        for _ in range(count):
            with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                assert main(list(map(str, arguments))) == 0

    return repeat


def peak(*arguments: object) -> float:
    """In MiB."""
    child = [sys.executable, "-c", MEASURED_COMMAND, *map(str, arguments)]
    return int(subprocess.run(child, capture_output=True, text=True, check=True).stderr.split()[-1]) / 1024


def growth(work: str, small: float, large: float, at_most: float) -> Row:
    result = f"{large / small:.2f}× the memory ({large:.0f} MiB against {small:.0f} MiB)"
    return Row(work, result, f"≤ {at_most:g}×", large / small <= at_most)


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for runs, turns in ((1000, 1), (100, 12), (2, 500)):
            path = write(folder / f"{turns}.jsonl", runs, turns)
            commands = {one: command(one, path) for one in ("explain", "stats")}
            ours, theirs = compare(commands, rounds=5, clock=time.process_time).values()
            yield cost_over(f"`explain`, {runs:,} runs of {turns} calls", ours, "`stats`", theirs, 1.5)
        few, many = (peak("explain", write(folder / f"runs{runs}.jsonl", runs, 2)) for runs in (4000, 12_000))
        yield growth("`explain`, 12,000 runs against 4,000", few, many, 1.1)
        views = {
            str(turns): ("view", write(folder / f"view{turns}.jsonl", 1, turns, REDACTED), "-o", folder / "page.html")
            for turns in (50, 500)
        }
        times = compare({turns: command(*view) for turns, view in views.items()}, rounds=5, clock=time.process_time)
        yield cost_over("`view`, a redacted conversation of 500 turns", times["500"], "50 turns", times["50"], 12)
        yield growth("The same", peak(*views["50"]), peak(*views["500"]), 2)
