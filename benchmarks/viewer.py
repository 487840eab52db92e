"""The viewer's page for a day of runs, and typing in its search, for which `chromium` must be on the path.

`EVENTBUS_BASELINE` names a checkout of another version, to measure beside this one on the same recordings.
"""

import json
import os
import random
import shutil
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
LONG_RUN_SPANS = 10_000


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


def write_long_run(path: Path) -> None:
    pick = random.Random(1)
    with Recorder(path, UNMASKED) as recorder, register_event_listeners([recorder]), agent_span("batch"):
        for _ in range(LONG_RUN_SPANS // 6 + 1):
            one_run(pick, streams=False)


def longest_task_while_typing(page_file: Path, chromium: str) -> tuple[float, float]:
    """The longest that the page's thread was kept from taking a letter: in CPU seconds, and by the clock."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
        page = browser.new_page(viewport={"width": 1440, "height": 800}, offline=True)
        page.goto(page_file.as_uri())
        page.focus("#search")
        page.wait_for_selector("#spans .row")  # Playwright loads its own script at the first wait
        browser.start_tracing(page=page, categories=["disabled-by-default-devtools.timeline"])
        # A word that few spans have, one that most have, and one that none has.
        for word in ("warehouse", "refund", "zebra"):
            for key in [*word, *["Backspace"] * len(word)]:
                page.keyboard.press(key)
                page.wait_for_selector("body:not([aria-busy=true])")
        trace = json.loads(browser.stop_tracing())["traceEvents"]
    names = (event for event in trace if event["name"] == "thread_name")
    threads = {(event["pid"], event["tid"]) for event in names if event["args"]["name"] == "CrRendererMain"}
    tasks = [event for event in trace if event["name"] == "RunTask" and (event["pid"], event["tid"]) in threads]
    return max(task.get("tdur", 0) for task in tasks) / 1e6, max(task.get("dur", 0) for task in tasks) / 1e6


def typing(folder: str) -> Iterator[Row]:
    work = f"The viewer's search, in a run of {LONG_RUN_SPANS:,} spans: the longest block for a letter"
    if not (chromium := shutil.which("chromium")):
        yield Row(work, "not measured, as chromium is not on the path")
        return
    write_long_run(path := Path(folder, "long.jsonl"))
    measure(Path(__file__).parents[1], path)
    cpu, clock = longest_task_while_typing(path.with_suffix(".html"), chromium)
    yield Row(work, f"{duration(cpu)} of CPU, {duration(clock)} by the clock", "< 50 ms of CPU", cpu < 0.05)
    if baseline := os.environ.get("EVENTBUS_BASELINE"):
        measure(Path(baseline).resolve(), path)
        theirs, _ = longest_task_while_typing(path.with_suffix(".html"), chromium)
        yield Row(work, f"{theirs / cpu:.1f}× shorter than the baseline's {duration(theirs)} of CPU")


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from typing(folder)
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
