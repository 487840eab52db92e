"""Quotas.

One unit is a model span under a new `Quota`, less the same span under a listener that does nothing.
"""

import asyncio
import contextlib
import itertools
import socket
import sqlite3
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import eventbus
from benchmarks.harness import Contender, Row, compare, cost_over, duration
from eventbus.listeners import Price, Quota
from tests.redis_server import RedisServer
from tests.spend.slow_proxy import SlowProxy

PRICES = {"m": Price(1, 10)}
PROMPT = eventbus.Prompt("hi", generation_config={"max_tokens": 100})
REPLY = eventbus.LlmCompletion("", eventbus.TokenUsage(10, 100))


def call() -> None:
    with eventbus.llm_span("m", PROMPT) as block:
        block.set_result(REPLY)


def calls(store: object, keys: int) -> Contender:
    order = itertools.cycle(str(number * 7919 % keys) for number in range(keys))

    def run(count: int) -> None:
        for _ in range(count):
            quota = Quota(next(order), cost=10**6, store=store, prices=PRICES, period="month")
            with eventbus.register_event_listeners([quota], raise_errors=True):
                call()
        assert quota.spent.llm_calls  # which waits for the last settlement

    run(keys)
    return run


def unguarded(count: int) -> None:
    for _ in range(count):
        with eventbus.register_event_listeners([id]):
            call()


def transactions(path: Path, *pragmas: str) -> Contender:
    connection = sqlite3.connect(path, isolation_level=None)
    for statement in (*pragmas, "CREATE TABLE t (key PRIMARY KEY, spent)", "INSERT INTO t VALUES ('k', 0)"):
        connection.execute(statement)

    def run(count: int) -> None:
        for _ in range(count):
            connection.execute("BEGIN IMMEDIATE")
            (spent,) = connection.execute("SELECT spent FROM t WHERE key = 'k'").fetchone()
            connection.execute("UPDATE t SET spent = ? WHERE key = 'k'", (spent + 1,))
            connection.execute("COMMIT")

    return run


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
        yield from round_trips(server)
        yield from slow_store(server)
        client = server.client()
        times = compare(
            {
                "span": unguarded,
                "sqlite": calls(folder / "few.db", 10),
                "sqlite, many": calls(folder / "many.db", 100_000),
                "redis": calls(client, 10),
                "redis, many": calls(type(client)(host="127.0.0.1", port=server.port, db=1), 100_000),
                "bare": transactions(folder / "bare.db"),
                "bare, tuned": transactions(folder / "wal.db", "PRAGMA journal_mode = WAL", "PRAGMA synchronous = 1"),
                "ping": lambda count: [client.ping() for _ in range(count)],
            },
            round_seconds=0.1,
        )
    ours = {name: seconds - times["span"] for name, seconds in times.items()}
    work = "Make a quota, and admit and settle a call, on"
    yield cost_over(f"{work} SQLite", ours["sqlite"], "a transaction with SQLite's defaults", times["bare"], 2)
    yield cost_over(
        f"{work} SQLite", ours["sqlite"], "one that, like ours, does not wait for the disk", times["bare, tuned"]
    )
    yield Row(f"{work} Redis", f"{duration(ours['redis'])}, where a PING takes {duration(times['ping'])}")
    for name, title in (("sqlite", "SQLite"), ("redis", "Redis")):
        yield cost_over(f"The same with 100,000 keys, on {title}", ours[f"{name}, many"], "10 keys", ours[name], 1.5)
