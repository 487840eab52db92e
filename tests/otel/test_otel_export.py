"""What arrives at a receiver, through the real SDK and OTLP/HTTP exporter."""

import asyncio
import contextlib
import json
from dataclasses import dataclass

import pytest
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import eventbus
from eventbus import MASKED, REDACTED, UNMASKED, LlmCompletion, LlmModel, TokenUsage, ToolRequest
from eventbus.agent import AgentExecutor, ScriptedModel
from eventbus.integrations.otel import OpenTelemetryListener
from eventbus.recording import Recorder, replay
from tests.web.servers import attributes_of, otlp_receiver

KEY = "sk-" + "a" * 48
USAGE = TokenUsage(100, 20, cached_tokens=60, cache_write_tokens=10, reasoning_tokens=5)


@contextlib.contextmanager
def exporting(**options):
    with otlp_receiver() as receiver:
        tracers = TracerProvider(shutdown_on_exit=False)
        tracers.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{receiver.url}/v1/traces")))
        reader = PeriodicExportingMetricReader(OTLPMetricExporter(f"{receiver.url}/v1/metrics"))
        meters = MeterProvider([reader], shutdown_on_exit=False)
        with eventbus.register_event_listeners([OpenTelemetryListener(tracers, meters, **options)], raise_errors=True):
            yield receiver
        tracers.shutdown()
        meters.shutdown()


def named(receiver, name):
    return [span for span in receiver.spans if span.name == name]


def points(receiver, name):
    return receiver.metrics[f"gen_ai.client.{name}"].histogram.data_points


def run_agent():
    def search(query: str):
        """Searches the hush-description."""
        return {"found": f"hush-result {KEY}"}

    def broken():
        raise ValueError(f"hush-error {KEY}")

    calls = [ToolRequest("search", {"query": "hush-argument"}, "call_1"), ToolRequest("broken")]
    model = ScriptedModel([calls, "the hush-answer"], usage=USAGE)
    model.llm = LlmModel("gpt-4o", "openai")
    with eventbus.span("job", tags=["nightly"], metadata={"user": "hush-metadata"}):
        asyncio.run(AgentExecutor(model, [search, broken], name="helper").run("hush-question", conversation_id="c1"))


def test_an_agents_run_follows_the_conventions():
    with exporting() as receiver:
        run_agent()
    (agent,), (tool,), chats = (
        named(receiver, n) for n in ("invoke_agent helper", "execute_tool search", "chat gpt-4o")
    )
    assert len({span.trace_id for span in receiver.spans}) == 1
    assert [span.parent_span_id for span in (tool, *chats)] == [agent.span_id] * 3
    assert (agent.kind, chats[0].kind) == (Span.SPAN_KIND_INTERNAL, Span.SPAN_KIND_CLIENT)
    assert agent.start_time_unix_nano < tool.start_time_unix_nano < tool.end_time_unix_nano < agent.end_time_unix_nano
    assert attributes_of(chats[1]).items() >= {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "gpt-4o",
        "gen_ai.request.stream": True,
        "gen_ai.conversation.id": "c1",
        "gen_ai.response.finish_reasons": ["stop"],
        "gen_ai.usage.input_tokens": 100,
        "gen_ai.usage.output_tokens": 20,
        "gen_ai.usage.cache_read.input_tokens": 60,
        "gen_ai.usage.cache_creation.input_tokens": 10,
        "gen_ai.usage.reasoning.output_tokens": 5,
        "eventbus.tags": ["nightly"],
    }.items()  # fmt: skip
    assert "gen_ai.request.stream" not in attributes_of(chats[0])
    assert attributes_of(tool).items() >= {"gen_ai.tool.name": "search", "gen_ai.tool.call.id": "call_1"}.items()
    assert attributes_of(agent).items() >= {"gen_ai.agent.name": "helper", "gen_ai.provider.name": "openai"}.items()
    assert [span for span in receiver.spans if any("usage" in key for key in attributes_of(span))] == chats
    assert agent.status.code == Status.STATUS_CODE_UNSET


def test_a_failure_has_its_type_and_frames_but_no_content_leaves_by_default():
    with exporting() as receiver:
        run_agent()
    (broken,) = named(receiver, "execute_tool broken")
    assert (broken.status.code, attributes_of(broken)["error.type"]) == (Status.STATUS_CODE_ERROR, "ValueError")
    (exception,) = [event for span in receiver.spans for event in span.events if event.name == "exception"]
    assert attributes_of(exception)["exception.stacktrace"].endswith("in broken")
    assert b"hush" not in b"".join(receiver.bodies)


def test_redacted_content_leaves_in_the_conventions_form():
    with exporting(masking=REDACTED) as receiver:
        run_agent()
    assert KEY.encode() not in b"".join(receiver.bodies)
    first, second = map(attributes_of, named(receiver, "chat gpt-4o"))
    question, calls, result, _ = json.loads(second["gen_ai.input.messages"])
    assert question == {"role": "user", "parts": [{"type": "text", "content": "hush-question"}]}
    call = {"type": "tool_call", "id": "call_1", "name": "search", "arguments": {"query": "hush-argument"}}
    assert calls["parts"][0] == call
    assert (result["role"], result["parts"][0]["type"]) == ("tool", "tool_call_response")
    assert json.loads(first["gen_ai.output.messages"])[0]["finish_reason"] == "tool_call"
    assert json.loads(first["gen_ai.tool.definitions"])[0]["name"] == "search"
    tool = attributes_of(named(receiver, "execute_tool search")[0])
    assert json.loads(tool["gen_ai.tool.call.arguments"]) == {"query": "hush-argument"}
    assert named(receiver, "execute_tool broken")[0].status.message.startswith("hush-error")


def test_a_policys_rules_for_single_keys_hold():
    with exporting(masking=MASKED.derive(reveal=["tool_request.inputs"], hide=["llm.model_id", "span.name"])) as got:
        run_agent()
    sent = b"".join(got.bodies)
    assert b"hush-argument" in sent
    assert b"hush-result" not in sent
    assert b"gpt-4o" not in sent


@pytest.mark.above_floor  # for the buckets
def test_metrics_count_calls_and_leave_out_refused_ones():
    token = eventbus.CancellationToken()
    token.cancel()
    with exporting() as receiver:
        run_agent()
        with pytest.raises(TimeoutError), eventbus.llm_span("slow", "hi"):
            raise TimeoutError
        with eventbus.register_event_listeners([token]), pytest.raises(eventbus.RunCancelled):
            eventbus.llm_span("refused", "hi").start()
    tokens = {attributes_of(point)["gen_ai.token.type"]: point for point in points(receiver, "token.usage")}
    assert {kind: (point.count, point.sum) for kind, point in tokens.items()} == {"input": (2, 200), "output": (2, 40)}
    assert tokens["input"].explicit_bounds[-1] == 67108864
    durations = [(attributes_of(point), point.count) for point in points(receiver, "operation.duration")]
    assert [(each["gen_ai.request.model"], each.get("error.type"), count) for each, count in durations] == [
        ("gpt-4o", None, 2),
        ("slow", "TimeoutError", 1),
    ]
    assert points(receiver, "operation.time_to_first_chunk")[0].count == 1
    assert points(receiver, "operation.time_per_output_chunk")[0].count == 1
    (refused,) = named(receiver, "chat refused")
    assert attributes_of(refused).items() >= {"eventbus.refused": True, "eventbus.outcome": "cancelled"}.items()
    assert refused.status.code == Status.STATUS_CODE_UNSET


@pytest.mark.parametrize(("masking", "expected"), [(MASKED, (None, None)), (REDACTED, (0.5, 9))])
def test_request_settings_are_part_of_the_prompt(masking, expected):
    prompt = eventbus.Prompt("hi", generation_config={"temperature": 0.5, "max_completion_tokens": 9})
    with exporting(masking=masking) as receiver:
        eventbus.llm_span("m", prompt).start().end()
    attributes = attributes_of(receiver.spans[0])
    assert (attributes.get("gen_ai.request.temperature"), attributes.get("gen_ai.request.max_tokens")) == expected


def test_flows_retrievals_and_steps_get_their_names():
    with exporting() as receiver, eventbus.flow_span("etl"), eventbus.step_span("load"):
        eventbus.retrieval_span("wiki", "q").start().end()
    assert [span.name for span in receiver.spans] == ["retrieval wiki", "load", "invoke_workflow etl"]


@pytest.mark.parametrize("around", [contextlib.nullcontext, lambda: eventbus.span("outer")], ids=["alone", "in a span"])
def test_events_recorded_by_hand_are_exported(around):
    @dataclass(frozen=True)
    class CacheHit(eventbus.Event):
        store: eventbus.Public[str]
        key: str

    with exporting() as receiver, around():
        eventbus.record_event(eventbus.LlmGenerationRequestEvent(llm="m", prompt="hush"))
        completion = LlmCompletion("hush", USAGE)
        eventbus.record_event(eventbus.LlmGenerationResponseEvent(llm="m", completion=completion, duration_ns=5000))
        eventbus.record_event(CacheHit(store="redis", key="hush"))
    (chat,), outer = named(receiver, "chat m"), named(receiver, "outer")
    assert chat.end_time_unix_nano - chat.start_time_unix_nano == 5000
    assert chat.parent_span_id == (outer[0].span_id if outer else b"")
    assert sum(point.sum for point in points(receiver, "token.usage")) == 120
    request, hit = outer[0].events if outer else [span for span in receiver.spans if span is not chat]
    assert (request.name, hit.name) == ("LlmGenerationRequestEvent", "CacheHit")
    assert attributes_of(hit)["eventbus.store"] == "redis"
    assert b"hush" not in b"".join(receiver.bodies)


@pytest.mark.parametrize("recorded_with", [MASKED, UNMASKED])
def test_a_replayed_recording_gives_the_same_trace(tmp_path, recorded_with):
    def outline(receiver):
        return sorted(
            (
                span.name,
                span.trace_id,
                span.span_id,
                span.parent_span_id,
                span.end_time_unix_nano,
                span.status.code,
                {key: value for key, value in attributes_of(span).items() if "usage" in key or "error" in key},
            )
            for span in receiver.spans
        )

    path = tmp_path / "run.jsonl"
    with exporting() as live, Recorder(path, masking=recorded_with) as file, eventbus.register_event_listeners([file]):
        run_agent()
    with exporting(masking=UNMASKED) as replayed:
        replay(path)
    assert len(live.spans) == 7
    assert outline(replayed) == outline(live)
    assert (b"hush-question" in b"".join(replayed.bodies)) == (recorded_with is UNMASKED)


def test_awkward_values_do_not_cost_the_batch():
    cycle = {}
    cycle["self"] = cycle
    metadata = {"big": 2**70, "nan": float("nan"), "half\ud800": "\ud800", "mixed": [1, "a", None], "cycle": cycle}
    prompt = eventbus.Prompt([{"role": "user", "content": [{"type": "image"}, 7, "x" * 900]}])
    with exporting(masking=UNMASKED.derive(max_text=800)) as receiver:
        eventbus.tool_span("t\ud800", {"raw": b"\xff"}, metadata=metadata).start().end()
        eventbus.llm_span("m", prompt).start().end()
    tool, chat = map(attributes_of, receiver.spans)
    assert tool["eventbus.metadata.big"] == str(2**70)
    assert "TRUNCATED" in json.loads(chat["gen_ai.input.messages"])[0]["parts"][2]["content"]
