import contextlib

import pytest

import eventbus as bus
from eventbus.listeners import Budget
from tests.support import Heard


def swallow_a_call():
    with contextlib.suppress(bus.RunStopped), bus.llm_span("m", "hi"):
        pass


@pytest.mark.parametrize("run", [bus.agent_span, bus.flow_span, bus.conversation_span])
def test_a_run_that_swallows_its_guards_refusal_ends_as_stopped(run):
    heard = Heard()
    with bus.register_event_listeners([heard, Budget(llm_calls=0)]), run("run"), bus.step_span("step"):
        swallow_a_call()
    ends = [(event.outcome, event.to_tracing_info().get("stopped_by")) for event in heard.of(bus.EndSpanEvent)]
    assert ends == [("cancelled", "budget:llm_calls"), ("ok", None), ("cancelled", "budget:llm_calls")]


def test_a_guard_inside_the_run_stops_only_its_part():
    heard = Heard()
    with bus.register_event_listeners([heard]), bus.agent_span("planner"):
        with bus.register_event_listeners([Budget(llm_calls=0)]), bus.agent_span("researcher"):
            swallow_a_call()
        swallow_a_call()
    assert [event.outcome for event in heard.of(bus.AgentExecutionFinishedEvent)] == ["cancelled", "ok"]


def test_the_public_reason_is_not_the_tokens_text():
    heard, token = Heard(), bus.CancellationToken()
    token.cancel("ada@example.com pressed stop")
    with bus.register_event_listeners([heard, token]):
        swallow_a_call()
    assert heard.events[-1].stopped_by == "cancellation"
