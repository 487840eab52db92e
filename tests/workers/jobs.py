"""What the workers run, in a pool or as Celery tasks."""

import asyncio
import contextlib
import functools
import json
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import eventbus as bus
from eventbus.workers import _messages as messages
from tests.support import say, wait_until


@dataclass(frozen=True)
class CacheHit(bus.Event):
    store: bus.Public[str]
    key: str


@functools.cache
def client(url):
    import openai

    return openai.OpenAI(base_url=url + "/v1", api_key="none")


@bus.traced(kind="tool")
def ask(url, question="What is up now?", times=1):
    for _ in range(times):
        messages = [{"role": "user", "content": question}]
        reply = client(url).chat.completions.create(model="m", messages=messages, max_tokens=100)
    return reply.choices[0].message.content


def pay(tokens=10):
    with bus.llm_span("m", "hi") as call:
        call.set_result(bus.LlmCompletion("", bus.TokenUsage(tokens, 0)))


def count(label, times):
    with bus.step_span(label):
        for number in range(times):
            bus.record_event(bus.ProgressEvent(title=f"{label} {number}"))
    return label


@bus.traced(kind="tool")
def fail(text, is_json=False):
    return json.loads(text) if is_json else int(text)


def stream(words=100_000, pause=0.005):
    with bus.llm_span("m", "go on") as call:
        for number in range(words):
            call.add_chunk(f"{number} ")
            time.sleep(pause)


def die():
    with bus.agent_span("doomed"), bus.tool_span("work"), bus.llm_span("m", "hi"):
        bus.record_event(bus.ChargeEvent(name="search", cost=2))
        os.kill(os.getpid(), signal.SIGKILL)


def around_a_pause(folder):
    """Goes on once the folder has the file "go". Returns, and writes, how many events it was told were dropped."""
    dropped = []
    with bus.events_dropped.connected_to(lambda sender, count, reason: dropped.append(count)):
        with bus.step_span("pause"):
            Path(folder, "paused").touch()
            wait_until(Path(folder, "go").exists, 60)
            say("after")
        pay()
    Path(folder, "done").write_text(str(sum(dropped)))
    return sum(dropped)


def lose_patience(seconds=0.5):
    """From now on, this process takes a home for gone after so long without a sign of life."""
    messages.PATIENCE_SECONDS = seconds


def record_own_event():
    bus.record_event(CacheHit(store="memory", key="k"))
    say("hi")
    return bus.has_listeners(bus.TextEvent), bus.has_listeners(bus.LlmGenerationResponseEvent)


def in_a_further_pool():
    with bus.step_span("middle"), bus.ProcessPoolExecutor(1) as pool:
        pool.submit(pay).result()


def request(tokens=10):
    with bus.llm_span("m", "hi").as_request() as call:
        call.set_result(bus.LlmCompletion("", bus.TokenUsage(tokens, 0)))


def never_connect():
    with contextlib.suppress(RuntimeError), bus.llm_span("m", "hi"):
        raise RuntimeError("the SDK's own error") from ConnectionRefusedError()


def is_admitted(_=None):
    try:
        pay()
    except bus.RunStopped:
        return False
    return True


def gather_calls(count):
    async def call():
        async with bus.llm_span("m", "hi") as block:
            await asyncio.sleep(0.05)
            block.set_result(bus.LlmCompletion("", bus.TokenUsage(0, 100)))

    async def gather():
        return await asyncio.gather(*(call() for _ in range(count)), return_exceptions=True)

    return asyncio.run(gather()).count(None)


def thread_calls(count):
    def call():
        with bus.llm_span("m", "hi") as block:
            time.sleep(0.05)
            block.set_result(bus.LlmCompletion("", bus.TokenUsage(0, 100)))

    with bus.ThreadPoolExecutor(count) as threads:
        return [each.exception() for each in [threads.submit(call) for _ in range(count)]].count(None)


def converse(url):
    messages = [{"role": "user", "content": "Go on."}]
    tools = [{"type": "function", "function": {"name": name}} for name in ("read", "mail")]
    for _ in range(40):
        reply = client(url).chat.completions.create(model="m", messages=messages, tools=tools).choices[0].message
        result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "x" * 20_000}
        messages += [reply.model_dump(exclude_none=True), result]
