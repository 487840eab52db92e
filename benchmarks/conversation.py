"""A long conversation.

The real conversations in `EVENTBUS_TEST_RECORDINGS`, joined end to end, through the openai SDK on a mock transport. The
history goes as `extra_body`, which the SDK does not check, so the SDK's share is as small as it can be. Times are the
process's CPU time.
"""

import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx2
import openai

import eventbus
from benchmarks.harness import Contender, Row, compare, cost_over
from eventbus.listeners import Budget, LoopGuard, RunStats, SecretGuard
from eventbus.recording import Recorder

CALLS = 200


def joined(calls: int) -> list[dict[str, Any]]:
    lines = Path(os.environ["EVENTBUS_TEST_RECORDINGS"], "conversations.jsonl").read_text("utf-8").splitlines()
    first, *others = (json.loads(line)["messages"] for line in lines)
    messages = [*first, *(message for other in others for message in other[1:])]
    return messages[: [at for at, each in enumerate(messages) if each["role"] == "assistant"][calls - 1] + 1]


def conversation(calls: int, listeners: Callable[[], list[Any]] | None = None) -> Contender:
    messages, usage = joined(calls), {"prompt_tokens": 500, "completion_tokens": 50, "total_tokens": 550}
    places = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    choices = [[{"index": 0, "message": messages[at], "finish_reason": "stop"}] for at in places]
    bodies = [json.dumps({"id": "c", "model": "gpt-4o", "choices": each, "usage": usage}).encode() for each in choices]
    replies: list[bytes] = []

    def answer(request: object) -> httpx2.Response:
        return httpx2.Response(200, headers={"content-type": "application/json"}, content=iter([replies.pop()]))

    client = openai.OpenAI(api_key="none", http_client=httpx2.Client(transport=httpx2.MockTransport(answer)))

    def talk() -> None:
        replies[:] = reversed(bodies)
        for at in places:
            client.chat.completions.create(model="gpt-4o", messages=[], extra_body={"messages": messages[:at]})

    def runs(count: int) -> None:
        for _ in range(count):
            if listeners is None:
                talk()
                continue
            with eventbus.instrument(client), eventbus.register_event_listeners([stats := RunStats(), *listeners()]):
                talk()
            assert stats.llm_calls.total == calls and stats.tool_calls.total and stats.cost

    return runs


def run() -> Iterator[Row]:
    if "EVENTBUS_TEST_RECORDINGS" not in os.environ:
        yield Row("Not measured", "EVENTBUS_TEST_RECORDINGS names no folder")
        return
    eventbus.uninstrument()  # or the first budget would leave the SDK observed when it is measured alone
    with tempfile.TemporaryDirectory() as folder:
        with Recorder(path := Path(folder, "run.jsonl"), eventbus.REDACTED) as recorder:

            def everything() -> list[Any]:
                os.truncate(path, 0)
                return [Budget(cost=100), SecretGuard(), LoopGuard(), recorder]

            contenders = {
                "plain": conversation(CALLS),
                "totals": conversation(CALLS, lambda: [Budget(cost=100)]),
                "everything": conversation(CALLS, everything),
            }
            times, sizes = compare(contenders, rounds=9, clock=time.process_time), []
            for calls in (CALLS, 2 * CALLS):
                conversation(calls, everything)(1)
                sizes.append(path.stat().st_size)
        work, alone = f"{CALLS} calls, with `RunStats` and a `Budget`", times["plain"]
        yield cost_over(work, times["totals"], "the SDK alone", alone, 1.8)
        work = "The same, with `SecretGuard`, `LoopGuard` and a redacted recording"
        yield cost_over(work, times["everything"], "the SDK alone", alone, 2.5)
        ratio, growth = sizes[0] / len(json.dumps(joined(CALLS))), sizes[1] / sizes[0]
        yield Row("That recording", f"{ratio:.1f}× the conversation's JSON ({sizes[0]:,} bytes)", "≤ 5×", ratio <= 5)
        yield Row("The recording of twice the calls", f"{growth:.2f}× the bytes", "≤ 2.4×", growth <= 2.4)
