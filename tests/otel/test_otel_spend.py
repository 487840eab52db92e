"""Each paid call and its usage arrive once, with the provider that answered."""

import contextlib
import json

import pytest

import eventbus
from eventbus import MASKED, REDACTED, LlmCompletion, LlmModel, TokenUsage, ToolRequest, llm_span, model_span
from eventbus.integrations.otel import OpenTelemetryListener
from eventbus.listeners import Budget, BudgetExceeded
from eventbus.recording import Recorder, replay
from tests.otel.test_otel_context import PARENT, TRACE, Backend
from tests.otel.test_otel_export import KEY, exporting, named, points
from tests.spend import paid_runs
from tests.web.servers import attributes_of


def total(receiver, key):
    return sum(attributes_of(span).get(key, 0) for span in receiver.spans)


def tokens(receiver):
    keys = ("gen_ai.operation.name", "gen_ai.provider.name", "gen_ai.request.model", "gen_ai.token.type")
    return {tuple(map(attributes_of(point).get, keys)): point.sum for point in points(receiver, "token.usage")}


@pytest.mark.parametrize("is_replayed", [False, True])
@pytest.mark.parametrize("work", paid_runs.LAYERED)
def test_a_request_that_several_layers_see_is_exported_once(work, is_replayed, tmp_path, caplog):
    if is_replayed:
        with Recorder(tmp_path / "run.jsonl") as recorder, eventbus.register_event_listeners([recorder]):
            work()
    with exporting() as receiver:
        replay(tmp_path / "run.jsonl") if is_replayed else work()
    calls = [span.name for span in receiver.spans if attributes_of(span)["gen_ai.operation.name"] == "chat"]
    assert calls == ["chat wire"] == [span.name for span in receiver.spans if span.name.startswith("chat")]
    counts = ("input_tokens", "output_tokens", "cache_read.input_tokens")
    assert [total(receiver, f"gen_ai.usage.{count}") for count in counts] == [100, 10, 40]
    assert tokens(receiver) == {("chat", "acme", "wire", "input"): 100, ("chat", "acme", "wire", "output"): 10}
    assert sum(point.count for point in points(receiver, "operation.duration")) == 1
    assert not [record for record in caplog.records if record.levelname != "DEBUG"]


def test_the_provider_is_the_one_that_the_end_names():
    with exporting() as receiver, eventbus.agent_span("helper"):
        paid_runs.joined()
        model_span("embeddings", LlmModel("embedder", "other")).start().end()
    timings = [*points(receiver, "operation.time_to_first_chunk"), *points(receiver, "operation.time_per_output_chunk")]
    exported = [*named(receiver, "chat wire"), *named(receiver, "invoke_agent helper"), *timings]
    assert [attributes_of(each)["gen_ai.provider.name"] for each in exported] == ["acme"] * 4


def test_model_calls_are_spans_and_metrics_of_their_operation():
    with exporting() as receiver:
        with model_span("embeddings", LlmModel("small", "openai"), ["hush"]) as call:
            call.set_result([[0.5, 0.25]], token_usage=TokenUsage(8), model_id="small-v2")
        with model_span("speech", "voice", "hush") as call:
            call.set_result(b"hush", token_usage=TokenUsage(details={"input_characters": 4}))
        with model_span("chat", "advisor", already_spent=True) as call:
            call.set_result(TokenUsage(50, 5))
        with eventbus.register_event_listeners([Budget(tokens=0)]), contextlib.suppress(BudgetExceeded):
            model_span("image", "painter").start()
    assert [span.name for span in receiver.spans] == [
        "embeddings small",
        "speech voice",
        "chat advisor",
        "image painter",
    ]
    embedding, speech, _, refused = map(attributes_of, receiver.spans)
    assert {key: value for key, value in embedding.items() if key.startswith("gen_ai")} == {
        "gen_ai.operation.name": "embeddings",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "small",
        "gen_ai.response.model": "small-v2",
        "gen_ai.usage.input_tokens": 8,
        "gen_ai.embeddings.dimension.count": 2,
    }
    assert (speech["eventbus.usage.input_characters"], refused["eventbus.stopped_by"]) == (4, "budget:tokens")
    assert tokens(receiver) == {
        ("embeddings", "openai", "small", "input"): 8,
        ("chat", "unknown", "advisor", "input"): 50,
        ("chat", "unknown", "advisor", "output"): 5,
    }
    timed = [attributes_of(point)["gen_ai.operation.name"] for point in points(receiver, "operation.duration")]
    assert timed == ["embeddings", "speech"]
    assert b"hush" not in b"".join(receiver.bodies)


@pytest.mark.parametrize("masking", [MASKED, REDACTED])
def test_the_bill_is_clear_and_reasoning_follows_the_policy(masking):
    reply = LlmCompletion(
        "answer",
        TokenUsage(10, 5, details={"web_searches": 2}),
        service_tier="flex",
        reported_cost="0.0123",
        reasoning=f"hush {KEY}",
        hosted_tool_calls=[ToolRequest("web_search", {"query": "hush"}, "ws_1")],
    )
    with exporting(masking=masking) as receiver, llm_span("m", "hi") as call:
        call.set_result(reply)
    attributes, sent = attributes_of(receiver.spans[0]), b"".join(receiver.bodies)
    bill = {"eventbus.service_tier": "flex", "eventbus.reported_cost": 0.0123, "eventbus.usage.web_searches": 2}
    assert attributes.items() >= bill.items()
    assert KEY.encode() not in sent and (b"hush" in sent) == (masking is REDACTED)
    if masking is REDACTED:
        thought, search, text = json.loads(attributes["gen_ai.output.messages"])[0]["parts"]
        assert (thought["type"], thought["content"][:14], text["content"]) == ("reasoning", "hush [REDACTED", "answer")
        assert (search["type"], search["name"], search["id"]) == ("server_tool_call", "web_search", "ws_1")


def test_every_charge_and_every_call_by_hand_arrives_once():
    backend = Backend()
    listener = OpenTelemetryListener(backend.provider)
    with eventbus.register_event_listeners([listener, listener], raise_errors=True), eventbus.span("job"):
        for _ in range(200):  # more than a span's events can hold
            eventbus.record_event(eventbus.ChargeEvent(name="search", cost="0.25"))
        eventbus.record_event(eventbus.ModelCallEndEvent(operation="embeddings", model="m", token_usage=TokenUsage(8)))
    charges = [span for span in backend.spans if span.name == "charge search"]
    assert sum(span.attributes["eventbus.cost"] for span in charges) == 50
    assert charges[0].parent.span_id == backend["embeddings m"].parent.span_id == backend["job"].context.span_id


@pytest.mark.parametrize("masking", [MASKED, REDACTED])
def test_each_choice_has_its_own_finish_reason(masking):
    reply = LlmCompletion("a", None, "tool_calls", alternatives=["b"], alternative_finish_reasons=["max_tokens"])
    with exporting(masking=masking) as receiver, llm_span("m", "hi") as call:
        call.set_result(reply)
    attributes = attributes_of(receiver.spans[0])
    assert attributes["gen_ai.response.finish_reasons"] == ["tool_calls", "max_tokens"]
    reasons = [message["finish_reason"] for message in json.loads(attributes.get("gen_ai.output.messages", "[]"))]
    assert reasons == (["tool_call", "length"] if masking is REDACTED else [])


def test_the_exported_parent_has_the_flags_of_the_incoming_traceparent():
    backend = Backend()
    with backend.listening(), eventbus.span("job", traceparent=f"00-{TRACE}-{PARENT}-03"):
        pass
    assert backend["job"].parent.trace_flags == 3
