"""The seam, on each transport, with a plain subprocess that gets its ticket from the environment."""

import base64
import contextlib
import dataclasses
import gc
import json
import os
import signal
import stat
import threading
from pathlib import Path

import pytest

import eventbus as bus
from eventbus import register_event_listeners
from eventbus.listeners import Budget
from eventbus.workers import RedisTransport, invite, join
from tests.support import wait_until
from tests.workers import jobs
from tests.workers.checks import Home
from tests.workers.ways import Way, batch, destination_of, ending

# What `around_a_pause` records after its pause, and its first start if home had yet to confirm that.
LOST_THE_REST = [("done", 4), ("done", 5)]


def test_a_subprocess_reports_home_and_is_guarded(way, home):
    with register_event_listeners([Budget(llm_calls=2)]), bus.agent_span("caller"):
        assert ending(way.start("jobs.pay(), jobs.pay(), jobs.pay()")) == ("BudgetExceeded", 0)
    assert (home.totals, home.stats.llm_calls.refused, home.is_one_tree) == ((2, 20, 0), 1, True)


def test_a_ticket_that_is_passed_on_outlives_the_job_and_reaches_its_own_blocks_too(way, home):
    program = """
from eventbus.listeners import RunStats
with join(os.environ["TICKET"], transport), bus.register_event_listeners([stats := RunStats()]), bus.step_span("first"):
    with bus.ThreadPoolExecutor(1) as pool:
        ticket = invite(transport)
        pool.submit(bus.detach(lambda: join(ticket, transport)(jobs.pay)())).result()
print(stats.llm_calls.total, ticket)
"""
    with bus.agent_span("caller"):
        own_calls, ticket = way.run(program, way.invite()).communicate()[0].split()
        assert ending(way.start("jobs.pay()", ticket))[0] == "done"
    assert (own_calls, home.totals, home.is_one_tree) == ("1", (2, 20, 0), True)


def test_a_process_that_joins_its_own_ticket_is_heard_once(way, home):
    with join(way.invite(), way.transport) as job:
        jobs.count("n", 2)
        job.flush()
        assert home.titles == ["n 0", "n 1"]
    jobs.pay()
    assert len(home.events) == 6


def test_a_span_that_a_job_leaves_open_ends_as_cancelled(way, home):
    with join(way.invite(), way.transport):
        for block in (bus.conversation_span(), bus.flow_span("f"), bus.tool_confirmation_span("t"), bus.span("s")):
            block.start()
        for block in (bus.retrieval_span("r", "q"), bus.context_provider_span("c"), bus.model_span("image", "m")):
            block.start()
    assert (home.is_balanced, {end.outcome for end in home.of(bus.EndSpanEvent)}) == (True, {"cancelled"})


def test_a_ticket_lapses_with_its_blocks_and_leaves_a_tripped_guards_marker(way):
    with register_event_listeners([home := Home()]):
        lapsed = way.invite()
        with register_event_listeners([token := bus.CancellationToken()]):
            cancelled = way.invite()
            token.cancel()
        with register_event_listeners([Budget(llm_calls=0)]), contextlib.suppress(bus.RunStopped):
            spent = way.invite()
            bus.llm_span("m", "hi").start()
    home.events.clear()
    processes = [way.start("jobs.pay()", ticket) for ticket in (lapsed, cancelled, spent)]
    assert [ending(each) for each in processes] == [("done", 3), ("RunCancelled", 3), ("BudgetExceeded", 3)]
    assert home.events == []


def test_a_block_that_ends_before_the_job_is_deaf_and_the_loss_is_counted(way, tmp_path):
    with register_event_listeners([home := Home()]):
        process = way.start(f"jobs.around_a_pause({str(tmp_path)!r})")
        wait_until(lambda: home.events)
    (tmp_path / "go").touch()
    assert (ending(process), [type(event) for event in home.events]) == (
        ("done", 4),
        [bus.StepInvocationStartEvent, bus.JobLostEvent],
    )


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_job_outlives_its_caller(way, tmp_path, how):
    program = """
from eventbus.listeners import Budget
with bus.register_event_listeners([Budget(llm_calls=0)]):
    print(invite(transport), flush=True)
    __import__("time").sleep(100)
"""
    with way.run(program) as caller:
        try:
            process = way.start(
                f"jobs.lose_patience(), jobs.around_a_pause({str(tmp_path)!r})", caller.stdout.readline()
            )
            wait_until((tmp_path / "paused").exists)
            caller.send_signal(how)
            (tmp_path / "go").touch()
            assert ending(process) in LOST_THE_REST
        finally:
            caller.kill()


def test_a_killed_workers_spans_end_as_errors(way, home, drops, skip_the_silence):
    assert way.start("jobs.die()").wait() == -signal.SIGKILL
    wait_until(lambda: home.of(bus.ChargeEvent))
    skip_the_silence()
    wait_until(lambda: len(home.of(bus.EndSpanEvent)) == 3)
    assert (home.is_balanced, home.stats.llm_calls.failed, drops[0][0]) == (True, 1, 3)


def test_a_worker_that_only_seemed_dead_gets_one_end_and_its_usage_counts(redis_server, home, skip_the_silence):
    job = """with bus.llm_span("m", "hi") as call: os.kill(os.getpid(), 19); call.set_result(bus.LlmCompletion("", bus.TokenUsage(1, 2)))"""  # noqa: E501
    process = Way(redis_server).start(job)
    wait_until(lambda: home.events)
    skip_the_silence()
    wait_until(lambda: home.of(bus.EndSpanEvent))
    assert home.stats.calls_missing_usage == 1
    skip_the_silence(60)
    os.waitpid(process.pid, os.WUNTRACED)
    process.send_signal(signal.SIGCONT)
    assert ending(process) == ("done", 0)
    assert (home.totals, home.stats.calls_missing_usage, home.is_balanced) == ((1, 1, 2), 0, True)
    assert [event.is_withdrawn for event in home.of(bus.JobLostEvent)] == [False, True]
    assert home.stats.jobs_lost == 0


@pytest.mark.parametrize("comes_back", [False, True])
def test_a_job_outlives_redis(redis_server, home, tmp_path, drops, comes_back, skip_the_silence):
    way = Way(redis_server)
    process = way.start(f"jobs.around_a_pause({str(tmp_path)!r})")
    wait_until(lambda: home.events)
    redis_server.stop()
    if comes_back:
        redis_server.start()
    (tmp_path / "go").touch()
    how, dropped = ending(process)
    skip_the_silence()
    wait_until(lambda: home.is_balanced)
    skip_the_silence(60)
    assert (how, dropped) in LOST_THE_REST or (how, home.totals) == ("done", (1, 10, 0))
    if not comes_back:
        redis_server.start()
    wait_until(lambda: redis_server.client().keys("eventbus:ticket:*"))
    home.events.clear()
    assert (ending(way.start("jobs.pay()")), len(home.events)) == (("done", 0), 2)


@pytest.mark.parametrize(
    "ticket", ["nonsense", "eventbus1.", "eventbus1.e30=", "eventbus1." + "A" * 200_000, 7, b"\xff"], ids=range(6)
)
def test_a_malformed_ticket_is_reported_and_the_job_runs(ticket, drops):
    with join(ticket):
        jobs.pay()
    assert drops == [(1, "a whole job goes unheard: its ticket is malformed")]


def test_a_made_up_ticket_reaches_nobody(way, home, drops):
    transport, address, secret = destination_of(way.invite())
    data = json.dumps({"to": [[transport, address, secret[::-1]]], "span": None}).encode()
    assert ending(way.start("jobs.pay()", "eventbus1." + base64.urlsafe_b64encode(data).decode())) == ("done", 3)
    assert home.events == []


def test_a_ticket_for_another_transport_says_so(redis_server, home, drops):
    with join(Way(redis_server).invite()):
        pass
    assert "another transport" in drops[0][1]


def test_the_socket_is_private(home):
    assert stat.S_IMODE(Path(destination_of(invite())[1]).parent.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    "message", [b"\x80\x04pickle", b"[]", b'{"job": 7}', b"[" * 100_000, b" " * (19 << 20)], ids=len
)
def test_a_bad_message_is_refused_and_disturbs_no_other_job(way, home, drops, message):
    with join(ticket := way.invite(), way.transport):
        if message == b'{"job": 7}' and not way.server:
            message = batch(ticket, first="x")
        way.post(ticket, message)
        wait_until(lambda: any("was refused" in reason for _, reason in drops))
        jobs.pay()
    assert (home.totals, len(home.events)) == ((1, 10, 0), 2)


def test_a_repeated_batch_is_heard_once_and_gaps_are_counted(way, home, drops):
    info = bus.TextEvent(text="hi").to_tracing_info(False)
    items = [
        ["event", {**info, "event_type": "FutureEvent"}, 1, "more"],
        ["future kind", {}, 0],
        ["event", {"event_type": "TextEvent"}, 1],
        ["event", {**info, "future_key": 1}, 1],
    ]
    ticket = way.invite()
    way.post(ticket, batch(ticket, *items), batch(ticket, *items), batch(ticket, ["bye", False, 0], first=6))
    wait_until(lambda: len(drops) == 2)
    heard = [event.to_tracing_info()["event_type"] for event in home.events]
    assert heard == ["FutureEvent", "JobLostEvent", "TextEvent"]
    assert [count for count, _ in drops] == [1, 2]


def test_an_oversized_event_arrives_without_its_content(home, drops):
    with join(invite()), bus.llm_span("m", "\0" * (4 << 20)) as call:
        call.set_result(bus.LlmCompletion("", bus.TokenUsage(1, 2)))
    assert (bus.is_masked(home.events[0].prompt), home.totals) == (True, (1, 1, 2))
    assert drops == [(1, "an event of more than 16 MiB went without its content")]


def test_a_transport_is_checked():
    with pytest.raises(TypeError, match="RedisTransport"):
        invite("redis://127.0.0.1")
    with pytest.raises(TypeError, match=r"redis\.Redis client"):
        RedisTransport("redis://127.0.0.1")


def test_requests_under_a_lasting_block_leave_nothing_and_their_tickets_still_reach_it(way, home):
    def invitations():
        return sum(type(each).__name__ == "Invitation" for each in gc.get_objects())

    before = invitations()
    for _ in range(50):
        with register_event_listeners([inner := Home()]):
            ticket = way.invite()
    wait_until(lambda: gc.collect() >= 0 and invitations() <= before + 3)
    if way.server:
        wait_until(lambda: len(way.server.client().keys("eventbus:ticket:*")) == 1)
    assert ending(way.start("jobs.pay()", ticket)) == ("done", 0)
    assert home.totals == (1, 10, 0) and not inner.events


@pytest.mark.parametrize(("seconds", "how"), [(3600, "RunCancelled"), (0, "done")])
def test_a_tripped_guard_under_a_lasting_block_refuses_for_the_stated_time(way, home, monkeypatch, seconds, how):
    monkeypatch.setattr("eventbus.workers._home.MARKER_SECONDS", seconds)
    with register_event_listeners([token := bus.CancellationToken()]):
        token.cancel()
        ticket = way.invite()
    wait_until(lambda: ending(way.start("jobs.pay()", ticket)) == (how, 0))
    assert home.is_balanced and home.events


def test_work_that_a_job_has_bound_is_counted_as_lost_once_the_job_has_ended(way, home, drops):
    with join(way.invite(), way.transport):
        later = bus.bind(jobs.pay)
    later()
    assert sum(count for count, _ in drops) == 2


def test_an_oversized_event_keeps_hidden_what_the_policy_hides(redis_server, home):
    transport = RedisTransport(redis_server.client(), bus.UNMASKED.derive(hide=["tags"]))
    with join(invite(transport), transport), bus.span("s", tags=["planted-zebra"]):
        bus.record_event(bus.CustomEvent(data=["\u4e16" * 3_000_000]))
    assert len(home.events) == 3 and not any("planted-zebra" in event.span.tags for event in home.events)


def test_a_ticket_is_good_while_another_thread_is_still_announcing_it(redis_server, home, monkeypatch):
    transport, is_held_up, go_on = RedisTransport(redis_server.client()), threading.Event(), threading.Event()
    try_to = transport._server.try_to

    def slow_the_first(*commands):
        if commands and not is_held_up.is_set():
            is_held_up.set()
            go_on.wait(30)
        return try_to(*commands)

    monkeypatch.setattr(transport._server, "try_to", slow_the_first)
    with bus.ThreadPoolExecutor(1) as threads:
        threads.submit(invite, transport)
        is_held_up.wait(30)
        with join(invite(transport), transport):
            jobs.pay()
        go_on.set()
    assert home.totals == (1, 10, 0)


def test_a_connection_that_fails_after_a_reading_repeats_no_event(redis_server, home, monkeypatch):
    way = Way(redis_server)
    ticket, run, failed = way.invite(), way.transport._server.run, []

    def fail_once(*commands):
        if commands and commands[0][0] == "XDEL" and not failed:
            failed.append(True)
            raise ConnectionError
        return run(*commands)

    monkeypatch.setattr(way.transport._server, "run", fail_once)
    charge = ["event", bus.ChargeEvent(name="search", cost=1).to_tracing_info(), 1]
    way.post(ticket, batch(ticket, charge, ["bye", False, 0]))
    wait_until(lambda: failed and not redis_server.client().xlen(f"eventbus:home:{destination_of(ticket)[1]}"))
    assert ending(way.start("pass", ticket)) == ("done", 0)
    assert len(home.of(bus.ChargeEvent)) == 1


def test_a_forked_child_that_leaves_the_block_does_not_end_the_job(way, home, drops):
    program = """
with join(os.environ["TICKET"], transport), bus.step_span("parent"):
    if child := os.fork():
        os.waitpid(child, 0)
        jobs.pay()
if child:
    print("done", sum(dropped))
"""
    assert ending(way.run(program, way.invite())) == ("done", 0)
    assert [end.outcome for end in home.of(bus.EndSpanEvent)] == ["ok", "ok"] and not drops


def test_a_frozen_exception_leaves_the_block_as_itself(home):
    @dataclasses.dataclass(frozen=True)
    class FrozenError(Exception):
        code: int

    with pytest.raises(FrozenError), join(invite()):
        raise FrozenError(1)
