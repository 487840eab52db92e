import asyncio
import concurrent.futures
import contextvars
import gc
import os
import threading
import tracemalloc
import weakref
from unittest import mock

import pytest

import eventbus as bus
from eventbus import GenericEventListener, TextEvent, get_event_listeners, has_listeners, register_event_listeners
from tests.support import Heard, say


def test_a_block_hears_its_own_code_and_no_other():
    heard = Heard()
    say("before")
    with register_event_listeners([heard]):
        say("inside")
    say("after")
    assert heard.texts == ["inside"]


def test_outer_blocks_hear_first_then_list_order_and_twice_means_twice():
    order = []
    a, b, c = (lambda event, name=name: order.append(name) for name in "abc")
    listeners = [b, c, b]
    with register_event_listeners([a]), register_event_listeners(listeners):
        listeners.clear()
        assert get_event_listeners() == [a, b, c, b]
        say("x")
    assert order == list("abcb")
    assert get_event_listeners() == []


def test_filters_include_subclasses_and_take_one_class_or_a_list():
    one, many = Heard(), Heard()
    filters = [GenericEventListener(bus.StartSpanEvent, one), GenericEventListener([TextEvent, bus.EndSpanEvent], many)]
    with register_event_listeners(filters), bus.tool_span("t"):
        say("x")
        assert has_listeners(bus.LlmGenerationRequestEvent)
        assert not has_listeners(bus.CustomEvent)
    assert [type(event) for event in one.events] == [bus.ToolExecutionStartEvent]
    assert [type(event) for event in many.events] == [TextEvent, bus.ToolExecutionResultEvent]
    assert not has_listeners(TextEvent)


def test_a_mock_is_an_ordinary_listener(failures):
    listener = mock.MagicMock(side_effect=ValueError)
    with register_event_listeners([listener]):
        say("x")
    assert (listener.call_count, len(failures)) == (1, 1)


def test_leaving_out_of_order_disturbs_no_other_block():
    first, second = Heard(), Heard()
    a, b = register_event_listeners([first]), register_event_listeners([second])
    a.__enter__()
    b.__enter__()
    say("both")
    a.__exit__(None, None, None)
    say("second")
    b.__exit__(None, None, None)
    say("nobody")
    assert (first.texts, second.texts) == (["both"], ["both", "second"])


def test_a_block_left_from_another_task_is_deaf_where_it_was_entered():
    heard = Heard()

    async def main():
        block = register_event_listeners([heard])
        block.__enter__()
        say("open")

        async def leave():
            block.__exit__(None, None, None)

        await asyncio.create_task(leave())
        say("closed")

    asyncio.run(main())
    assert heard.texts == ["open"]


def test_break_out_of_an_async_generator():
    heard = Heard()

    async def numbers():
        with register_event_listeners([heard]):
            say("inside")
            yield 1
            yield 2

    async def main():
        async for _ in numbers():
            break
        for _ in range(3):
            await asyncio.sleep(0)  # the loop finalizes the generator in a task of its own
        say("later")

    asyncio.run(main())
    assert heard.texts == ["inside"]


@pytest.mark.parametrize("cure", [bus.bind, bus.traced])
def test_two_interleaved_generators(cure):
    def talk(heard, name):
        with register_event_listeners([heard]):
            for _ in range(2):
                say(name)
                yield

    first, second = Heard(), Heard()
    for _ in zip(cure(talk)(first, "a"), cure(talk)(second, "b"), strict=True):
        say("consumer")
    assert (first.texts, second.texts) == (["a", "a"], ["b", "b"])


def test_a_block_closed_by_garbage_collection_leaves_the_current_one_alone():
    old, current = Heard(), Heard()

    def talk():
        with register_event_listeners([old]):
            yield

    cycle = [talk()]
    cycle.append(cycle)
    next(cycle[0])
    with register_event_listeners([current]):
        del cycle
        gc.collect()
        say("x")
    assert (old.texts, current.texts) == ([], ["x"])


def test_a_worker_task_started_in_one_request_then_serves_another():
    first, second = Heard(), Heard()

    async def main():
        jobs = asyncio.Queue()

        async def worker():
            while True:
                (await jobs.get())()
                jobs.task_done()

        with register_event_listeners([first]), bus.span("first"):
            task = asyncio.create_task(worker())
            jobs.put_nowait(lambda: say("first"))
            await jobs.join()
        with register_event_listeners([second]):
            jobs.put_nowait(lambda: say("unbound"))
            jobs.put_nowait(bus.bind(lambda: say("second")))
            await jobs.join()
        task.cancel()

    asyncio.run(main())
    assert (first.texts, second.texts) == (["first"], ["second"])
    assert second.events[0].span is None


def test_an_ended_block_lets_go_of_its_listeners_even_in_copied_contexts():
    heard = Heard()
    alive = weakref.ref(heard)
    block = register_event_listeners([heard])
    with block, register_event_listeners([]):
        say("x")
        copied = contextvars.copy_context()
    del heard
    gc.collect()
    assert alive() is None
    assert copied.run(get_event_listeners) == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_has_no_listeners_no_span_and_ids_of_its_own():
    reader, writer = os.pipe()
    with register_event_listeners([Heard()]), bus.span("parent"):
        say("caches the route")
        if os.fork() == 0:
            report = (get_event_listeners(), has_listeners(TextEvent), bus.get_current_span())
            os.write(writer, f"{report}|{TextEvent(text='').event_id}".encode())
            os._exit(0)
        ours = TextEvent(text="").event_id
    os.wait()
    report, theirs = os.read(reader, 999).decode().split("|")
    assert report == "([], False, None)"
    assert theirs != ours


def test_2000_tasks_each_hear_exactly_their_own_events():
    async def request(number):
        heard = Heard()
        with register_event_listeners([heard]):
            for _ in range(5):
                say(number)
                await asyncio.sleep(0)
        return heard.texts

    async def main():
        return await asyncio.gather(*map(request, range(2000)))

    assert asyncio.run(main()) == [[str(number)] * 5 for number in range(2000)]


def test_32_threads_each_hear_exactly_their_own_events():
    barrier = threading.Barrier(32)

    def request(number):
        heard = Heard()
        barrier.wait()
        for _ in range(50):
            with register_event_listeners([heard]):
                for _ in range(10):
                    say(number)
            say("outside")
        return heard

    with concurrent.futures.ThreadPoolExecutor(32) as pool:
        results = list(pool.map(request, range(32)))
    assert [heard.texts for heard in results] == [[str(number)] * 500 for number in range(32)]
    assert len({event.event_id for heard in results for event in heard.events}) == 32 * 500


def test_memory_is_flat_over_blocks_spans_and_bound_calls():
    def serve(requests):
        for _ in range(requests):
            with register_event_listeners([lambda event: None]), bus.span("request"):
                bus.bind(say)("x")
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        with register_event_listeners([lambda event: None]), bus.span("server"):
            warm = serve(500)
            grown = serve(5000) - warm
    finally:
        tracemalloc.stop()
    assert grown < 100_000  # one small object kept for each request would be three times this


async def async_listener(event):
    pass


def generator_listener(event):
    yield


@pytest.mark.parametrize(
    ("misuse", "advice"),
    [
        (lambda: bus.record_event(TextEvent), r"write TextEvent\(...\)"),
        (lambda: bus.record_event({"text": "x"}), "wrap data in CustomEvent"),
        (lambda: register_event_listeners([42]), "int is not callable"),
        (lambda: register_event_listeners(print), r"write \[listener\]"),
        (lambda: register_event_listeners([Heard]), "pass an instance"),
        (lambda: register_event_listeners([TextEvent]), "filter with GenericEventListener"),
        (lambda: register_event_listeners([lambda: None]), "one positional argument"),
        (lambda: register_event_listeners([generator_listener]), "remove yield"),
        (lambda: register_event_listeners([async_listener]).__enter__(), "async with"),
        (lambda: register_event_listeners([GenericEventListener(TextEvent, async_listener)]).__enter__(), "async with"),
        (lambda: GenericEventListener([dict], print), "subclass of Event"),
        (lambda: GenericEventListener([TextEvent(text="")], print), "an instance of TextEvent"),
        (lambda: GenericEventListener(TextEvent, None), "not callable"),
        (lambda: has_listeners(int), "subclass of Event"),
        (lambda: bus.signal_for(int), "subclass of Event"),
        (lambda: bus.bind(3), "expected a function"),
    ],
)
def test_misuse_says_what_to_do(misuse, advice):
    with pytest.raises(TypeError, match=advice):
        misuse()
