"""One bill for each paid call, and a recording that gives the live figure."""

import asyncio
import contextlib
import json
from decimal import Decimal

import attrs
import pytest

import eventbus
from eventbus import MASKED, ChargeEvent, LlmCompletion, TokenUsage, llm_span, model_span, register_event_listeners
from eventbus.listeners import Budget, BudgetExceeded, CostListener, Price, RunStats
from eventbus.recording import Recorder, read_events, read_runs, replay
from tests.cli import commands
from tests.spend import paid_runs

PRICES = {"wire": Price(2, 8, cached=1), "gpt-4o": Price("0.5", 6)}


def billed(work, prices=PRICES):
    bills, stats = [], RunStats(prices=prices)
    with register_event_listeners([CostListener(bills.append, prices=prices), stats], raise_errors=True):
        work()
    assert sum(bill.cost or 0 for bill in bills) == (stats.cost or 0)
    assert len({bill.id for bill in bills}) == len(bills)
    return bills


def ask(model="wire", usage=paid_runs.USAGE, **fields):
    with llm_span(model, "hush") as call:
        call.set_result(LlmCompletion("hush", usage, **fields))
    return call.span


@pytest.mark.parametrize("work", paid_runs.LAYERED)
def test_a_request_that_several_layers_see_is_billed_once(work):
    bills = billed(work)
    assert [bill.cost for bill in bills if bill.cost is not None] == [Decimal("0.00024")]
    assert sum((bill.usage for bill in bills if bill.usage), TokenUsage()) == paid_runs.USAGE
    assert [bill.completes for bill in bills[1:]] == [bill.id for bill in bills[:-1]]


def test_a_bill_says_what_was_paid_for_and_holds_no_content():
    def work():
        with eventbus.span("request", tags=["tenant:acme"], metadata={"user": "hush"}):
            ask(paid_runs.WIRE)
            ask("unlisted")
            ask(usage=TokenUsage(100, 10, details={"web_searches": 1}))
            eventbus.record_event(ChargeEvent(name="search", cost="0.005"))

    bills = billed(work)
    assert [(bill.operation, bill.model, bill.provider, bill.cost, bill.is_partial) for bill in bills] == [
        ("chat", "wire", "acme", Decimal("0.00024"), False),
        ("chat", "unlisted", None, None, True),
        ("chat", "wire", None, Decimal("0.00028"), True),
        ("charge", "search", None, Decimal("0.005"), False),
    ]
    assert {bill.span.tags for bill in bills} == {("tenant:acme",)}
    assert "hush" not in repr(bills)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        bills[0].cost = 0


@pytest.mark.parametrize(("whole", "rest"), [("0.75", "0.5"), ("0.1", "-0.15"), (None, "-0.25")])
def test_late_spend_is_net_of_the_first_bill(whole, rest):
    def work():
        first = ask("unlisted", TokenUsage(100), finish_reason="in_progress", reported_cost="0.25")
        with model_span("chat", "unlisted", already_spent=True, replaces=first.span_id) as late:
            late.set_result(token_usage=TokenUsage(100, 10), reported_cost=whole)

    first, late = billed(work)
    assert (late.completes, late.cost, late.usage) == (first.id, Decimal(rest), TokenUsage(0, 10))
    assert late.is_partial is (whole is None)


def test_refused_and_rejected_calls_are_not_paid_but_one_that_timed_out_may_be():
    class RateLimitError(Exception):
        status_code = 429

    def work():
        with register_event_listeners([Budget(llm_calls=0)]), contextlib.suppress(BudgetExceeded):
            ask()
        for model, error in (("rejected", RateLimitError()), ("slow", TimeoutError())):
            llm_span(model, "hi").start().end(error)

    assert [(bill.model, bill.cost, bill.is_partial) for bill in billed(work)] == [("slow", None, True)]


def test_a_listener_in_two_blocks_bills_once():
    listener = CostListener((bills := []).append, prices=PRICES)
    with register_event_listeners([listener]), register_event_listeners([listener]):
        paid_runs.with_a_block_in_between()
    assert [bill.cost for bill in bills] == [Decimal("0.00024")]


def test_a_workers_calls_are_billed_at_home():
    def work():
        with eventbus.ProcessPoolExecutor(1) as pool:
            for job in paid_runs.LAYERED:
                pool.submit(job).result()

    assert sum(bill.cost or 0 for bill in billed(work)) == 4 * Decimal("0.00024")


def test_an_async_function_is_awaited():
    async def insert(bill):
        await asyncio.sleep(0)
        rows.append(bill.cost)

    async def main():
        async with register_event_listeners([CostListener(insert, prices=PRICES)]):
            ask()

    rows = []
    asyncio.run(main())
    assert rows == [Decimal("0.00024")]


def test_a_slow_async_function_gets_every_bill_before_the_block_ends(saved_slowly):
    async def main():
        async with register_event_listeners([saved_slowly], drain_timeout=0.5):
            for _ in range(50):
                ask()

    asyncio.run(main())
    assert len(saved_slowly.bills) == 50


@pytest.mark.parametrize("stays_up", [True, False])
def test_bills_go_on_after_a_block_that_is_cancelled_and_any_loss_is_reported(saved_slowly, stays_up, drops):
    async def main():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0), register_event_listeners([saved_slowly]):
                for _ in range(5):
                    ask()
        while stays_up and len(saved_slowly.bills) < 5:
            await asyncio.sleep(0.01)

    asyncio.run(asyncio.wait_for(main(), 30))
    lost = [count for count, _ in drops]
    assert (len(saved_slowly.bills) + sum(lost), bool(lost)) == (5, not stays_up)


@pytest.fixture
def saved_slowly():
    async def save(bill):
        await asyncio.sleep(0.02)
        listener.bills.append(bill)

    listener = CostListener(save, prices=PRICES)
    listener.bills = []
    return listener


def test_it_takes_a_function():
    with pytest.raises(TypeError, match="a function of one CallCost, not list"):
        CostListener([])


@pytest.fixture
def recording(tmp_path):
    """A call whose list price is nine times that of the table, and one that is partly priced."""
    with Recorder(path := tmp_path / "run.jsonl", prices=PRICES) as recorder, register_event_listeners([recorder]):
        live = billed(lambda: [ask("gpt-4o", TokenUsage(100, 10)), ask(usage=TokenUsage(1, 1, details={"x": 1}))])
    assert [(bill.cost, bill.is_partial) for bill in live] == [(Decimal("0.00011"), False), (Decimal("0.00001"), True)]
    return path, live


def costs(path, **options):
    return [(run.cost, run.cost_is_partial) for run in read_runs(path, **options)]


def test_readers_give_the_live_figure(recording):
    path, live = recording
    assert costs(path) == [(bill.cost, bill.is_partial) for bill in live]
    assert [(bill.id, bill.cost) for bill in billed(lambda: replay(path), None)] == [(b.id, b.cost) for b in live]
    assert "$0.00012" in commands.eventbus("stats", path).out
    assert "$0.00011" in commands.eventbus("show", path).out
    assert {json.loads(line)["format_version"] for line in path.read_text().splitlines()} == {1}


def test_a_readers_own_table_wins_for_the_models_in_it(recording):
    path, _ = recording
    assert costs(path, prices={"gpt-4o": Price(1, 0)}) == [(Decimal("0.0001"), False), (Decimal("0.00001"), True)]
    assert costs(path, prices=False) == [(None, True)] * 2


def test_a_masked_copy_keeps_the_figure(recording, tmp_path):
    path, _ = recording
    assert commands.eventbus("extract", path, "--masking=masked", "-o", tmp_path / "copy.jsonl").code == 0
    with Recorder(tmp_path / "again.jsonl") as recorder, register_event_listeners([recorder]):
        replay(path)
    assert costs(tmp_path / "copy.jsonl") == costs(tmp_path / "again.jsonl") == costs(path)


@pytest.mark.parametrize("damage", ['"-1"', '"1e999999999"', "null", '"** MASKED **"'])
def test_an_unreadable_figure_is_a_gap_and_not_the_list_price(recording, damage):
    path, _ = recording
    path.write_text(path.read_text().replace('"0.00011"', damage))
    assert costs(path)[0] == (None, True)


def test_no_figure_is_written_without_prices_or_against_the_policy(tmp_path):
    path, hiding = tmp_path / "run.jsonl", MASKED.derive(hide=["recorded_cost"])
    with (
        Recorder(path) as plain,
        Recorder(path, hiding, prices=PRICES) as hider,
        register_event_listeners([plain, hider]),
    ):
        ask()
    assert "0.00024" not in path.read_text()


@pytest.mark.parametrize(("chunks", "written"), [("all", 2), ("first", 1)])
def test_a_recorder_can_leave_out_later_chunks(chunks, written, tmp_path):
    with Recorder(tmp_path / "run.jsonl", chunks=chunks) as recorder, register_event_listeners([recorder]):
        paid_runs.joined()
    _, *middle, end = read_events(tmp_path / "run.jsonl")
    assert (len(middle), end.chunk_count) == (written, 2)
    with pytest.raises(ValueError, match='chunks is "all" or "first"'):
        Recorder(tmp_path / "run.jsonl", chunks="none")
