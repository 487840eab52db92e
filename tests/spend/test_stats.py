import contextlib
import json
from decimal import Decimal

import pytest

from eventbus import (
    MASKED,
    UNMASKED,
    CancellationToken,
    ConversationMessageAddedEvent,
    ConversationMessageStreamChunkEvent,
    LlmCompletion,
    LlmGenerationRequestEvent,
    LlmGenerationResponseEvent,
    RetryEvent,
    RunCancelled,
    RunInterrupted,
    Span,
    ThreadPoolExecutor,
    TokenUsage,
    ToolExecutionResultEvent,
    ToolExecutionStartEvent,
    ToolNotFoundEvent,
    agent_span,
    from_tracing_info,
    llm_span,
    record_event,
    tool_span,
)
from eventbus.listeners import CallCounts, Price, RunStats
from eventbus.testing import capture_events, fixed_clock_and_ids
from tests.listeners.runs import USAGE, bytes_kept, call_model, call_tool, hearing, one_turn, record_by_hand

PRICES = {"m": Price(1, 10), "small": Price("0.1", 1)}


@pytest.fixture
def stats():
    with hearing(stats := RunStats(prices=PRICES)):
        yield stats


def test_totals_are_whole_only_while_every_paid_call_has_ended_with_its_bill(stats):
    call_model()
    with tool_span("open"), llm_span("m", "hi") as call:
        assert not stats.is_whole
        call.set_result(LlmCompletion("", USAGE))
    assert (stats.is_whole, stats.to_dict()["is_whole"]) == (True, True)
    call_model("small", None)
    call_model("home-made")
    assert [totals.is_whole for totals in (stats, *stats.by_model.values())] == [False, True, False, False]


def test_a_conversations_history_counts_each_time_that_it_is_sent(stats):
    history, sent = [], 0
    for turn in range(6):
        history.append({"role": "user", "content": "é" * turn})
        if turn == 3:
            history[0] = {"role": "user", "content": "rewritten"}
        sent += sum(len(message["content"].encode()) for message in history)
        with llm_span("m", history) as call:
            call.set_result(answer := f"Answer {turn}")
        history.append({"role": "assistant", "content": answer})
    assert (stats.messages_sent, stats.bytes_sent) == (36, sent)


def test_nested_agents_over_eight_threads_give_exact_totals(stats, eager_threads):
    def delegate(_):
        for _ in range(50):
            with tool_span("delegate"), agent_span("worker"):
                call_model("small")
                with agent_span("checker"):
                    call_model("small", TokenUsage(7, 3, cached_tokens=2))
        now = stats.to_dict()
        assert sum(row["llm_calls"]["total"] for row in now["by_agent"].values()) == now["llm_calls"]["total"]

    with agent_span("boss"), ThreadPoolExecutor(8) as pool:
        call_model()
        list(pool.map(delegate, range(8)))

    assert stats.usage == TokenUsage(100 + 400 * 107, 10 + 400 * 13, cached_tokens=800)
    assert stats.cost == Decimal("0.0002") + 400 * Decimal("0.0000237")
    assert (stats.agent_calls.succeeded, stats.llm_calls.succeeded, stats.tool_calls.succeeded) == (801, 801, 400)
    tokens = {name: row.usage.total_tokens for name, row in stats.by_agent.items()}
    assert tokens == {"boss": 110, "worker": 44_000, "checker": 4_000}
    assert {name: row.llm_calls.total for name, row in stats.by_model.items()} == {"m": 1, "small": 800}
    assert stats.by_tool["delegate"].usage.total_tokens == 48_000
    assert stats.by_agent["boss"].tool_calls.total == 400
    assert (stats.calls_missing_usage, stats.calls_missing_price) == (0, 0)


def test_nothing_heard_is_unknown_and_not_zero(stats):
    assert (stats.usage, stats.cost, stats.duration_ns, stats.time_to_first_token_ns) == (
        TokenUsage(),
        None,
        None,
        None,
    )


def test_every_call_has_one_outcome(stats):
    for error in (ValueError(), TimeoutError(), RunCancelled(), RunInterrupted()):
        with contextlib.suppress(type(error)), tool_span("t"):
            raise error
    call_tool("t")
    with tool_span("t"):
        calls = stats.tool_calls
    each_once = dict.fromkeys(["succeeded", "failed", "timed_out", "cancelled", "interrupted", "unfinished"], 1)
    assert calls == CallCounts(total=6, duration_ns=calls.duration_ns, **each_once)
    assert str(calls) == "6 (1 failed, 1 timed out, 1 cancelled, 1 interrupted, 1 unfinished)"


def test_a_refused_call_is_no_call_and_sent_nothing(stats):
    token = CancellationToken()
    token.cancel()
    with pytest.raises(RunCancelled), hearing(token):
        call_model()
    for totals in (stats, stats.by_model["m"]):
        assert totals.llm_calls == CallCounts(refused=1)
        assert (totals.calls_missing_usage, totals.calls_missing_price) == (0, 0)
        assert (totals.bytes_sent, totals.messages_sent) == (0, 0)


def test_gaps_are_admitted(stats):
    call_model()
    call_model(usage=None)
    call_model(usage=TokenUsage(input_tokens=5))
    call_model("nobody-knows-me")
    assert stats.usage == TokenUsage(205, 20)
    assert (stats.cost, stats.calls_missing_usage, stats.calls_missing_price) == (Decimal("0.0002"), 2, 3)
    assert "(2 calls without usage)" in str(stats)
    assert "$0.0002 (3 calls without a price)" in str(stats)


@pytest.mark.parametrize("around", [contextlib.nullcontext, lambda: tool_span("outer")])
def test_events_recorded_by_hand_count(stats, around):
    with around():
        record_by_hand()
    assert (stats.usage, stats.cost) == (USAGE, Decimal("0.0002"))
    assert stats.llm_calls == stats.by_tool["clock"].tool_calls == CallCounts(total=1, succeeded=1)


def test_a_lone_start_or_end_is_a_call_even_while_a_span_is_open(stats):
    record_event(ToolExecutionStartEvent(tool="clock", tool_request={}))
    with llm_span("m", "hi"):
        record_event(LlmGenerationResponseEvent(llm="m", completion="hello"))
        assert stats.llm_calls == CallCounts(total=2, succeeded=1, unfinished=1)
    assert stats.tool_calls == CallCounts(total=1, unfinished=1)


def test_messages_bytes_retries_and_unknown_tools(stats):
    with agent_span("a"):
        record_event(ConversationMessageAddedEvent(message="hi"))
        record_event(ToolNotFoundEvent(tool_request="nope"))
        with llm_span("m", [{"role": "system", "content": "é"}, {"role": "user", "content": "日本"}]) as call:
            record_event(RetryEvent(attempt=1))
            call.set_result("ok\ud800")
    for totals in (stats, stats.by_agent["a"]):
        assert (totals.messages_added, totals.messages_sent, totals.bytes_sent, totals.bytes_received) == (1, 2, 8, 5)
        assert (totals.retries, totals.tools_not_found) == (1, 1)
    assert stats.by_model["m"].retries == 1


def test_times_come_from_the_events(stats):
    for span, began, first_chunk in ((Span("m"), 1000, 1010), (None, 2000, 2030)):
        common = {"llm": "m", "span": span, "owns_span": span is not None}
        record_event(LlmGenerationRequestEvent(prompt="hi", timestamp=began, **common))
        for timestamp in (first_chunk, first_chunk + 5):
            record_event(ConversationMessageStreamChunkEvent(chunk="x", span=span, timestamp=timestamp))
        record_event(LlmGenerationResponseEvent(completion="x", timestamp=began + 50, duration_ns=50, **common))
    assert (stats.time_to_first_token_ns, stats.duration_ns, stats.llm_calls.duration_ns) == (20, 1050, 100)


@pytest.mark.parametrize("masking", [MASKED, UNMASKED])
def test_replayed_events_give_the_same_totals_except_what_was_masked(masking):
    live, replayed = RunStats(prices=PRICES), RunStats(prices=PRICES)
    with fixed_clock_and_ids(), capture_events() as events, hearing(live):
        one_turn(0)
        call_model()
        with contextlib.suppress(TimeoutError), tool_span("slow"):
            raise TimeoutError
    for event in events:
        replayed(from_tracing_info(json.loads(json.dumps(event.to_tracing_info(masking=masking)))))
    expected = json.loads(json.dumps(live.to_dict()))
    assert expected["cost"] == "0.0002" and expected["tool_calls"]["timed_out"] == 1
    if masking is MASKED:
        for row in (expected, expected["by_model"]["m"], expected["by_agent"]["agent"]):
            row.update(messages_sent=None, bytes_sent=None, bytes_received=None)
    assert replayed.to_dict() == expected


def test_rows_are_copies(stats):
    call_model()
    row = stats.by_model["m"]
    call_model()
    assert (row.llm_calls.total, stats.by_model["m"].llm_calls.total) == (1, 2)


def test_names_past_the_limit_share_a_row(stats):
    for number in [*range(1005), 0]:
        record_event(ToolExecutionResultEvent(tool=f"tool {number}", tool_result=None))
    rows = stats.by_tool
    assert (len(rows), rows["(other)"].tool_calls.total, rows["tool 0"].tool_calls.total) == (1001, 5, 2)


def test_memory_is_flat():
    def work(number):
        one_turn(number)
        if number % 100 == 99:  # reading the rows files the few events that wait for that
            assert stats.by_model

    assert bytes_kept(stats := RunStats(prices=PRICES), work) < 10_000


def test_memory_is_flat_when_spans_never_end():
    assert bytes_kept(RunStats(), lambda _: tool_span("t").start(), warm_up=12_000, times=4000) < 100_000


def test_the_summary(stats):
    completion = LlmCompletion("hello", TokenUsage(12_000, 300, cached_tokens=1000))
    record_event(LlmGenerationResponseEvent(llm="m", completion=completion, duration_ns=1_500_000_000))
    assert str(stats).splitlines() == [
        "duration     1.5 s",
        "LLM calls    1",
        "tool calls   0",
        "tokens       12,300 = 12,000 in (1,000 cached), 300 out",
        "cost         $0.015",
        "bytes        0 sent, 5 received",
    ]
