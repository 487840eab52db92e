import asyncio
import gc
import threading
import time

import pytest

import eventbus as bus
from eventbus import RunCancelled, RunFinishedEvent, TextEvent, arecord_event, iter_events, stream_events
from tests.support import Heard, say, wait_until


def talk():
    for number in range(200):
        say(number)
    return "done"


async def talk_async():
    return talk()


def fail():
    say("last words")
    raise KeyError("boom")


async def fail_async():
    fail()


def read_async(work, *args, **options):
    async def main():
        events = []
        try:
            async for event in stream_events(work, *args, **options):
                events.append(event)
        except KeyError as error:
            events.append(error)
        assert len(asyncio.all_tasks()) == 1
        return events

    return asyncio.run(main())


def read_sync(work, *args, **options):
    events = []
    try:
        events.extend(iter_events(work, *args, **options))
    except KeyError as error:
        events.append(error)
    return events


@pytest.fixture(autouse=True)
def _no_thread_is_left_behind():
    before = set(threading.enumerate())
    yield
    wait_until(lambda: set(threading.enumerate()) <= before)  # one that is still starting cannot be joined


readers = pytest.mark.parametrize("read", [read_async, read_sync])


@readers
@pytest.mark.parametrize("make", [lambda: talk, lambda: talk_async, talk_async, lambda: lambda: talk_async()])
def test_events_come_in_order_and_the_last_holds_the_output(read, make):
    outer = Heard()
    with bus.register_event_listeners([outer]):
        *texts, last = read(make(), buffer_size=1)
    assert [event.text for event in texts] == outer.texts == list(map(str, range(200)))
    assert (type(last), last.output) == (RunFinishedEvent, "done")


@readers
@pytest.mark.parametrize("work", [fail, fail_async])
def test_a_failure_is_raised_after_the_events_that_led_to_it(read, work):
    assert [type(item) for item in read(work)] == [TextEvent, KeyError]


@readers
def test_the_filter_is_exact(read):
    assert {type(event) for event in read(talk, TextEvent)} == {TextEvent}
    assert len(read(talk, [RunFinishedEvent])) == 1


def test_an_inner_streams_end_does_not_look_like_the_outer_ones():
    events = read_sync(lambda: len(read_sync(talk)))
    assert [event.output for event in events if isinstance(event, RunFinishedEvent)] == [201]


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_slow_reader_slows_the_run(in_thread):
    produced = []

    async def producer():
        for number in range(20):
            await arecord_event(TextEvent(text=""))
            produced.append(number)

    def thread_producer():
        for number in range(20):
            say("")
            produced.append(number)

    async def main():
        read = 0
        async for _ in stream_events(thread_producer if in_thread else producer, TextEvent, buffer_size=1):
            read += 1
            await asyncio.sleep(0.002)
            assert len(produced) <= read + 1
        return read

    assert asyncio.run(main()) == 20


class Endless:
    def __init__(self):
        self.stopped = threading.Event()

    def in_thread(self):
        try:
            while True:
                with bus.tool_span("again"):
                    time.sleep(0.001)
        except RunCancelled:
            self.stopped.set()

    async def nested(self):
        await asyncio.to_thread(self.in_thread)

    async def hung(self):
        try:
            say("hello")
            await asyncio.Event().wait()
        finally:
            self.stopped.set()


@pytest.mark.parametrize("work", ["in_thread", "nested", "hung"])
@pytest.mark.parametrize("leave", ["with", "break", "aclose", "drop", "cancel"])
def test_leaving_early_stops_the_run_and_leaves_nothing_behind(work, leave, drops):
    endless = Endless()

    async def main():
        stream = stream_events(getattr(endless, work), buffer_size=1)
        if leave == "with":
            async with stream:
                await anext(stream)
        elif leave == "break":
            async for _ in stream:
                break
        elif leave == "cancel":
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.05):
                    async for _ in stream:
                        pass
        else:
            await anext(stream)
            if leave == "aclose":
                await stream.aclose()
            else:
                del stream
                gc.collect()
        assert await asyncio.to_thread(endless.stopped.wait, 10)
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            assert leave not in ("with", "aclose")  # only these wait for the run
            await asyncio.wait(others, timeout=10)
        assert len(asyncio.all_tasks()) == 1
        with bus.span("the reader itself is not refused"):
            pass

    asyncio.run(main())
    assert drops == []


@pytest.mark.parametrize("work", ["in_thread", "nested", "hung"])
def test_break_out_of_the_sync_twin_stops_the_run(work):
    endless = Endless()
    for _ in iter_events(getattr(endless, work)):
        break
    assert endless.stopped.wait(10)


def test_a_stream_that_is_never_read_never_runs(recwarn):
    heard = Heard()
    with bus.register_event_listeners([heard]):
        stream_events(talk_async())
    assert (heard.events, recwarn.list) == ([], [])


def test_overflow_is_counted_and_never_takes_the_last_event(drops):
    async def flood():
        event = TextEvent(text="")
        for _ in range(100_010):
            bus.record_event(event)

    async def main():
        stream = stream_events(flood)
        return [event async for event in stream], stream.dropped

    events, dropped = asyncio.run(main())
    assert (len(events), type(events[-1]), dropped, len(drops)) == (100_001, RunFinishedEvent, 10, 10)


def test_bound_work_that_outlives_the_stream_is_counted_as_late(drops):
    read_sync(lambda: bus.bind(say))[-1].output("late")
    assert drops == [(1, "it came after the block had ended")]


def test_misuse():
    with pytest.raises(TypeError, match="not str"):
        stream_events("the result of calling it")
    with pytest.raises(ValueError, match="buffer_size"):
        stream_events(talk_async(), buffer_size=0)


def test_a_busy_reader_does_not_starve_its_loop():
    async def main():
        ticks = 0

        def tick():
            nonlocal ticks
            ticks += 1
            loop.call_soon(tick)

        async def flood():
            for _ in range(1000):
                say("")

        loop = asyncio.get_running_loop()
        tick()
        return {ticks async for _ in stream_events(flood)}

    assert len(asyncio.run(main())) > 10


def test_a_timeout_on_one_read_does_not_end_the_stream():
    async def main():
        go = asyncio.Event()
        stream = stream_events(go.wait())
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.01)
        go.set()
        return await anext(stream)

    assert asyncio.run(main()).output is True


def test_a_reader_that_needs_the_producers_lock_does_not_deadlock():
    lock = threading.Lock()

    def work():
        with lock:
            talk()

    for count, _ in enumerate(iter_events(work, buffer_size=1), 1):  # noqa: B007
        with lock:
            pass
    assert count == 201
