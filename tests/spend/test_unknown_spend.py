"""Calls whose spend is unknown, for budgets and quotas alike."""

import functools
import pickle
import uuid
from decimal import Decimal

import pytest

import eventbus as bus
from eventbus import register_event_listeners
from eventbus.listeners import BudgetExceeded, CostListener, Price, Quota, QuotaExceeded, RunStats
from tests.spend import paid_runs
from tests.spend.calls import PRICES, PROMPT, USAGE, Rejected, begin, call
from tests.spend.quotas import admitted, at, spec, start


@pytest.fixture
def strict(limit):
    return functools.partial(limit, on_unknown="refuse")


def calls_of(guard):
    return guard.spent.llm_calls if isinstance(guard, Quota) else guard.spent.llm_calls.total


def unpriced(model="home-made"):
    with bus.llm_span(model, PROMPT) as block:
        block.set_result(bus.LlmCompletion("", USAGE))


def report_late(block):
    with bus.model_span("chat", "m", already_spent=True, replaces=block.span.span_id) as late:
        late.set_result(USAGE)


def test_a_cost_limit_refuses_a_model_with_no_price(strict):
    with register_event_listeners([strict(cost=1)]):
        call()
        with pytest.raises(BudgetExceeded, match="its model has no price; give the limit prices=") as refusal:
            unpriced()
    copy = pickle.loads(pickle.dumps(refusal.value))
    assert (type(copy), copy.limit, copy.unknown, str(copy)) == (refusal.type, "cost", "price", str(refusal.value))


def test_a_token_limit_needs_no_price_and_a_cost_limit_can_be_told_to_do_without(limit, strict, caplog):
    model = str(uuid.uuid4())
    with register_event_listeners([tokens := strict(tokens=1000), limit(cost=1, on_unknown="allow")]):
        unpriced(model), unpriced(model)
    assert calls_of(tokens) == 2
    assert caplog.text.count(f"cannot count calls to '{model}'") == 1


def test_by_default_a_model_with_no_price_gets_one_call_and_other_models_go_on(limit):
    with register_event_listeners([guard := limit(cost=1)]):
        unpriced()
        with pytest.raises(BudgetExceeded) as refusal:
            unpriced()
        call()
    assert "prices={'home-made': Price(input=..., output=...)}, or on_unknown=\"allow\"" in str(refusal.value)
    assert (refusal.value.unknown, refusal.value.temporary, calls_of(guard)) == ("price", False, 2)


@pytest.mark.parametrize(("model", "name"), [("unknown", "batch"), ("gpt-4o", "gpt-4o")])
def test_an_operation_with_no_usage_is_refused_until_it_has_a_fee(limit, model, name):
    def submit():
        bus.model_span("batch", model).start().end()

    with register_event_listeners([limit(cost=1)]), pytest.raises(BudgetExceeded) as refusal:
        submit(), submit()
    assert f"prices={{'{name}': Price(per_call=...)}}" in str(refusal.value)
    with register_event_listeners([guard := limit(cost=1, prices={name: Price(per_call="0.5")})]):
        submit(), submit()
        with pytest.raises(BudgetExceeded, match=r"is reached: \$1.00 spent"):
            submit()
    assert guard.spent.cost == 1


def test_the_operation_other_and_a_deployment_whose_first_call_times_out_are_never_refused(limit):
    deployment = str(uuid.uuid4())
    with register_event_listeners([guard := limit(cost=1)]):
        for _ in range(2):
            bus.model_span("other", "unknown").start().end()
        bus.llm_span(deployment, PROMPT).start().end(TimeoutError())
        for usage in (None, USAGE, USAGE):
            with bus.llm_span(deployment, PROMPT) as block:
                block.set_result(bus.LlmCompletion("Yes.", usage, model_id="m"))
    assert (calls_of(guard), guard.estimated.cost > 0) == (4, True)


@pytest.mark.parametrize("run", paid_runs.LAYERED)
def test_a_fee_counts_once_however_many_layers_see_the_call(limit, run):
    prices, bills = {"wire": Price(per_call="0.25")}, []
    listeners = [limit(cost=1, prices=prices), RunStats(prices=prices), CostListener(bills.append, prices=prices)]
    with register_event_listeners(listeners, raise_errors=True):
        run()
        bus.llm_span("wire", PROMPT).start().end(Rejected())
    assert listeners[0].spent.cost == listeners[1].cost == sum(bill.cost for bill in bills) == Decimal("0.25")


@pytest.mark.parametrize("name", ["tokens", "cost"])
def test_calls_are_refused_after_one_that_is_neither_known_nor_estimated(strict, name):
    with register_event_listeners([strict(**{name: 1000}, reserve=False)]):
        call(usage=None)
        with pytest.raises(BudgetExceeded, match="an earlier call's spend is unknown") as refusal:
            call()
    assert (refusal.value.limit, refusal.value.unknown, refusal.value.temporary) == (name, "spend", False)


@pytest.mark.parametrize(
    "options",
    [
        {"tokens": 1000, "cost": 1, "reserve": True},
        {"llm_calls": 5, "reserve": False},
        {"cost": 1, "reserve": False, "prices": {"m": Price(0, 0)}},
    ],
    ids=["estimated", "only calls", "free"],
)
def test_a_call_without_usage_stops_nothing_if_the_limit_can_do_without(strict, options):
    with register_event_listeners([guard := strict(**options)]):
        call(usage=None), call()
    assert calls_of(guard) == 2


def test_a_call_that_the_provider_turned_down_is_known_to_be_free(strict):
    with register_event_listeners([guard := strict(tokens=1000, cost=1, reserve=False)]):
        begin().end(Rejected())
        call()
    assert calls_of(guard) == 2


def test_usage_that_comes_late_lifts_the_refusal(limit, strict):
    with register_event_listeners([strict(tokens=1000, cost=1, reserve=False), limit(tokens=1000, reserve=False)]):
        with bus.llm_span("m", PROMPT) as block:
            block.set_result(bus.LlmCompletion("", None, "in_progress"))
        report_late(block)
        call()


def test_late_spend_with_no_price_refuses_the_calls_after_it(strict):
    with register_event_listeners([strict(cost=1)]):
        with bus.model_span("chat", "home-made", already_spent=True) as late:
            late.set_result(USAGE)
        with pytest.raises(BudgetExceeded, match="is unknown"):
            call()


def test_unknown_spend_refuses_its_key_in_every_process_until_the_period_ends(store):
    program = """
with at("2031-03-01T10:00"):
    with bus.register_event_listeners([Quota("acme", tokens=1000, store=store, reserve=False, on_unknown="refuse")]):
        call(usage=None)
    Quota("acme", tokens=1, store=store).spent
"""
    start("import logging; logging.disable()" + program, spec(store)).communicate()
    quota = functools.partial(Quota, tokens=1000, store=store, prices=PRICES, on_unknown="refuse")
    with at("2031-03-01T11:00"):
        with register_event_listeners([quota("acme")]), pytest.raises(QuotaExceeded, match=r"is unknown.*it resets"):
            call()
        assert (admitted(quota("other")), admitted(quota("acme", on_unknown="allow"))) == (1, 1)
    with at("2031-03-02T00:00"):
        assert admitted(quota("acme")) == 1
