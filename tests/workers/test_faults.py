"""A slow home, lost work and bad messages, on each transport."""

import asyncio
import base64
import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eventbus as bus
from eventbus import register_event_listeners
from eventbus.cli import main
from eventbus.listeners import Budget, BudgetExceeded, Price, RunStats
from eventbus.recording import Recorder
from eventbus.workers import invite, join, settle
from tests.support import Heard, wait_until
from tests.workers import jobs
from tests.workers.checks import Home
from tests.workers.ways import Way, batch, destination_of, ending

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
    pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning"),
]


class Gate(bus.EventListener):
    """A guard that decides nothing until it is opened."""

    event_classes, refuses_starts = (bus.LlmGenerationRequestEvent,), True

    def __init__(self):
        self.is_reached, self.is_open = threading.Event(), threading.Event()

    def __call__(self, event):
        self.is_reached.set()
        assert self.is_open.wait(60)


def test_a_guard_that_is_slower_than_a_jobs_patience_still_holds(way, home):
    with register_event_listeners([gate := Gate(), Budget(llm_calls=3)]):
        processes = [way.start("jobs.lose_patience(2), [jobs.pay() for _ in range(20)]") for _ in range(2)]
        wait_until(lambda: len(home.events) == 2)
        # Only time can show that a job does not give up.
        assert not gate.is_open.wait(3) and [each.poll() for each in processes] == [None, None]
        gate.is_open.set()
        assert [ending(each) for each in processes] == [("BudgetExceeded", 0)] * 2
    assert (home.totals, home.of(bus.JobLostEvent)) == ((3, 30, 0), [])


def test_an_async_start_waits_for_home_without_blocking_its_loop_and_each_gets_its_own_answer(way, home):
    async def pay():
        async with bus.llm_span("m", "hi") as call:
            call.set_result(bus.LlmCompletion("", bus.TokenUsage(10, 0)))

    async def job(ticket):
        async with join(ticket, way.transport):
            calls = [asyncio.create_task(pay()) for _ in range(7)]
            assert await asyncio.to_thread(gate.is_reached.wait, 60)
            calls[-1].cancel()
            bus.record_event(bus.ChargeEvent(name="search", cost=1))
            gate.is_open.set()
            return await asyncio.gather(*calls, return_exceptions=True)

    with register_event_listeners([gate := Gate(), Budget(llm_calls=2)]):
        results = asyncio.run(job(way.invite()))
    assert list(map(type, results)) == [type(None)] * 2 + [BudgetExceeded] * 4 + [asyncio.CancelledError]
    assert (home.totals, home.stats.charges, home.is_balanced) == ((2, 20, 0), 1, True)


def test_a_job_that_is_cancelled_while_it_joins_leaves_nothing_open(way, drops):
    async def work():
        async with job:
            pytest.fail("the job was cancelled")

    async def cancel():
        task = asyncio.create_task(work())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    with register_event_listeners([home := Home()]):
        job = join(way.invite(), way.transport)
        asyncio.run(cancel())
        wait_until(lambda: job._links[0].broken == "the job has ended")
    assert (home.events, drops) == ([], [])


@pytest.mark.parametrize("wanted", [bus.ToolExecutionResultEvent, bus.EndSpanEvent, bus.ExceptionRaisedEvent])
def test_a_listener_that_wants_no_starts_hears_of_a_workers_death(way, wanted, skip_the_silence):
    heard, charges = Heard(), Heard()
    listeners = [bus.GenericEventListener(wanted, heard), bus.GenericEventListener(bus.ChargeEvent, charges)]
    with register_event_listeners(listeners):
        assert way.start("jobs.die()").wait() == -signal.SIGKILL
        wait_until(lambda: charges.events)
        skip_the_silence()
        wait_until(lambda: len(heard.events) == (3 if wanted is bus.EndSpanEvent else 1))
    assert all(isinstance(event, wanted) and "worker died" in str(event.exception) for event in heard.events)
    assert {getattr(event, "outcome", "error") for event in heard.events} == {"error"}


def test_a_block_that_ends_just_after_a_workers_death_is_told_and_so_are_its_async_listeners(redis_server, drops):
    async def note(event):
        await asyncio.sleep(0)
        noted.append(type(event))

    async def run():
        async with register_event_listeners([note, home]):
            assert Way(redis_server).start("jobs.pay(), os.kill(os.getpid(), 9)").wait() == -signal.SIGKILL
            wait_until(lambda: home.totals == (1, 10, 0))

    noted, home = [], Home()
    asyncio.run(run())
    assert (noted[-1], len(home.of(bus.JobLostEvent)), len(drops)) == (bus.JobLostEvent, 1, 1)


def test_only_the_block_that_ends_before_a_job_has_lost_it(way, home, tmp_path):
    with register_event_listeners([inner := Home()]):
        process = way.start(f"jobs.around_a_pause({str(tmp_path)!r})")
        wait_until(lambda: inner.events)
    (tmp_path / "go").touch()
    assert ending(process) == ("done", 0)
    assert (len(inner.of(bus.JobLostEvent)), home.of(bus.JobLostEvent), home.totals) == (1, [], (1, 10, 0))


@pytest.mark.parametrize("is_expected", [False, True])
@pytest.mark.parametrize("is_used", [False, True])
def test_an_unused_ticket_is_a_loss_only_if_a_job_was_expected(way, drops, is_expected, is_used):
    with register_event_listeners([home := Home()]):
        ticket = way.invite(job_id="order.7" if is_expected else None)
        with join(ticket if is_used else None, way.transport):
            pass
    assert len(home.of(bus.JobLostEvent)) == len(drops) == (is_expected and not is_used)


@pytest.mark.parametrize("has_run", [False, True])
def test_settling_a_job_that_was_never_heard_reports_it_once_if_it_has_run(way, has_run, drops):
    with register_event_listeners([home := Home()]):
        way.invite(job_id="order.7")
        settle("order.7", has_run=has_run)
        assert len(home.events) == has_run
    assert len(home.events) == len(drops) == has_run


def test_a_block_may_end_as_soon_as_its_job_has_flushed(way, drops):
    with contextlib.ExitStack() as block:
        block.enter_context(register_event_listeners([home := Home()]))
        with join(way.invite(job_id="order.7"), way.transport) as job:
            jobs.pay()
            job.flush()
            block.close()
    assert (home.totals, home.of(bus.JobLostEvent), drops) == ((1, 10, 0), [], [])


def test_a_ticket_that_is_given_out_while_redis_is_down_is_not_lost_in_silence(redis_server, drops):
    way = Way(redis_server)
    redis_server.stop()
    with register_event_listeners([home := Home()]):
        assert ending(way.start("jobs.pay()")) == ("done", 3)
    assert ([type(event) for event in home.events], len(drops)) == ([bus.JobLostEvent], 1)


def test_lost_work_fails_the_check_before_billing_live_and_from_a_recording(tmp_path, capsys):
    stats, path = RunStats(prices={"m": Price(input=1, output=1)}), tmp_path / "run.jsonl"
    with Recorder(path) as recorder, register_event_listeners([stats, recorder]), bus.agent_span("caller"):
        jobs.pay()
        invite(job_id="never heard")
        assert (stats.calls_missing_price, stats.calls_partly_priced, stats.calls_missing_usage) == (0, 0, 0)
    assert (stats.calls_missing_price, stats.calls_partly_priced, stats.calls_missing_usage) == (1, 0, 1)
    assert (stats.jobs_lost, stats.by_agent["caller"].jobs_lost, stats.llm_calls.total) == (1, 1, 1)
    assert "1 job, whose calls may be missing" in str(stats)
    assert main(["stats", str(path), "--json", "--price", "m=1,1"]) == 0
    shown = capsys.readouterr().out
    assert '"jobs_lost": 1' in shown and '"calls_missing_usage": 1' in shown
    assert main(["show", str(path), "--price", "m=1,1"]) == 0
    shown = capsys.readouterr().out
    assert "job lost" in shown and "at least $" in shown.splitlines()[-1]


def test_a_ticket_outlives_a_flush_of_redis(redis_server, home):
    way = Way(redis_server)
    with register_event_listeners([Budget(llm_calls=2)]):
        assert ending(way.start("jobs.pay()", ticket := way.invite())) == ("done", 0)
        redis_server.client().flushall()
        assert ending(way.start("jobs.pay(), jobs.pay()", ticket)) == ("BudgetExceeded", 0)
    assert (home.totals, home.of(bus.JobLostEvent)) == ((2, 20, 0), [])


def test_a_pools_job_that_cannot_reach_home_is_lost_and_one_that_never_ran_is_not(home, drops):
    path = destination_of(invite())[1]
    with bus.ProcessPoolExecutor(1) as pool:
        assert pool.submit(lambda: None).exception()
        os.rename(path, path + ".away")
        try:
            pool.submit(jobs.pay).result()
        finally:
            os.rename(path + ".away", path)
    assert [type(event) for event in home.events] == [bus.JobLostEvent] and "could not reach" in drops[0][1]


def test_a_ticket_leads_to_no_socket_but_a_homes(tmp_path_factory, drops):
    path = str(tmp_path_factory.mktemp("s") / "other")
    data = json.dumps({"to": [["local", path, "secret"]], "span": None}).encode()
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(path), other.listen(), other.setblocking(False)
        with join("eventbus1." + base64.urlsafe_b64encode(data).decode()), pytest.raises(BlockingIOError):
            other.accept()
    assert "goes unheard" in drops[0][1]


def sample_items():
    with register_event_listeners([heard := Heard()]), bus.agent_span("a"), contextlib.suppress(ValueError):
        jobs.pay(), bus.record_event(bus.ChargeEvent(name="search", cost=1)), jobs.fail("x")
    return [event.to_tracing_info(False) for event in heard.events]


SCALARS = st.sampled_from([None, True, -1, 0, 3, 2**70, 1e400, "", "\ud800", "é", "job-", "x" * 100])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("k"), inner))
KINDS = st.sampled_from("event start readmit check hello sync raised expect forget bye".split())


def spoiled(mappings, keys=()):
    def spoil(mapping):
        changes = st.dictionaries(st.sampled_from([*mapping, *keys]), VALUES, max_size=2)
        return changes.map(lambda changed: mapping | changed)

    return mappings.flatmap(spoil)


EVENTS = spoiled(st.sampled_from(sample_items()), ["replaces"])
ITEMS = st.lists(st.tuples(KINDS, EVENTS | VALUES, st.just(1) | VALUES) | VALUES, max_size=4)


def test_no_message_ends_a_reader(way, skip_the_silence):
    @settings(max_examples=200)
    @given(spoiled(ITEMS.map(lambda items: {"ticket": "ours", "job": "new", "first": 0, "items": items})))
    def post(message):
        text = json.dumps(message).replace('"ours"', f'"{destination_of(ticket)[2]}"')
        way.post(ticket, text.replace('"new"', f'"{next(numbers)}"').encode())

    numbers, before = iter(range(10**6)), set(sys._current_frames())
    with register_event_listeners([Home(), Budget(tokens=10**9, reserve=True)]):
        ticket = way.invite()
        time.sleep(0.2)  # a thread is listed only once it has run
        readers = set(sys._current_frames()) - before
        way.post(ticket, rb'{"job":"\ud800","items":[["bye",false,0]]}')
        way.post(ticket, batch(ticket, ["bye", False, 0], job="\ud800"))
        post()
        with register_event_listeners([home := Home()]):
            assert ending(way.start("jobs.pay()")) == ("done", 0)
        skip_the_silence()
        wait_until(lambda: set(sys._current_frames()) <= before | readers)
    assert home.totals == (1, 10, 0) and readers <= set(sys._current_frames())
