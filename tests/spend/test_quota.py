import contextlib
import json
import multiprocessing
import os
import shutil
import signal
import sqlite3
import threading
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest

import eventbus as bus
from eventbus import RunStopped, register_event_listeners
from eventbus.listeners import Quota, QuotaExceeded, Spend
from tests.ledger import Ledger, Reply
from tests.spend.calls import ESTIMATE, PRICES, begin, call, finish
from tests.spend.quotas import COST, HERE, OPEN, at, spec, spend, start
from tests.support import run_program, wait_until


def test_four_processes_share_one_quota(store):
    pytest.importorskip("openai")
    # The four are forked from one, because importing the SDK takes far longer than the calls.
    program = """
import multiprocessing, openai, openai.resources.chat
messages = [{"role": "user", "content": "What is up now?"}]
def work():
    client = openai.OpenAI(base_url=sys.argv[2] + "/v1", api_key="none")
    bus.instrument(client)
    def request():
        with bus.register_event_listeners([Quota("acme", cost="0.01", period=None, store=store, prices=PRICES)]):
            client.chat.completions.create(model="m", messages=messages, max_tokens=100)
    ready.wait()
    with bus.ThreadPoolExecutor(25) as pool:
        jobs = [pool.submit(request) for _ in range(25)]
    refused.put(sum(isinstance(job.exception(), QuotaExceeded) for job in jobs))
context = multiprocessing.get_context("fork")
ready, refused = context.Barrier(4), context.SimpleQueue()
for process in [context.Process(target=work) for _ in range(4)]:
    process.start()
print(sum(refused.get() for _ in range(4)))
"""
    with Ledger(lambda request: Reply(delay=0.05)) as ledger:
        refused = int(start(program, spec(store), ledger.url).communicate()[0])
    quota = Quota("acme", cost="0.01", period=None, store=store)
    assert (ledger.calls, refused) == (51, 49)
    assert quota.spent == Spend(cost=51 * COST, tokens=51 * 110, llm_calls=51)
    assert quota.remaining == Spend(cost=Decimal("0.01") - 51 * COST, tokens=None, llm_calls=None)
    assert spend("another", store, cost="0.01", period=None).spent.llm_calls == 1


def test_a_killed_process_neither_locks_the_key_nor_gets_its_calls_free(store):
    program = """
with bus.register_event_listeners([Quota("acme", tokens=400, period=None, store=store, reserve_seconds=1)]):
    begin(), begin()
    print(flush=True), input()
"""
    with start(program, spec(store)) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGKILL)
    quota = spend("acme", store, tokens=400, period=None)
    wait_until(lambda: not quota.reserved.tokens)
    assert (quota.spent.tokens, quota.spent.llm_calls, quota.estimated.tokens) == (110, 3, 2 * ESTIMATE)
    with pytest.raises(QuotaExceeded) as refusal:
        spend("acme", store, tokens=400, period=None)
    assert (refusal.value.temporary, refusal.value.resets_at) == (False, None)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_forked_children_write_their_own_spend_though_they_run_no_exit_handlers(store):
    quota = spend("acme", store, period=None)
    context = multiprocessing.get_context("fork")
    children = [context.Process(target=spend, args=("acme", store, 5), kwargs={"period": None}) for _ in range(3)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert (quota.spent.tokens, quota.reserved.tokens) == (16 * 110, 0)


@pytest.mark.parametrize(
    ("period", "resets"), [("hour", "2031-12-31T23"), ("day", "2032-01-01T00"), ("month", "2032-01-01T00")]
)
def test_a_refusal_says_when_calls_are_admitted_again(store, period, resets):
    with at("2031-12-31T22:30"):
        quota = spend("acme", store, llm_calls=1, period=period)
        with register_event_listeners([quota]), pytest.raises(QuotaExceeded, match="for 'acme' is reached") as refusal:
            begin()
        with register_event_listeners([quota]), bus.agent_span("free"), bus.tool_span("free"):
            assert not quota.tripped
    assert (refusal.value.key, refusal.value.resets_at) == ("acme", datetime.fromisoformat(resets).replace(tzinfo=UTC))
    with at(resets + ":00"), register_event_listeners([quota]):
        call()
        assert quota.spent.llm_calls == 1


def test_a_call_that_straddles_midnight_counts_once(store):
    quota = Quota("acme", tokens=1000, store=store)
    with register_event_listeners([quota]):
        with at("2031-03-01T23:59:59"):
            block = begin()
        with at("2031-03-02T00:00:01"):
            finish(block)
            assert (quota.spent.tokens, quota.reserved.tokens) == (0, 0)
    with at("2031-03-01T23:59:59"):
        assert (quota.spent.tokens, quota.reserved.tokens) == (110, 0)


def test_a_key_is_any_text_and_reaches_no_other(store):
    keys = [
        "a",
        "A",
        "a:b*{c}'--",
        "a:b",
        "*",
        "%",
        "",
        " ",
        "a\0b",
        "a\0c",
        "\ud800",
        "\ud801",
        "é",
        "e\u0301",
        "format",
    ]
    quotas = [spend(key, store, calls) for calls, key in enumerate(keys, 1)]
    assert [quota.spent.llm_calls for quota in quotas] == list(range(1, len(keys) + 1))


def test_two_quotas_of_one_key_count_a_call_once(store):
    quotas = [Quota("acme", llm_calls=1, store=store), Quota("acme", cost=1, store=store, prices=PRICES)]
    with register_event_listeners(quotas):
        call()
    assert quotas[0].spent == Spend(cost=COST, tokens=110, llm_calls=1)


def test_old_periods_leave_the_file(tmp_path):
    for day in range(1, 10):
        with at(f"2031-01-0{day}T12:00"):
            quotas = [spend(f"{day}-{number}", tmp_path / "q.db") for number in range(20)]
            assert quotas[0].spent.llm_calls == 1
    with contextlib.closing(sqlite3.connect(tmp_path / "q.db")) as file:
        assert file.execute("SELECT count(*) FROM accounts").fetchone() == (20,)


def test_old_periods_leave_the_file_though_each_begins_with_a_charge(tmp_path):
    with at("2031-03-01T12:00"):
        quota = Quota("acme", cost=5, prices=PRICES, store=tmp_path / "quotas.db")
    for day in range(1, 6):
        with at(f"2031-03-0{day}T12:00"), register_event_listeners([quota]):
            bus.record_event(bus.ChargeEvent(name="search", cost=1))
            assert quota.spent.cost == 1
            call()
    with contextlib.closing(sqlite3.connect(tmp_path / "quotas.db")) as file:
        assert file.execute("SELECT period FROM accounts").fetchall() == [("2031-03-05",)]


def test_redis_keys_expire_with_their_period(redis_server):
    client = redis_server.client()
    assert spend("acme", client, period="hour").spent.llm_calls == 1
    lifetimes = {key.split(b":")[2][:2]: client.ttl(key) for key in client.scan_iter()}
    assert (lifetimes.keys(), 3600 <= lifetimes[b"20"] <= 7200, lifetimes[b"wr"] > 0) == (
        {b"20", b"fo", b"wr"},
        True,
        True,
    )


def test_calls_go_ahead_while_the_store_fails_and_are_written_once_when_it_is_back(failing, failures, caplog):
    store, outage = failing
    quota = spend("acme", store, period=None)
    with register_event_listeners([quota]):
        admitted_before = begin()
        with outage():
            finish(admitted_before)
            for _ in range(50):
                spend("acme", store, period=None)
            # Only an attempt can delay a call, and each is reported.
            assert 1 <= len(failures) <= 2
            with pytest.raises(ConnectionError, match=r"the quota store .* failed"):
                quota.spent  # noqa: B018
    assert quota.spent == Spend(cost=52 * COST, tokens=52 * 110, llm_calls=52)
    assert (quota.reserved.tokens, caplog.text.count("Spend is kept until it is back")) == (0, 1)


def test_a_quota_can_refuse_while_the_store_fails(failing):
    store, outage = failing
    quota = spend("acme", store, period=None, on_store_error="refuse")
    assert quota.spent.llm_calls == 1
    with outage(), register_event_listeners([quota]):
        for _ in range(2):
            with pytest.raises(RunStopped, match="on_store_error is 'refuse'"):
                call()
    wait_until(lambda: not quota.reserved.tokens)  # a frozen server now runs what it was sent
    assert (quota.spent.llm_calls, quota.reserved.tokens) == (1, 0)


def test_spend_is_written_by_itself_once_the_store_is_back(redis_server):
    redis_server.stop()
    spend("acme", redis_server.client(), 3, period=None, on_store_error="allow")
    redis_server.start()
    wait_until(lambda: redis_server.client().hget("eventbus:quota:always:acme", "llm_calls") == b"3")


def test_spend_that_is_lost_at_exit_is_reported(redis_server):
    redis_server.stop()
    program = """
import logging
logging.disable()
bus.events_dropped.connect(lambda sender, count, reason: print(reason), weak=False)
with bus.register_event_listeners([Quota("acme", tokens=400, store=store, on_store_error="allow")]):
    call()
"""
    assert run_program(OPEN + program, str(redis_server.port)) == "the process ended while its quota store was down"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"period": "year"}, "period must be 'minute', 'hour', 'day', 'week', 'month' or None, not 'year'"),
        ({"period": ["day"]}, "period must be"),
        *[
            ({"timezone": zone}, "must be an IANA name")
            for zone in ("New York", "", "America", "../x", "+02:00", "a\0")
        ],
        ({"timezone": -5}, "timezone is an IANA name"),
        *[({"warn_at": share}, "above 0 and at most 1") for share in (80, 0, -0.1, float("nan"), [0.5, 2])],
        *[({"warn_at": share}, "warn_at is a share") for share in ("80%", True, [None])],
        ({"on_unknown": "warn"}, "on_unknown must be 'allow' or 'refuse'"),
        ({"tokens": -1}, "tokens must be 0 or more"),
        ({"cost": -1}, "cost must be a number of US dollars"),
        ({"cost": 10**8}, "at most 9,000,000 dollars"),
        ({"tokens": None}, "needs a limit: tokens, cost or llm_calls"),
        ({"key": 7}, "key is text"),
        ({"on_store_error": "ignore"}, "'allow' or 'refuse'"),
        ({"reserve": 100}, "reserve is True, False or a function"),
        ({"store": "redis://127.0.0.1"}, "from_url"),
        ({"store": object()}, "a path or a Redis client"),
        ({"store": "missing/q.db"}, "a folder that exists"),
        ({"store": "."}, "must be a file"),
    ],
)
def test_bad_arguments_are_named_and_change_nothing(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises((TypeError, ValueError), match=message):
        Quota(**{"key": "acme", "tokens": 1, **options})
    assert os.listdir() == []


def run_sql(path, script):
    with contextlib.closing(sqlite3.connect(path)) as file:
        file.executescript(script)


FIRST_FORMAT = (HERE / "format-1.sql").read_text()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("tenant,cost\nacme,5\n" * 20), "not a SQLite database"),
        (lambda path: path.write_text("x"), "no quota store"),
        (lambda path: run_sql(path, "CREATE TABLE users (name)"), "holds other data"),
        (lambda path: run_sql(path, FIRST_FORMAT + "PRAGMA user_version = 2"), "format 2, which is newer.*upgrade"),
    ],
)
def test_a_file_that_is_no_store_of_ours_is_left_alone(tmp_path, make, message):
    make(path := tmp_path / "q.db")
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        Quota("acme", tokens=1, store=path)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (before, ["q.db"])


def test_a_newer_redis_store_is_left_alone(redis_server):
    (client := redis_server.client()).set("eventbus:quota:format", 2)
    with pytest.raises(ValueError, match="format 2, which is newer"):
        Quota("acme", tokens=1, store=client)
    assert client.keys() == [b"eventbus:quota:format"]


def test_a_removed_file_starts_afresh(tmp_path):
    (folder := tmp_path / "state").mkdir()
    assert spend("acme", folder / "q.db").spent.llm_calls == 1
    shutil.rmtree(folder)
    folder.mkdir()
    assert spend("acme", folder / "q.db").spent.llm_calls == 1


def test_the_first_format_opens_whole(store):
    if isinstance(store, Path):
        run_sql(store, FIRST_FORMAT)
    else:
        for key, value in json.loads((HERE / "format-1.redis.json").read_text()).items():
            store.hset(key, mapping=value) if isinstance(value, dict) else store.set(key, value)
    with at("2031-05-04T10:00"):
        quota = Quota("acme é", tokens=1000, store=store)
        assert quota.spent == Spend(cost=COST, tokens=110, llm_calls=2)
        assert (quota.estimated.tokens, quota.reserved.tokens, quota.remaining.tokens) == (113, 113, 664)


def test_two_quotas_of_one_key_count_once_however_many_calls_end_between_them(store):
    everyone = threading.Barrier(50)
    between = bus.GenericEventListener(bus.EndSpanEvent, lambda event: everyone.wait(30))
    first, second = (Quota("acme", tokens=10**6, period=None, store=store) for _ in range(2))
    with register_event_listeners([first, between, second]), bus.ThreadPoolExecutor(50) as threads:
        list(threads.map(lambda _: call(), range(50)))
    assert (first.spent.llm_calls, first.spent.tokens) == (50, 50 * 110)


@pytest.mark.parametrize("order", [1, -1])
def test_a_quota_that_reserves_nothing_leaves_the_estimates_of_another_of_its_key(store, order):
    reserving = Quota("acme", tokens=200, period=None, store=store)
    counting = Quota("acme", llm_calls=10, period=None, store=store, reserve=False)
    with register_event_listeners([reserving, counting][::order]):
        in_flight = begin()
        with pytest.raises(QuotaExceeded, match="in flight"):
            begin()
        in_flight.end()
    assert (reserving.spent.llm_calls, reserving.estimated.tokens, reserving.reserved.tokens) == (1, ESTIMATE, 0)


def test_a_charge_counts_each_time_that_it_is_recorded(store):
    fee = bus.ChargeEvent(name="search", cost="0.005")
    quotas = [Quota("acme", cost=1, period=None, store=store) for _ in range(2)]
    with register_event_listeners(quotas):
        for _ in range(3):
            bus.record_event(fee)
    assert quotas[0].spent.cost == Decimal("0.015")


def test_a_charge_counts_under_each_of_the_quotas_that_requests_make(store):
    fee = bus.ChargeEvent(name="search", cost="0.005")
    for _ in range(3):
        with register_event_listeners([quota := Quota("acme", cost=1, period=None, store=store)]):
            bus.record_event(fee)
    quota(fee), quota(fee)  # as when a listener is called by hand
    assert quota.spent.cost == Decimal("0.025")


def test_two_quotas_count_once_though_a_listener_between_them_records_spend(store):
    fee = bus.ChargeEvent(name="search", cost=1)
    first, second = (Quota("acme", cost=9, period=None, store=store, prices=PRICES) for _ in range(2))
    between = bus.GenericEventListener(bus.EndSpanEvent, lambda event: bus.record_event(fee))
    with register_event_listeners([first, between, second]):
        call()
    assert first.spent == Spend(cost=1 + COST, tokens=110, llm_calls=1)
