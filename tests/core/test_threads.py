"""The library "threads": a block follows its work, and never the worker."""

import asyncio
import concurrent.futures
import contextvars
import multiprocessing.pool
import queue
import sys
import textwrap
import threading

import pytest

import eventbus as bus
from eventbus import register_event_listeners
from eventbus.listeners import Budget, BudgetExceeded
from tests.support import Heard, run_program, say


@pytest.fixture(autouse=True)
def _switched_on():
    with bus.instrument(libraries=["threads"]):
        yield


def in_a_thread(work, *args):
    (thread := threading.Thread(target=work, args=args)).start()
    thread.join(30)


def in_a_timer(work):
    (timer := threading.Timer(0, work)).start()
    timer.join(30)


def in_a_pool(work):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


def in_an_executor(work):
    async def main():
        await asyncio.get_running_loop().run_in_executor(None, work)

    asyncio.run(main())


def in_a_callback(work):
    (future := concurrent.futures.Future()).add_done_callback(lambda _: work())
    bus.detach(in_a_thread)(future.set_result, None)


def with_thread_pool(use):
    def run(work):
        with multiprocessing.pool.ThreadPool(1) as pool:
            use(pool, lambda *_: work())

    return run


def with_joblib(work):
    joblib = pytest.importorskip("joblib")
    # It hands over all but the first few tasks from a callback.
    joblib.Parallel(2, backend="threading")(joblib.delayed(work if n == 49 else int)() for n in range(50))


WAYS = {
    "Thread": in_a_thread,
    "Timer": in_a_timer,
    "ThreadPoolExecutor": in_a_pool,
    "run_in_executor": in_an_executor,
    "callback": in_a_callback,
    "ThreadPool.apply": with_thread_pool(lambda pool, work: pool.apply(work)),
    "ThreadPool.map": with_thread_pool(lambda pool, work: pool.map(work, [0])),
    "ThreadPool.imap's items": with_thread_pool(lambda pool, work: list(pool.imap(str, (work() for _ in "a")))),
    "ThreadPool's callback": with_thread_pool(lambda pool, work: pool.apply_async(int, callback=work).wait()),
    "joblib": with_joblib,
    "a thread's pool": lambda work: in_a_thread(in_a_pool, work),
    "a pool's thread": lambda work: in_a_pool(lambda: in_a_thread(work)),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_work_has_the_block_the_span_and_the_guards_of_the_code_that_handed_it_over(way):
    def work():
        say("x")
        try:
            bus.llm_span("m", "hi").start()
        except BudgetExceeded:
            say("refused")

    with register_event_listeners([heard := Heard(), Budget(llm_calls=0)]), bus.span("outer") as outer:
        way(work)
    assert [(event.text, event.span) for event in heard.of(bus.TextEvent)] == [
        (text, outer.span) for text in ("x", "refused")
    ]


def test_a_pools_task_outlives_its_block_and_what_it_leaves_behind_does_not():
    go, left_behind = threading.Event(), []
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with register_event_listeners([heard := Heard()]):
            pool.submit(lambda: left_behind.append(contextvars.copy_context())).result()
            left_behind[0].run(say, "during")
            late = pool.submit(lambda: (go.wait(30), say("late")))
        go.set()
        late.result()
        left_behind[0].run(say, "after")
        pool.submit(say, "nobody's")
    assert heard.texts == ["during", "late"]


def test_a_pools_worker_keeps_its_own_context_variables():
    variable = contextvars.ContextVar("own", default=None)
    with concurrent.futures.ThreadPoolExecutor(1) as pool, register_event_listeners([Heard()]):
        pool.submit(variable.set, "kept")
        assert pool.submit(variable.get).result() == "kept"


def test_a_thread_that_outlives_a_tripped_guard_is_free_of_it_also_in_a_block_of_its_own():
    is_inside, has_ended, outcomes = threading.Event(), threading.Event(), Heard()

    def work():
        with register_event_listeners([outcomes]):
            is_inside.set()
            has_ended.wait(30)
            bus.llm_span("m", "hi").start().end()

    with register_event_listeners([Budget(llm_calls=0)]), pytest.raises(BudgetExceeded):
        (thread := threading.Thread(target=work)).start()
        is_inside.wait(30)
        bus.llm_span("m", "hi").start()
    has_ended.set()
    thread.join(30)
    assert outcomes.events[-1].outcome == "ok"


REQUESTS = """
    import eventbus as bus, queue, threading
    from eventbus.listeners import Budget, BudgetExceeded

    jobs, early_jobs, heard = queue.Queue(), queue.PriorityQueue(1), {}

    def serve(jobs):
        while True:
            name = jobs.get()
            try:
                bus.llm_span(name, "hi").start().end()
            except BudgetExceeded:
                print("refused", name)
            jobs.task_done()

    def ask(name):
        for each in (jobs, early_jobs):
            each.put_nowait(name)
            each.join()

    def block(name, calls=9):
        note = bus.GenericEventListener(bus.StartSpanEvent, lambda start: heard[name].append(start.llm.model_id))
        heard[name] = []
        return bus.register_event_listeners([note, Budget(llm_calls=calls)])

    def request(name):
        with block(name):
            ask(name)

    early = threading.Thread(target=serve, args=[early_jobs], daemon=True)
    IS_EARLY and early.start()  # it is waiting already when the first limit turns the library on
    with block("A", calls=2):
        IS_EARLY or early.start()
        threading.Thread(target=serve, args=[jobs], daemon=True).start()
        ask("A")
        bus.detach(lambda: (request("B"), ask("nobody"), request("C")))()
        ask("A")
    ask("later")
    request("D")
    print(*(f"{name}:{''.join(models)}" for name, models in heard.items()))
"""


@pytest.mark.parametrize("has_gevent", [False, True])
def test_a_queues_worker_serves_each_request_in_that_requests_block(has_gevent):
    if has_gevent:
        pytest.importorskip("gevent")
    head = "from gevent import monkey; monkey.patch_all()" if has_gevent else ""
    printed = run_program(f"{head}\nIS_EARLY = {not has_gevent}\n{textwrap.dedent(REQUESTS)}")
    assert printed.splitlines() == ["refused A", "refused A", "A:AAAA B:BB C:CC D:DD"]


def test_one_object_that_several_blocks_put_goes_to_each_in_turn():
    jobs, first, second = queue.Queue(), Heard(), Heard()
    jobs.put("job")
    with register_event_listeners([first]):
        jobs.put("job")

        def other_request():
            jobs.put("job")
            with register_event_listeners([second]):
                jobs.put("job")
                bus.detach(in_a_thread)(lambda: [say(number) for number in range(4) if jobs.get()])

        bus.detach(other_request)()
    assert (first.texts, second.texts) == (["1"], ["3"])


@pytest.mark.parametrize("kind", [queue.Queue, queue.LifoQueue])
def test_a_queue_of_shared_clients_moves_no_thread(kind):
    (clients := kind()).put(object())

    def use_a_client(text):
        client = clients.get()
        say(text)
        clients.put(client)

    def request(text, then):
        with register_event_listeners([heard := Heard()]):
            in_a_thread(use_a_client, text)
            return [*bus.detach(then)(), heard.texts]

    assert request("A", lambda: request("B", list)) == [["B"], ["A"]]


@pytest.mark.parametrize("way", [lambda work: work(), in_a_thread, in_a_pool], ids=["main", "thread", "pool"])
def test_code_with_a_block_of_its_own_is_not_moved_by_an_item(way):
    results, own = queue.Queue(), Heard()

    def take():
        with register_event_listeners([own]):
            say(results.get())

    with register_event_listeners([sender := Heard()]):
        results.put("x")
        bus.detach(way)(take)
    assert (own.texts, sender.texts) == (["x"], [])


def test_what_a_listener_hands_over_is_not_the_blocks_work():
    heard, futures = Heard(), []
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        with register_event_listeners([heard, lambda event: futures.append(pool.submit(bus.has_listeners))]):
            say("x")
        assert [future.result() for future in futures] == [False]


def test_with_no_block_open_nothing_is_wrapped():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        caller = pool.submit(lambda: sys._getframe(1).f_globals["__name__"]).result()
    assert caller == "concurrent.futures.thread"


def test_coheres_own_pool_is_in_the_budget(ledger):
    cohere = pytest.importorskip("cohere")
    client = cohere.Client(api_key="none", base_url=ledger.url)
    with (
        bus.instrument(libraries=["http"]),
        register_event_listeners([Budget(tokens=0)]),
        pytest.raises(BudgetExceeded),
    ):
        client.embed(texts=["a"] * 200, model="embed-v4.0", input_type="search_query")
    assert not ledger.requests
