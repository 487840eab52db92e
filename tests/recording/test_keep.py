import gc
import tracemalloc
import uuid
from contextlib import suppress
from decimal import Decimal

import pytest

from eventbus import (
    CancellationToken,
    ChargeEvent,
    ExceptionRaisedEvent,
    FeedbackEvent,
    LlmCompletion,
    ProgressEvent,
    RunStopped,
    TokenUsage,
    bind,
    llm_span,
    record_event,
    register_event_listeners,
    span,
    tool_span,
)
from eventbus.listeners import Price
from eventbus.recording import Recorder, read_events, read_runs
from tests.recording.runs import SECRET, ask, failing_run, good_run, recording, stopped_run, traceparent_of

PRICES = {"gpt-4o": Price(2, 10)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def traces(path):
    return [run.trace_id for run in read_runs(path)]


def test_the_function_sees_each_run_once_as_a_reader_later_does(path):
    seen = []
    with recording(path, keep=lambda run: seen.append(run) or True, prices=PRICES):
        good_run()
        failing_run()
        stopped_run("tenant:acme")
        with span("continued", traceparent=traceparent_of("a" * 32)), suppress(KeyError), tool_span("handled"):
            record_event(ChargeEvent(name="search", cost="0.01"))
            ask("home-made")
            raise KeyError
    assert [(run.outcome, run.failed, run.stopped_by, run.cost, run.cost_is_partial, run.tags) for run in seen] == [
        ("ok", False, None, Decimal("0.003"), False, ()),
        ("error", True, None, Decimal("0.003"), False, ()),
        ("stopped", False, "budget:llm_calls", Decimal("0.003"), False, ("tenant:acme",)),
        ("ok", True, None, Decimal("0.01"), True, ()),
    ]
    assert [run.to_dict() for run in seen] == [run.to_dict() for run in read_runs(path, prices=PRICES)]


def test_wanted_runs_are_whole_and_the_others_leave_nothing(path, drops):
    heard = []
    with recording(path, keep=lambda run: run.failed or run.stopped_by), register_event_listeners([heard.append]):
        _, *wanted = good_run(), failing_run(), stopped_run()
    expected = [event.event_id for event in heard if event.span.trace_id in wanted]
    assert ([event.event_id for event in read_events(path)], drops) == (expected, [])


def test_only_on_error_keeps_a_run_that_reached_a_limit_but_not_one_that_was_cancelled(path):
    token = CancellationToken()
    with recording(path, only_on_error=True):
        stopped = stopped_run()
        with register_event_listeners([token]), suppress(RunStopped), span("cancelled"):
            token.cancel()
            ask()
    assert traces(path) == [stopped]


@pytest.mark.parametrize("options", [{"keep": lambda run: False}, {"only_on_error": True}], ids=" ".join)
def test_feedback_is_never_dropped(path, options):
    with recording(path, **options), span("run") as run:
        record_event(FeedbackEvent(name="inside", score=1))
    with recording(path, **options):
        record_event(FeedbackEvent(name="later", score=0, traceparent=run.span.traceparent))
    [read] = read_runs(path)
    assert (read.outcome, [event.name for event in read.feedback]) == ("unknown", ["inside", "later"])


def test_a_run_is_judged_when_the_work_that_outlives_it_ends(path):
    with recording(path, keep=lambda run: run.failed):
        with span("request"):
            background = span("background").start()
        background.end(ValueError())
    [run] = read_runs(path)
    assert (run.outcome, len(run.events)) == ("ok", 5)


def test_late_errors_open_runs_and_events_outside_any_run(path):
    with recording(path, keep=lambda run: run.failed or run.outcome == "never ended"):
        with span("over") as over:
            pass
        record_event(ExceptionRaisedEvent(exception=ValueError(), span=over.span))
        hanging = span("hanging").start()
        record_event(ProgressEvent(title="loose"))
    assert traces(path) == [over.span.trace_id, hanging.span.trace_id, None]


def test_a_recorder_inside_the_outermost_span_still_writes(path):
    with span("request"), recording(path, keep=lambda run: run.failed):
        good_run()
        failing_run()
        assert len(list(read_events(path))) == 21


def test_a_failing_function_keeps_the_run_and_is_logged_once_without_its_text(path, caplog):
    with recording(path, keep=lambda run: {}[SECRET]):
        made = [good_run(), good_run()]
    assert (traces(path), caplog.text.count("keep function failed")) == (made, 1)
    assert SECRET not in caplog.text


def test_memory_is_bounded_within_one_endless_run(path):
    with recording(path, keep=lambda run: False, buffer_bytes=5000, prices=PRICES), span("endless"):
        good_run()
        tracemalloc.start()
        for _ in range(300):
            with register_event_listeners([id]):  # a block remembers its conversations until it closes
                good_run()
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert held < 200_000


async def is_wanted(run):
    return True


@pytest.mark.parametrize("keep", [True, is_wanted])
def test_keep_must_be_a_plain_function(path, keep):
    with pytest.raises(TypeError, match="keep is a plain function"):
        Recorder(path, keep=keep)


def test_chunks_do_not_crowd_the_calls_out_of_a_long_run(path):
    heard = []
    keeping = recording(path, keep=lambda run: True, buffer_bytes=20_000, chunks="all")
    with keeping as recorder, register_event_listeners([heard.append]), span("run"):
        for _ in range(5):
            with llm_span("gpt-4o", "hi") as call:
                for _ in range(100):
                    call.add_chunk("word")
                call.set_result(LlmCompletion("words", TokenUsage(1000, 100)))
    [run] = read_runs(path, prices=PRICES)
    assert (run.cost, run.cost_is_partial, len(run.spans)) == (Decimal("0.015"), False, 6)
    written = [event.event_id for event in read_events(path)]
    assert written == [event.event_id for event in heard if event.event_id in written]
    assert 12 < len(written) == len(heard) - recorder.dropped < 100


@pytest.mark.parametrize("room", range(3000, 4500, 300))
def test_a_run_that_lost_calls_to_a_full_buffer_says_so_wherever_it_was_cut(path, room):
    with recording(path, keep=lambda run: True, buffer_bytes=room) as recorder, span("run"):
        for _ in range(10):
            ask()
    [run] = read_runs(path, prices=PRICES)
    assert (run.outcome, run.cost_is_partial, len(run.events) + recorder.dropped) == ("ok", True, 32)


def test_a_failed_run_that_is_still_open_outlasts_those_that_have_ended(path, drops):
    with recording(path, only_on_error=True, max_traces=3), span("long") as long:
        with suppress(KeyError), tool_span("fails"):
            raise KeyError
        for _ in range(10):
            span("other", traceparent=traceparent_of(uuid.uuid4().hex)).start().end(KeyError())
        ask()
    [run] = (run for run in read_runs(path) if run.trace_id == long.span.trace_id)
    assert (run.outcome, run.input_tokens, drops) == ("ok", 1000, [])


def test_an_open_run_outlasts_late_events_of_those_that_have_ended(path, drops):
    with recording(path, keep=lambda run: run.name == "long", max_traces=3), span("long"):
        for _ in range(10):
            (other := span("other", traceparent=traceparent_of(uuid.uuid4().hex)).start()).end()
            other.record(ProgressEvent, title="late")
        ask()
    assert ([(run.name, run.outcome) for run in read_runs(path)], drops) == ([("long", "ok")], [])


def test_work_that_outlives_a_discarded_run_is_marked_as_a_part(path):
    def fail():
        with suppress(KeyError), tool_span("late"):
            ask()
            raise KeyError

    seen = []
    with recording(path, keep=lambda run: seen.append(run) or run.failed, prices=PRICES):
        with span("request"):
            ask()
            later = bind(fail)
        later()
    [run] = read_runs(path, prices=PRICES)
    assert [each.cost_is_partial for each in (*seen, run)] == [False, True, True]
    assert (run.name, run.cost) == ("request", Decimal("0.003"))


def test_a_run_that_was_let_go_between_two_spans_is_marked_as_a_part(path):
    with span("unheard"), recording(path, only_on_error=True, max_traces=1):
        ask()
        span("other", traceparent=traceparent_of("b" * 32)).start()
        with suppress(KeyError), tool_span("fails"):
            raise KeyError
    assert [run.cost_is_partial for run in read_runs(path, prices=PRICES)] == [True]
