"""How cost and memory grow."""

import asyncio
import contextlib
import gc
import sys
from collections.abc import Callable, Iterator

import eventbus
from benchmarks.harness import Contender, Row, compare, duration
from benchmarks.ours import build_and_deliver, chunk_listeners, ignore, in_block

# Fewer objects than this over a run is noise; one for each event would be the size of the run.
FLAT = 1000


def series(
    work: str, sizes: list[int], make: Callable[[int], Contender], per: Callable[[int], int] = lambda _: 1
) -> Row:
    times = compare({str(size): make(size) for size in sizes}, rounds=7, round_seconds=0.2)
    return Row(work, "; ".join(f"{size:,}: {duration(times[str(size)] / per(size))}" for size in sizes))


def nested(depth: int) -> Contender:
    def contender(count: int) -> None:
        with contextlib.ExitStack() as stack:
            for _ in range(depth - 1):
                stack.enter_context(eventbus.register_event_listeners(chunk_listeners(1)[:1]))
            in_block(chunk_listeners(), build_and_deliver)(count)

    return contender


def requests(count: int) -> None:
    for _ in range(count):
        with eventbus.register_event_listeners([ignore]), eventbus.span("request"):
            build_and_deliver(1)


def concurrent_tasks(tasks: int) -> Contender:
    async def request() -> None:
        with eventbus.register_event_listeners([ignore]):
            for _ in range(5):
                build_and_deliver(10)
                await asyncio.sleep(0)

    async def main(count: int) -> None:
        for _ in range(count):
            await asyncio.gather(*(request() for _ in range(tasks)))

    return lambda count: asyncio.run(main(count))


def live_objects() -> int:
    gc.collect()
    return sys.getallocatedblocks()


def memory_row(work: str, grown: int) -> Row:
    return Row(f"Memory over {work}", f"{grown:+} live allocations", f"< {FLAT:,}", grown < FLAT)


def growth_during(work: Contender, count: int) -> int:
    with eventbus.register_event_listeners([ignore]), eventbus.span("server"):
        work(1000)
        before = live_objects()
        work(count)
        return live_objects() - before


async def growth_during_stream(count: int) -> int:
    async def model() -> None:
        for _ in range(count):
            await eventbus.arecord_event(eventbus.ConversationMessageStreamChunkEvent(chunk="token"))

    seen, levels = 0, []
    async for _ in eventbus.stream_events(model()):
        seen += 1
        if seen % (count // 10) == 1:
            levels.append(live_objects())
    return max(levels) - levels[0]


def run() -> Iterator[Row]:
    sizes = [1, 10, 100, 1000]
    yield series("One event, by interested listeners", sizes, lambda size: in_block([ignore] * size, build_and_deliver))
    yield series(
        "One event, by uninterested listeners", sizes, lambda size: in_block(chunk_listeners(size), build_and_deliver)
    )
    yield series("One event, by depth of blocks whose outer listeners are uninterested", [1, 10, 100], nested)
    work = "One event, by concurrent tasks, each with a block and 50 events"
    yield series(work, [10, 100, 1000, 10_000], concurrent_tasks, per=lambda tasks: tasks * 50)
    yield Row("A block, a span and one event", duration(compare({"request": requests})["request"]))
    yield memory_row("10 million events", growth_during(build_and_deliver, 10_000_000))
    yield memory_row("100,000 blocks", growth_during(requests, 100_000))
    yield memory_row("a stream of a million events", asyncio.run(growth_during_stream(1_000_000)))
