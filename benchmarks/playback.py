"""Playing and resuming, in CPU time. Loading the recording counts."""

import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import httpx

import eventbus
from benchmarks.harness import Contender, Row, compare, cost_over
from eventbus.recording import Recorder, resume
from eventbus.testing import playback
from tests.ledger import Ledger


def ask(client: Any, calls: int) -> None:
    for number in range(calls):
        client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": f"Question {number}"}])


def playing(block: Callable[[], AbstractContextManager[object]], client: Any, calls: int) -> Contender:
    def contender(count: int) -> None:
        for _ in range(count):
            with block():
                ask(client, calls)

    return contender


@eventbus.traced(kind="tool")
def look_up(order: int) -> dict[str, object]:
    return {"order": order, "notes": f"Order {order} was packed and sent. " * 20}


def job(steps: int) -> None:
    """A hand-written tool loop over a mock transport, which is the cheapest program that there is to compare with."""

    def serve(request: httpx.Request) -> httpx.Response:
        function = {"name": "look_up", "arguments": json.dumps({"order": len(messages)})}
        calls = [{"id": f"call_{len(messages)}", "type": "function", "function": function}]
        choice = {"message": {"role": "assistant", "content": None, "tool_calls": calls}, "finish_reason": "tool_calls"}
        return httpx.Response(200, json={"choices": [choice], "usage": {"prompt_tokens": 9, "completion_tokens": 9}})

    messages: list[Any] = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Check each order."}]
    with httpx.Client(transport=httpx.MockTransport(serve)) as client:
        for _ in range(steps):
            reply = client.post("http://127.0.0.1:9/v1/chat/completions", json={"model": "m", "messages": messages})
            messages.append(said := reply.json()["choices"][0]["message"])
            [call] = said["tool_calls"]
            result = look_up(**json.loads(call["function"]["arguments"]))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})


def played_in_a_process(path: str, steps: int) -> tuple[float, int]:
    """Its CPU seconds and its peak memory."""
    program = f"from benchmarks.playback import *\nwith playback({path!r}, tools='recorded'): job({steps})\n"
    program += f"open({path + '.peak'!r}, 'w').write(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    _, status, usage = os.wait4(os.spawnv(os.P_NOWAIT, sys.executable, [sys.executable, "-c", program]), 0)
    assert status == 0
    with open(f"{path}.peak") as peak:
        return usage.ru_utime + usage.ru_stime, int(peak.read())


def long_runs(folder: str) -> Iterator[Row]:
    def resumed(count: int) -> None:
        for _ in range(count):
            with resume(shutil.copy(f"{folder}/job.jsonl", f"{folder}/again.jsonl")):
                job(500)

    with resume(f"{folder}/job.jsonl"):
        job(500)
    contenders = {"resumed": resumed, "mock": lambda count: [job(500) for _ in range(count)]}
    times = compare(contenders, rounds=3, clock=time.process_time)
    yield cost_over("Resuming 500 steps", times["resumed"], "a mock transport", times["mock"], at_most=3)

    measured = []
    for steps in (50, 500):
        with (
            eventbus.instrument(),
            Recorder(path := f"{folder}/turns-{steps}.jsonl", eventbus.REDACTED) as recorder,
            eventbus.register_event_listeners([recorder]),
        ):
            job(steps)
        measured.append(played_in_a_process(path, steps))
    (short_time, short_peak), (long_time, long_peak) = measured
    yield cost_over("A process that plays 500 turns", long_time, "one that plays 50", short_time, at_most=12)
    yield Row("Its peak memory", f"{long_peak / short_peak:.2f}× that of 50 turns", "≤ 2×", long_peak <= 2 * short_peak)


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield from long_runs(folder)
    yield from short_calls()


def short_calls() -> Iterator[Row]:
    import openai
    import vcr

    sizes = (10, 100, 1000)
    with tempfile.TemporaryDirectory() as folder, Ledger() as ledger:
        client = openai.OpenAI(base_url=f"{ledger.url}/v1", api_key="none")
        for size in sizes:
            with (
                eventbus.instrument(libraries="all"),
                Recorder(f"{folder}/{size}.jsonl", eventbus.REDACTED) as recorder,
                eventbus.register_event_listeners([recorder]),
                eventbus.span("test"),
            ):
                ask(client, size)
        with vcr.use_cassette(f"{folder}/10.yaml"):
            ask(client, 10)
        ledger.reset()
        ours = {
            str(size): playing(lambda size=size: playback(f"{folder}/{size}.jsonl"), client, size) for size in sizes
        }
        theirs = playing(lambda: vcr.use_cassette(f"{folder}/10.yaml", record_mode="none"), client, 10)
        times = compare({"ours": ours["10"], "vcrpy": theirs}, clock=time.process_time)
        yield cost_over(
            "A call, in a test of 10, set-up included", times["ours"] / 10, "vcrpy", times["vcrpy"] / 10, at_most=1
        )
        # Against 100 and not 10, so that a block's set-up does not flatter the long recording.
        times = compare({size: ours[size] for size in ("100", "1000")}, rounds=5, clock=time.process_time)
        yield cost_over(
            "A call among 1,000 recorded", times["1000"] / 1000, "one among 100", times["100"] / 100, at_most=1.2
        )
        assert not ledger.requests
