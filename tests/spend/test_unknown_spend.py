"""on_unknown="refuse", for budgets and quotas alike."""

import functools
import pickle

import pytest

import eventbus as bus
from eventbus import register_event_listeners
from eventbus.listeners import BudgetExceeded, Price, Quota, QuotaExceeded
from tests.spend.calls import PRICES, PROMPT, USAGE, Rejected, begin, call
from tests.spend.quotas import admitted, at, spec, start


@pytest.fixture
def strict(limit):
    return functools.partial(limit, on_unknown="refuse")


def calls_of(guard):
    return guard.spent.llm_calls if isinstance(guard, Quota) else guard.spent.llm_calls.total


def unpriced():
    with bus.llm_span("home-made", PROMPT) as block:
        block.set_result(bus.LlmCompletion("", USAGE))


def report_late(block):
    with bus.model_span("chat", "m", already_spent=True, replaces=block.span.span_id) as late:
        late.set_result(USAGE)


def test_a_cost_limit_refuses_a_model_with_no_price(strict):
    with register_event_listeners([strict(cost=1)]):
        call()
        with pytest.raises(BudgetExceeded, match="its model has no price; name the model in prices=") as refusal:
            unpriced()
    copy = pickle.loads(pickle.dumps(refusal.value))
    assert (type(copy), copy.limit, copy.unknown, str(copy)) == (refusal.type, "cost", "price", str(refusal.value))


def test_a_token_limit_and_the_default_need_no_price(limit, strict):
    with register_event_listeners([tokens := strict(tokens=1000), limit(cost=1)]):
        unpriced(), unpriced()
    assert calls_of(tokens) == 2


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
