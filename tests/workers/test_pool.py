import asyncio
import concurrent.futures
import gc
import json
import multiprocessing
import os
import sys
import threading
from concurrent.futures.process import BrokenProcessPool

import pytest

import eventbus as bus
from eventbus import ProcessPoolExecutor, register_event_listeners
from eventbus.cli import main
from eventbus.listeners import Budget, BudgetExceeded, Price, Quota, QuotaExceeded, ToolDenied, ToolPolicy
from eventbus.recording import Recorder
from eventbus.workers import invite, join
from tests.ledger import Ledger, Reply
from tests.support import run_program, wait_until
from tests.workers import jobs
from tests.workers.checks import Home, requests_hear_only_their_own, resources
from tests.workers.ways import destination_of

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def new_pool(workers=4, method="fork"):
    return ProcessPoolExecutor(workers, multiprocessing.get_context(method))


@pytest.fixture
def pool():
    with new_pool() as pool:
        yield pool


@pytest.fixture
def server():
    pytest.importorskip("openai")
    with Ledger(lambda request: Reply(delay=0.02)) as ledger, bus.instrument(libraries=["openai"]):
        yield ledger


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_totals_equal_the_ledger_as_each_result_arrives_and_the_run_is_one_tree(method, home, server, tmp_path, capsys):
    async def in_executor():
        return await asyncio.get_running_loop().run_in_executor(pool, jobs.ask, server.url)

    with Recorder(tmp_path / "run.jsonl") as file, register_event_listeners([file]):
        pool = new_pool(2, method)
        with pool, bus.agent_span("caller"):
            assert list(pool.map(jobs.ask, [server.url] * 4)) == ["It is sunny in Lima."] * 4
            assert home.totals == server.totals == (4, 40, 400)
            asyncio.run(in_executor())
            assert home.totals == server.totals == (5, 50, 500)
    assert home.is_one_tree and home.is_balanced and home.stats.by_agent["caller"].tool_calls.total == 5
    assert main(["show", str(tmp_path / "run.jsonl")]) == 0
    shown = capsys.readouterr().out
    assert (shown.count("tool ask"), "not recorded" in shown) == (5, False)


def test_spans_keep_what_they_inherit_and_content_comes_home(pool, home):
    header = "00-" + "a" * 32 + "-" + "b" * 16 + "-02"
    with (
        bus.conversation_span("c1", traceparent=header),
        bus.agent_span("a", tags=["t"], metadata={"user": "ada"}) as run,
    ):
        pool.submit(jobs.pay).result()
    start = home.of(bus.LlmGenerationRequestEvent)[0]
    span = start.span
    assert (span.parent_span_id, span.traceparent[-2:], span.has_remote_parent) == (run.span.span_id, "02", False)
    assert (span.tags, span.metadata, span.conversation_id, span.agent_path) == (("t",), {"user": "ada"}, "c1", ("a",))
    assert str(start.prompt) == "hi"


def test_only_the_wanted_classes_come_home_and_signals_do_not_repeat_them(pool):
    heard, signalled = [], []
    pool.submit(int).result()  # so that the receiver is not in the workers
    with register_event_listeners([bus.GenericEventListener(bus.TextEvent, heard.append)]):
        assert pool.submit(jobs.record_own_event).result() == (True, False)
    own = bus.GenericEventListener(jobs.CacheHit, heard.append)
    with register_event_listeners([own]), bus.signal_for(bus.Event).connected_to(signalled.append):
        pool.submit(jobs.record_own_event).result()
    assert ([type(event) for event in heard], heard[1].key, signalled) == ([bus.TextEvent, jobs.CacheHit], "k", [])


def test_an_event_class_of_the_main_module_comes_home_under_spawn():
    program = """
        import multiprocessing, eventbus as bus

        class Mine(bus.TextEvent): ...

        def job():
            bus.record_event(Mine(text="hi"))

        if __name__ == "__main__":
            with bus.register_event_listeners([bus.GenericEventListener(Mine, lambda event: print(event.text))]):
                with bus.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    pool.submit(job).result()
    """
    assert run_program(program) == "hi"


@pytest.mark.parametrize(("is_json", "error"), [(False, ValueError), (True, json.JSONDecodeError)])
def test_an_exception_is_reported_once(pool, home, is_json, error):
    with pytest.raises(error), bus.agent_span("caller"):
        pool.submit(jobs.fail, "x", is_json).result()
    assert [event.span.name for event in home.of(bus.ExceptionRaisedEvent)] == ["fail"]
    assert [event.outcome for event in home.of(bus.EndSpanEvent)] == ["error", "error"]


def test_a_worker_may_invite_further_workers(pool, home):
    with register_event_listeners([Budget(llm_calls=1)]), bus.agent_span("caller"):
        pool.submit(jobs.in_a_further_pool).result()
        assert (home.totals, home.is_one_tree) == ((1, 10, 0), True)
        with pytest.raises(BudgetExceeded):
            pool.submit(jobs.in_a_further_pool).result()


def test_concurrent_requests_share_the_workers(pool):
    pool.submit(int).result()
    assert requests_hear_only_their_own(lambda *arguments: pool.submit(jobs.count, *arguments).result())


def test_a_long_job_waits_for_its_home_and_loses_nothing(pool, home, drops):
    pool.submit(jobs.count, "n", 12_000).result()
    assert (home.titles, drops) == ([f"n {number}" for number in range(12_000)], [])


def test_nothing_grows_with_the_jobs(pool):
    def run(count):
        for _ in range(count // 100):
            assert len(list(pool.map(jobs.pay, range(100)))) == 100
        gc.collect()
        return sys.getallocatedblocks()

    with register_event_listeners([Budget(llm_calls=10**6)]):
        blocks, before = run(200), resources()
        assert run(500) - blocks < 500
    wait_until(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)))


def test_with_no_listeners_there_is_no_ticket_and_no_thread():
    program = """
        import sys, eventbus as bus
        with bus.ProcessPoolExecutor(1) as pool, bus.register_event_listeners([]):
            print(pool.submit(bus.has_listeners).result(), bus.workers.invite())
        print(len(sys._current_frames()))
    """
    assert run_program(f"if __name__ == '__main__':{program}").split() == ["False", "None", "1"]


def test_a_budget_lets_exactly_its_calls_through(pool, home, server):
    with register_event_listeners([Budget(llm_calls=10)]):
        errors = [job.exception() for job in [pool.submit(jobs.ask, server.url, times=2) for _ in range(20)]]
    assert home.totals == server.totals == (10, 100, 1000)
    assert {(type(error), error.limit, error.allowed) for error in errors if error} == {
        (BudgetExceeded, "llm_calls", 10)
    }
    assert home.is_balanced


def test_a_reserving_budget_and_a_quota_hold(pool, server, tmp_path):
    for guard in (Budget(tokens=1000, reserve=True), Quota("acme", tokens=1000, store=tmp_path / "q.db")):
        server.reset()
        with register_event_listeners([guard]):
            errors = [job.exception() for job in [pool.submit(jobs.ask, server.url) for _ in range(30)]]
        assert 800 <= server.input_tokens + server.output_tokens <= 1000
    assert (type(errors[-1]), errors[-1].key, errors[-1].resets_at.hour) == (QuotaExceeded, "acme", 0)
    assert guard.spent.llm_calls == server.calls


def test_cancelling_stops_a_worker_in_mid_stream(pool, home):
    with register_event_listeners([token := bus.CancellationToken()]):
        job = pool.submit(jobs.stream)
        wait_until(lambda: home.of(bus.ConversationMessageStreamChunkEvent))
        token.cancel("stop pressed")
        with pytest.raises(bus.RunCancelled, match="stop pressed"):
            job.result()
    assert (home.events[-1].outcome, home.events[-1].stopped_by) == ("cancelled", "cancellation")


class EnoughError(bus.RunStopped):
    pass


def test_a_refusal_from_any_listener_is_pushed(pool, home):
    def enough(event):
        raise EnoughError("enough")

    guard = bus.GenericEventListener(bus.ConversationMessageStreamChunkEvent, enough)
    with register_event_listeners([guard]), pytest.raises(bus.RunStopped, match="enough"):
        pool.submit(jobs.stream).result()
    assert home.events[-1].stopped_by == "EnoughError"


def test_a_tripped_budget_lets_a_workers_stream_finish(pool, home):
    with register_event_listeners([Budget(llm_calls=1)]):
        streaming = pool.submit(jobs.stream, 100)
        wait_until(lambda: home.of(bus.ConversationMessageStreamChunkEvent))
        assert isinstance(pool.submit(jobs.pay).exception(), BudgetExceeded)
        assert streaming.exception() is None


def test_leaving_a_stream_stops_its_worker(pool):
    futures = []

    def work():
        futures.append(pool.submit(jobs.stream))
        futures[0].result()

    with bus.iter_events(work, bus.ConversationMessageStreamChunkEvent) as events:
        assert next(events).chunk == "0 "
    assert isinstance(futures[0].exception(30), bus.RunCancelled)


def test_a_job_is_bound_and_one_still_queued_when_a_guard_tripped_is_refused(tmp_path):
    with new_pool(1) as pool:
        with register_event_listeners([home := Home()]):
            first = pool.submit(jobs.around_a_pause, tmp_path)
            with register_event_listeners([token := bus.CancellationToken()]):
                queued = pool.submit(jobs.pay)
                token.cancel()
        (tmp_path / "go").touch()
        assert (first.result(), type(queued.exception())) == (0, bus.RunCancelled)
    assert (home.texts, home.totals, home.stats.llm_calls.refused) == (["after"], (1, 10, 0), 1)


def test_a_killed_workers_spans_end_as_errors(pool, home, drops):
    with pytest.raises(BrokenProcessPool):
        pool.submit(jobs.die).result()
    wait_until(lambda: len(home.of(bus.EndSpanEvent)) == 3)
    assert [(end.span.name, end.outcome) for end in home.of(bus.EndSpanEvent)] == [
        (name, "error") for name in ("m", "work", "doomed")
    ]
    assert (home.is_balanced, home.stats.calls_missing_usage, len(home.of(bus.ExceptionRaisedEvent))) == (True, 1, 1)
    assert home.stats.charges == 2
    assert drops == [(3, "a worker was lost in the middle of a job")]


def count_impatiently(*arguments):
    jobs.lose_patience()
    return jobs.count(*arguments)


def test_a_stuck_listener_holds_up_no_other_request_and_hangs_no_job(pool):
    release = threading.Event()
    with register_event_listeners([lambda event: release.wait(60)]):
        stuck = pool.submit(count_impatiently, "stuck", 3)
    with register_event_listeners([home := Home()]):
        pool.submit(jobs.pay).result()
    assert home.totals == (1, 10, 0)
    assert stuck.result(30) == "stuck"
    release.set()


@pytest.mark.parametrize("raise_errors", [False, True])
def test_a_failing_listener_fails_no_job(pool, failures, raise_errors):
    with register_event_listeners([lambda event: 1 / 0, home := Home()], raise_errors=raise_errors):
        pool.submit(jobs.pay).result()
    assert (home.totals, len(failures)) == ((1, 10, 0), 2)


def test_a_ticket_that_a_job_passes_on_lasts_as_long_as_the_blocks(pool):
    def use(ticket):
        with join(ticket):
            jobs.pay()

    with register_event_listeners([home := Home()]):
        ticket = pool.submit(invite).result()
        pool.shutdown()
        bus.detach(use)(ticket)
    bus.detach(use)(ticket)
    assert home.totals == (1, 10, 0)


@pytest.mark.parametrize("requests", [1, 3])
def test_requests_in_jobs_count_once_under_a_model_span_at_home(pool, home, requests, tmp_path):
    quota = Quota("acme", tokens=10**6, period=None, store=tmp_path / "quotas.db")
    with register_event_listeners([quota]), bus.llm_span("m", "hi") as outer:
        list(pool.map(jobs.request, [10] * requests))
        outer.set_result(bus.LlmCompletion("", bus.TokenUsage(10 * requests, 0)))
    assert home.totals == (requests, 10 * requests, 0) and home.stats.calls_missing_usage == 0
    assert (quota.spent.llm_calls, quota.spent.tokens, quota.reserved.tokens) == (requests, 10 * requests, 0)


@pytest.mark.parametrize("order", [1, -1])
def test_a_model_span_stands_for_one_request_whether_at_home_or_in_a_job(pool, home, order):
    with bus.llm_span("m", "hi"):
        for make in [jobs.request, lambda: pool.submit(jobs.request).result()][::order]:
            make()
    assert home.totals == (2, 20, 0) and home.stats.calls_missing_usage == 0


def test_a_listener_that_wants_only_ends_hears_a_jobs_usage_once_too(pool):
    ends = []
    listener = bus.GenericEventListener(bus.LlmGenerationResponseEvent, ends.append)
    with register_event_listeners([listener]), bus.llm_span("m", "hi") as outer:
        pool.submit(jobs.request).result()
        outer.set_result(bus.LlmCompletion("", bus.TokenUsage(10, 0)))
    assert [end.completion.token_usage.input_tokens for end in ends] == [10, 0]


def test_a_call_that_never_connects_gives_its_reservation_back(pool):
    with register_event_listeners([budget := Budget(tokens=10_000, reserve=True)]):
        pool.submit(jobs.never_connect).result()
    assert (budget.spent.llm_calls.total, budget.estimated.tokens, budget.reserved.tokens) == (1, 0, 0)


def by_executor(function, items):
    with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(function, items))


def by_pool(method):
    def run(function, items):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            if method == "apply":
                return [pool.apply(function, [item]) for item in items]
            return list(getattr(pool, method)(function, items))

    return run


def by_joblib(function, items):
    joblib = pytest.importorskip("joblib")
    try:
        return joblib.Parallel(2)(map(joblib.delayed(function), items))
    finally:
        joblib.externals.loky.get_reusable_executor().shutdown()


@pytest.mark.parametrize("run", [by_executor, by_joblib, *map(by_pool, ["apply", "map", "imap_unordered"])])
def test_a_standard_pools_jobs_are_heard_and_guarded(run, drops):
    with bus.propagate_to_threads(), register_event_listeners([home := Home(), Budget(llm_calls=4)]), bus.span("all"):
        assert sorted(run(jobs.is_admitted, range(6))) == [False] * 2 + [True] * 4
    assert (home.totals, home.is_one_tree, home.is_balanced, drops) == ((4, 40, 0), True, True, [])


def test_a_job_that_records_nothing_needs_no_home_and_leaves_no_trace_in_the_next(pool, drops):
    with register_event_listeners([first := Home()]):
        path = destination_of(invite())[1]
        os.rename(path, path + ".away")
        try:
            assert all(pool.map(bus.has_listeners, [bus.TextEvent] * 8))
        finally:
            os.rename(path + ".away", path)
        assert not any(bus.detach(pool.map)(bus.has_listeners, [bus.TextEvent] * 8))
    assert (first.events, drops) == ([], [])


@pytest.mark.parametrize("fan_out", [jobs.gather_calls, jobs.thread_calls])
def test_the_calls_of_one_job_wait_for_each_other(pool, home, fan_out):
    with register_event_listeners([Budget(cost=4, prices={"m": Price(0, 10_000)})]):
        assert pool.submit(fan_out, 30).result() in (4, 5)
    assert home.is_balanced


def test_a_jobs_conversation_comes_home_whole_and_its_plain_tools_are_judged(pool, home, server):
    server.script = lambda request: Reply(tool_calls=[("mail" if len(request.tool_results) == 30 else "read", {})])
    with register_event_listeners([ToolPolicy(deny=["mail"])]), pytest.raises(ToolDenied):
        pool.submit(jobs.converse, server.url).result()
    *_, before, last = home.of(bus.LlmGenerationRequestEvent)
    assert (last.continues, last.kept_messages, len(last.prompt.messages)) == (before.span.span_id, 59, 61)
    assert (tuple(last.new_parts[-1]), str(last.prompt.messages[2])) == (("tool:read", 20_000, 0), "x" * 20_000)
    assert [(end.inferred, end.refused) for end in home.of(bus.ToolExecutionResultEvent)][-2:] == [
        (True, False),
        (True, True),
    ]
