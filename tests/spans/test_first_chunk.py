"""A chunk costs only those who want it."""

import multiprocessing
import time

import pytest

import eventbus as bus
from eventbus import ConversationMessageStreamChunkEvent as Chunk
from eventbus import Fanout, llm_span, register_event_listeners
from eventbus.listeners import Budget, BudgetExceeded, RunStats
from eventbus.testing import fixed_clock_and_ids
from tests.support import Heard


class First(Heard):
    first_chunk_only = True


def chunks(heard):
    return "".join(event.chunk for event in heard.of(Chunk))


def stream(text="abcde"):
    with llm_span("m", "hi") as call:
        for letter in text:
            call.add_chunk(letter)


def events_built(listeners):
    """Each event reads the clock once, and this clock moves only when it is read."""
    with fixed_clock_and_ids(start_ns=0, tick_ns=1), register_event_listeners(listeners):
        stream("x" * 300)
        return bus.Event().timestamp


def test_a_listener_hears_each_spans_first_chunk_and_the_end_has_the_rest():
    with register_event_listeners([first := First()]):
        stream("abc")
        stream("xy")
        stream("")
    ends = first.of(bus.LlmGenerationResponseEvent)
    assert (chunks(first), [(str(end.completion), end.chunk_count) for end in ends]) == (
        "ax",
        [("abc", 3), ("xy", 2), ("", None)],
    )


def test_one_that_wants_all_hears_all_beside_it():
    with register_event_listeners([first := First(), everything := Heard()]):
        stream()
    assert (chunks(first), chunks(everything)) == ("a", "abcde")


def test_no_further_event_is_built_for_totals_and_limits():
    assert events_built([stats := RunStats(), Budget(tokens=9)]) < 20 < 300 < events_built([Heard()])
    assert stats.time_to_first_token_ns is not None


def test_a_subclass_with_its_own_call_hears_every_chunk_as_before():
    class Counting(RunStats):
        heard = 0

        def __call__(self, event):
            self.heard += isinstance(event, Chunk)
            super().__call__(event)

    with register_event_listeners([counting := Counting()]):
        stream()
    assert counting.heard == 5


@pytest.mark.parametrize("how", ["fanout", "signal"])
@pytest.mark.parametrize("layers", [1, 2])
def test_a_listener_that_joins_in_mid_stream_hears_the_rest_once(how, layers):
    late, group = Heard(), Fanout([First()])
    with register_event_listeners([group]), llm_span("m", "hi") as outer:
        calls = [llm_span("m", "hi").as_request().start(), outer][2 - layers :]
        for letter in "abcde":
            if letter == "d":
                group.add(late) if how == "fanout" else bus.signal_for(Chunk).connect(late)
            for call in calls:
                call.add_chunk(letter)
        bus.signal_for(Chunk).disconnect(late)
        calls[0].end()
    assert chunks(late) == "de"


def test_a_token_and_a_time_limit_stop_a_stream_at_a_later_chunk():
    token = bus.CancellationToken()
    for guard, trip, refusal in (
        (token, token.cancel, bus.RunCancelled),
        (Budget(seconds=3600), lambda: patch.setattr(time, "monotonic", lambda: 1e12), BudgetExceeded),
    ):
        with pytest.MonkeyPatch.context() as patch, register_event_listeners([first := First(), guard]):
            with pytest.raises(refusal), llm_span("m", "hi") as call:
                for letter in "abcde":
                    call.add_chunk(letter)
                    trip() if letter == "c" else None
            assert str(first.of(bus.LlmGenerationResponseEvent)[0].completion) == "abcd"


def test_chunks_that_are_recorded_by_hand_reach_every_listener():
    with register_event_listeners([first := First()]):
        for letter in "ab":
            bus.record_event(Chunk(chunk=letter))
    assert chunks(first) == "ab"


def test_a_chunk_that_is_no_text_is_refused_though_nobody_wants_it():
    with register_event_listeners([First()]), llm_span("m", "hi") as call:
        for letter in "abc":
            call.add_chunk(letter)
        with pytest.raises(TypeError, match="chunk"):
            call.add_chunk(None)


def built_in_a_job():
    with fixed_clock_and_ids(start_ns=0, tick_ns=1):
        stream("x" * 300)
        return bus.Event().timestamp


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_worker_builds_and_sends_only_the_chunks_that_home_wants():
    with bus.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        with register_event_listeners([first := First()]):
            assert pool.submit(built_in_a_job).result() < 20
        with register_event_listeners([first, everything := Heard()]):
            assert pool.submit(built_in_a_job).result() > 300
    assert (chunks(first), chunks(everything)) == ("xx", "x" * 300)
    assert [end.chunk_count for end in first.of(bus.LlmGenerationResponseEvent)] == [300, 300]
