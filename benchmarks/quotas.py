"""Quotas.

One unit is a model span under a new `Quota`, less the same span under a listener that does nothing.
"""

import asyncio
import contextlib
import importlib
import io
import itertools
import socket
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import eventbus
from benchmarks.harness import Contender, Row, compare, cost_over, duration
from eventbus.listeners import Price, Quota
from tests.redis_server import RedisServer
from tests.spend.slow_proxy import SlowProxy

FIRST_COMMIT = "907141b"
WORK = "Make a quota, and admit and settle a call, on"
PRICES = {"m": Price(1, 10)}
PROMPT = eventbus.Prompt("hi", generation_config={"max_tokens": 100})
REPLY = eventbus.LlmCompletion("", eventbus.TokenUsage(10, 100))


def call(bus: Any = eventbus, prompt: object = PROMPT, reply: object = REPLY) -> None:
    with bus.llm_span("m", prompt) as block:
        block.set_result(reply)


def calls(store: object, keys: int, bus: Any = eventbus) -> Contender:
    """With no store, the calls are under a listener that does nothing."""
    order, listeners = itertools.cycle(str(number * 7919 % keys) for number in range(keys)), bus.listeners
    prices, reply = {"m": listeners.Price(1, 10)}, bus.LlmCompletion("", bus.TokenUsage(10, 100))
    prompt = bus.Prompt("hi", generation_config={"max_tokens": 100})

    def run(count: int) -> None:
        for _ in range(count):
            quota = store and listeners.Quota(next(order), cost=10**6, store=store, prices=prices, period="month")
            with bus.register_event_listeners([quota or id], raise_errors=True):
                call(bus, prompt, reply)
        assert not store or quota.spent.llm_calls  # which waits for the last settlement

    run(keys)
    return run


def against_the_first_quota(folder: Path) -> Iterator[Row]:
    """That commit had no deadlines, no judging in an outage and no warnings. It is imported under another name."""
    archive = subprocess.run(["git", "archive", FIRST_COMMIT, "eventbus"], capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    for path in (folder / "eventbus").rename(folder / "firstbus").rglob("*.py"):
        path.write_text(path.read_text().replace("eventbus", "firstbus"))
    sys.path.append(str(folder))
    importlib.import_module("firstbus.listeners")
    buses = {"now": eventbus, "first": sys.modules["firstbus"]}
    contenders = {name: calls(folder / f"{name}.db", 10, bus) for name, bus in buses.items()}
    contenders |= {f"{name}, no quota": calls(None, 1, bus) for name, bus in buses.items()}
    times = compare(contenders, rounds=25, round_seconds=0.05, clock=time.process_time)
    now, first = (times[name] - times[f"{name}, no quota"] for name in buses)
    yield cost_over(f"{WORK} SQLite", now, f"the same at commit {FIRST_COMMIT}", first, 1.2)


def round_trips(server: RedisServer) -> Iterator[Row]:
    """Counted at the socket, for calls far enough apart that no settlement rides with the next admission."""
    sent: list[bytes] = []
    sendall = socket.socket.sendall

    def counting(self: socket.socket, data: bytes) -> None:
        sent.append(data)
        sendall(self, data)

    with eventbus.register_event_listeners([Quota("counted", cost=1, store=server.client(), prices=PRICES)]):
        call()
        threading.Event().wait(0.1)
        socket.socket.sendall = counting
        for _ in range(50):
            call()
            threading.Event().wait(0.03)
        socket.socket.sendall = sendall
    total, waited = len(sent) / 50, sum(b"limits" in request for request in sent) / 50
    result = f"{total:.2f} round trips, of which the caller waits for {waited:.2f}"
    yield Row("Admit and settle a call on Redis", result, "≤ 2, and 1", total <= 2 and waited <= 1)


def slow_store(server: RedisServer) -> Iterator[Row]:
    """Forty callers with a key each, on a Redis whose every request is delayed."""

    def timed(quota: Quota) -> float:
        began = time.perf_counter()
        with eventbus.register_event_listeners([quota]):
            call()
        return time.perf_counter() - began

    async def awaiting(quota: Quota) -> None:
        with eventbus.register_event_listeners([quota]):
            async with eventbus.llm_span("m", PROMPT) as block:
                block.set_result(REPLY)

    async def blocking(quota: Quota) -> None:
        timed(quota)

    async def longest_stall(request: Callable[[Quota], Awaitable[None]]) -> float:
        tasks, longest = asyncio.gather(*map(request, quotas)), 0.0
        while not tasks.done():
            began = time.perf_counter()
            await asyncio.sleep(0.001)
            longest = max(longest, time.perf_counter() - began)
        return longest

    with SlowProxy(server.port) as proxy, ThreadPoolExecutor(40) as threads:
        quotas = [Quota(f"slow {number}", cost=1, store=proxy.client(), prices=PRICES) for number in range(40)]
        proxy.delay = 0.3
        rows = [
            ("the longest wait of 40 threads", max(threads.map(timed, quotas)), 1.0),
            ("a loop's longest stall under 40 tasks that await", asyncio.run(longest_stall(awaiting)), 0.1),
            ("a loop's stall under 40 tasks that cannot", asyncio.run(longest_stall(blocking)), 1.2),
        ]
        proxy.delay = 0
        assert quotas[-1].spent.llm_calls == 3
    for what, seconds, most in rows:
        yield Row(f"With Redis 0.3 s away, {what}", duration(seconds), f"≤ {most} s", seconds <= most)


def run() -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(RedisServer(folder))
        yield from against_the_first_quota(folder)
        yield from round_trips(server)
        yield from slow_store(server)
        client = server.client()
        times = compare(
            {
                "span": calls(None, 1),
                "sqlite": calls(folder / "few.db", 10),
                "sqlite, many": calls(folder / "many.db", 100_000),
                "redis": calls(client, 10),
                "redis, many": calls(type(client)(host="127.0.0.1", port=server.port, db=1), 100_000),
                "ping": lambda count: [client.ping() for _ in range(count)],
            },
            round_seconds=0.1,
        )
    ours = {name: seconds - times["span"] for name, seconds in times.items()}
    yield Row(f"{WORK} Redis", f"{duration(ours['redis'])}, where a PING takes {duration(times['ping'])}")
    for name, title in (("sqlite", "SQLite"), ("redis", "Redis")):
        yield cost_over(f"The same with 100,000 keys, on {title}", ours[f"{name}, many"], "10 keys", ours[name], 1.5)
