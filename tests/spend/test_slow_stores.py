"""Quotas on a store that is slow, busy or down."""

import asyncio
import contextlib
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import eventbus as bus
from eventbus import register_event_listeners
from eventbus._spend.stores.ledger import flush_all
from eventbus.listeners import Quota, QuotaExceeded
from tests.spend.calls import PROMPT, USAGE, begin, call, finish
from tests.spend.quotas import admitted, at, locked, spec, spend, start
from tests.spend.slow_proxy import SlowProxy
from tests.support import wait_until


@pytest.fixture
def proxy(redis_server):
    with SlowProxy(redis_server.port) as proxy:
        yield proxy
        flush_all()


def quota_of(store, key="acme", calls=30, **options):
    return Quota(key, llm_calls=calls, period=None, store=store, prices=False, **options)


async def acall(quota):
    with register_event_listeners([quota], raise_errors=True), contextlib.suppress(QuotaExceeded):
        async with bus.llm_span("m", PROMPT) as block:
            block.set_result(bus.LlmCompletion("", USAGE))
        return 1
    return 0


def test_forty_threads_share_round_trips(proxy, failures):
    quotas, ready = [quota_of(proxy.client(), str(number)) for number in range(40)], threading.Barrier(40)
    proxy.delay, proxy.requests = 0.1, 0
    with ThreadPoolExecutor(40) as threads:
        assert sum(threads.map(lambda quota: (ready.wait(), admitted(quota))[1], quotas)) == 40
    assert proxy.requests < 10 and failures == []
    proxy.delay = 0
    assert [quota.spent.llm_calls for quota in quotas] == [1] * 40


def test_a_limit_is_exact_among_admissions_that_share_a_round_trip(store):
    async def main():
        return await asyncio.gather(*(acall(quota_of(store)) for _ in range(40)))

    assert (sum(asyncio.run(main())), quota_of(store).spent.llm_calls) == (30, 30)


def test_an_asyncio_loop_goes_on_while_its_tasks_wait(proxy, failures):
    quota = quota_of(proxy.client())

    @bus.traced
    async def nested():
        return await acall(quota)

    async def main():
        proxy.is_open.clear()
        tasks = [asyncio.create_task(nested()) for _ in range(40)]
        await asyncio.sleep(0)
        assert not any(task.done() for task in tasks)
        proxy.is_open.set()
        return await asyncio.gather(*tasks)

    assert (sum(asyncio.run(main())), failures) == (30, [])


def test_a_trio_loop_goes_on_while_its_tasks_wait(proxy, failures):
    trio = pytest.importorskip("trio")
    from trio.testing import wait_all_tasks_blocked

    quota, results = quota_of(proxy.client()), []

    async def request():
        results.append(await acall(quota))

    async def main():
        proxy.is_open.clear()
        async with trio.open_nursery() as nursery:
            for _ in range(40):
                nursery.start_soon(request)
            await wait_all_tasks_blocked()
            assert results == []
            proxy.is_open.set()

    trio.run(main)
    assert (sum(results), failures) == (30, [])


def test_a_task_that_is_cancelled_while_it_waits_leaves_no_hold(proxy):
    quota = quota_of(proxy.client())

    async def main():
        proxy.is_open.clear()
        sent = proxy.requests
        task = asyncio.create_task(acall(quota))
        await asyncio.to_thread(wait_until, lambda: proxy.requests > sent)
        task.cancel()
        await asyncio.wait([task])
        proxy.is_open.set()

    asyncio.run(main())
    assert (quota.spent.llm_calls, quota.reserved.llm_calls) == (0, 0)


def test_calls_that_cannot_await_stop_stalling_their_loop_and_the_limit_holds(proxy, failures):
    quota = quota_of(proxy.client())
    proxy.delay, proxy.requests = 0.3, 0

    async def main():
        return admitted(quota, 40)

    with ThreadPoolExecutor(1) as thread:  # each thread has an allowance of its own
        assert thread.submit(asyncio.run, main()).result() == 30
    assert proxy.requests < 10 and {type(failure) for failure in failures} == {TimeoutError}
    proxy.delay = 0
    assert (quota.spent.llm_calls, quota.reserved.llm_calls) == (30, 0)


def test_every_waiter_gives_up_though_the_client_hangs_for_ever(redis_server, failures):
    from redis.credentials import CredentialProvider

    class Hanging(CredentialProvider):
        def get_credentials(self):
            is_over.wait()
            return "default", "any"

    is_over = threading.Event()
    try:
        quota = quota_of(redis_server.client(credential_provider=Hanging()), on_store_error="allow")
        with ThreadPoolExecutor(40) as threads:
            assert sum(threads.map(admitted, [quota] * 40)) == 30
        assert [type(failure) for failure in failures] == [TimeoutError]
    finally:
        is_over.set()
    assert quota.spent.llm_calls == 30


def test_an_exhausted_key_stays_refused_in_an_outage_until_its_period_ends(failing):
    store, outage = failing
    with at("2031-03-01T10:30"):
        used_up, elsewhere, half = (Quota(key, llm_calls=2, period="hour", store=store) for key in "abc")
        assert (admitted(used_up, 2), admitted(half)) == (2, 1)
        program = """
with at("2031-03-01T10:30"):
    spend("b", store, 2, period="hour").spent
"""
        start(program, spec(store)).communicate()
        assert admitted(elsewhere) == 0
    with outage():
        with at("2031-03-01T10:40"):
            assert [admitted(quota, 5) for quota in (used_up, elsewhere, half)] == [0, 0, 1]
        with at("2031-03-01T11:00"):
            assert admitted(used_up, 5) == 2
    with at("2031-03-01T11:01"):
        assert used_up.spent.llm_calls == 2


def test_a_key_that_the_store_has_never_answered_for_is_refused_until_it_does(redis_server):
    client = redis_server.client()
    assert admitted(quota_of(client, "known")) == quota_of(client, "known").spent.llm_calls == 1
    redis_server.stop(keep_data=True)
    with pytest.raises(bus.RunStopped, match="does not know what the key has spent"):
        admitted(quota_of(client, "new"))
    assert (admitted(quota_of(client, "known")), admitted(quota_of(client, "lax", on_store_error="allow"))) == (1, 1)
    redis_server.start()
    assert [quota_of(client, key).spent.llm_calls for key in ("known", "new", "lax")] == [2, 0, 1]
    assert admitted(quota_of(client, "new")) == 1


def test_a_store_answers_at_once_after_its_thread_has_ended_for_want_of_work(redis_server, failures):
    def threads():
        return {thread for thread in threading.enumerate() if thread.name == "eventbus quota store"}

    others, quota = threads(), quota_of(redis_server.client(), on_store_error="refuse")
    wait_until(lambda: threads() <= others)
    assert (admitted(quota), failures) == (1, [])


def test_a_call_that_was_admitted_in_an_outage_is_held_once_the_store_is_back(failing):
    store, outage = failing
    with register_event_listeners([quota := quota_of(store)]):
        assert quota.spent.llm_calls == 0
        with outage():
            block = begin()
        assert quota.reserved.llm_calls == 1
        finish(block)
    assert (quota.spent.llm_calls, quota.reserved.llm_calls) == (1, 0)


def test_a_locked_file_still_refuses_a_key_that_another_process_exhausted(tmp_path, failures):
    start('spend("acme", store, 30, period=None)', tmp_path / "q.db").communicate()
    quota = quota_of(tmp_path / "q.db")
    with locked(tmp_path / "q.db"):
        assert (admitted(quota, 25), quota.spent.llm_calls, failures) == (0, 30, [])


def test_a_lost_wait_for_a_busy_file_is_no_outage(tmp_path, failures):
    quota = spend("acme", path := tmp_path / "q.db", period=None, on_store_error="refuse")
    assert quota.spent.llm_calls == 1
    with register_event_listeners([quota]):
        with locked(path), pytest.raises(bus.RunStopped, match="on_store_error"):
            call()
        call()
    with contextlib.closing(sqlite3.connect(path)) as file:
        wait_until(lambda: file.execute("SELECT llm_calls FROM accounts").fetchone() == (2,))
    assert len(failures) == 1


def test_processes_that_saturate_a_file_never_admit_an_exhausted_key(tmp_path):
    assert spend("used up", tmp_path / "q.db", period=None).spent.llm_calls == 1
    program = """
import logging, multiprocessing
logging.disable()
limits = [("busy", 10**6), ("used up", 1)]
def work():
    busy, used_up = (Quota(key, llm_calls=limit, period=None, store=store, prices=False) for key, limit in limits)
    ready.wait()
    results.put(sum((admitted(busy, 2), admitted(used_up))[1] for _ in range(4)))
context = multiprocessing.get_context("fork")
ready, results = context.Barrier(32), context.SimpleQueue()
for process in [context.Process(target=work) for _ in range(32)]:
    process.start()
print(sum(results.get() for _ in range(32)))
"""
    assert start(program, tmp_path / "q.db").communicate()[0] == "0\n"
    assert quota_of(tmp_path / "q.db", "busy").spent.llm_calls == 32 * 8


def test_an_expired_hold_counts_once_when_a_locked_file_is_read(tmp_path):
    quota = quota_of(tmp_path / "q.db", calls=2, reserve_seconds=0)
    with register_event_listeners([quota]):
        block = begin()
        with locked(tmp_path / "q.db"):
            assert admitted(quota, 3) == 1
        finish(block)
    assert quota.spent.llm_calls == 2


def test_calls_at_exit_are_judged_and_written(store):
    program = """
import atexit
quota = Quota("acme", llm_calls=2, period=None, store=store, prices=False, on_store_error="refuse")
atexit.register(lambda: print(admitted(quota, 5)))
"""
    assert start(program, spec(store)).communicate()[0] == "2\n"
    assert quota_of(store).spent.llm_calls == 2
