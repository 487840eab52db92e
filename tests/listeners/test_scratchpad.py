import asyncio
import contextvars

import pytest

from eventbus import (
    ConversationExecutionFinishedEvent,
    ConversationExecutionStartedEvent,
    ThreadPoolExecutor,
    conversation_span,
    record_event,
    register_event_listeners,
    span,
    tool_span,
)
from eventbus.listeners import Scratchpad
from tests.listeners.runs import KEY, bytes_kept, call_model, call_tool, hearing, record_by_hand


def scratchpad(*arguments, **options):
    return Scratchpad(*arguments, prices=False, **options)


def test_concurrent_runs_are_kept_apart(eager_threads):
    def converse(number):
        with conversation_span(f"c{number}") as conversation:
            for _ in range(number):
                call_model(f"model-{number}-")
        return conversation.span.trace_id

    reports = []
    with hearing(pad := scratchpad(reports.append)), ThreadPoolExecutor(8) as pool:
        trace_ids = list(pool.map(converse, range(24)))
    assert len(reports) == 24
    for report in reports:
        number = int(report.conversation_id[1:])
        assert (report.stats.llm_calls.total, report.trace_id) == (number, trace_ids[number])
        assert report.transcript.count("model-") == report.transcript.count(f"model-{number}-") == 2 * number
        assert pad.end_run(report.conversation_id) is None


@pytest.mark.parametrize("verbose", [False, True])
def test_without_a_callback_the_report_waits_to_be_collected_once(verbose):
    with hearing(pad := scratchpad(verbose=verbose)), conversation_span("c"):
        call_model(prompt=f"private {KEY}")
    report = pad.end_run("c")
    assert report.transcript.startswith("▸ conversation c\n  ▸ llm m\n")
    assert report.transcript.endswith(f"\n\n{report.stats}\n")
    assert ("private" in report.transcript) == verbose
    assert KEY not in report.transcript and "private" not in repr(report)
    assert pad.end_run("c") is None


def test_explicit_runs_take_the_events_of_their_own_context():
    async def converse(name, turns):
        pad.start_run(name)
        for _ in range(turns):
            await asyncio.sleep(0)
            record_by_hand()
        with span("work"), ThreadPoolExecutor(1) as pool:
            pool.submit(call_model).result()
        return pad.end_run(name)

    async def main():
        both = asyncio.gather(converse("a", 2), converse("b", 5))
        await asyncio.sleep(0)
        call_model()
        return await both

    with hearing(pad := scratchpad()):
        assert [report.stats.llm_calls.total for report in asyncio.run(main())] == [3, 6]


def test_an_explicit_run_outlasts_its_conversation_spans():
    reports = []
    with hearing(pad := scratchpad(reports.append)):
        contextvars.copy_context().run(pad.start_run, "c")
        for _ in range(2):
            with conversation_span("c"):
                call_model()
    assert (reports, pad.end_run("c").stats.llm_calls.total) == ([], 2)


def test_a_span_that_ends_during_another_run_stays_out_of_it():
    with hearing(pad := scratchpad()):
        stray = tool_span("stray").start()
        pad.start_run("c")
        stray.end()
    assert pad.end_run("c").stats.tool_calls.total == 0


def test_a_conversation_recorded_by_hand():
    with hearing(pad := scratchpad()):
        record_event(ConversationExecutionStartedEvent(conversation="c"))
        record_by_hand()
        record_event(ConversationExecutionFinishedEvent(conversation="c"))
        record_by_hand()
    report = pad.end_run("c")
    assert (report.trace_id, report.stats.usage.total_tokens) == (None, 110)
    assert "✓ tool clock\n✓ conversation c\n" in report.transcript


def test_a_nested_conversation_counts_in_the_outer_one_too():
    reports = []
    with hearing(scratchpad(reports.append)), conversation_span("outer"):
        with conversation_span("inner"):
            call_model()
        with conversation_span("outer"):
            call_model()
    assert [(each.conversation_id, each.stats.llm_calls.total) for each in reports] == [("inner", 1), ("outer", 2)]


def test_an_async_callback_is_awaited():
    saved = []

    async def save(report):
        saved.append(report.conversation_id)

    async def main():
        async with register_event_listeners([scratchpad(save)]), conversation_span("c"):
            pass

    asyncio.run(main())
    assert saved == ["c"]


def test_a_long_transcript_is_cut_and_its_totals_are_not():
    with hearing(pad := scratchpad(max_events=3)), conversation_span("c"):
        for _ in range(5):
            call_tool()
    report = pad.end_run("c")
    assert report.transcript.splitlines()[3] == "[TRUNCATED: 9 more events]"
    assert report.stats.tool_calls.total == 5


def converse(number):
    with conversation_span(f"c{number}"):
        call_tool()


def test_uncollected_reports_are_bounded_and_their_loss_is_reported(drops):
    with hearing(pad := scratchpad()):
        for number in range(1002):
            converse(number)
    assert [count for count, _ in drops] == [1, 1]
    assert (pad.end_run("c1"), pad.end_run("c2").conversation_id) == (None, "c2")


def test_ended_runs_are_freed():
    pad = scratchpad(lambda report: None)

    def work(number):
        pad.start_run("explicit")
        converse(number)
        pad.end_run("explicit")

    assert bytes_kept(pad, work, times=300) < 10_000
