"""Inferred tools, replayed calls and the providers' finish reasons, as a back end gets them."""

import json
import typing

import pytest

import eventbus
from eventbus import MASKED, REDACTED, LlmCompletion, Message, TokenUsage, ToolRequest, ToolResult, llm_span
from eventbus.listeners import Price
from eventbus.recording import resume
from eventbus.testing import fixed_clock_and_ids
from tests.otel.test_otel_context import Backend
from tests.otel.test_otel_export import KEY, exporting, points
from tests.support import run_program
from tests.web.servers import attributes_of


def tool_loop():
    """Two calls with no span around them, and none for the tool in between."""
    asking = Message("", "assistant", [ToolRequest("weather", {"city": "hush"}, "call_1")])
    history = [Message("Weather?", "user")]
    for reply in (asking, Message("Sunny.", "assistant")):
        with llm_span("m", eventbus.Prompt(history, tools=["weather"])) as call:
            call.set_result(LlmCompletion(reply, TokenUsage(10, 1)))
        history = [*history, asking, Message("", "tool", tool_result=ToolResult("hush", "call_1"))]


def test_an_inferred_tool_lies_between_its_two_calls_in_their_trace(caplog):
    with exporting() as receiver:
        tool_loop()
    first, tool, second = receiver.spans
    assert (tool.name, {span.trace_id for span in receiver.spans}) == ("execute_tool weather", {first.trace_id})
    assert first.start_time_unix_nano < tool.start_time_unix_nano < tool.end_time_unix_nano
    assert tool.end_time_unix_nano <= second.start_time_unix_nano
    assert (attributes_of(tool)["eventbus.inferred"], attributes_of(tool)["gen_ai.tool.call.id"]) == (True, "call_1")
    assert attributes_of(second)["eventbus.continues"] == first.span_id.hex()
    assert [point.as_int for point in receiver.metrics["eventbus.tool_calls"].sum.data_points] == [1]
    assert (b"hush" in b"".join(receiver.bodies), caplog.text) == (False, "")


def test_an_inferred_tool_goes_under_the_applications_span(caplog):
    backend = Backend()
    with backend.listening(), backend.tracer.start_as_current_span("app"):
        tool_loop()
    assert (backend["execute_tool weather"].parent, caplog.text) == (backend["app"].context, "")


def test_a_replayed_call_is_marked_and_adds_to_no_figure(ledger, tmp_path):
    client = pytest.importorskip("openai").OpenAI(base_url=f"{ledger.url}/v1", api_key="none")
    with exporting(prices={"m": Price(1, 1)}) as receiver:
        for _ in range(2):
            with resume(tmp_path / "job.jsonl"):
                client.chat.completions.create(model="m", messages=[{"role": "user", "content": "hi"}])
    live, replayed = map(attributes_of, receiver.spans)
    assert (ledger.calls, live.get("eventbus.replayed"), replayed["eventbus.replayed"]) == (1, None, True)
    assert [key for key in replayed if "usage" in key or "cost" in key] == []
    assert [point.as_double for point in receiver.metrics["eventbus.cost"].sum.data_points] == [live["eventbus.cost"]]
    assert {point.count for name in ("token.usage", "operation.duration") for point in points(receiver, name)} == {1}
    assert "eventbus.unpriced_calls" not in receiver.metrics


def test_the_default_policy_exports_what_any_masking_policy_would():
    def exported(masking):
        backend = Backend()
        with fixed_clock_and_ids(), backend.listening(masking=masking):
            with eventbus.agent_span("helper", tags=["a"], metadata={"user": "hush"}):
                tool_loop()
                llm_span(f"model {KEY}", "hush").start().end(ValueError("hush"))
            eventbus.retrieval_span("docs", "hush", tags=[KEY]).start().end()
        return [(span.name, dict(span.attributes)) for span in backend.spans]

    spans = exported(MASKED)
    assert spans == exported(MASKED.derive(hide=["nothing"]))
    assert "hush" not in str(spans) and KEY not in str(spans)


def finish_reasons(words):
    backend = Backend()
    with backend.listening(masking=REDACTED):
        for word in words:
            with llm_span("m", "hi") as call:
                call.set_result(LlmCompletion("", None, word))
    return [json.loads(span.attributes["gen_ai.output.messages"])[0]["finish_reason"] for span in backend.spans]


def test_finish_reasons_become_the_conventions():
    words = ["COMPLETE", "content_filtered", "PROHIBITED_CONTENT", "model_length", "TOOL_CALL", "TIMEOUT", "new"]
    assert finish_reasons(words) == ["stop", "content_filter", "content_filter", "length", "tool_call", "error", "new"]


def test_each_finish_reason_that_an_sdk_declares_is_mapped_or_has_no_counterpart():
    bedrock = pytest.importorskip("botocore.session").get_session().get_service_model("bedrock-runtime")
    words = [
        *bedrock.shape_for("StopReason").enum,
        *typing.get_args(pytest.importorskip("anthropic.types").StopReason),
        *typing.get_args(typing.get_args(pytest.importorskip("cohere.types").ChatFinishReason)[0]),
        *(reason.value for reason in pytest.importorskip("google.genai.types").FinishReason),
    ]
    unmapped = set(finish_reasons(words)) - {"stop", "length", "content_filter", "tool_call", "error"}
    assert unmapped <= {"pause_turn", "finish_reason_unspecified", "other", "image_other"}


def test_a_span_that_is_open_at_exit_is_exported_as_unfinished():
    program = """
    import eventbus
    from eventbus.integrations.otel import OpenTelemetryListener
    from opentelemetry.sdk.trace import TracerProvider, export
    (provider := TracerProvider()).add_span_processor(export.BatchSpanProcessor(export.ConsoleSpanExporter()))
    with eventbus.register_event_listeners([listener := OpenTelemetryListener(provider)]):
        eventbus.span("open").start()
    """
    assert json.loads(run_program(program))["attributes"]["eventbus.outcome"] == "unfinished"
