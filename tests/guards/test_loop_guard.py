import contextlib
import pickle
import tracemalloc

import pytest

import eventbus as bus
from eventbus.listeners import LoopDetected, LoopGuard, ToolDenied, ToolPolicy
from tests.support import Heard


def call(name, args=None, result="same"):
    with bus.tool_span(name, args) as block:
        if isinstance(result, Exception):
            block.end(result)
        block.set_result(result)


def admitted(calls, guard=None):
    """How many of the calls ran before the first refusal."""
    count = 0
    with bus.register_event_listeners([guard or LoopGuard()]), bus.agent_span("a"), contextlib.suppress(LoopDetected):
        for each in calls:
            call(*each)
            count += 1
    return count


@pytest.mark.parametrize("repeats", [2, 3, 5])
@pytest.mark.parametrize("cycle", ["a", "ab", "abc", "abcd", "abac"])
def test_a_cycle_comes_round_so_many_times(cycle, repeats):
    assert admitted(["x", "y", *cycle * 9], LoopGuard(repeats)) == 2 + len(cycle) * repeats


def test_a_longer_cycle_and_a_way_out_of_a_short_one_pass():
    assert admitted("abcde" * 9) == 45
    assert admitted("aaabaaac") == 8


@pytest.mark.parametrize("result", [None, True, 7, [1, {"a": 2}], {"a": [1]}, OSError("down")], ids=repr)
def test_any_data_and_any_error_is_compared(result):
    calls = [("t", {"a": [1], "b": 2}, result), ("t", {"b": 2, "a": [1]}, result)] * 3
    assert admitted(calls) == 3


def test_a_result_that_changes_in_place_or_hides_its_state_is_no_loop():
    class Response:
        def __repr__(self):
            return "<Response [200]>"

    def polls(state):
        for percent in range(9):
            state["percent"] = percent
            yield "poll", {}, state

    assert admitted(polls({})) == 9
    assert admitted([("poll", {}, Response())] * 9) == admitted([("poll", {"job": object()})] * 9) == 9
    assert admitted([("poll", {}, OSError(str(attempt))) for attempt in range(9)]) == 9


def test_a_value_that_holds_itself_is_compared():
    (circle := []).extend([circle, circle])
    assert admitted([("t", {"a": circle}, circle)] * 9) == 3


def test_no_cycle_counts_that_has_an_ignored_tool():
    assert admitted([("sleep",), ("poll_job",)] * 9, LoopGuard(ignore="poll_*")) == 18
    assert admitted("a" * 9, LoopGuard(ignore=["poll"])) == 3


def test_the_refusal_lasts_names_the_tool_and_holds_no_content():
    with bus.register_event_listeners([LoopGuard()]):
        for _ in range(3):
            call("t", {"q": "canary"})
        for _ in range(2):
            with pytest.raises(LoopDetected, match=r"'t'.*3 times") as caught:
                call("t", {"q": "canary"})
    assert "canary" not in repr(caught.value)
    assert vars(pickle.loads(pickle.dumps(caught.value)))["length"] == 1


def test_steps_share_their_agents_history_and_agents_of_one_name_do_not():
    with bus.register_event_listeners([LoopGuard()]), bus.agent_span("manager"):
        for twin in [bus.agent_span("researcher").start() for _ in range(5)]:
            with bus.step_span("s", parent=twin.span):
                call("search")
        for _ in range(3):
            with bus.step_span("s"):
                call("search")
        with pytest.raises(LoopDetected), bus.step_span("s"):
            call("search")


def test_overlapping_calls_are_one_turn_in_any_order():
    def together(names):
        for block in [bus.tool_span(name).start() for name in names]:
            block.end()

    with bus.register_event_listeners([LoopGuard()]), bus.agent_span("a"):
        for names in ("aaaaaab", "ba", "ab"):
            together(names)
        with pytest.raises(LoopDetected):
            together("ba")


def test_an_agent_that_keeps_asking_for_a_denied_tool_is_stopped():
    with bus.register_event_listeners([ToolPolicy(deny="t"), LoopGuard()]):
        for refusal in [ToolDenied] * 3 + [LoopDetected]:
            with pytest.raises(refusal):
                call("t")


def test_masked_calls_are_reported_and_never_judged(drops):
    with bus.register_event_listeners([heard := Heard()]), bus.agent_span("a"):
        for order in range(5):
            call("t", {"order": order})
    guard = LoopGuard()
    for event in heard.events:
        guard(bus.from_tracing_info(event.to_tracing_info()))
    assert len(drops) == 10


def test_memory_is_bounded():
    with bus.register_event_listeners([LoopGuard()]), bus.agent_span("a"):
        tracemalloc.start()
        try:
            for order in range(3000):
                if order == 1500:
                    bus.tool_span("never ends").start()
                call("t", {"order": order}, "x" * 1000)
            kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*_loop_guard.py")])
        finally:
            tracemalloc.stop()
    assert 0 < sum(trace.size for trace in kept.traces) < 60_000


@pytest.mark.parametrize("options", [{"repeats": 1}, {"repeats": "3"}, {"ignore": ["poll.*"]}, {"ignore": 3}], ids=str)
def test_a_bad_argument_is_a_clear_error(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        LoopGuard(**options)
