import asyncio
import io
import multiprocessing

import pytest

import eventbus as bus
from eventbus import LimitWarningEvent, register_event_listeners
from eventbus.listeners import Budget, Printer, Quota, QuotaExceeded
from eventbus.recording import Recorder
from tests.cli.commands import eventbus
from tests.spend.calls import PRICES, PROMPT, USAGE, call
from tests.spend.quotas import at, spec, spend, together
from tests.support import Heard, wait_until


def warnings_in(heard):
    return [(event.limit, event.share, event.spent, event.allowed) for event in heard.of(LimitWarningEvent)]


def test_each_share_warns_once_at_the_end_of_the_call_that_reaches_it(limit):
    counts = []
    with register_event_listeners([heard := Heard(), limit(tokens=1200, warn_at=[0.8, 0.5, 0.8])], raise_errors=True):
        for _ in range(10):
            call()
            counts.append(len(warnings_in(heard)))
    assert counts == [0] * 5 + [1] * 3 + [2] * 2
    assert warnings_in(heard) == [("tokens", 0.5, 660, 1200), ("tokens", 0.8, 990, 1200)]


def test_a_share_of_the_calls_is_exact(limit):
    with register_event_listeners([limit(llm_calls=100, warn_at=0.07), heard := Heard()]):
        for _ in range(9):
            call()
    assert warnings_in(heard) == [("llm_calls", 0.07, 7, 100)]
    assert isinstance(heard.events[13], LimitWarningEvent)  # after six whole calls, and the start of the seventh


def test_a_charge_that_passes_two_shares_gives_both(limit):
    with register_event_listeners([limit(cost=10, tokens=10**6, warn_at=(0.5, 1)), heard := Heard()]):
        bus.record_event(bus.ChargeEvent(name="search", cost="10.5"))
    assert warnings_in(heard) == [("cost", 0.5, 10.5, 10), ("cost", 1, 10.5, 10)]


def test_there_is_no_warning_unless_it_is_asked_for(limit):
    with register_event_listeners([limit(llm_calls=1), heard := Heard()]):
        call()
    assert len(heard.events) == 2


def test_an_awaited_admission_warns_in_its_span(limit):
    async def main():
        with register_event_listeners([limit(llm_calls=2, warn_at=0.5), heard]):
            async with bus.llm_span("m", PROMPT) as block:
                block.set_result(bus.LlmCompletion("", USAGE))

    heard = Heard()
    asyncio.run(main())
    assert warnings_in(heard) == [("llm_calls", 0.5, 1, 2)]


def test_a_budget_warns_of_its_time_and_its_tools():
    with register_event_listeners([Budget(seconds=1000, tool_calls=2, warn_at=[1e-9, 1]), heard := Heard()]):
        wait_until(lambda: bus.record_event(bus.Event()) or warnings_in(heard))
        for _ in range(2):
            with bus.tool_span("search"):
                pass
    assert [found[:2] for found in warnings_in(heard)] == [("seconds", 1e-9), ("tool_calls", 1e-9), ("tool_calls", 1)]


@pytest.mark.parametrize(("warn_at", "message"), [(80, "at most 1"), ("0.8", "is a share")])
def test_a_budget_names_a_bad_share(warn_at, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Budget(tokens=1, warn_at=warn_at)


def test_four_processes_give_exactly_one_warning(store):
    program = """
heard = []
print(flush=True), input()
with bus.register_event_listeners([bus.GenericEventListener(bus.LimitWarningEvent, heard.append)]):
    for _ in range(25):
        admitted(Quota("acme", tokens=8000, period=None, store=store, prices=False, warn_at=0.8))
print(*[event.key for event in heard])
"""
    assert sorted(together(program, spec(store), count=4)) == ["", "", "", "acme"]


def test_each_key_and_period_has_a_warning_of_its_own(store):
    with register_event_listeners([heard := Heard()]):
        for moment, key in [("01T10", "a"), ("01T11", "a"), ("01T11", "b"), ("02T10", "a")]:
            with at(f"2031-03-{moment}:00"):
                spend(key, store, tokens=1000, warn_at=0.1)
    assert [event.key for event in heard.of(LimitWarningEvent)] == ["a", "b", "a"]


def test_a_refusal_gives_the_warning_that_nobody_has_given(store):
    spend("acme", store, 2, period=None)
    with register_event_listeners([heard := Heard()]), pytest.raises(QuotaExceeded):
        spend("acme", store, period=None, llm_calls=2, warn_at=0.8)
    assert warnings_in(heard) == [("llm_calls", 0.8, 2, 2)]


def test_a_warning_that_falls_in_an_outage_comes_afterwards(failing):
    store, outage = failing
    quota = Quota("acme", tokens=1000, period=None, store=store, warn_at=0.1, on_store_error="allow")
    with register_event_listeners([quota, heard := Heard()]):
        with outage():
            call()
        assert (quota.spent.tokens, warnings_in(heard)) == (110, [])
        call()
    assert warnings_in(heard) == [("tokens", 0.1, 110, 1000)]


def test_a_warning_is_shown_without_its_key(tmp_path):
    quota = Quota("ada@example.com", tokens=200, store=tmp_path / "q.db", prices=PRICES, warn_at=0.5)
    printer, recorder = Printer(printed := io.StringIO()), Recorder(tmp_path / "run.jsonl")
    with recorder, register_event_listeners([quota, printer, recorder]), bus.span("request"):
        call()
    for text in (printed.getvalue(), eventbus("show", tmp_path / "run.jsonl").out):
        assert "limit warning  limit=tokens · share=0.5 · spent=110 · allowed=200" in text and "ada@" not in text


def test_a_warning_is_an_event_of_its_opentelemetry_span():
    sdk = pytest.importorskip("opentelemetry.sdk.trace")
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

    from eventbus.integrations.otel import OpenTelemetryListener

    (provider := sdk.TracerProvider()).add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
    listeners = [Budget(tokens=200, warn_at=0.5), OpenTelemetryListener(provider)]
    with register_event_listeners(listeners), bus.span("request"):
        call()
    (event,) = [event for span in exporter.get_finished_spans() for event in span.events]
    assert (event.name, event.attributes["eventbus.spent"]) == ("LimitWarningEvent", 110)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_workers_calls_give_a_warning_at_home_and_learn_why_they_are_refused(limit):
    guard = limit(tokens=1000, warn_at=0.1, reserve=False, on_unknown="refuse")
    pool = bus.ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    with pool, register_event_listeners([guard, heard := Heard()]):
        errors = [pool.submit(call, usage).exception() for usage in (USAGE, None, USAGE)]
    assert (warnings_in(heard), errors[:2], errors[2].unknown) == ([("tokens", 0.1, 110, 1000)], [None, None], "spend")
