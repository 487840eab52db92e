import asyncio
import threading

import pytest

import eventbus as bus
from eventbus import TextEvent, arecord_event, register_event_listeners
from tests.support import Heard, say


class SlowlyHeard(Heard):
    def __init__(self, pause=0.0):
        super().__init__()
        self.pause = pause

    async def __call__(self, event):
        await asyncio.sleep(self.pause)
        self.events.append(event)


def test_nothing_is_lost_when_asyncio_run_returns_right_after_the_block():
    heard = SlowlyHeard()

    async def main():
        async with register_event_listeners([heard]):
            for number in range(3000):
                say(number)
        return asyncio.all_tasks()

    assert len(asyncio.run(main())) == 1
    assert heard.texts == list(map(str, range(3000)))


def test_order_is_kept_from_many_threads_and_tasks():
    heard = SlowlyHeard()

    def from_thread(name):
        for number in range(200):
            say(f"{name} {number}")

    async def from_task(name):
        for number in range(200):
            await arecord_event(TextEvent(text=f"{name} {number}"))

    async def main():
        async with register_event_listeners([heard], queue_size=8):
            await asyncio.gather(*(asyncio.to_thread(from_thread, name) for name in "abcd"), *map(from_task, "wxyz"))

    asyncio.run(main())
    for name in "abcdwxyz":
        assert [text for text in heard.texts if text[0] == name] == [f"{name} {number}" for number in range(200)]


@pytest.mark.parametrize("producer", ["task", "thread", "another loop"])
def test_a_full_queue_slows_a_producer_that_can_wait(producer):
    heard, leads = SlowlyHeard(0.001), []

    def note(number):
        leads.append(number - len(heard.events))

    async def in_task():
        for number in range(40):
            await arecord_event(TextEvent(text=""))
            note(number)

    def in_thread():
        for number in range(40):
            say("")
            note(number)

    async def main():
        async with register_event_listeners([heard], queue_size=4):
            if producer == "task":
                await in_task()
            else:
                await asyncio.to_thread(in_thread if producer == "thread" else lambda: asyncio.run(in_task()))

    asyncio.run(main())
    assert max(leads) <= 5


def test_a_listener_that_records_while_its_own_queue_is_full_does_not_deadlock(drops):
    heard = []

    async def echo(event):
        heard.append(event.text)
        if event.text == "cause":
            await arecord_event(TextEvent(text="effect"))
            await asyncio.to_thread(say, "effect")

    async def main():
        async with register_event_listeners([echo], queue_size=1):
            for _ in range(20):
                say("cause")

    asyncio.run(main())
    assert (heard.count("cause"), heard.count("effect"), drops) == (20, 40, [])


def test_a_worker_whose_loop_is_blocked_waiting_for_it_does_not_deadlock():
    heard = SlowlyHeard()

    async def main():
        async with register_event_listeners([heard], queue_size=2):
            worker = threading.Thread(target=bus.bind(lambda: [say(number) for number in range(500)]))
            worker.start()
            worker.join()

    asyncio.run(main())
    assert len(heard.texts) == 500


def test_overflow_is_counted_exactly(drops):
    count = 0

    async def listener(event):
        nonlocal count
        count += 1

    async def main():
        event = TextEvent(text="")
        async with register_event_listeners([listener], drain_timeout=60):
            for _ in range(100_123):
                bus.record_event(event)

    asyncio.run(main())
    assert (count, sum(number for number, _ in drops)) == (100_000, 123)


def test_what_misses_the_deadline_is_counted_and_no_task_is_left(drops):
    async def main():
        async with register_event_listeners([SlowlyHeard(60)], drain_timeout=0.05):
            for number in range(5):
                say(number)
        return asyncio.all_tasks()

    assert len(asyncio.run(main())) == 1
    assert [count for count, _ in drops] == [5]


@pytest.mark.parametrize("heard_before", [0, 1])
def test_bind_does_not_extend_an_async_listeners_life(drops, heard_before):
    slow, plain = SlowlyHeard(), Heard()

    async def main():
        async with register_event_listeners([slow, plain]):
            for _ in range(heard_before):
                say("early")
            return bus.bind(say)

    asyncio.run(main())("late")
    assert (slow.texts.count("late"), plain.texts[-1]) == (0, "late")
    assert drops == [(1, "it came after the block had ended")]


def test_an_inline_listener_is_awaited_and_its_error_reaches_the_producer():
    class Inline(SlowlyHeard):
        run_inline = raise_error = True

        async def __call__(self, event):
            await super().__call__(event)
            int(event.text)

    async def main():
        heard = Inline(0.001)
        async with register_event_listeners([heard]):
            say(1)
            await arecord_event(TextEvent(text="2"))
            assert heard.texts == ["1", "2"]
            with pytest.raises(ValueError, match="oops"):
                await arecord_event(TextEvent(text="oops"))

    asyncio.run(main())


def test_a_failing_async_listener_goes_on_hearing(failures):
    async def broken(event):
        raise asyncio.CancelledError if event.text == "1" else ValueError

    async def main():
        async with register_event_listeners([broken]):
            for number in range(3):
                say(number)

    asyncio.run(main())
    assert [type(error) for error in failures] == [ValueError, asyncio.CancelledError, ValueError]


def test_an_async_cascade_is_cut_and_reported_once(drops):
    depths = []

    async def again(event):
        depths.append(int(event.text))
        say(depths[-1] + 1)

    async def main():
        async with register_event_listeners([again]):
            say(0)

    asyncio.run(main())
    assert (depths, len(drops)) == (list(range(17)), 1)


def test_a_cancelled_run_still_drains():
    heard = SlowlyHeard(0.001)

    async def work():
        async with register_event_listeners([heard]), bus.span("work"):
            await asyncio.Event().wait()

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(work(), 0.01)

    asyncio.run(main())
    assert heard.events[-1].outcome == "cancelled"


def test_an_async_listeners_effect_does_not_overtake_a_cause_from_another_thread():
    heard, effect_recorded = SlowlyHeard(), threading.Event()

    async def echo(event):
        if event.text == "cause":
            say("effect")
            effect_recorded.set()

    def dawdle(event):
        if event.text == "cause":
            effect_recorded.wait(0.05)

    async def main():
        async with register_event_listeners([echo, dawdle, heard]):
            await asyncio.to_thread(say, "cause")

    asyncio.run(main())
    assert heard.texts == ["cause", "effect"]
