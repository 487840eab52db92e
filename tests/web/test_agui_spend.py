"""What the browser learns of paid calls, of their reasoning, and of the guard that stopped a run."""

import contextlib
import json

import pytest

import eventbus
from eventbus import MASKED, REDACTED, UNMASKED, LlmCompletion, TokenUsage, llm_span, model_span
from eventbus.listeners import Budget, BudgetExceeded, Quota
from tests.spend import paid_runs
from tests.web.agui_rules import of_type, texts
from tests.web.test_agui import KEY, run, say


def counts(tokens_in, tokens_out):
    return {"inputTokens": tokens_in, "outputTokens": tokens_out, "totalTokens": tokens_in + tokens_out}


def thoughts(events):
    return [event["delta"] for event in of_type(events, "REASONING_MESSAGE_CONTENT")]


@pytest.mark.parametrize("work", paid_runs.LAYERED)
def test_a_request_that_several_layers_see_is_told_once(work):
    events = run(work)
    assert events[-1]["usage"] == [{"provider": "acme", "model": "wire", "cachedInputTokens": 40, **counts(100, 10)}]
    assert (texts(events), of_type(events, "STEP_STARTED")) == (["one reply"], [])


def test_a_stream_that_outlives_its_span_and_the_run_leaves_its_usage_unknown():
    def work():
        with llm_span("wire", "hi"):
            request = paid_runs.begin()
        request.add_chunk("more")

    events = run(work)
    assert (texts(events), events[-1]["usage"]) == (["one more"], [{"model": "wire"}])


def test_usage_includes_model_calls_and_spend_learned_of_afterwards():
    def work():
        with model_span("embeddings", "embedder", ["hush"]) as call:
            call.set_result([[0.5]], token_usage=TokenUsage(8))
        eventbus.record_event(eventbus.ModelCallStartEvent(operation="embeddings", model="embedder"))
        eventbus.record_event(
            eventbus.ModelCallEndEvent(operation="embeddings", model="embedder", token_usage=TokenUsage(2))
        )
        with model_span("speech", "voice"), model_span("chat", "advisor", already_spent=True) as share:
            share.set_result(TokenUsage(50, 5))

    events = run(work)
    expected = [{"model": "embedder", **counts(10, 0)}, {"model": "voice"}, {"model": "advisor", **counts(50, 5)}]
    assert events[-1]["usage"] == expected
    assert [event["stepName"] for event in of_type(events, "STEP_FINISHED")] == ["embedder", "embedder", "voice"]
    assert "hush" not in json.dumps(events)


def test_a_call_that_used_nothing_does_not_hide_the_cached_tokens_of_the_others():
    def work():
        for usage in (TokenUsage(0, 0), paid_runs.USAGE):
            with llm_span("m", "hi") as call:
                call.set_result(LlmCompletion("", usage))

    assert run(work)[-1]["usage"] == [{"model": "m", "cachedInputTokens": 40, **counts(100, 10)}]


def think():
    with llm_span("m", "hi") as call:
        call.set_result(LlmCompletion("answer", reasoning=f"hush {KEY}"))


def test_reasoning_follows_the_policy():
    for closed in (MASKED, UNMASKED.derive(hide=["completion"]), UNMASKED.derive(hide=["completion.reasoning"])):
        events = run(think, masking=closed)
        assert "REASONING" not in json.dumps(events) and texts(events) == ["answer"]
    assert thoughts(run(think, masking=MASKED.derive(reveal=["completion.reasoning"]))) == [f"hush {KEY}"]
    events = run(think, masking=REDACTED)
    assert thoughts(events)[0].startswith("hush [REDACTED")
    assert [event["type"] for event in events[5:7]] == ["REASONING_END", "TEXT_MESSAGE_START"]


def test_reasoning_is_sent_once_and_a_tools_own_is_withheld_like_its_text():
    assert thoughts(run(paid_runs.with_a_block_in_between, masking=REDACTED)) == ["a thought"]
    assert len(thoughts(run(lambda: (think(), think()), masking=REDACTED))) == 2
    assert thoughts(run(eventbus.traced(kind="tool")(think), masking=REDACTED)) == []


def refused():
    with eventbus.agent_span("helper"):
        say("never")


def refused_in_a_group():
    try:
        refused()
    except BudgetExceeded as refusal:
        raise ExceptionGroup("tasks", [refusal]) from None


def swallowed():
    with eventbus.flow_span("graph"), eventbus.agent_span("helper"), contextlib.suppress(BudgetExceeded):
        say("never")
    return "the framework's apology"


@pytest.mark.parametrize("work", [refused, refused_in_a_group, swallowed])
@pytest.mark.parametrize("kind", ["budget", "quota"])
def test_a_stopped_run_says_why(work, kind, tmp_path):
    quota = Quota("acme", llm_calls=0, period="day", store=tmp_path / "quotas.db")
    with eventbus.register_event_listeners([quota if kind == "quota" else Budget(llm_calls=0)]):
        last = run(work, masking=UNMASKED)[-1]
    assert (last["outcome"], last["metadata"]) == ({"type": "cancelled"}, {"stopped_by": f"{kind}:llm_calls"})
    assert "result" not in last


def test_a_run_that_goes_on_after_a_part_of_it_was_stopped_succeeds():
    def work():
        with eventbus.flow_span("outer"), eventbus.register_event_listeners([Budget(llm_calls=0)]):
            swallowed()
        say("done")

    last = run(work)[-1]
    assert last["outcome"] == {"type": "success"} and "metadata" not in last


def test_masked_events_from_elsewhere_give_their_usage_and_no_made_up_text():
    heard = []
    with eventbus.register_event_listeners([heard.append]):
        paid_runs.with_a_block_in_between()
    rebuilt = [eventbus.from_tracing_info(event.to_tracing_info()) for event in heard]
    events = run(lambda: [eventbus.record_event(event) for event in rebuilt], masking=UNMASKED)
    assert (thoughts(events), [each["totalTokens"] for each in events[-1]["usage"]]) == ([], [110])
