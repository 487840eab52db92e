"""Workers.

Wall-clock times, as two processes share the work. Redis is on loopback, and shares the same cores.
"""

import concurrent.futures
import contextlib
import functools
import gc
import json
import multiprocessing
import os
import queue
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import get_context
from pathlib import Path

import redis
from celery import Celery

import eventbus
from benchmarks.harness import Contender, Row, compare, cost_over, duration
from eventbus.integrations.celery import instrument
from eventbus.listeners import Budget, RunStats
from eventbus.workers import RedisTransport, invite, join
from tests.redis_server import RedisServer

SPAWN = get_context("spawn")


@functools.cache
def transport_at(url: str | None) -> RedisTransport | None:
    return RedisTransport(redis.Redis.from_url(url)) if url else None


def chunks(ticket: str, url: str | None, count: int) -> None:
    with join(ticket, transport_at(url)), eventbus.llm_span("m", "hi") as call:
        for _ in range(count):
            call.add_chunk("token")


def one_call(ticket: str, url: str | None) -> None:
    chunks(ticket, url, 0)


def guarded_starts(ticket: str, url: str | None) -> float:
    times = []
    with join(ticket, transport_at(url)):
        for _ in range(200):
            block, began = eventbus.tool_span("search"), time.perf_counter()
            block.start()
            times.append(time.perf_counter() - began)
            block.end()
            time.sleep(0.0005)
    return statistics.median(times)


def bare_round_trips(address: str, url: str | None) -> float:
    """The same messages on the same transport, with nothing done to them."""
    message, times = b"x" * 500 + b"\n", []
    client = redis.Redis.from_url(url) if url else None
    with socket.socket(socket.AF_UNIX) as line:
        client or line.connect(address)
        for _ in range(200):
            began = time.perf_counter()
            if client:
                client.pipeline(transaction=False).xadd("questions", {"batch": message}).blpop(["answers"]).execute()
            else:
                line.sendall(message)
                line.recv(1024)
            times.append(time.perf_counter() - began)
            time.sleep(0.0005)
    return statistics.median(times)


def echo(listener: socket.socket, url: str | None) -> None:
    if url:
        client = redis.Redis.from_url(url)
        client.delete("questions")
        last = "0"
        for _ in range(200):
            answer = client.xread({"questions": last}, block=0)
            entries = next(iter(answer.values())) if isinstance(answer, dict) else answer[0][1]
            last = (entries[0] if isinstance(entries[0], list) else entries)[0][0]
            client.rpush("answers", "ok")
        return
    with listener.accept()[0] as line:
        while line.recv(1024):
            line.sendall(b"ok\n")


def bare_loop(count: int) -> None:
    with eventbus.llm_span("m", "hi"):
        event = eventbus.ConversationMessageStreamChunkEvent(chunk="token")
        for _ in range(count):
            eventbus.from_tracing_info(json.loads(json.dumps(event.to_tracing_info(False))))


def each_transport(pool: concurrent.futures.Executor, url: str | None, folder: Path) -> Iterator[Row]:
    name, transport = "over Redis" if url else "on one machine", transport_at(url)

    def in_worker(job: Callable[..., object], *args: object) -> object:
        return pool.submit(job, invite(transport), url, *args).result()

    with eventbus.register_event_listeners([id]):
        times = compare(
            {"ours": lambda count: in_worker(chunks, count), "bare": bare_loop}, rounds=7, round_seconds=0.5
        )
    rate, target = 1 / times["ours"], min(20_000, 1 / times["bare"] / 3)
    result = f"{rate:,.0f} a second; a bare loop in one process does {1 / times['bare']:,.0f}"
    yield Row(f"Chunks from one worker, {name}", result, f"≥ {target:,.0f}", rate >= target)
    ours, bare = [], []
    with socket.socket(socket.AF_UNIX) as listener, eventbus.register_event_listeners([Budget(tool_calls=10**9)]):
        listener.bind(address := str(folder / f"echo-{bool(url)}"))
        listener.listen()
        for _ in range(7):
            ours.append(in_worker(guarded_starts))
            (thread := threading.Thread(target=echo, args=(listener, url))).start()
            time.sleep(0.05)
            bare.append(pool.submit(bare_round_trips, address, url).result())
            thread.join()
        work = f"A guarded start, {name}"
        yield cost_over(work, statistics.median(ours), "a bare round trip", statistics.median(bare))
        yield from ten_thousand_jobs(lambda: in_worker(one_call), name, url)


def ten_thousand_jobs(job: Callable[[], object], name: str, url: str | None) -> Iterator[Row]:
    def measure() -> list[int]:
        time.sleep(2)
        gc.collect()
        keys = len(list(client.scan_iter("eventbus:*"))) if client else 0
        return [sys.getallocatedblocks(), len(sys._current_frames()), len(os.listdir("/dev/fd")), keys]

    client = redis.Redis.from_url(url) if url else None
    for _ in range(500):
        job()
    before, cpu, began = measure(), client and redis_cpu(client), time.perf_counter()
    for _ in range(10_000):
        job()
    seconds, cpu = time.perf_counter() - began, client and redis_cpu(client) - cpu
    blocks, *others = (after - first for after, first in zip(measure(), before, strict=True))
    grown = "{:+,} live allocations, {:+} threads, {:+} descriptors, {:+} keys".format(blocks, *others)
    is_flat = blocks < 1000 and max(others) <= 2
    yield Row(
        f"10,000 jobs of one guarded call, {name}", f"{duration(seconds / 10_000)} each; {grown}", "flat", is_flat
    )
    if client:
        yield Row("Redis's own CPU time for such a job", duration(cpu / 10_000))


def redis_cpu(client: redis.Redis) -> float:
    info = client.info("cpu")
    return info["used_cpu_sys"] + info["used_cpu_user"]


def redis_load(pool: concurrent.futures.Executor, url: str) -> Iterator[Row]:
    client = redis.Redis.from_url(url)
    with eventbus.register_event_listeners([id]):
        cpu, received = redis_cpu(client), client.info("stats")["total_net_input_bytes"]
        pool.submit(chunks, invite(transport_at(url)), url, 200_000).result()
    size = (client.info("stats")["total_net_input_bytes"] - received) / 200_000
    yield Row(
        "Redis's own CPU time for a chunk", f"{duration((redis_cpu(client) - cpu) / 200_000)}, and {size:.0f} bytes"
    )


def cpu_with_children() -> float:
    """Linux has a CPU clock for each process, whose id is made from the process's."""
    children = multiprocessing.active_children()
    return time.process_time() + sum(time.clock_gettime(~each.pid << 3 | 2) for each in children)


def idle_work() -> Iterator[Row]:
    """What the library "threads" adds to work that records nothing, in CPU time."""

    def under(work: Contender, *contexts: Callable[[], contextlib.AbstractContextManager[object]]) -> Contender:
        def contender(count: int) -> None:
            with contextlib.ExitStack() as stack:
                for context in contexts:
                    stack.enter_context(context())
                work(count)

        return contender

    def rows(name: str, work: Contender, at_most: float | None) -> Iterator[Row]:
        on, block = eventbus.propagate_to_threads, lambda: eventbus.register_event_listeners([RunStats()])
        contenders = {"plain": work, "with no block": under(work, on), "in a block": under(work, on, block)}
        times = compare(contenders, rounds=9, round_seconds=0.2, clock=cpu_with_children)
        for where in ("with no block", "in a block"):
            yield cost_over(f"{name}, {where}", times[where], "the plain one", times["plain"], at_most)

    jobs: queue.Queue[int] = queue.Queue()
    yield from rows("An item through a queue", lambda count: [(jobs.put(n), jobs.get()) for n in range(count)], None)
    for kind in (concurrent.futures.ThreadPoolExecutor, concurrent.futures.ProcessPoolExecutor):
        with kind(1) as pool:
            yield from rows(f"A {kind.__name__}'s idle task", lambda count: list(pool.map(int, range(count))), 1.5)
    with multiprocessing.Pool(1) as processes:
        yield from rows("A Pool's idle job", lambda count: [processes.apply(int) for _ in range(count)], 1.5)


def nothing() -> None:
    pass


def make_app(url: str) -> Celery:
    made = Celery(broker=url, backend=url, set_as_current=False)
    made.task(name="nothing", lazy=False, shared=False)(nothing)
    if url.endswith("/1"):
        instrument(made)
    return made


def unheard_celery(server: RedisServer) -> Iterator[Row]:
    contenders = {}
    with contextlib.ExitStack() as stack:
        for name, url in (("plain", server.url[:-1] + "2"), ("ours", server.url[:-1] + "1")):
            command = [sys.executable, "-m", "celery", "-q", "-A", __name__, "worker", "-c1", "--without-mingle"]
            environment = {**os.environ, "BENCHMARK_BROKER": url}
            worker = subprocess.Popen(command, env=environment, start_new_session=True, stderr=subprocess.DEVNULL)
            stack.callback(worker.wait)
            stack.callback(os.killpg, worker.pid, signal.SIGKILL)
            task = make_app(url).tasks["nothing"]
            contenders[name] = lambda count, task=task: [task.delay().get(60) for _ in range(count)]
        times = compare(contenders, rounds=31, round_seconds=0.1)
    yield cost_over("A Celery task when nobody listens", times["ours"], "a plain one", times["plain"], 1.1)


def run() -> Iterator[Row]:
    yield from idle_work()
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as server:
        with concurrent.futures.ProcessPoolExecutor(1, SPAWN) as pool:
            for url in (None, server.url):
                yield from each_transport(pool, url, Path(folder))
            yield from redis_load(pool, server.url)
        yield from unheard_celery(server)


if broker := os.environ.get("BENCHMARK_BROKER"):
    app = make_app(broker)
