"""A call that lacks room only because of calls in flight waits for them, but never for one that cannot end."""

import asyncio
import contextlib
import time

import pytest

import eventbus as bus
from eventbus import LlmCompletion, TokenUsage, register_event_listeners
from eventbus.listeners import Budget, BudgetExceeded, Quota
from tests.spend.calls import PRICES, PROMPT, begin, finish
from tests.spend.quotas import spec, start
from tests.support import wait_until

LITTLE = TokenUsage(1, 0)


@pytest.fixture(params=["budget", "reserving budget", "quota"])
def guard(request, tmp_path, failures):
    """A limit with room for one call in flight. It reserves unless it is the plain budget."""
    if request.param == "quota":
        guard = Quota("acme", tokens=200, store=tmp_path / "q.db")
    else:
        guard = Budget(tokens=100) if request.param == "budget" else Budget(tokens=200, reserve=True)
    guard.reserves = request.param != "budget"
    with register_event_listeners([guard], raise_errors=True):
        yield guard
    assert failures == []


@pytest.fixture
def skip_seconds(monkeypatch):
    skipped = []
    monkeypatch.setattr("eventbus._spend.in_flight.monotonic", lambda: time.monotonic() + sum(skipped))
    return skipped.append


def run(main):
    return asyncio.run(asyncio.wait_for(main, 30))


def goes_or_is_refused_for_now(guard):
    return pytest.raises(BudgetExceeded, match="in flight") if guard.reserves else contextlib.nullcontext()


async def call(inside=lambda: asyncio.sleep(0)):
    async with bus.llm_span("m", PROMPT) as block:
        await inside()
        block.set_result(LlmCompletion("", LITTLE))


async def one_in_flight_and_one_waiting():
    began, may_end = asyncio.Event(), asyncio.Event()
    first = asyncio.create_task(call(lambda: began.set() or may_end.wait()))
    await began.wait()
    second = asyncio.create_task(call())
    assert not (await asyncio.wait([second], timeout=0.05))[0]
    return first, second, may_end.set


def test_calls_take_turns(guard):
    in_flight, most = set(), []

    async def inside():
        in_flight.add(task := asyncio.current_task())
        await asyncio.sleep(0.001)
        most.append(len(in_flight))
        in_flight.remove(task)

    async def main():
        await asyncio.gather(*(call(inside) for _ in range(20)))

    run(main())
    assert most == [1] * 20


def test_trio_tasks_take_turns(guard):
    trio, order = pytest.importorskip("trio"), []

    async def inside():
        order.append("in")
        await trio.sleep(0.001)
        order.append("out")

    async def main():
        async with trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(call, inside)

    trio.run(main)
    assert order == ["in", "out"] * 3


def test_a_call_does_not_wait_for_the_open_call_of_the_task_that_started_it(guard):
    with goes_or_is_refused_for_now(guard):
        run(call(lambda: asyncio.create_task(call())))


def test_the_requests_of_one_batch_do_not_wait_for_its_spans(guard):
    """A library may end the spans of a batch only once all of its requests have been answered."""

    async def send(block):
        block.expect_request()
        finish(await bus.llm_span("m", PROMPT).as_request().astart(), LITTLE)

    async def main():
        blocks = [await bus.llm_span("m", PROMPT).astart() for _ in range(3)]
        await asyncio.wait_for(asyncio.gather(*map(send, blocks)), 4)

    with goes_or_is_refused_for_now(guard):
        run(main())


def test_two_callers_that_each_have_a_call_open_do_not_wait_for_each_other():
    async def main():
        both_open = asyncio.Barrier(2)

        async def inside():
            await both_open.wait()
            bus.record_event(bus.ChargeEvent(cost="0.00005"))
            await call()

        await asyncio.gather(call(inside), call(inside))

    # A call is held at $0.00019, so after a charge each caller's first call leaves no room for the other's second.
    with register_event_listeners([budget := Budget(cost="0.0002", prices=PRICES)]):
        run(main())
    assert budget.spent.llm_calls.succeeded == 4


def test_synchronous_code_on_a_loop_does_not_wait(guard):
    async def main():
        first, second, end_first = await one_in_flight_and_one_waiting()
        with goes_or_is_refused_for_now(guard):
            finish(begin(), LITTLE)
        end_first()
        await asyncio.gather(first, second)

    run(main())


def test_a_call_that_hangs_is_waited_for_only_a_minute(guard, skip_seconds):
    async def main():
        _, second, _ = await one_in_flight_and_one_waiting()
        skip_seconds(61)
        for waiting in (second, call()):
            with goes_or_is_refused_for_now(guard):
                await waiting

    run(main())


def test_a_stream_that_its_task_has_returned_unread_is_not_waited_for_long(guard, skip_seconds):
    async def main():
        stream = await asyncio.create_task(bus.llm_span("m", PROMPT).astart())
        skip_seconds(6)
        with goes_or_is_refused_for_now(guard):
            await call()
        stream.add_chunk("Now it is read.")
        second = asyncio.create_task(call())
        assert not (await asyncio.wait([second], timeout=0.05))[0]
        finish(stream, LITTLE)
        await second

    run(main())


@pytest.mark.parametrize("how", ["task", "token"])
def test_a_waiting_call_can_be_cancelled_and_was_then_never_made(guard, how):
    async def main():
        first, second, end_first = await one_in_flight_and_one_waiting()
        (second if how == "task" else token).cancel()
        await asyncio.wait([second])
        end_first()
        await first
        return second.cancelled() or isinstance(second.exception(), bus.RunCancelled)

    with register_event_listeners([token := bus.CancellationToken(), outer := Budget(llm_calls=9)]):
        assert run(main())
    assert (str(outer.spent.llm_calls), guard.reserved.tokens, guard.estimated.tokens) == ("1, and 1 refused", 0, 0)


def test_a_call_waits_for_one_in_another_process(store):
    program = """
with bus.register_event_listeners([Quota("acme", tokens=200, store=store)]):
    block = begin()
    print(flush=True), input()
    block.set_result(bus.LlmCompletion("", bus.TokenUsage(1, 0))), block.end()
"""
    (other := start(program, spec(store))).stdout.readline()
    quota, budget = Quota("acme", tokens=200, store=store, prices=PRICES), Budget(tokens=1000)
    with register_event_listeners([budget, quota]), bus.ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(lambda: finish(begin(), LITTLE))
        wait_until(lambda: budget.reserved.tokens)
        assert not waiting.done()
        other.communicate("\n")
    assert (waiting.exception(), quota.spent.llm_calls) == (None, 2)
