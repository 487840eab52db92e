import asyncio
import concurrent.futures
import inspect
import threading

import pytest

import eventbus as bus
from eventbus import bind, propagate_to_threads, register_event_listeners
from tests.support import Heard, say


def function():
    say("x")
    return 1


async def coroutine():
    await asyncio.sleep(0)
    return function()


def generator():
    yield function()


async def async_generator():
    yield await coroutine()


async def first(items):
    (item,) = [item async for item in items]
    return item


@pytest.mark.parametrize(
    ("make", "run"),
    [
        (lambda: function, lambda work: work()),
        (lambda: coroutine, lambda work: asyncio.run(work())),
        (lambda: lambda: coroutine(), lambda work: asyncio.run(work())),
        (coroutine, asyncio.run),
        (generator, next),
        (lambda: lambda: generator(), lambda work: next(work())),
        (lambda: generator, lambda work: next(work())),
        (async_generator, lambda work: asyncio.run(first(work))),
        (lambda: async_generator, lambda work: asyncio.run(first(work()))),
    ],
)
def test_bound_work_reports_to_its_block_and_span_after_both_have_ended(make, run):
    own, other = Heard(), Heard()
    with register_event_listeners([own]), bus.span("own") as block:
        work = bind(make())
    with register_event_listeners([other]):
        assert run(work) == 1
        assert bus.get_current_span() is None
    assert (own.texts, other.texts) == (["x"], [])
    assert own.events[-1].span is block.span


def test_bind_keeps_the_kind_of_function():
    assert inspect.iscoroutinefunction(bind(coroutine))
    assert inspect.isgeneratorfunction(bind(generator))
    assert inspect.isasyncgenfunction(bind(async_generator))


def test_a_bound_generator_takes_send_and_throw():
    def echo():
        try:
            yield (yield "ready")
        except KeyError:
            return "caught"

    bound = bind(echo())
    assert (next(bound), bound.send("ping")) == ("ready", "ping")
    with pytest.raises(StopIteration, match="caught"):
        bound.throw(KeyError())


def test_a_bound_function_runs_many_times_at_once():
    heard, barrier = Heard(), threading.Barrier(8, timeout=10)
    with register_event_listeners([heard]):
        work = bind(lambda number: (barrier.wait(), say(number)))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert sorted(heard.texts) == list("01234567")


def test_a_bound_coroutine_cancelled_before_it_starts_does_not_warn(recwarn):
    async def main():
        task = asyncio.create_task(bind(coroutine()))
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    asyncio.run(main())
    assert not recwarn.list


def test_detached_work_has_no_listeners_and_no_span():
    with register_event_listeners([Heard()]), bus.span("outer"):
        assert bus.detach(lambda: (bus.get_event_listeners(), bus.get_current_span()))() == ([], None)


@pytest.mark.parametrize("pool_class", [bus.ThreadPoolExecutor, concurrent.futures.ThreadPoolExecutor])
def test_a_pool_thread_started_in_one_request_serves_another(pool_class):
    first, second, seen_by_worker = Heard(), Heard(), []
    patch = bus.Undo(list) if pool_class is bus.ThreadPoolExecutor else propagate_to_threads()
    with (
        patch,
        pool_class(1, initializer=lambda: seen_by_worker.extend(bus.get_event_listeners())) as pool,
        register_event_listeners([first]),
    ):
        pool.submit(say, "first").result()

        def other_request():
            pool.submit(say, "nobody").result()
            with register_event_listeners([second]):
                pool.submit(say, "second").result()

        bus.detach(other_request)()
    assert (first.texts, second.texts, seen_by_worker) == (["first"], ["second"], [])


def test_a_plain_thread_inherits_the_block_only_while_it_lasts():
    heard, spoke, left = Heard(), threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (say("during"), spoke.set(), left.wait(10), say("after")))
    with propagate_to_threads(), register_event_listeners([heard]):
        thread.start()
        spoke.wait(10)
    left.set()
    thread.join()
    assert heard.texts == ["during"]


def test_propagation_nests_and_is_reversible():
    originals = threading.Thread.start, concurrent.futures.ThreadPoolExecutor.submit
    outer, inner = propagate_to_threads(), propagate_to_threads()
    inner.undo()
    inner.undo()
    assert threading.Thread.start is not originals[0]
    outer.undo()
    assert (threading.Thread.start, concurrent.futures.ThreadPoolExecutor.submit) == originals


def test_a_pools_results_and_a_started_generator_come_back_as_they_are():
    fresh, started = generator(), generator()
    next(started)
    with bus.ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: fresh).result() is fresh
    assert bind(lambda: started)() is started
